"""The curve of a run's episode returns, in bounded size."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Annotated, NamedTuple, Protocol, TypeVar

import msgspec

#: A run's return is the mean of its last episodes: so many, and to reach a target at least so many.
EPISODES_IN_MEAN = 100
LEAST_EPISODES = 10
MAX_WINDOW_POINTS = 128
#: Enough to draw a window's part of the curve.
_SHAPE_POINTS = 16

# What a stored point may hold. The bounds keep every sum finite.
_Offset = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]
_Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
_Mean = Annotated[float, msgspec.Meta(gt=-(2.0**200), lt=2.0**200)]


class ReturnPoint(NamedTuple):
    """The end of an episode. Time and steps count from the start of the window."""

    wall_ns: _Offset
    env_steps: _Offset
    episodes: _Count  #: how many the mean is of; 0 says that the run has no mean at this moment
    mean: _Mean


class _OnCurve(Protocol):
    @property
    def wall_ns(self) -> float: ...
    @property
    def episodes(self) -> int: ...
    @property
    def mean(self) -> float: ...


P = TypeVar("P", bound=_OnCurve)
T = TypeVar("T")


def reaches(point: _OnCurve, target: float) -> bool:
    return point.episodes >= LEAST_EPISODES and point.mean >= target


def new_highs(points: Sequence[_OnCurve], best: float) -> list[int]:
    """The indices of the points that beat `best` and all before them. Any target is first reached at one of these."""
    highs = []
    for index, point in enumerate(points):
        if point.mean > best and point.episodes >= LEAST_EPISODES:
            highs.append(index)
            best = point.mean
    return highs


def thin(points: Sequence[P], size: int, best: float = -math.inf, target: float | None = None) -> list[P]:
    """At most `size` points, of 4 or more: the last, the highest, the first to reach `target`, and some others.

    New highs above `best` get most of the room, since any target is first reached at one of them.
    """

    def time_of(index: int) -> float:
        return points[index].wall_ns

    highs = new_highs(points, best)
    at_target = [index for index in highs if target is not None and reaches(points[index], target)]
    shape = spread(range(len(points)), min(size // 4, _SHAPE_POINTS), time_of)
    some_highs = spread(highs, size - len(shape) - 1, time_of)
    kept = {*at_target[:1], *some_highs, *shape}
    return [points[index] for index in sorted(kept)]


def spread(items: Sequence[T], count: int, place: Callable[[T], float]) -> list[T]:
    """At most `count` of `items`, whose `place` rises from 0 or more: the last one in each of some equal stretches.

    A stretch is a power of two long, so that thinning again and again loses no more than thinning once.
    """
    kept = list(items)
    if len(kept) <= count:
        return kept
    places = [place(item) for item in items]
    even_width = (max(places) - min(places)) / count
    width = 2.0 ** math.floor(math.log2(even_width or 1))
    while len(kept) > count:
        last_in_stretch = {at // width: item for at, item in zip(places, items, strict=True)}
        kept = list(last_in_stretch.values())
        width *= 2
    return kept

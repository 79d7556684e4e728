"""The curve of a run's episode returns, in bounded size."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, TypeVar

#: A run's return is the mean of its last episodes: so many, and to reach a target at least so many.
EPISODES_IN_MEAN, LEAST_EPISODES = 100, 10
MAX_WINDOW_POINTS = 128
#: Enough to draw a window's part of the curve.
_SHAPE_POINTS = 16


class ReturnPoint(NamedTuple):
    """The end of an episode. Time and steps count from the start of the window."""

    wall_ns: int
    env_steps: int
    episodes: int  #: how many the mean is of; 0 says that the run has no mean at this moment
    mean: float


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


def thin(points: Sequence[P], size: int, best: float = -math.inf, target: float | None = None) -> list[P]:
    """At most `size` points, of 4 or more: the last, the highest, the first to reach `target`, and some others.

    New highs above `best` get most of the room, since any target is first reached at one of them.
    """
    highs = []
    for index, point in enumerate(points):
        if reaches(point, best) and point.mean > best:
            highs.append(index)
            best = point.mean
    crossing = [index for index in highs if target is not None and reaches(points[index], target)][:1]
    shape = spread(range(len(points)), min(size // 4, _SHAPE_POINTS), lambda index: points[index].wall_ns)
    highs = spread(highs, size - len(shape) - 1, lambda index: points[index].wall_ns)
    return [points[index] for index in sorted({*crossing, *highs, *shape})]


def spread(items: Sequence[T], count: int, place: Callable[[T], float]) -> list[T]:
    """At most `count` of `items`, whose `place` rises from 0 or more: the last one in each of some equal stretches.

    A stretch is a power of two long, so that thinning again and again loses no more than thinning once.
    """
    kept = list(items)
    if len(kept) <= count:
        return kept
    places = [place(item) for item in items]
    width = 2.0 ** math.floor(math.log2((max(places) - min(places)) / count or 1))
    while len(kept) > count:
        kept = list({at // width: item for at, item in zip(places, items, strict=True)}.values())
        width *= 2
    return kept

"""What a run has learnt against what it has spent."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from rlprof_tracking.analysis.compute import NS_PER_HOUR, held_ns
from rlprof_tracking.records.returns import LEAST_EPISODES, spread
from rlprof_tracking.records.window import Window

#: What a target takes.
SPENDING = ("env_steps", "wall_hours", "gpu_hours", "cost")
_MAX_POINTS = 2048
_MAX_HIGHS = 8192


class Progress(NamedTuple):
    """Rank 0 at the end of an episode, since the start of the run."""

    wall_ns: float  #: for which the hardware had been held
    env_steps: float
    gpu_ns: float
    cost: float
    is_priced: bool  #: all the way; a resumed run may have got its price late
    episodes: int  #: how many the mean is of
    mean: float


class LearningCurve:
    """`points` give its shape. `highs` are the points that beat all before them, where any target is first reached."""

    def __init__(self, windows: Iterable[Window] = ()) -> None:
        self.points: list[Progress] = []
        self.highs: list[Progress] = []
        self._wall_ns = 0.0
        self._env_steps = 0.0
        self._gpu_ns = 0.0
        self._cost = 0.0
        self._is_priced = True
        for window in windows:
            self.add(window)

    def add(self, window: Window) -> None:
        cost = sum(window.cost.values())
        self._is_priced &= bool(window.cost) or not window.wall_ns
        for wall_ns, env_steps, episodes, mean in window.returns:
            if not episodes:  # the returns were no numbers
                continue
            # The offsets are negative where a worker tells late of an episode that ended in an earlier window.
            share = min(wall_ns / held_ns(window), 1.0) if window.wall_ns else 1.0
            point = Progress(
                wall_ns=max(self._wall_ns + wall_ns, 0),
                env_steps=max(self._env_steps + env_steps, 0),
                gpu_ns=max(self._gpu_ns + share * window.gpu_held_ns, 0),
                cost=max(self._cost + share * cost, 0),
                is_priced=self._is_priced,
                episodes=episodes,
                mean=mean,
            )
            self.points.append(point)
            if episodes >= LEAST_EPISODES and (not self.highs or mean > self.highs[-1].mean):
                self.highs.append(point)
        if len(self.points) > _MAX_POINTS:
            self.points = spread(self.points, _MAX_POINTS // 2, lambda point: point.wall_ns)
        if len(self.highs) > _MAX_HIGHS:
            # By the logarithm, so that an early target is found as well, for its size, as a late one.
            self.highs = spread(self.highs, _MAX_HIGHS // 2, lambda point: math.log1p(point.wall_ns))
        self._wall_ns += held_ns(window)
        self._env_steps += window.env_steps
        self._gpu_ns += window.gpu_held_ns
        self._cost += cost

    def first_at(self, target: float) -> Progress | None:
        index = bisect_left(self.highs, target, key=lambda point: point.mean)
        return self.highs[index] if index < len(self.highs) else None

    def outline(self, count: int) -> list[Progress]:
        """About `count` points to draw, with the first and the highest."""
        points = sorted({*self.points, *self.highs})
        return sorted({*points[:1], *self.highs[-1:], *spread(points, count, lambda point: point.wall_ns)})


def episode_return(ranks: Sequence[Window]) -> float | None:
    """The mean of the last episodes of every rank that has any."""
    latest = [window.returns[-1] for window in ranks if window.returns]
    count = sum(point.episodes for point in latest)
    return sum(point.mean * (point.episodes / count) for point in latest) if count else None


def spent_in_all(ranks: Sequence[Window]) -> dict[str, Any]:
    """By the keys of `SPENDING`. Costs in several currencies have no sum."""
    return {
        "env_steps": sum(window.env_steps for window in ranks) or None,
        "wall_hours": held_ns(ranks[0]) / NS_PER_HOUR,
        "gpu_hours": sum(window.gpu_held_ns for window in ranks) / NS_PER_HOUR or None,
        "cost": sum(ranks[0].cost.values()) if len(ranks[0].cost) == 1 else None,
    }


def spent_at(point: Progress, ranks: Sequence[Window]) -> dict[str, Any]:
    """What the whole job had spent by then. The other ranks are taken to have kept pace with rank 0."""
    first = ranks[0]
    whole = spent_in_all(ranks)
    share = point.wall_ns / held_ns(first) if first.wall_ns else 1.0
    step_share = point.env_steps / first.env_steps if first.env_steps else share
    gpu_share = point.gpu_ns / first.gpu_held_ns if first.gpu_held_ns else share
    return {
        "env_steps": whole["env_steps"] and round(whole["env_steps"] * step_share),
        "wall_hours": point.wall_ns / NS_PER_HOUR,
        "gpu_hours": whole["gpu_hours"] and whole["gpu_hours"] * gpu_share,
        "cost": point.cost if point.is_priced and whole["cost"] is not None else None,
    }


def to_target(curve: LearningCurve, ranks: Sequence[Window], target: float) -> dict[str, Any]:
    """`reached` is `None` for a run without returns, of which it cannot be known."""
    point = curve.first_at(target)
    if point is None:
        return {"target_return": target, "reached": False if curve.points else None, **dict.fromkeys(SPENDING)}
    return {"target_return": target, "reached": True, **spent_at(point, ranks)}

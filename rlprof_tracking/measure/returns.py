"""Adds the ends of episodes to the open window, as a curve of the mean return.

The mean is of the last 100 episodes. Those that end at one step have no order, so each of them stands in it with the
mean of them all. A return that is no number holds its place among the 100, but has no part in the mean.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from rlprof_tracking.measure.clock import Clock
from rlprof_tracking.measure.counts import Counts
from rlprof_tracking.measure.open_window import OpenWindow
from rlprof_tracking.measure.probe import Probe
from rlprof_tracking.measure.step_axis import StepAxis
from rlprof_tracking.measure.timing.cpu_use import Floats, Ints
from rlprof_tracking.records.faults import Faults
from rlprof_tracking.records.returns import EPISODES_IN_MEAN, LEAST_EPISODES, MAX_WINDOW_POINTS, ReturnPoint, thin

_LARGEST = 1e50
_JOINED_BATCHES = 32
_NOT_FINITE = "some episodes' returns were NaN or infinite; they are left out of episode_return"


@dataclass
class RecentReturns:
    """What a run carries from one call of its training to the next. NaN stands for a return that was no number."""

    values: Floats = field(default_factory=lambda: np.zeros(0))
    best_mean: float = -math.inf
    come_from_script: bool = False

    def restore(self, stored: Sequence[float | None]) -> None:
        """For a run that is resumed. What this process has seen itself is more exact."""
        if not len(self.values):
            self.values = np.array([math.nan if value is None else value for value in stored])


class Episodes(NamedTuple):
    """Those that ended at one step."""

    time_ns: int
    steps: float  #: the run's count by then; NaN if only the time is known
    size: int
    numbers: int  #: how many of the returns are numbers
    total: float  #: of those


class Returns(Probe):
    """Returns that the script gives prevail over all others. While a framework gives them, envs' are left out."""

    name = "episode returns"

    def __init__(
        self, clock: Clock, counts: Counts, axis: StepAxis, recent: RecentReturns, target: float | None, faults: Faults
    ) -> None:
        self.envs_count = True
        self.has_heard_envs = False
        self._now_ns = clock.now_ns
        self._counts = counts
        self._axis = axis
        self._recent = recent
        self._target = target
        self._faults = faults
        self._batches: deque[Episodes] = deque()
        self.is_for_owner = False  #: in a member of a job, whose owner makes the curve

    def add_from_env(self, values: Sequence[float] | Floats, time_ns: int) -> None:
        if self.envs_count and not self._recent.come_from_script:
            self.has_heard_envs = True
            self._add(values, time_ns, math.nan)

    def add_from_framework(self, values: Sequence[float] | Floats) -> None:
        if not self._recent.come_from_script:
            self.envs_count = False
            self._add(values, self._now_ns(), self._counts.steps())

    def add_from_script(self, value: float) -> None:
        if not self._recent.come_from_script:
            self._recent.come_from_script = True
            self._batches.clear()
        self._add([value], self._now_ns(), self._counts.steps())

    def add_from_member(self, episodes: Episodes) -> None:
        if not self._recent.come_from_script:
            self._batches.append(episodes._replace(steps=math.nan))

    def _add(self, values: Sequence[float] | Floats, time_ns: int, steps: float) -> None:
        if isinstance(values, np.ndarray):
            array = values[np.abs(values, dtype=float) < _LARGEST]
            known = len(array)
            total = float(array.sum(dtype=float))
        else:
            numbers = [value for value in values if abs(value) < _LARGEST]
            known = len(numbers)
            total = sum(numbers)
        if len(values):
            self._batches.append(Episodes(time_ns, steps, len(values), known, total))

    def _take(self) -> list[Episodes]:
        return [self._batches.popleft() for _ in range(len(self._batches))]

    def take_for_owner(self) -> list[Episodes]:
        """The latest as they are, and the earlier ones joined, so that a report stays small."""
        batches = self._take() if self.is_for_owner else []
        earlier = batches[:-EPISODES_IN_MEAN]
        size = len(earlier) // _JOINED_BATCHES + 1
        joined = [_joined(earlier[start : start + size]) for start in range(0, len(earlier), size)]
        return [*joined, *batches[-EPISODES_IN_MEAN:]]

    def close_window(self, window: OpenWindow) -> None:
        batches = [] if self.is_for_owner else self._take()
        if not batches:
            return
        batches.sort(key=lambda batch: batch.time_ns)
        times_ns, steps, sizes, numbers, totals = _join_simultaneous(np.array(batches, dtype=float))
        if (numbers < sizes).any():
            self._faults.note(_NOT_FINITE)
        window.episodes = int(sizes.sum())

        places = np.minimum(sizes, EPISODES_IN_MEAN).astype(np.int64)
        batch_means = np.where(numbers > 0, totals / np.maximum(numbers, 1), math.nan)
        values = np.repeat(batch_means, places)
        known = np.append(self._recent.values, values)
        episodes, means = _running_means(known, len(self._recent.values) + places.cumsum())
        self._recent.values = known[-EPISODES_IN_MEAN:]
        window.last_returns = [_stored(value) for value in values[-EPISODES_IN_MEAN:].tolist()]

        counted_ago = np.maximum(self._counts.booked_steps - steps, 0)
        steps_ago = np.where(np.isnan(steps), self._axis.since(times_ns), counted_ago)
        offsets_ns = np.minimum(times_ns - window.start_ns, window.wall_ns)
        window.returns = self._points(np.array([offsets_ns, window.env_steps - steps_ago, episodes, means]))

    def _points(self, columns: Floats) -> list[ReturnPoint]:
        """Of very many episodes only an even spread and the new highs can be among those that are stored."""
        _, _, episodes, means = columns
        best_before = self._recent.best_mean
        highs = np.maximum.accumulate(np.append(best_before, np.where(episodes >= LEAST_EPISODES, means, -math.inf)))
        self._recent.best_mean = float(highs[-1])
        is_new_high = highs[1:] > highs[:-1]
        is_in_spread = np.arange(len(means))[::-1] % (len(means) // MAX_WINDOW_POINTS + 1) == 0
        rows = columns.T[is_in_spread | is_new_high].tolist()
        points = [ReturnPoint(round(offset), round(step), round(count), mean) for offset, step, count, mean in rows]
        return thin(points, MAX_WINDOW_POINTS, best_before, self._target)


def _joined(batches: Sequence[Episodes]) -> Episodes:
    _, _, sizes, numbers, totals = zip(*batches, strict=True)
    return batches[-1]._replace(size=sum(sizes), numbers=sum(numbers), total=sum(totals))


def _join_simultaneous(batches: Floats) -> tuple[Floats, ...]:
    """The columns of `Episodes`, with one row for those that were told one by one at the same step."""
    times_ns, steps, *amounts = batches.T
    is_same_count = (steps[1:] == steps[:-1]) & (steps[1:] > 0)
    firsts = np.flatnonzero(np.append(True, ~is_same_count))
    return times_ns[firsts], steps[firsts], *(np.add.reduceat(column, firsts) for column in amounts)


def _running_means(values: Floats, ends: Ints) -> tuple[Floats, Floats]:
    """Before each of `ends`: how many of the last values are numbers, and their mean.

    Once several in a row are no numbers, the run has diverged, and the earlier ones no longer speak for it.
    """
    is_number = ~np.isnan(values)

    def sums_of_last(amounts: Floats, count: int) -> Floats:
        return np.convolve(amounts, np.ones(count))[ends - 1]

    counts = sums_of_last(is_number.astype(float), EPISODES_IN_MEAN)
    counts *= sums_of_last(is_number.astype(float), LEAST_EPISODES) > 0
    sums = sums_of_last(np.where(is_number, values, 0.0), EPISODES_IN_MEAN)
    return counts, np.where(counts > 0, sums / np.maximum(counts, 1), 0.0)


def _stored(value: float) -> float | None:
    return None if math.isnan(value) else float(f"{value:.7g}")

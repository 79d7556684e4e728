"""Tells by the times of their steps whether two stores hold the same run, as a console log and W&B's folder often do.

Names and clocks cannot tell: a console log has neither the tracker's name for the run nor its start.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from rlprof_tracking.records.window import Window
from rlprof_tracking.trainer_logs.run import MAX_WINDOWS

#: So many steps in a row take the same time only in the same run. Fewer must also have the same numbers.
_TELLING_STEPS = 8
#: A console rounds each timer, or the rate from which it follows.
_ROUNDING_S = 0.002
_ROUNDING_SHARE = 0.002
_ROUNDING_SHARE_OF_SUM = 0.00005


class StepTimes:
    def __init__(self, trainer: str, windows: Iterable[Window]) -> None:
        self._trainer = trainer
        self._steps = 0
        self._seconds: list[float] = []  # of each window, as far as the trainer has timed it
        self._numbers: list[int] = []  # the trainer's own, which need not be the same in two kinds of store
        for window in windows:
            if window.updates:
                self._steps += window.updates
                self._numbers.append(window.step)
                self._seconds.append((window.wall_ns - window.phase_ns.get("other", 0)) / 1e9)

    def is_of_same_run(self, other: StepTimes) -> bool:
        """One may have only a part of it, since a job that is restarted begins a new console log."""
        if self._trainer != other._trainer:
            return False
        if self._steps == other._steps >= MAX_WINDOWS:  # their steps may have been joined into different windows
            return math.isclose(sum(self._seconds), sum(other._seconds), rel_tol=_ROUNDING_SHARE_OF_SUM)
        shorter, longer = sorted((self, other), key=lambda times: len(times._seconds))
        part = shorter._seconds[:_TELLING_STEPS]
        starts = _places_of(part, longer._seconds)
        if len(part) == _TELLING_STEPS:
            return bool(starts)
        return bool(part) and any(longer._numbers[start] == shorter._numbers[0] for start in starts)


def _places_of(part: Sequence[float], seconds: Sequence[float]) -> list[int]:
    starts = range(len(seconds) - len(part) + 1)
    return [start for start in starts if all(map(_is_alike, part, seconds[start : start + len(part)]))]


def _is_alike(one_s: float, other_s: float) -> bool:
    return math.isclose(one_s, other_s, rel_tol=_ROUNDING_SHARE, abs_tol=_ROUNDING_S)

"""Finds the intervals that took far longer than those like them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rlprof_tracking.measure.timing.cpu_use import Ints
from rlprof_tracking.measure.timing.phase_log import Intervals

_LEAST_NS = 100_000_000
_TIMES_USUAL = 5
#: What is usual is known after so many, and it is that of about so many of the latest.
_LEAST_KNOWN = 5
_MEMORY = 200
_LEAST_UNFINISHED_NS = 1_000_000_000
#: With nothing to compare it with, an interval that has not ended is a stall after this long.
_LEAST_UNKNOWN_NS = 30_000_000_000
#: These rightly differ from one time to the next.
_IRREGULAR = ("eval", "warmup", "gpu_trace")


class LongWait(NamedTuple):
    start_ns: int
    end_ns: int
    length_ns: int
    phase: str


class _Usual(NamedTuple):
    waits: float
    log_sum: float  #: of the lengths

    @property
    def length_ns(self) -> float:
        return float(2 ** (self.log_sum / self.waits))


class _Unfinished(NamedTuple):
    """The last interval of a lap."""

    phase: int = -1
    phase_before: int = 0
    start_ns: int = 0
    length_ns: int = 0


class StallFinder:
    """Intervals are alike if they have one phase, and the same phases before and after them."""

    def __init__(self) -> None:
        self._usual: dict[tuple[int, ...], _Usual] = {}
        self._unfinished = _Unfinished()

    def find(self, intervals: Intervals) -> Iterator[LongWait]:
        """One that goes on is found again in the next lap, with the same start."""
        phases = intervals.phases
        before = np.append(0, phases[:-1])
        edges_ns = intervals.edges_ns.copy()
        lengths_ns = intervals.lengths_ns.copy()
        if phases[0] == self._unfinished.phase:
            before[0] = self._unfinished.phase_before
            edges_ns[0] = self._unfinished.start_ns
            lengths_ns[0] += self._unfinished.length_ns
        self._unfinished = _Unfinished(int(phases[-1]), int(before[-1]), int(edges_ns[-2]), int(lengths_ns[-1]))
        self._learn(before[:-1], phases[:-1], phases[1:], lengths_ns[:-1], len(intervals.names))
        for index in np.flatnonzero(lengths_ns >= _LEAST_NS).tolist():
            name = intervals.names[phases[index]]
            kind = (int(before[index]), *phases[index : index + 2].tolist())
            if self._is_stall(kind, int(lengths_ns[index]), name):
                yield LongWait(int(edges_ns[index]), int(edges_ns[index + 1]), int(lengths_ns[index]), name)

    def _learn(self, before: Ints, phases: Ints, after: Ints, lengths_ns: Ints, size: int) -> None:
        numbers = (before * size + phases) * size + after
        counts = np.bincount(numbers)
        log_sums = np.bincount(numbers, np.log2(lengths_ns + 1.0))
        for number in np.flatnonzero(counts).tolist():
            kind = (number // size**2, number // size % size, number % size)
            count, log_sum = self._usual.get(kind, _Usual(0.0, 0.0))
            kept = min(1.0, _MEMORY / max(count, 1))
            self._usual[kind] = _Usual(kept * count + counts[number], kept * log_sum + log_sums[number])

    def _is_stall(self, kind: tuple[int, ...], length_ns: int, phase: str) -> bool:
        """For an interval that has not ended, `kind` lacks the phase after it."""
        known = [usual for other, usual in self._usual.items() if other[: len(kind)] == kind]
        is_far_longer = length_ns >= _TIMES_USUAL * max((usual.length_ns for usual in known), default=0.0)
        if len(kind) == 3:
            return is_far_longer and known[0].waits > _LEAST_KNOWN and phase not in _IRREGULAR
        if not self._usual:  # no timer has ever fired, so the whole run is one interval
            return False
        return is_far_longer and length_ns >= (_LEAST_UNFINISHED_NS if known else _LEAST_UNKNOWN_NS)

"""A lap: what a stopwatch has measured since the last one, as plain data."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from rlprof_tracking.measure.timing.cpu_use import Ints
from rlprof_tracking.measure.timing.phase_log import Intervals
from rlprof_tracking.measure.timing.spans import Place


class Gain(NamedTuple):
    """What one section's totals have gained."""

    place: Place
    outer: Place  #: from where it is entered
    wall_ns: int
    entries: int = 0
    calls: int = 0  #: of its phase
    updates: int = 0


class LongInterval(NamedTuple):
    """A long time without any switch of the stopwatch."""

    place: Place
    start_s: float
    end_s: float


class Suspension(NamedTuple):
    """A time in which the process was stopped."""

    start_ns: int
    end_ns: int


@dataclass(frozen=True)
class Lap:
    start_ns: int
    end_ns: int
    gains: Sequence[Gain]  #: they add up to the lap's length, less the suspensions
    own_work_ns: int  #: the time of the stopwatch's tasks, which is among the gains as `other`
    intervals: Intervals
    long_intervals: Sequence[LongInterval]
    suspensions: Sequence[Suspension] = ()

    @property
    def timer_calls(self) -> int:
        return sum(gain.entries for gain in self.gains)

    @property
    def suspended_ns(self) -> int:
        return sum(end_ns - start_ns for start_ns, end_ns in self.suspensions)

    def without(self, suspensions: Iterable[Suspension]) -> Lap:
        """The lap less the times in which the process was stopped.

        A suspension's start is known only roughly. The thread cannot have switched during it, which narrows it down.
        """
        found = []
        corrections = []
        for suspension in suspensions:
            for place, start_s, end_s in self.long_intervals:
                start_ns = max(round(start_s * 1e9), suspension.start_ns, self.start_ns)
                end_ns = min(round(end_s * 1e9), suspension.end_ns)
                if end_ns > start_ns:
                    found.append(Suspension(start_ns, end_ns))
                    corrections.append(Gain(place, place, start_ns - end_ns))
        if not found:
            return self
        edges_ns = self.intervals.edges_ns
        intervals = replace(self.intervals, lengths_ns=lengths_without(found, edges_ns[:-1], edges_ns[1:]))
        return replace(self, gains=[*self.gains, *corrections], intervals=intervals, suspensions=found)

    def wall_by_place(self, timer_cost_ns: float) -> dict[Place, float]:
        """The time of each place, with the cost of the timers moved to `other`.

        Half of a timer runs inside its section, and half in the section from which that is entered.
        """
        wall_ns: defaultdict[Place, float] = defaultdict(float)
        cost_ns: defaultdict[Place, float] = defaultdict(float)
        for gain in self.gains:
            wall_ns[gain.place] += gain.wall_ns
            cost_ns[gain.place] += gain.entries * timer_cost_ns / 2
            cost_ns[gain.outer] += gain.entries * timer_cost_ns / 2
        for place in list(wall_ns):
            moved_ns = min(cost_ns[place], max(wall_ns[place], 0))
            wall_ns[place] -= moved_ns
            wall_ns[Place()] += moved_ns
        return wall_ns


def lengths_without(suspensions: Iterable[Suspension], starts_ns: Ints, ends_ns: Ints) -> Ints:
    """How long the process was running from each start to its end."""
    lengths_ns = ends_ns - starts_ns
    for suspension in suspensions:
        overlap_ns = np.minimum(ends_ns, suspension.end_ns) - np.maximum(starts_ns, suspension.start_ns)
        lengths_ns = lengths_ns - overlap_ns.clip(0)
    return lengths_ns

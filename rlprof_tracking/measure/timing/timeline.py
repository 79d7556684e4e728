"""Picks stretches of intervals for the run's timeline, spread over its whole length."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from rlprof_tracking.measure.open_window import OpenWindow
from rlprof_tracking.measure.probe import Probe
from rlprof_tracking.measure.timing.cpu_use import Floats, Ints
from rlprof_tracking.measure.timing.laps import Lap
from rlprof_tracking.measure.timing.phase_log import Intervals
from rlprof_tracking.records.timeline import MAX_STRETCH_INTERVALS, MAX_STRETCHES, Interval, Timeline

#: While a run has fewer stretches than the first figure, a lap gives as many as the second.
_FEW_STRETCHES = 8
_EARLY_STRETCHES_IN_LAP = 4


class TimelineSample(Probe):
    """`cores` says over how many cores an interval's utilisation is taken, or that it is not known."""

    name = "the timeline"

    def __init__(self, cores: Callable[[], float | None]) -> None:
        self._cores = cores
        self._timeline = Timeline()
        self._age_ns = 0  # of the run, at the start of the next lap
        self._due_ns = 0

    def continue_run(self, timeline: Timeline, elapsed_ns: int) -> None:
        """Add to `timeline`, of a run that had lasted `elapsed_ns` before this start."""
        if not elapsed_ns:
            for stretch in self._timeline.stretches:  # taken before the run was opened
                timeline.add(stretch)
        elif timeline.stretches:  # a run of many short calls must not pay for a sample in each
            self._due_ns = round(timeline.stretches[-1][0].start_ms * 1e6) + elapsed_ns // MAX_STRETCHES
        self._timeline = timeline
        self._age_ns += elapsed_ns

    def forget_past(self) -> None:
        self._timeline = Timeline()
        self._age_ns = 0
        self._due_ns = 0

    def add_lap(self, window: OpenWindow, lap: Lap) -> None:
        began_ns = self._age_ns
        self._age_ns += lap.end_ns - lap.start_ns - lap.suspended_ns
        if self._age_ns < self._due_ns:
            return
        self._due_ns = self._age_ns + self._age_ns // MAX_STRETCHES
        edges_ms = (began_ns + np.append(0, lap.intervals.lengths_ns.cumsum())) / 1e6
        count = _EARLY_STRETCHES_IN_LAP if len(self._timeline.stretches) < _FEW_STRETCHES else 1
        for rows in np.array_split(np.flatnonzero(lap.intervals.lengths_ns), count):
            if stretch := self._stretch(lap.intervals, rows[:MAX_STRETCH_INTERVALS], edges_ms.round(4)):
                self._timeline.add(stretch)

    def _stretch(self, intervals: Intervals, rows: Ints, edges_ms: Floats) -> list[Interval]:
        cores = self._cores()
        stretch = []
        for row in rows.tolist():
            util_pct = None
            if cores:
                util_pct = min(100 * float(intervals.cpu_ns[row]) / (int(intervals.lengths_ns[row]) * cores), 100.0)
            phase = intervals.names[intervals.phases[row]]
            stretch.append(Interval(float(edges_ms[row]), float(edges_ms[row + 1]), phase, util_pct))
        return stretch

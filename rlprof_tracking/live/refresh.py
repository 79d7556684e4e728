"""Keeps the report current in the run folder and in the trackers while a run goes on, at a bounded cost."""

from __future__ import annotations

import math
from time import thread_time_ns

from rlprof_tracking.live.sinks.base import Sink
from rlprof_tracking.live.sinks.folder import FolderSink
from rlprof_tracking.live.sinks.trackers import TrackerSink
from rlprof_tracking.records.faults import Faults
from rlprof_tracking.records.update import Update
from rlprof_tracking.records.window import Window

#: From the start, and again from warm-up's end, to the next refresh. A window of 10 s may measure a little less.
FIRST_S = 9.5
#: Between two refreshes; more if they would take more than `_CPU_BUDGET` of a core.
GAP_S = 30.0
_CPU_BUDGET = 0.001
#: How long a refresh waits for a window to close by itself.
_WINDOW_WAIT_S = 30.0


class Refresher(Sink):
    """Goes by the run's own time, so a pause between two calls of the training makes nothing due."""

    name = "write the report"

    def __init__(self, folder: FolderSink, trackers: TrackerSink, faults: Faults) -> None:
        self._folder = folder
        self._trackers = trackers
        self._faults = faults
        self._elapsed_s = 0.0
        self._last_s = math.inf  # when the last refresh was
        self._urgent_at_s = math.inf  # when one is due whatever it costs
        self._is_steady = False
        self._own_ns = 0  # the CPU time of the last refresh, without the trackers' part
        self._earlier_cost_ns = 0  # that of the one before, with it

    def open(self) -> None:
        self._elapsed_s = self._folder.run.history.totals()[0].wall_ns / 1e9
        # A run that is taken up again has a report which says that it has ended.
        self._urgent_at_s = 0.0 if self._elapsed_s else FIRST_S

    def take(self, window: Window, update: Update | None) -> None:
        if not window.rank:
            self._elapsed_s += window.wall_ns / 1e9

    def _cost_ns(self) -> int:
        return self._own_ns + sum(sender.snapshot_ns for sender in self._trackers.senders)

    def _due_s(self) -> float:
        # The lesser of the last two costs, since the first refresh pays for imports.
        cost_s = min(self._cost_ns(), self._earlier_cost_ns) / 1e9
        return min(self._urgent_at_s, self._last_s + max(GAP_S, cost_s / _CPU_BUDGET))

    def refresh_if_due(self, warming_up: bool) -> None:
        if self._elapsed_s >= self._due_s():
            self.refresh(urgent=self._elapsed_s >= self._urgent_at_s)
        if not warming_up and not self._is_steady:
            self._is_steady = True
            self._urgent_at_s = self._elapsed_s + FIRST_S

    def is_overdue(self, open_ns: int) -> bool:
        return open_ns / 1e9 >= _WINDOW_WAIT_S and self._elapsed_s + open_ns / 1e9 >= self._due_s()

    def refresh(self, urgent: bool) -> None:
        run = self._folder.run
        began_ns = thread_time_ns()
        self._last_s = self._elapsed_s
        self._earlier_cost_ns = self._cost_ns()
        if urgent:
            self._urgent_at_s = math.inf
        with self._faults.guard(self.name):
            summary = run.summary()
            files = run.live_files(summary)
            self._folder.save(files)
            if self._trackers.senders:
                self._trackers.show(run.snapshot(summary, files, urgent))
        self._own_ns = thread_time_ns() - began_ns

"""Gathers what a stopwatch and the probes measure into windows."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable

from rlprof_tracking.measure.clock import Clock
from rlprof_tracking.measure.open_window import OpenWindow
from rlprof_tracking.measure.probe import Probe
from rlprof_tracking.measure.suspensions import SuspensionWatch
from rlprof_tracking.measure.timing.stopwatch import Section, Stopwatch
from rlprof_tracking.measure.timing.timers import timer_cost_ns
from rlprof_tracking.records.faults import Faults
from rlprof_tracking.records.window import Window


class Meter:
    """Closed windows wait in `closed`, without their place in the run, which its owner adds.

    Any thread may close a window.
    """

    def __init__(self, stopwatch: Stopwatch, clock: Clock, suspensions: SuspensionWatch, faults: Faults) -> None:
        self.closed: deque[Window] = deque()
        self.warming_up = True
        self.warmup_needs_update = True  #: otherwise it ends with the first span
        self.on_warm: list[Callable[[], object]] = []  #: called on the timed thread as warm-up ends
        #: Adds what other members of the job have done to a window that has just closed.
        self.complete: Callable[[Window], Window] = lambda window: window
        self._stopwatch = stopwatch
        self._clock = clock
        self._faults = faults
        self._probes: list[Probe] = []
        self._dropped: list[Probe] = []
        self._lock = threading.RLock()
        self._window = OpenWindow(0, 0)
        self._suspensions = suspensions
        self._timer_cost_ns = timer_cost_ns(clock)
        self._last_work_of_warmup_began = False
        stopwatch.tasks += [self._end_warmup, self._take_lap_if_needed]

    def add_probes(self, *probes: Probe) -> None:
        """Before the start."""
        self._probes += probes

    def _tell_probes(self, method: str, *arguments: object) -> None:
        for probe in list(self._probes):
            with self._faults.guard(f"measure {probe.name}", ours=probe.ours, note=True):
                getattr(probe, method)(*arguments)
                continue
            self._probes.remove(probe)
            self._dropped.append(probe)

    def start(self) -> None:
        self._tell_probes("start")
        self._stopwatch.start()
        start_ns = round(self._stopwatch.since_s * 1e9)
        self._window = OpenWindow(start_ns, start_ns)

    @property
    def open_ns(self) -> int:
        """How long the window has been open."""
        return self._clock.now_ns() - self._window.start_ns

    def add_overhead(self, cost_ns: float) -> None:
        with self._lock:
            self._window.overhead_ns += cost_ns

    def poll(self) -> None:
        with self._lock:
            self._tell_probes("poll", self._window, self._clock.now_ns())

    def close_window(self, partial: bool = False, is_last: bool = False, slept_ns: int = 0) -> None:
        """
        Args:
            partial: It closes before it is due.
            slept_ns: How long the machine has slept, which the clock does not count.
        """
        with self._lock:
            self.poll()
            self.take_lap()
            window = self._window
            if partial and window.end_ns == window.start_ns and not slept_ns:
                return
            self._window = OpenWindow(window.end_ns, window.end_ns)
            if is_last:
                self._tell_probes("finish")
            self._tell_probes("close_window", window)
            window.start_ns -= slept_ns
            window.suspended_ns += slept_ns
            closed = window.close(self.warming_up, partial)
            with self._faults.guard("add the job's other members", note=True):
                closed = self.complete(closed)
            self.closed.append(closed)

    def forget_past(self) -> None:
        """Throw away all that has been measured."""
        with self._lock:
            self.close_window()
            self.closed.clear()
            self._tell_probes("forget_past")

    def stop(self) -> None:
        self._probes += self._dropped
        self._tell_probes("close")

    def take_lap(self) -> None:
        """Add what the timers have measured to the open window."""
        with self._lock:
            lap = self._stopwatch.lap().without(self._suspensions.look())
            self._window.add_lap(lap, self._timer_cost_ns)
            self._tell_probes("add_lap", self._window, lap)

    def _take_lap_if_needed(self, entering: Section) -> bool:
        """Another thread could not keep up with a loop that never lets go of the GIL, so the loop's own does this."""
        if self._stopwatch.needs_lap and self._lock.acquire(timeout=0.05):
            try:
                with self._faults.guard("take a measurement"):
                    self.take_lap()
            finally:
                self._lock.release()
        return False

    def _end_warmup(self, entering: Section) -> bool:
        """It ends with the first span that follows the first update."""
        if not self.warming_up or (self.warmup_needs_update and not self._stopwatch.has_updated):
            return False
        if not self._last_work_of_warmup_began or entering.outer.phase in ("update", "warmup"):
            self._last_work_of_warmup_began = True
            return True
        with self._faults.guard("take a measurement"):
            for act in self.on_warm:
                act()
            self.end_warmup()
        return False

    def end_warmup(self) -> None:
        with self._lock:
            if self.warming_up:
                self.close_window(partial=True)
                self.warming_up = False

"""The transport of side threads. They share the timers of their process, and each has a stopwatch of its own."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from dataclasses import replace

from rlprof_tracking.job.member import Hardware, Member, News, Report, RoleSoFar, Transport
from rlprof_tracking.measure.clock import Clock
from rlprof_tracking.measure.meter import Meter
from rlprof_tracking.measure.thread_times import ThreadClock, own_cpu_clock
from rlprof_tracking.measure.timing.stopwatch import Stopwatch
from rlprof_tracking.measure.timing.timers import Timers

#: Makes a side thread's meter, with the probes that it gets beyond its timers.
MakeMeter = Callable[[Stopwatch], Meter]


class _SideThread:
    """Made on that thread. A later thread that gets the same id goes on with it, so short threads cost little."""

    def __init__(self, name: str, clock: Clock, make_meter: MakeMeter) -> None:
        self.name = name
        self.role = RoleSoFar()
        self.knows_cpu = ThreadClock.exists()
        self.stopwatch = Stopwatch(replace(clock, cpu_ns=own_cpu_clock()) if clock.is_real else clock)
        self.meter = make_meter(self.stopwatch)
        self.meter.warming_up = False
        self.meter.start()


class Threads(Transport):
    is_local = True

    def __init__(self, timers: Timers, clock: Clock, hardware: Callable[[], Hardware], make_meter: MakeMeter) -> None:
        self.has_had_any = False
        self._timers = timers
        self._clock = clock
        self._hardware = hardware
        self._make_meter = make_meter
        self._threads: dict[int, _SideThread] = {}
        self._leaving: list[_SideThread] = []
        self._count = 0
        self._is_closed = False
        self._lock = threading.RLock()

    def adopt(self) -> Stopwatch | None:
        """Make the calling thread a member."""
        with self._lock:
            if self._is_closed:
                return None
            self._count += 1
            thread = _SideThread(f"thread {self._count}", self._clock, self._make_meter)
            self._threads[thread.stopwatch.thread] = thread
            self._timers.stopwatches[thread.stopwatch.thread] = thread.stopwatch
            self.has_had_any = True
            return thread.stopwatch

    @property
    def has_updated(self) -> bool:
        return any(thread.stopwatch.has_updated for thread in list(self._threads.values()))

    def let_go(self, thread_id: int) -> None:
        """Of one that has ended, or that begins a run of its own."""
        with self._lock:
            if (thread := self._threads.pop(thread_id, None)) is not None:
                self._timers.stopwatches.pop(thread_id, None)
                thread.meter.close_window(is_last=True)
                thread.meter.stop()
                self._leaving.append(thread)

    def close_windows(self) -> None:
        """With the owner's."""
        with self._lock:
            alive = sys._current_frames().keys() if self._threads else ()
            for thread_id, thread in list(self._threads.items()):
                if thread_id in alive:
                    thread.meter.close_window()
                else:
                    self.let_go(thread_id)

    def fetch(self, is_last: bool) -> News:
        with self._lock:
            for thread_id in list(self._threads) if is_last else ():
                self.let_go(thread_id)
            self._is_closed |= is_last
            threads = [*self._threads.values(), *self._leaving]
            self._leaving = []
            return dict(map(self._report, threads))

    def _report(self, thread: _SideThread) -> tuple[Member, Report | None]:
        closed = thread.meter.closed
        windows = tuple(closed.popleft() for _ in range(len(closed)))
        if not thread.knows_cpu:
            windows = tuple(replace(window, phase_cpu_ns={}) for window in windows)
        member = Member(thread.role.after(windows), thread.name)
        if not windows:
            return member, None
        return member, Report(windows, self._hardware(), {}, [], is_thread=True, unix_ns=self._clock.unix_ns())

    def close(self) -> None:
        self.fetch(is_last=True)

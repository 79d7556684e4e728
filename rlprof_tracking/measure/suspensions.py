"""Notices that the process was stopped: by Ctrl-Z, by a scheduler, or because the machine slept.

A thread that wakes several times a second finds that it has overslept. Waiting for the GIL or for a core looks the
same on the clock, so those are ruled out.
"""

from __future__ import annotations

import sys
import time
from typing import NamedTuple

from rlprof_tracking.measure.thread_times import ThreadClock
from rlprof_tracking.measure.timing.laps import Suspension

#: The watching thread must look at least this often. A suspension's length is known as well as that, or better.
LOOK_EVERY_S = 0.25
_LEAST_NS = 750_000_000


class _Clocks(NamedTuple):
    now_ns: int
    process_cpu_ns: int
    ready_ns: int  #: of this thread, without a core
    wake_ups: int  #: of this thread
    slept_ns: int  #: the machine


class SuspensionWatch:
    """Made and asked by one thread."""

    def __init__(self) -> None:
        self._clock = ThreadClock() if ThreadClock.exists() else None
        self._before = self._read()

    def _read(self) -> _Clocks:
        now_ns = time.perf_counter_ns()
        ready_ns = self._clock.read().ready if self._clock else 0
        return _Clocks(now_ns, time.process_time_ns(), ready_ns, _wake_ups(), _slept_ns())

    def look(self) -> tuple[Suspension | None, int]:
        """Since the last look: when the process was stopped, if it was, and how long the machine has slept."""
        before = self._before
        now = self._before = self._read()
        slept_ns = now.slept_ns - before.slept_ns
        slept_ns = slept_ns if slept_ns >= _LEAST_NS else 0
        gap_ns = now.now_ns - before.now_ns
        unexplained_ns = gap_ns - (now.ready_ns - before.ready_ns)
        if sys.platform != "linux":  # where a thread's wake-ups are not known
            unexplained_ns -= now.process_cpu_ns - before.process_cpu_ns
        # A thread that waits for the GIL wakes at every switch interval to ask for it.
        unexplained_ns -= round((now.wake_ups - before.wake_ups) * sys.getswitchinterval() * 1e9)
        was_stopped = unexplained_ns >= max(_LEAST_NS, gap_ns / 2)
        return Suspension(before.now_ns, now.now_ns) if was_stopped else None, slept_ns


def _wake_ups() -> int:
    if sys.platform != "linux":
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw


def _slept_ns() -> int:
    """Only on Linux does the clock stand still while the machine sleeps."""
    if sys.platform != "linux":
        return 0
    return time.clock_gettime_ns(time.CLOCK_BOOTTIME) - time.monotonic_ns()

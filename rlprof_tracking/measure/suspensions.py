"""Notices that the process was stopped: by Ctrl-Z, by a scheduler, or because the machine slept.

The monitor looks several times a second, so a stop shows as a long gap between two looks. But so does a wait for the
GIL or for a core. A thread that only sleeps tells them apart: the kernel has to wake it in order to stop it.
"""

from __future__ import annotations

import contextlib
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

from rlprof_tracking.measure.thread_times import own_cpu_clock
from rlprof_tracking.measure.timing.laps import Suspension

#: The monitor must look at least this often. A suspension's length is known as well as that, or better.
LOOK_EVERY_S = 0.25
_LEAST_NS = 750_000_000
_FALLING_ASLEEP_S = 0.001


class _Clocks(NamedTuple):
    now_ns: int
    process_cpu_ns: int
    loop_cpu_ns: int  #: of the training thread
    sleeper_cpu_ns: int  #: 0 where the system does not count so finely


def _was_stopped(before: _Clocks, now: _Clocks) -> bool:
    gap_ns = now.now_ns - before.now_ns
    if not now.sleeper_cpu_ns:
        idle_ns = gap_ns - (now.process_cpu_ns - before.process_cpu_ns)
        return idle_ns >= max(_LEAST_NS, gap_ns / 2)
    # A debugger or py-spy stops the process too, but only for moments.
    idle_ns = gap_ns - (now.loop_cpu_ns - before.loop_cpu_ns)
    return now.sleeper_cpu_ns > before.sleeper_cpu_ns and idle_ns >= _LEAST_NS


class SuspensionWatch:
    """Made on the training thread. Any thread may look, and each does so before it books its time."""

    def __init__(self) -> None:
        self._loop_cpu_ns = own_cpu_clock()
        self._sleeper_cpu_ns: Callable[[], int] = lambda: 0
        self._before: _Clocks | None = None
        self._found: deque[Suspension] = deque(maxlen=16)
        self._machine_slept_ns = _machine_slept_ns()
        self._lock = threading.RLock()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        is_ready = threading.Event()
        is_over = threading.Event()
        sleeper = threading.Thread(target=self._sleep, args=(is_ready, is_over), name="rlprof-sleeper", daemon=True)
        with contextlib.suppress(RuntimeError):  # the process may have no more threads
            sleeper.start()
            is_ready.wait()
            time.sleep(_FALLING_ASLEEP_S)
        self._before = self._read()
        try:
            yield
        finally:
            with self._lock:
                self._before = None
            is_over.set()
            if sleeper.is_alive():
                sleeper.join()

    def _sleep(self, is_ready: threading.Event, is_over: threading.Event) -> None:
        if sys.platform != "win32":
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        self._sleeper_cpu_ns = own_cpu_clock()
        is_ready.set()
        is_over.wait()

    def _read(self) -> _Clocks:
        return _Clocks(time.perf_counter_ns(), time.process_time_ns(), self._loop_cpu_ns(), self._sleeper_cpu_ns())

    def look(self) -> list[Suspension]:
        """The latest few, up to now. Each is the whole gap between the two looks that lay around it."""
        with self._lock:
            if (before := self._before) is not None:
                now = self._before = self._read()
                if _was_stopped(before, now):
                    self._found.append(Suspension(before.now_ns, now.now_ns))
            return list(self._found)

    def take_slept_ns(self) -> int:
        """How long the machine has slept since the last call."""
        before_ns = self._machine_slept_ns
        self._machine_slept_ns = _machine_slept_ns()
        slept_ns = self._machine_slept_ns - before_ns
        return slept_ns if slept_ns >= _LEAST_NS else 0


def _machine_slept_ns() -> int:
    """Only on Linux does the clock stand still while the machine sleeps."""
    if sys.platform != "linux":
        return 0
    return time.clock_gettime_ns(time.CLOCK_BOOTTIME) - time.monotonic_ns()

"""Whether the training thread was running, ready without a core, or blocked. Linux only."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import threading
import time
from collections.abc import Callable, Container
from pathlib import Path
from typing import NamedTuple

import psutil

from rlprof_tracking.measure import host
from rlprof_tracking.measure.open_window import OpenWindow
from rlprof_tracking.measure.probe import Probe
from rlprof_tracking.records.interruptions import ignoring

#: A thread is busy if it has used this much CPU time, and this share of what the busiest thread of its process has.
_BUSY_S = 0.05
_BUSY_SHARE = 0.2
#: Busy threads are counted in windows in which the training thread waits for a core this much of the time.
_CONTENDED_SHARE = 0.1
#: The GIL lies in the interpreter's static state, which is at most this large. A program's locks lie on the heap.
_INTERPRETER_BYTES = 500_000


class Spent(NamedTuple):
    """In ns."""

    running: int
    ready: int
    blocked: int

    def since(self, earlier: Spent) -> Spent:
        return Spent(*(max(late - early, 0) for early, late in zip(earlier, self, strict=True)))


class ThreadClock:
    """Of the thread that makes it. Any thread may read it."""

    def __init__(self) -> None:
        self._folder = f"/proc/self/task/{threading.get_native_id()}"
        self.cpu_clock = time.pthread_getcpuclockid(threading.get_ident())

    @staticmethod
    @functools.cache
    def exists() -> bool:
        return hasattr(time, "pthread_getcpuclockid") and Path("/proc/thread-self/stat").exists()

    def knows_ready(self) -> bool:
        return os.path.exists(f"{self._folder}/schedstat")

    def _file(self, name: str) -> bytes:
        with open(f"{self._folder}/{name}", "rb", buffering=0) as file:
            return file.read(1024)

    def read(self) -> Spent:
        """Raises `OSError` once the thread has ended."""
        ready = 0
        with contextlib.suppress(FileNotFoundError):
            ready = int(self._file("schedstat").split()[1])
        running = time.clock_gettime_ns(self.cpu_clock)
        return Spent(running, ready, time.perf_counter_ns() - running - ready)

    def read_if_alive(self) -> Spent | None:
        with ignoring(OSError):
            return self.read()
        return None

    def is_blocked(self) -> bool:
        """Reading lets go of the GIL, so a thread that waited only for the caller is ready again by then."""
        state = self._file("stat").rpartition(b") ")[2][:1]
        return state in b"SD"

    def waits_for_gil(self) -> bool:
        """Of a blocked thread: whether the lock that it waits on is the interpreter's own."""
        try:
            _, address, *_ = self._file("syscall").split()
        except (PermissionError, FileNotFoundError, ValueError):  # not every kernel says
            return False
        return 0 <= int(address, 16) - _interpreter_address() < _INTERPRETER_BYTES


def own_cpu_clock() -> Callable[[], int]:
    """That of the calling thread, which any thread may read. It stands still once the thread has ended."""
    if not ThreadClock.exists():
        return lambda: 0
    clock_id = ThreadClock().cpu_clock
    latest_ns = 0

    def read() -> int:
        nonlocal latest_ns
        with ignoring(OSError):
            latest_ns = time.clock_gettime_ns(clock_id)
        return latest_ns

    return read


@functools.cache
def _interpreter_address() -> int:
    return ctypes.addressof(ctypes.c_char.in_dll(ctypes.pythonapi, "_PyRuntime"))


class BusyThreads:
    """Counts the threads of a process that have been busy, as those of a BLAS or OpenMP pool are."""

    def __init__(self, process: psutil.Process) -> None:
        self._process = process
        self._used_s: dict[int, float] = {}

    def count(self, ours: Container[int | None] = ()) -> int:
        """Since the last call. `ours` are the system's ids of threads to leave out."""
        before = self._used_s
        with contextlib.suppress(psutil.Error):
            self._used_s = {thread.id: thread.user_time + thread.system_time for thread in self._process.threads()}
        used_s = [total - before.get(thread, 0.0) for thread, total in self._used_s.items() if thread not in ours]
        least_s = max(_BUSY_S, _BUSY_SHARE * max(used_s, default=0))
        return sum(used >= least_s for used in used_s)


class ThreadTimes(Probe):
    """Also how much of the usable cores no process at all was using, and how many threads competed for them."""

    name = "the training thread's waits"

    def __init__(self) -> None:
        self._clock = ThreadClock()
        self._cores = host.allowed_cores()
        self._busy_threads = BusyThreads(psutil.Process())

    def _read_free_s(self) -> float:
        cores = psutil.cpu_times(percpu=True)
        return float(sum(cores[core].idle + cores[core].iowait for core in self._cores if core < len(cores)))

    def start(self) -> None:
        self._spent = self._clock.read()
        self._free_s = self._read_free_s()

    def close_window(self, window: OpenWindow) -> None:
        if (total := self._clock.read_if_alive()) is None:  # the thread has ended without ending the run
            return
        spent = total.since(self._spent)
        self._spent = total
        if not self._clock.knows_ready():
            return
        window.thread_ns.update(spent._replace(blocked=spent.blocked - window.suspended_ns)._asdict())
        free_s = self._read_free_s()
        running_share = window.wall_ns / max(window.wall_ns + window.suspended_ns, 1)
        window.thread_ns["free_cores"] = (free_s - self._free_s) * 1e9 * running_share
        self._free_s = free_s
        if spent.ready > _CONTENDED_SHARE * window.wall_ns:
            window.peak("busy_threads", self._busy_threads.count())

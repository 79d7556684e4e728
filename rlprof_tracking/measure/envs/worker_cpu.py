"""The CPU time of a pool's workers, which counts for the env's phases."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable

import psutil

from rlprof_tracking.measure.open_window import OpenWindow
from rlprof_tracking.measure.thread_times import BusyThreads
from rlprof_tracking.measure.timing.spans import ENV_PHASES


class WorkerCpu:
    def __init__(self, pids: Iterable[int]) -> None:
        self.processes: list[psutil.Process] = []
        self.our_thread: int | None = None  #: in the first worker; beside an env that mostly waits it would look busy
        for pid in pids:
            with contextlib.suppress(psutil.Error):
                self.processes.append(psutil.Process(pid))
        self._used_s: dict[int, float] = {}
        self._booked_s = self._read_s()
        self._first_worker = BusyThreads(self.processes[0]) if self.processes else None
        self._count_busy_threads()
        self._busy_at_release = 0

    def _read_s(self) -> float:
        for process in self.processes:
            with contextlib.suppress(psutil.Error):  # a worker that has ended keeps its last reading
                times = process.cpu_times()
                self._used_s[process.pid] = times.user + times.system
        return sum(self._used_s.values())

    def _count_busy_threads(self) -> int:
        return self._first_worker.count(ours=[self.our_thread]) if self._first_worker else 0

    def book(self, window: OpenWindow) -> None:
        phases = [phase for phase in ENV_PHASES if window.phase_ns.get(phase)] or ["eval"]
        all_phases_ns = sum(window.phase_ns.get(phase, 0) for phase in phases)
        if not all_phases_ns:
            return
        used_s = self._read_s()
        for phase in phases:
            window.phase_cpu_ns[phase] += (used_s - self._booked_s) * 1e9 * window.phase_ns[phase] / all_phases_ns
        self._booked_s = used_s
        if (busy := self._count_busy_threads() or self._busy_at_release) > 1:
            window.peak("worker_threads", busy)

    def release(self) -> None:
        """Take the last readings, since the workers are about to end."""
        if self.processes:
            self._read_s()
            self._busy_at_release = self._count_busy_threads()
            self.processes = []
            self._first_worker = None

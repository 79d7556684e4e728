"""The memory of the process and of those below it."""

from __future__ import annotations

import contextlib
import re
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import psutil

from rlprof_tracking.measure.open_window import OpenWindow
from rlprof_tracking.measure.probe import Probe

_SHARING_COST_SHARE = 0.002
_COMPARING_GAP_NS = 700_000_000
_LEAST_RISE_BYTES = 1_000_000


class Memory(Probe):
    name = "memory"
    ours = False

    def __init__(self, others: Callable[[], Iterable[psutil.Process]], sharing: Sharing) -> None:
        self._others = others
        self._sharing = sharing
        self._process = psutil.Process()
        self._peak_bytes = 0
        self._compared: Any = None
        self._compare_at_ns = 0

    def start(self) -> None:
        self._earlier_peak_bytes = peak_bytes()

    def poll(self, window: OpenWindow, now_ns: int) -> None:
        self._latest = self._process.memory_info()
        self._peak_bytes = max(self._peak_bytes, self._latest.rss)
        if now_ns >= self._compare_at_ns:
            self._compare_at_ns = now_ns + _COMPARING_GAP_NS
            self._add_change(window)

    def _add_change(self, window: OpenWindow) -> None:
        """A run that is too short to have several windows shows by these whether its memory grows steadily."""
        earlier = self._compared or self._latest
        self._compared = self._latest
        gained_bytes = self._latest.rss - earlier.rss
        window.memory_changes["higher" if gained_bytes > _LEAST_RISE_BYTES else "others"] += 1
        window.memory_changes["gained_bytes" if gained_bytes > 0 else "lost_bytes"] += abs(gained_bytes)
        window.memory_changes["reserved_bytes"] += max(self._latest.vms - earlier.vms, 0)

    def close_window(self, window: OpenWindow) -> None:
        # The system's record also holds what came before the run, so it counts only once the run has broken it.
        if (record_bytes := peak_bytes()) > self._earlier_peak_bytes:
            self._peak_bytes = max(self._peak_bytes, record_bytes)
        others = {}
        for process in self._others():
            with contextlib.suppress(psutil.Error):
                others[process] = process.memory_info()
        resident = {self._process: self._latest.rss, **{process: info.rss for process, info in others.items()}}
        total_bytes = self._sharing.count_once(resident) if others else self._latest.rss
        window.peak("host_memory_bytes", total_bytes)
        window.peak("host_peak_bytes", total_bytes + self._peak_bytes - self._latest.rss)
        # An array that was made at the start takes resident memory as it is filled, but no more addresses.
        window.peak("host_virtual_bytes", self._latest.vms + sum(info.vms for info in others.values()))


class Sharing:
    """A page that several processes have, as after a fork, is in the resident size of each.

    Linux can say how much is a process's fair part, but reads all its pages for that. So it is asked only now and then.
    """

    def __init__(self) -> None:
        self._excess_bytes: dict[psutil.Process, int] = {}
        self._due_s = 0.0

    def count_once(self, resident: Mapping[psutil.Process, int]) -> int:
        if time.monotonic() >= self._due_s and sys.platform == "linux":
            began_s = time.thread_time()
            self._ask(resident)
            self._due_s = time.monotonic() + (time.thread_time() - began_s) / _SHARING_COST_SHARE
        usual_bytes = statistics.median_low(self._excess_bytes.values() or [0])
        excess = (min(self._excess_bytes.get(process, usual_bytes), size) for process, size in resident.items())
        return sum(resident.values()) - sum(excess)

    def _ask(self, processes: Iterable[psutil.Process]) -> None:
        self._excess_bytes = {}
        for process in processes:
            with contextlib.suppress(psutil.Error):
                info = process.memory_full_info()
                self._excess_bytes[process] = max(info.rss - info.pss, 0)


def peak_bytes() -> int:
    """The most that this process has held."""
    if sys.platform == "linux":  # where `getrusage` would count the parent's peak too
        found = re.search(rb"VmHWM:\s*(\d+)", Path("/proc/self/status").read_bytes())
        return 1024 * int(found[1]) if found else 0
    elif sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    else:
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

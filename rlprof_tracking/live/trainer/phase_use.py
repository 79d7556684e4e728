"""Sets the readings of a job's GPUs beside the phases that the trainer was in."""

from __future__ import annotations

import time
from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from rlprof_tracking.analysis.gpu_fit import LOOKBACK_S, ReadingSums
from rlprof_tracking.job.ray_gpus import GpuReadings
from rlprof_tracking.measure.timing.cpu_use import Floats
from rlprof_tracking.records.window import Window

#: A reading says nothing about the time before NVML's longest period.
_MAX_COVERED_S = 1.0


class PhaseUse:
    """The training thread calls `enter` and `leave`, and another thread `added_to`."""

    def __init__(self) -> None:
        self._open: list[str] = []
        self._changes = [(time.monotonic(), "other")]  # when each phase began
        self._phases: dict[str, None] = {}  # in the order first seen, as the sums need them
        self._sums = ReadingSums()

    def enter(self, phase: str) -> None:
        self._open.append(phase)
        self._changes.append((time.monotonic(), phase))

    def leave(self, phase: str) -> None:
        self._open.remove(phase)  # coroutines need not leave in the order in which they came
        self._changes.append((time.monotonic(), self._open[-1] if self._open else "other"))

    def added_to(self, window: Window, start_s: float, end_s: float, gpus: Mapping[str, GpuReadings]) -> Window:
        """`window` is that of the time from `start_s` to `end_s`."""
        changes = self._changes_between(start_s - LOOKBACK_S, end_s)
        if len(window.phase_ns) == 1:  # such as the first validation, which no timer marks
            changes = [(start_s, phase) for phase in window.phase_ns]
        seen_ns = {}
        busy_ns = {}
        read = []
        for name, gpu in gpus.items():
            is_inside = (start_s < gpu.times_s) & (gpu.times_s <= end_s)
            if is_inside.any():
                covered_s = np.diff(gpu.times_s[is_inside], prepend=start_s).clip(max=_MAX_COVERED_S)
                seen_ns[name] = round(covered_s.sum() * 1e9)
                busy_ns[name] = round(covered_s @ gpu.util_pct[is_inside] / 100 * 1e9)
                read.append(gpu._replace(times_s=gpu.times_s[is_inside], util_pct=gpu.util_pct[is_inside]))
        fit = self._fit(changes, end_s, read) if read else {}
        return replace(window, gpu_seen_ns=seen_ns, gpu_busy_ns=busy_ns, gpu_fit=fit)

    def _changes_between(self, start_s: float, end_s: float) -> list[tuple[float, str]]:
        """With the one that held at `start_s`. Earlier ones are forgotten."""
        first = bisect_right(self._changes, start_s, key=lambda change: change[0]) - 1
        del self._changes[: max(first, 0)]
        return [change for change in self._changes if change[0] < end_s]

    def _fit(self, changes: list[tuple[float, str]], end_s: float, gpus: list[GpuReadings]) -> dict[str, float]:
        self._phases.update(dict.fromkeys(phase for _, phase in changes))
        edges_s = np.array([*(time_s for time_s, _ in changes), end_s])
        phases = np.array([phase for _, phase in changes])
        spent_s = [np.append(0, (np.diff(edges_s) * (phases == phase)).cumsum()) for phase in self._phases]
        read_s, util_pct = _mean_of(gpus)
        return self._sums.add(list(self._phases), edges_s, np.array(spent_s), read_s, util_pct)


def _mean_of(gpus: list[GpuReadings]) -> tuple[Floats, Floats]:
    """Each node reads at moments of its own. The mean is taken at those of the GPU with the fewest readings."""
    times_s = min((gpu.times_s for gpu in gpus), key=len)
    return times_s, np.mean([np.interp(times_s, gpu.times_s, gpu.util_pct) for gpu in gpus], axis=0)

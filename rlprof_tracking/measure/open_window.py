"""The amounts of the window that is still open. The timers and the probes add to them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rlprof_tracking.measure.timing.cpu_use import Floats, Ints
from rlprof_tracking.measure.timing.laps import Lap
from rlprof_tracking.records.returns import ReturnPoint
from rlprof_tracking.records.trails import Stall, Trail
from rlprof_tracking.records.window import HIST_BINS_PER_OCTAVE, Window

Table = defaultdict[str, float]


def _table() -> Any:
    return defaultdict(float)


@dataclass
class OpenWindow:
    """`Window` explains the amounts."""

    start_ns: int
    end_ns: int  #: up to when the timers have been added

    suspended_ns: int = 0
    overhead_ns: float = 0.0
    env_calls: int = 0
    env_steps: int = 0
    updates: int = 0
    episodes: int = 0
    tokens: int = 0
    token_slots: int = 0

    phase_ns: Table = field(default_factory=_table)
    phase_calls: Table = field(default_factory=_table)
    phase_cpu_ns: Table = field(default_factory=_table)
    waited_ns: Table = field(default_factory=_table)
    estimated_ns: Table = field(default_factory=_table)
    thread_ns: Table = field(default_factory=_table)
    part_ns: Table = field(default_factory=_table)
    layer_ns: Table = field(default_factory=_table)
    step_hist: Table = field(default_factory=_table)
    worker_ns: Table = field(default_factory=_table)
    worker_steps: Table = field(default_factory=_table)
    gpu_seen_ns: Table = field(default_factory=_table)
    gpu_busy_ns: Table = field(default_factory=_table)
    gpu_sm_seen_ns: Table = field(default_factory=_table)
    gpu_sm_active_ns: Table = field(default_factory=_table)
    gpu_energy_mj: Table = field(default_factory=_table)
    gpu_fit: Table = field(default_factory=_table)
    gpu_trace: Table = field(default_factory=_table)
    shape: Table = field(default_factory=_table)
    memory_changes: Table = field(default_factory=_table)
    peaks: Table = field(default_factory=_table)

    returns: list[ReturnPoint] = field(default_factory=list)
    last_returns: list[float | None] = field(default_factory=list)
    trails: list[tuple[Trail, int]] = field(default_factory=list)
    stalls: list[Stall] = field(default_factory=list)

    @property
    def wall_ns(self) -> int:
        return self.end_ns - self.start_ns - self.suspended_ns

    def add_lap(self, lap: Lap, timer_cost_ns: float) -> None:
        """What the timers have measured. The layers of an env with workers are left to its pool."""
        self.end_ns = lap.end_ns
        self.suspended_ns += lap.suspended_ns
        self.overhead_ns += lap.own_work_ns + lap.timer_calls * timer_cost_ns
        for place, wall_ns in lap.wall_by_place(timer_cost_ns).items():
            if wall_ns:
                self.phase_ns[place.phase] += wall_ns
            if place.part and wall_ns:
                self.part_ns[f"{place.phase}/{place.part}"] += wall_ns
            if place.layer and not place.pool:
                self.layer_ns[place.layer] += wall_ns
        for gain in lap.gains:
            self.phase_calls[gain.place.phase] += gain.calls
            self.updates += gain.updates
        cpu_ns = np.bincount(lap.intervals.phases, lap.intervals.cpu_ns).tolist()
        for phase, used_ns in zip(lap.intervals.names, cpu_ns, strict=False):
            if phase in self.phase_ns:
                self.phase_cpu_ns[phase] += used_ns

    def add_step_times(self, step_ns: Floats | Ints) -> None:
        if not len(step_ns):
            return
        bins = (np.log2(step_ns + 1) * HIST_BINS_PER_OCTAVE).astype(np.int64)
        counts = np.bincount(bins)
        for index in np.flatnonzero(counts).tolist():
            self.step_hist[str(index)] += int(counts[index])
        self.peak("step_ns", float(step_ns.max()))

    def peak(self, name: str, value: float) -> None:
        self.peaks[name] = max(self.peaks[name], value)

    def move(self, source: str, target: str, wall_ns: float, cpu_ns: float | None = None) -> None:
        """From one phase to another. Unless it is given, the CPU time moves in proportion."""
        if cpu_ns is None:
            cpu_ns = self.phase_cpu_ns[source] * wall_ns / self.phase_ns[source]
        self.phase_ns[source] -= wall_ns
        self.phase_ns[target] += wall_ns
        self.phase_cpu_ns[source] -= cpu_ns
        self.phase_cpu_ns[target] += cpu_ns

    def close(self, warmup: bool, partial: bool) -> Window:
        amounts: dict[str, Any] = {}
        for name, value in vars(self).items():
            if isinstance(value, dict):
                amounts[name] = _whole_numbers(value)
            elif isinstance(value, list):
                amounts[name] = tuple(value)
            elif name not in ("start_ns", "end_ns"):
                amounts[name] = max(round(value), 0)
        amounts["gpu_fit"] = dict(self.gpu_fit)
        amounts["phase_calls"] = {phase: calls for phase, calls in amounts["phase_calls"].items() if calls}
        if phase_ns := amounts["phase_ns"]:  # rounding must not keep the shares from adding up
            longest = max(phase_ns, key=phase_ns.get)
            phase_ns[longest] = max(phase_ns[longest] + self.wall_ns - sum(phase_ns.values()), 0)
        return Window(warmup=warmup, partial=partial, wall_ns=self.wall_ns, **amounts)


def _whole_numbers(table: Mapping[str, float]) -> dict[str, int]:
    return {key: max(round(value), 0) for key, value in table.items()}

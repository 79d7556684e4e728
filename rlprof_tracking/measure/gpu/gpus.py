"""Polls the run's GPUs, and sets the readings beside the phases."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from rlprof_tracking.measure.gpu.devices import devices_in_use, with_ordinal
from rlprof_tracking.measure.open_window import OpenWindow
from rlprof_tracking.measure.probe import Probe
from rlprof_tracking.measure.timing.cpu_use import Floats
from rlprof_tracking.measure.timing.laps import Lap
from rlprof_tracking.records.faults import Faults

if TYPE_CHECKING:
    from rlprof_tracking.measure.gpu.nvml import Gpu

#: `analysis.gpu_fit.ReadingSums.add`
AddReadings = Callable[[Sequence[str], Floats, Floats, Floats, Floats], Mapping[str, float]]

_MAX_COVERED_NS = 1_000_000_000  # a reading says nothing about the time before NVML's longest period
_MEMORY_CHECK_NS = 1_000_000_000  # asking NVML and torch about memory costs several times a utilisation reading
_SHARING_CHECK_NS = 60_000_000_000  # listing processes takes milliseconds, under a driver lock
_GRID_S = 0.005
_HISTORY_S = 3.0
_MAX_GRID = 20_000


class Gpus(Probe):
    """The devices of a run; none for a CPU run.

    Args:
        discover: Also take up the GPUs on which torch or JAX is later found to hold memory.
    """

    name = "the GPUs"

    def __init__(
        self, devices: Sequence[str], discover: bool, faults: Faults, add_readings: AddReadings, now_ns: int
    ) -> None:
        self.gpus: list[Gpu] = []
        self.others: Callable[[], Sequence[int]] = tuple  #: gives the ids of the job's other processes
        self._discover = discover
        self._faults = faults
        self._add_readings = add_readings
        self._origin_ns = now_ns
        self._polled_ns = now_ns
        self._memory_due_ns = now_ns
        self._sharing_due_ns = now_ns
        self._others_due_ns = now_ns
        self._sm_readings: list[tuple[int, int, float]] = []  # from when, until when, and the active share
        self._energy_mj: dict[str, int | None] = {}
        self._readings: list[tuple[float, float]] = []
        # The last seconds before this lap: some times, and how long each phase had taken by each.
        self._earlier_s = np.zeros(0)
        self._earlier_spent_s = np.zeros((0, 0))
        with faults.guard("open the GPUs", ours=False, note=True):
            self._open([with_ordinal(device) for device in devices])
        self._find_more()

    def _find_more(self) -> None:
        if self._discover:
            with self._faults.guard("find the GPUs in use", ours=False, note=True):
                self._open(devices_in_use())

    def ordinals(self) -> list[int]:
        return [int(gpu.device.removeprefix("cuda:")) for gpu in self.gpus if gpu.device.startswith("cuda:")]

    def _open(self, devices: Sequence[str]) -> None:
        for device in devices:
            if device not in self._energy_mj:
                from rlprof_tracking.measure.gpu.nvml import Gpu

                self._add(Gpu(device))

    def _add(self, gpu: Gpu) -> None:
        """A card that was found through a child gives way when this process uses it too."""
        self._energy_mj[gpu.device] = gpu.energy_mj()
        same = [other for other in self.gpus if other.facts.get("uuid", other) == gpu.facts.get("uuid")]
        self.gpus = [*(other for other in self.gpus if other not in same), gpu]
        for other in same:
            other.close()
        self._note_problem(gpu)

    def _find_those_of_others(self, now_ns: int) -> None:
        """Listing a card's processes takes milliseconds, so it is done less often as the run ages."""
        if now_ns < self._others_due_ns or not (pids := self.others()):
            return
        from rlprof_tracking.measure.gpu.nvml import used_by

        self._others_due_ns = now_ns + min(max((now_ns - self._origin_ns) // 4, _MEMORY_CHECK_NS), _SHARING_CHECK_NS)
        found = used_by(pids, known=[gpu.facts.get("uuid") for gpu in self.gpus])
        if found is None:
            self.others = tuple
        for gpu in found or ():
            self._add(gpu)

    def _note_problem(self, gpu: Gpu) -> None:
        if gpu.problem:
            self._faults.note(f"the utilisation of {gpu.device} is unknown: {gpu.problem}")

    def poll(self, window: OpenWindow, now_ns: int) -> None:
        if not self.gpus or now_ns >= self._memory_due_ns:
            self._check_memory(window, now_ns)
        covered = min(now_ns - self._polled_ns, _MAX_COVERED_NS)
        self._read_sms(now_ns)
        self._polled_ns = now_ns
        utils = []
        for gpu in self.gpus:
            util = gpu.util_pct()
            if util is None:
                self._note_problem(gpu)
            else:
                window.gpu_seen_ns[gpu.device] += covered
                window.gpu_busy_ns[gpu.device] += covered * util / 100
                utils.append(util)
        if utils:
            self._readings.append(((now_ns - self._origin_ns) / 1e9, sum(utils) / len(utils)))

    def _read_sms(self, now_ns: int) -> None:
        readings = (gpu.sm_activity.read(now_ns) for gpu in self.gpus if gpu.sm_activity is not None)
        self._sm_readings += [(reading[0], now_ns, reading[1]) for reading in readings if reading is not None]

    def _book_sms(self, window: OpenWindow, lap: Lap) -> None:
        """A reading that lies within one interval counts for its phase."""
        intervals = lap.intervals
        for start_ns, end_ns, share in self._sm_readings:
            first, last = intervals.edges_ns.searchsorted([start_ns, end_ns - 1], side="right") - 1
            is_in_one = 0 <= first == last < len(intervals.phases)
            phase = intervals.names[intervals.phases[first]] if is_in_one else ""
            window.gpu_sm_seen_ns[phase] += end_ns - start_ns
            window.gpu_sm_active_ns[phase] += (end_ns - start_ns) * share
        self._sm_readings = []

    def _check_memory(self, window: OpenWindow, now_ns: int) -> None:
        self._memory_due_ns = now_ns + _MEMORY_CHECK_NS
        self._find_more()
        self._find_those_of_others(now_ns)
        memory = [used for used in (gpu.memory_bytes() for gpu in self.gpus) if used is not None]
        if memory:
            window.peak("gpu_memory_bytes", max(memory))

    def close_window(self, window: OpenWindow) -> None:
        now_ns = window.end_ns
        if self.gpus and "gpu_memory_bytes" not in window.peaks:
            self._check_memory(window, now_ns)
        check_sharing = bool(self.gpus) and now_ns >= self._sharing_due_ns
        if check_sharing:
            self._sharing_due_ns = now_ns + _SHARING_CHECK_NS
        for gpu in self.gpus:
            before = self._energy_mj[gpu.device]
            after = self._energy_mj[gpu.device] = gpu.energy_mj()
            if before is not None and after is not None and after >= before:
                window.gpu_energy_mj[gpu.device] += after - before
            if check_sharing and gpu.is_shared():
                self._faults.note(f"another process shares {gpu.device}; NVML's figures are for the whole device")

    def add_lap(self, window: OpenWindow, lap: Lap) -> None:
        """Fit the readings so far against the phases of the time that they cover."""
        if not self.gpus:
            return
        self._book_sms(window, lap)
        times_s, spent_s = self._spent_by_phase(lap)
        recent = times_s >= times_s[-1] - _HISTORY_S
        self._earlier_s = times_s[recent]
        self._earlier_spent_s = spent_s[:, recent]
        if len(self._readings) > 1:
            read_s, utils = np.array(self._readings).T
            self._readings = []
            for key, value in self._add_readings(lap.intervals.names, times_s, spent_s, read_s, utils).items():
                window.gpu_fit[key] += value

    def _spent_by_phase(self, lap: Lap) -> tuple[Floats, Floats]:
        """Evenly spaced times, and how long each phase had taken by each. They begin a little before the lap."""
        intervals = lap.intervals
        edges_s = (intervals.edges_ns - self._origin_ns) / 1e9
        points = min(int((edges_s[-1] - edges_s[0]) / _GRID_S) + 2, _MAX_GRID)
        times_s = np.linspace(edges_s[0], edges_s[-1], points)
        rows = []
        for phase in range(len(intervals.names)):
            lengths_s = np.diff(edges_s) * (intervals.phases == phase)
            rows.append(np.interp(times_s, edges_s, np.append(0, lengths_s.cumsum())))
        spent_s = np.array(rows)
        if not len(self._earlier_s):
            return times_s, spent_s
        new_phases = len(spent_s) - len(self._earlier_spent_s)
        earlier_s = np.pad(self._earlier_spent_s, ((0, new_phases), (0, 0)))
        return np.append(self._earlier_s, times_s[1:]), np.hstack([earlier_s, spent_s[:, 1:] + earlier_s[:, -1:]])

    def close(self) -> None:
        for gpu in self.gpus:
            gpu.close()

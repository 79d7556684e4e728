"""Sums the reports of members that are not alike by their roles, so that what is stored does not grow with them."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Container, Mapping
from dataclasses import replace
from heapq import nlargest
from typing import Any, NamedTuple

from rlprof_tracking.job.member import Hardware, Member, Report
from rlprof_tracking.records.window import Window, WindowSum, add_windows

_MAX_TRAILS = 48
_MAX_NAMED = 8
_OF_THE_DRIVER = (
    "wall_ns", "core_ns", "gpu_held_ns", "updates", "phase_ns", "part_ns", "phase_cpu_ns", "phase_calls", "thread_ns",
    "gpu_seen_ns", "gpu_busy_ns", "overhead_ns",
)  # fmt: skip
_GPU_TABLES = ("gpu_seen_ns", "gpu_busy_ns", "gpu_energy_mj")


class _Load(NamedTuple):
    """What is kept of a member's last report. Whole ones would keep the owner's garbage collector busy."""

    hardware: Hardware
    wall_ns: int
    phase_cpu_ns: Mapping[str, int]
    memory_bytes: int


class Roles:
    def __init__(self) -> None:
        self.env: dict[str, Any] = {}  #: that the env runners have
        self._latest: dict[Member, _Load] = {}
        self._sums: defaultdict[str, WindowSum] = defaultdict(WindowSum)
        self._with_a_gpu: list[tuple[Member, Hardware, Window]] = []

    def keep_only(self, living: Container[Member]) -> None:
        self._latest = {member: load for member, load in self._latest.items() if member in living}

    def add(self, member: Member, report: Report) -> None:
        hardware = report.hardware
        window = report.windows[0] if len(report.windows) == 1 else add_windows(report.windows)
        memory_bytes = window.peaks.get("host_memory_bytes", 0)
        self._latest[member] = _Load(hardware, window.wall_ns, window.phase_cpu_ns, memory_bytes)
        self._sums[member.role].add(_for_role(window, member.name, len(hardware.gpus)))
        if hardware.gpus:
            self._with_a_gpu.append((member, hardware, window))
        if member.role == "env_runner":
            self.env = report.env or self.env

    def cores(self, own: Hardware) -> float:
        """Each machine's count once."""
        by_machine: defaultdict[str, float] = defaultdict(float)
        for hardware in (own, *(load.hardware for load in list(self._latest.values()))):
            by_machine[hardware.machine] = max(by_machine[hardware.machine], hardware.cores)
        return sum(by_machine.values())

    def gpus(self, own: Hardware) -> dict[str, dict[str, Any]]:
        others = {key: gpu for load in list(self._latest.values()) for key, gpu in load.hardware.gpus.items()}
        return {**others, **own.gpus}

    def add_to(self, window: Window, own: Hardware) -> Window:
        """The owner's window with the news by role, and with the whole job's hardware."""
        sums = self._sums
        self._sums = defaultdict(WindowSum)
        sizes = Counter(member.role for member in list(self._latest))
        roles = {"driver": Window(**{name: getattr(window, name) for name in _OF_THE_DRIVER})}
        roles.update({role: _bounded(total.total(), sizes[role]) for role, total in sums.items()})
        job = replace(window, roles=roles, core_ns=round(window.wall_ns * self.cores(own)))
        return self._with_gpus(self._with_cpu_and_memory(job, own), own)

    def _with_cpu_and_memory(self, job: Window, own: Hardware) -> Window:
        """Reports come at odd times, so each process is taken to go on as in its last one."""
        cpu_ns = Counter(job.phase_cpu_ns)
        memory_bytes = 0
        for load in list(self._latest.values()):
            is_owner = (load.hardware.machine, load.hardware.pid) == (own.machine, own.pid)
            if not is_owner and load.wall_ns:
                for phase, used_ns in load.phase_cpu_ns.items():
                    cpu_ns[phase] += round(used_ns * job.wall_ns / load.wall_ns)
                memory_bytes += load.memory_bytes
        peaks = {name: peak + memory_bytes if name.startswith("host_") else peak for name, peak in job.peaks.items()}
        if gpu_memory := max(role.peaks.get("gpu_memory_bytes", 0) for role in (job, *job.roles.values())):
            peaks["gpu_memory_bytes"] = gpu_memory
        return replace(job, phase_cpu_ns=dict(cpu_ns), peaks=peaks)

    def _with_gpus(self, job: Window, own: Hardware) -> Window:
        """Of the processes that share a card, one reads it."""
        news = self._with_a_gpu
        self._with_a_gpu = []
        readers = {key: member for member, load in list(self._latest.items()) for key in load.hardware.gpus}
        tables = {name: Counter(getattr(job, name)) for name in _GPU_TABLES}
        for member, hardware, window in news:
            for key, gpu in hardware.gpus.items():
                if readers.get(key) != member or key in own.gpus:
                    continue
                for name, table in tables.items():
                    if (amount := getattr(window, name).get(gpu["device"])) is not None:
                        table["others"] += amount
        count = len(self.gpus(own))
        fit = job.gpu_fit if count == len(own.gpus) else {}
        amounts: dict[str, Any] = {name: dict(table) for name, table in tables.items()}
        return replace(job, gpu_held_ns=(job.wall_ns + job.suspended_ns) * count, gpu_fit=fit, **amounts)


def _for_role(window: Window, name: str, gpus: int) -> Window:
    """A member's window as it goes into its role's sum."""
    changes: dict[str, Any] = {"stalls": (), "core_ns": window.wall_ns, "gpu_held_ns": window.wall_ns * gpus}
    if window.env_steps:
        changes["worker_ns"] = {name: window.wall_ns - window.phase_ns.get("wait", 0)}
        changes["worker_steps"] = {name: window.env_steps}
    return replace(window, **changes)


def _bounded(role: Window, processes: int) -> Window:
    """With its largest trails and its slowest members only."""
    slowest = nlargest(_MAX_NAMED, role.worker_ns, key=lambda name: role.worker_ns[name] / role.worker_steps[name])
    return replace(
        role,
        trails=tuple(nlargest(_MAX_TRAILS, role.trails, key=lambda item: item[1])),
        worker_ns={name: role.worker_ns[name] for name in slowest},
        worker_steps={name: role.worker_steps[name] for name in slowest},
        peaks={**role.peaks, "processes": max(processes, 1)},
    )

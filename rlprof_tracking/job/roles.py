"""Sums the reports of members that are not alike by their roles, so that what is stored does not grow with them."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Container, Mapping
from dataclasses import replace
from heapq import nlargest
from itertools import accumulate
from typing import Any, NamedTuple

from rlprof_tracking.job.member import Hardware, Member, Report
from rlprof_tracking.records.roles import DRIVER, ENV_RUNNER, WORKER
from rlprof_tracking.records.window import Window, WindowSum, add_windows

_MAX_TRAILS = 48
_MAX_NAMED = 8
#: Members may each name their phases in their own way. A role keeps so many names, and joins the rest.
_MAX_PHASES = 96
_MORE_PHASES = "more_phases"
_BY_PHASE = ("phase_ns", "phase_calls", "phase_cpu_ns", "waited_ns", "estimated_ns")
_OF_THE_DRIVER = (
    "wall_ns", "core_ns", "gpu_held_ns", "updates", "phase_ns", "part_ns", "phase_cpu_ns", "phase_calls", "thread_ns",
    "gpu_seen_ns", "gpu_busy_ns", "overhead_ns",
)  # fmt: skip
_GPU_TABLES = ("gpu_seen_ns", "gpu_busy_ns", "gpu_energy_mj")
_SM_TABLES = ("gpu_sm_seen_ns", "gpu_sm_active_ns")


class _Load(NamedTuple):
    """What is kept of a member's last report. Whole ones would keep the owner's garbage collector busy."""

    hardware: Hardware
    wall_ns: int
    phase_cpu_ns: Mapping[str, int]
    memory_bytes: int
    is_thread: bool
    unix_ns: int  #: when it ended


class Roles:
    """
    Args:
        has_driver: The owner is a framework's driver, and the members are its actors, on whatever machine.
    """

    def __init__(self, has_driver: bool) -> None:
        self.has_driver = has_driver
        self.env: dict[str, Any] = {}  #: that the env runners have
        self._latest: dict[Member, _Load] = {}
        self._living: Container[Member] = ()
        self._sums: defaultdict[str, WindowSum] = defaultdict(WindowSum)
        self._with_a_gpu: list[tuple[Member, Hardware, Window]] = []
        self._phases: set[str] = set()
        self._known_gpus: dict[str, dict[str, Any]] = {}

    def keep_only(self, living: Container[Member]) -> None:
        """Those that have ended still count for the open window."""
        self._living = living

    def add(self, member: Member, report: Report) -> None:
        hardware = report.hardware
        window = report.windows[0] if len(report.windows) == 1 else add_windows(report.windows)
        memory_bytes = window.peaks.get("host_memory_bytes", 0)
        load = _Load(hardware, window.wall_ns, window.phase_cpu_ns, memory_bytes, report.is_thread, report.unix_ns)
        self._latest[member] = load
        gpus = 0 if report.is_thread else len(hardware.gpus)
        self._sums[member.role].add(_for_role(self._with_known_phases(window), member.name, gpus))
        if gpus:
            self._with_a_gpu.append((member, hardware, window))
        if member.role in (ENV_RUNNER, WORKER):
            self.env = report.env or self.env

    def _with_known_phases(self, window: Window) -> Window:
        new = [phase for phase in window.phase_ns if phase not in self._phases]
        self._phases.update(new[: max(_MAX_PHASES - len(self._phases), 0)])
        if self._phases.issuperset(new):
            return window
        tables: dict[str, Any] = {name: Counter() for name in _BY_PHASE}
        for name, table in tables.items():
            for phase, amount in getattr(window, name).items():
                table[phase if phase in self._phases else _MORE_PHASES] += amount
        return replace(window, **tables)

    def pids_on(self, machine: str) -> set[int]:
        return {load.hardware.pid for load in list(self._latest.values()) if load.hardware.machine == machine}

    def cores(self, own: Hardware) -> float:
        """Each machine's count once."""
        by_machine: defaultdict[str, float] = defaultdict(float)
        for hardware in (own, *(load.hardware for load in list(self._latest.values()))):
            by_machine[hardware.machine] = max(by_machine[hardware.machine], hardware.cores)
        return sum(by_machine.values())

    def gpus(self, own: Hardware) -> dict[str, dict[str, Any]]:
        """Those that the job holds now."""
        others = {key: gpu for load in list(self._latest.values()) for key, gpu in load.hardware.gpus.items()}
        self._known_gpus.update(others)
        return {**others, **own.gpus}

    def all_gpus(self, own: Hardware) -> dict[str, dict[str, Any]]:
        """With those of children that have ended."""
        return self.gpus(own) if self.has_driver else {**self._known_gpus, **self.gpus(own)}

    def add_to(self, window: Window, own: Hardware) -> Window:
        """The owner's window with the news by role, and with the whole job's hardware."""
        sums = {role: total.total() for role, total in self._sums.items()}
        self._sums = defaultdict(WindowSum)
        roles = {role: _bounded(total, self._size(role, own)) for role, total in sums.items()}
        job = replace(window, core_ns=round(window.wall_ns * self.cores(own)))
        if self.has_driver:
            driver = Window(**{name: getattr(window, name) for name in _OF_THE_DRIVER})
            job = self._with_cpu_and_memory(job, own)
            roles = {DRIVER: driver, **roles}
        peaks = {**job.peaks, "members": len({member.name for member in self._latest})}
        if gpu_memory := max(each.peaks.get("gpu_memory_bytes", 0) for each in (job, *roles.values())):
            peaks["gpu_memory_bytes"] = gpu_memory
        job = self._with_gpus(replace(job, roles=roles, peaks=peaks), own)
        self._latest = {member: load for member, load in self._latest.items() if member in self._living}
        return job

    def _size(self, role: str, own: Hardware) -> dict[str, int]:
        """How many processes and threads it had at one time."""
        seen = {member: load for member, load in self._latest.items() if member.role == role}
        living = sum(member in self._living for member in seen)
        members = max(living, _most_at_once(seen.values()), 1)
        processes = {(load.hardware.machine, load.hardware.pid) for load in seen.values()}
        has_threads = any(load.is_thread for load in seen.values())
        size = {"processes": max(min(len(processes), members), 1) if has_threads else members, "threads": members}
        return {**size, "in_owner": 1} if processes == {(own.machine, own.pid)} else size

    def _with_cpu_and_memory(self, job: Window, own: Hardware) -> Window:
        """Actors' reports come at odd times, so each is taken to go on as in its last one."""
        cpu_ns = Counter(job.phase_cpu_ns)
        memory_bytes = 0
        for member, load in list(self._latest.items()):
            is_owner = (load.hardware.machine, load.hardware.pid) == (own.machine, own.pid)
            if not is_owner and load.wall_ns and member in self._living:
                for phase, used_ns in load.phase_cpu_ns.items():
                    cpu_ns[phase] += round(used_ns * job.wall_ns / load.wall_ns)
                memory_bytes += load.memory_bytes
        peaks = {name: peak + memory_bytes if name.startswith("host_") else peak for name, peak in job.peaks.items()}
        return replace(job, phase_cpu_ns=dict(cpu_ns), peaks=peaks)

    def _with_gpus(self, job: Window, own: Hardware) -> Window:
        """Of the processes that share a card, one reads it."""
        news = self._with_a_gpu
        self._with_a_gpu = []
        readers = {key: member for member, hardware, _ in news for key in hardware.gpus}
        tables = {name: Counter(getattr(job, name)) for name in (*_GPU_TABLES, *_SM_TABLES)}
        for member, hardware, window in news:
            read = [gpu for key, gpu in hardware.gpus.items() if readers[key] == member and key not in own.gpus]
            for name in _GPU_TABLES:
                for gpu in read:
                    if (amount := getattr(window, name).get(gpu["device"])) is not None:
                        tables[name]["others"] += amount
            for name in _SM_TABLES if read and window.gpu_sm_seen_ns else ():
                tables[name][""] += sum(getattr(window, name).values())
        count = len(self.gpus(own))
        fit = job.gpu_fit if count == len(own.gpus) else {}
        amounts: dict[str, Any] = {name: dict(table) for name, table in tables.items()}
        return replace(job, gpu_held_ns=(job.wall_ns + job.suspended_ns) * count, gpu_fit=fit, **amounts)


def _most_at_once(loads: Collection[_Load]) -> int:
    starts = [(load.unix_ns - load.wall_ns, +1) for load in loads]
    ends = [(load.unix_ns, -1) for load in loads]
    return max(accumulate(change for _, change in sorted(starts + ends)), default=0)


def _for_role(window: Window, name: str, gpus: int) -> Window:
    """A member's window as it goes into its role's sum."""
    core_ns = window.wall_ns if window.phase_cpu_ns else 0
    changes: dict[str, Any] = {"stalls": (), "core_ns": core_ns, "gpu_held_ns": window.wall_ns * gpus}
    if window.env_steps:
        waits_ns = window.phase_ns.get("wait", 0) + sum(window.waited_ns.values())
        changes["worker_ns"] = {name: max(window.wall_ns - waits_ns, 0)}
        changes["worker_steps"] = {name: window.env_steps}
    return replace(window, **changes)


def _bounded(role: Window, size: Mapping[str, int]) -> Window:
    """With its largest trails and its slowest members only. Members that come and go are not named."""
    stays = role.worker_ns if len(role.worker_ns) <= 2 * size["threads"] else ()
    slowest = nlargest(_MAX_NAMED, stays, key=lambda name: role.worker_ns[name] / role.worker_steps[name])
    return replace(
        role,
        trails=tuple(nlargest(_MAX_TRAILS, role.trails, key=lambda item: item[1])),
        worker_ns={name: role.worker_ns[name] for name in slowest},
        worker_steps={name: role.worker_steps[name] for name in slowest},
        peaks={**role.peaks, **size},
    )

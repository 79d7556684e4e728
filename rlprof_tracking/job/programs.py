"""Adds the CPU time of a job's other processes to a window. Those that cannot measure themselves get a role."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import psutil

from rlprof_tracking.job.descendants import Descendant
from rlprof_tracking.records.interruptions import ignoring
from rlprof_tracking.records.keys import safe_name
from rlprof_tracking.records.roles import ROLES
from rlprof_tracking.records.window import Window

#: A program gets a role in a window in which it uses this much of a core. It counts as hardware in any case.
_LEAST_CORES = 0.05
_LEAST_S = 0.1
_MAX_NAMES = 8
_MORE_PROGRAMS = "more_programs"


def with_cpu_time(window: Window, used_s: float) -> Window:
    """Other processes are taken to work most in the phases in which this one works least."""
    if not used_s or not window.wall_ns:
        return window
    own_ns = window.phase_cpu_ns
    weights = {phase: max(time - own_ns.get(phase, 0), time / 20) for phase, time in window.phase_ns.items()}
    scale = used_s * 1e9 / sum(weights.values())
    added_ns = {phase: round(weight * scale) for phase, weight in weights.items()}
    return replace(window, phase_cpu_ns=dict(Counter(own_ns) + Counter(added_ns)), children_cpu_ns=added_ns)


class Programs:
    def __init__(self) -> None:
        self._roles: dict[str, str] = {}  # by the name of the executable

    @property
    def has_any(self) -> bool:
        return bool(self._roles)

    def roles(
        self, used_s: Mapping[Descendant, float], living: Sequence[Descendant], wall_ns: int
    ) -> dict[str, Window]:
        by_name: dict[str, float] = {}
        for descendant, seconds in used_s.items():
            if not descendant.is_member:
                by_name[descendant.name] = by_name.get(descendant.name, 0.0) + seconds
        cpu_ns: Counter[str] = Counter()
        for name, seconds in by_name.items():
            if name in self._roles or seconds >= max(_LEAST_CORES * wall_ns / 1e9, _LEAST_S):
                cpu_ns[self._role_for(name)] += round(seconds * 1e9)
        candidates = [each for each in living if each.counts and not each.is_member]
        return {
            role: _as_window([each for each in candidates if self._roles.get(each.name) == role], used_ns, wall_ns)
            for role, used_ns in cpu_ns.items()
        }

    def _role_for(self, name: str) -> str:
        if name not in self._roles:
            role = safe_name(name)
            role = f"{role}_program" if role in ROLES else role
            self._roles[name] = role if len(self._roles) < _MAX_NAMES else _MORE_PROGRAMS
        return self._roles[name]


def _as_window(living: Sequence[Descendant], cpu_ns: int, wall_ns: int) -> Window:
    processes = max(len(living), 1)
    peaks = Counter(processes=processes)
    for descendant in living:
        with ignoring(psutil.Error, OSError):
            peaks["host_memory_bytes"] += descendant.process.memory_info().rss
    held_ns = wall_ns * processes
    return Window(wall_ns=held_ns, core_ns=held_ns, phase_cpu_ns={"other": cpu_ns}, peaks=dict(peaks))

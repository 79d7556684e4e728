"""The wall time of a job with roles: what the driver did, or what the role that it waited for did."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from rlprof_tracking.analysis.members import as_job_of_members
from rlprof_tracking.analysis.work import SATURATED, busy_share, scaled_work
from rlprof_tracking.records.window import Window, add_windows

#: What counts for a role that has no process of its own.
_IN_THE_DRIVER = {
    "env_runner": ("env_step", "env_reset", "inference", "connectors", "buffer_add"),
    "learner": ("update",),
}


def as_job(window: Window) -> Window:
    """`window` with the phases, layers and lines of the roles that held the job. Without roles, as it is."""
    if not window.roles or window.held_ns:
        return window
    return _as_job_of_driver(window) if "driver" in window.roles else as_job_of_members(window)


def _as_job_of_driver(window: Window) -> Window:
    """A framework's driver says whom it waits for. Each wait is divided like the work of that role."""
    waits = Counter({key[5:]: time for key, time in window.part_ns.items() if key.startswith("wait/")})
    # Where the driver only polls, a learner that never waits holds the job, also if the runners never wait either.
    is_learner_full = busy_share(window.roles.get("learner", Window())) >= SATURATED
    waits["learner" if is_learner_full else "env_runner"] += waits.pop("any", 0)
    unheard = {name: Window() for name in _IN_THE_DRIVER if waits[name]}  # it is waited for, but has sent no report
    roles = {**unheard, **_local_roles(window), **window.roles}
    held = {name: waits[name] + _local_ns(window, name) for name in roles if name != "driver"}
    held["driver"] = max(window.wall_ns - sum(held.values()), 0)

    # What a wait lasts beyond the mean process's work is spent on the slowest one and on transport, and stays a wait.
    pieces = []
    for name, wait_ns in waits.items():
        role = window.roles.get(name, Window())
        pieces.append(scaled_work(role, min(wait_ns, window.wall_ns * busy_share(role))))
    work = add_windows(pieces)
    phases = Counter(window.phase_ns)
    phases.update(work.phase_ns)
    phases["wait"] -= sum(work.phase_ns.values())
    own_parts = {key: time for key, time in window.part_ns.items() if not key.startswith("wait/")}
    runners = window.roles.get("env_runner", window)
    return replace(
        window,
        phase_ns=+phases,
        phase_calls=Counter(work.phase_calls) + Counter(window.phase_calls),
        part_ns=Counter(work.part_ns) + Counter(own_parts),
        layer_ns={**window.layer_ns, **work.layer_ns},
        env_calls=window.env_calls + work.env_calls,
        step_hist=runners.step_hist,
        peaks={**window.peaks, "step_ns": runners.peaks.get("step_ns", 0)},
        trails=(*(item for item in window.trails if item[0].phase != "wait"), *work.trails),
        roles={**roles, "driver": replace(roles["driver"], trails=window.trails)},
        held_ns=held,
    )


def _local_ns(window: Window, role: str) -> int:
    if role == "evaluator":  # the driver waits for it within `eval`
        return window.phase_ns.get("eval", 0)
    return 0 if role in window.roles else sum(_times(window, _IN_THE_DRIVER.get(role, ())).values())


def _times(window: Window, phases: Sequence[str]) -> dict[str, int]:
    """A runner's own loop is a part of `other`."""
    times = {phase: time for phase, time in window.phase_ns.items() if phase in phases}
    return {**times, "other": window.part_ns.get("other/sampling", 0)} if "env_step" in times else times


def _local_roles(window: Window) -> dict[str, Window]:
    roles = {}
    driver = window.roles["driver"]
    for name, phases in _IN_THE_DRIVER.items():
        if name not in window.roles and driver.phase_ns.get(phases[0]):
            times = _times(driver, phases)
            roles[name] = replace(
                driver,
                phase_ns={**times, "wait": driver.wall_ns - sum(times.values())},
                phase_cpu_ns={phase: time for phase, time in driver.phase_cpu_ns.items() if phase in phases},
                trails=tuple(item for item in window.trails if item[0].phase in phases),
                thread_ns={},
                env_steps=window.env_steps if name == "env_runner" else 0,
                updates=window.updates if name == "learner" else 0,
            )
    return roles

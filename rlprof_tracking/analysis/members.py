"""The wall time of a job of threads and child processes, whose members do not say whom they wait for.

The role that waits least holds the job for as long as it works. The next gets what it works of the time that is left,
and so on. That fits members that take turns, as a pool and its caller do, and members that work side by side.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace

from rlprof_tracking.analysis.work import SATURATED, busy_share, scaled_work
from rlprof_tracking.records.roles import (
    DRIVER,
    ENV_RUNNER,
    HELPER,
    LEARNER,
    TRAINING_ROLES,
    WORKER,
    is_program,
    role_of,
)
from rlprof_tracking.records.window import Window, add_windows

#: A driver that works less than this only starts its one trainer and waits for it.
_IDLE_DRIVER = 0.25
_ONE = {"processes": 1, "threads": 1}


def as_job_of_members(window: Window) -> Window:
    programs = {name: role for name, role in window.roles.items() if is_program(role)}
    members = {name: role for name, role in window.roles.items() if name not in programs}
    own_name, own = _own_role(window, members)
    trains = [name for name in members if name in TRAINING_ROLES]
    if not trains:
        return replace(window, roles={own_name: own, **members, **programs}, held_ns={own_name: window.wall_ns})

    is_one_trainer = window.peaks.get("members") == 1 and WORKER in members
    if is_one_trainer and own_name == DRIVER and busy_share(own) < _IDLE_DRIVER:
        return _as_its_trainer(window, add_windows(members.values()), programs)
    roles = {own_name: own, **members}
    if own_name in members:
        roles[own_name] = _joined(own, members[own_name])
    held_ns = _working_times(roles, window.wall_ns)
    job = _made_of(window, {name: (roles[name], time) for name, time in held_ns.items()})
    # The rest goes to handing work over, and to the slowest of the members.
    held_ns[max(trains, key=held_ns.__getitem__)] += window.wall_ns - sum(held_ns.values())
    return replace(job, roles={**roles, **programs}, held_ns=held_ns)


def _own_role(window: Window, members: Mapping[str, Window]) -> tuple[str, Window]:
    """The owner's window without what the others have added to it."""
    calls = dict(window.phase_calls)
    waits_for_runners = window.waited_ns.get("env_step", 0) > window.phase_ns.get("env_step", 0) / 4
    if ENV_RUNNER in members and waits_for_runners:  # its env only hands the steps on
        calls.pop("env_step", None)
    others_steps = sum(role.env_steps for name, role in members.items() if name in TRAINING_ROLES)
    cpu_ns = Counter(window.phase_cpu_ns) - Counter(window.children_cpu_ns)
    threads_ns = sum(sum(role.phase_cpu_ns.values()) for role in members.values() if role.peaks.get("in_owner"))
    own_ns = max(cpu_ns.total() - threads_ns, 0)
    if threads_ns:
        del cpu_ns["wait"]
    own_share = min(own_ns / max(cpu_ns.total(), 1), 1)
    own = replace(
        window,
        core_ns=window.wall_ns,
        env_steps=max(window.env_steps - others_steps, 0) if calls.get("env_step") else 0,
        updates=max(window.updates - sum(role.updates for role in members.values()), 0),
        phase_calls=calls,
        phase_cpu_ns={phase: round(time * own_share) for phase, time in cpu_ns.items()},
        peaks={**window.peaks, **_ONE},
        roles={},
    )
    name = role_of(own)
    return DRIVER if name is None or name == HELPER else name, own


def _joined(own: Window, others: Window) -> Window:
    both = add_windows([own, others])
    return replace(both, peaks={**both.peaks, **{name: others.peaks.get(name, 1) + 1 for name in _ONE}})


def _working_times(roles: Mapping[str, Window], wall_ns: int) -> dict[str, int]:
    """By role, the job's time that goes to its work."""
    busy = {name: busy_share(role) * min(role.wall_ns / max(wall_ns, 1), 1) for name, role in roles.items()}

    def claim(name: str) -> tuple[bool, bool, bool, float]:
        can_hold = name in (*TRAINING_ROLES, DRIVER)
        never_waits = name in TRAINING_ROLES and busy[name] >= SATURATED
        # Runners never wait for a learner that lets their work pile up or go unused. One that mostly sleeps is polling.
        is_full_learner = never_waits and name == LEARNER and not _mostly_sleeps(roles[name])
        return can_hold, is_full_learner, never_waits, busy[name]

    held_ns = dict.fromkeys(roles, 0)
    for name in sorted(roles, key=claim, reverse=True):
        held_ns[name] = min(round(busy[name] * wall_ns), wall_ns - sum(held_ns.values()))
    return held_ns


def _mostly_sleeps(role: Window) -> bool:
    return role.thread_ns.get("blocked", 0) > role.wall_ns / 2


def _as_its_trainer(window: Window, trainer: Window, programs: Mapping[str, Window]) -> Window:
    working_ns = min(round(busy_share(trainer) * trainer.wall_ns), window.wall_ns)
    job = _made_of(window, {WORKER: (trainer, working_ns)})
    job = replace(job, shape=trainer.shape, roles={})
    if not programs:
        return job
    return replace(job, roles={WORKER: trainer, **programs}, held_ns={WORKER: window.wall_ns})


def _made_of(window: Window, work: Mapping[str, tuple[Window, int]]) -> Window:
    """`window` with phases, layers and lines that are so many ns of each role's work, and `wait` for the rest."""
    total = add_windows(scaled_work(role, time) for role, time in work.values() if time)
    phase_ns = Counter(total.phase_ns)
    phase_ns["wait"] = window.wall_ns - sum(time for _, time in work.values())
    longest = max(phase_ns, key=phase_ns.__getitem__)
    phase_ns[longest] += window.wall_ns - phase_ns.total()  # what rounding has lost
    weights = total.phase_cpu_ns if any(total.phase_cpu_ns.values()) else phase_ns
    cpu_scale = sum(window.phase_cpu_ns.values()) / max(sum(weights.values()), 1)
    runners = max((role for role, _ in work.values()), key=lambda role: role.env_calls)
    return replace(
        window,
        phase_ns=+phase_ns,
        phase_cpu_ns={phase: round(weight * cpu_scale) for phase, weight in weights.items()},
        phase_calls=total.phase_calls,
        estimated_ns=total.estimated_ns,
        waited_ns={},
        thread_ns=_thread_times(window, work.values()),
        part_ns=total.part_ns,
        layer_ns=total.layer_ns,
        env_calls=total.env_calls,
        step_hist=runners.step_hist,
        peaks={**window.peaks, "step_ns": runners.peaks.get("step_ns", 0)},
        trails=total.trails,
        stalls=(),  # the owner's are waits for the others
        overhead_ns=window.overhead_ns + total.overhead_ns,
        gpu_fit={},  # it is by the owner's phases
    )


def _thread_times(window: Window, work: Iterable[tuple[Window, int]]) -> dict[str, int]:
    """The job runs, or waits for a core, as each role does during its work. For the rest of the time it is blocked."""
    times: Counter[str] = Counter()
    for role, time in work:
        unblocked = {state: role.thread_ns.get(state, 0) for state in ("running", "ready")}
        unblocked_ns = sum(unblocked.values())
        if unblocked_ns:
            at_work_ns = (unblocked_ns + role.thread_ns.get("blocked", 0)) * busy_share(role)
            factor = time / max(at_work_ns, unblocked_ns)
            times.update({state: int(amount * factor) for state, amount in unblocked.items()})
    if times:
        times["blocked"] = window.wall_ns - times.total()
    free_cores = {name: time for name, time in window.thread_ns.items() if name == "free_cores"}
    return {**times, **free_cores}

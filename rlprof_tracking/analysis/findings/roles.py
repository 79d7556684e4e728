"""Findings about which side of a job waits for which, and how many processes each should have."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from rlprof_tracking.analysis.findings.base import Finding, Steady, short, spare_cores, speedup_without
from rlprof_tracking.analysis.work import busy_share
from rlprof_tracking.records.window import Window

_MORE_CORES = "Add cores, as these have none to spare, and then runners, up to $count."


def _role(run: Steady, name: str) -> dict[str, Any]:
    roles = run.figures["roles"] if run.figures.get("bottleneck_role") else {}
    role: dict[str, Any] = roles.get(name, {"held_pct": 0.0})
    return role


def _share_pct(role: dict[str, Any], *phases: str) -> float:
    return float(sum(role["phase_stats"].get(phase, {}).get("time_fraction_pct", 0.0) for phase in phases))


def slow_sampling(run: Steady) -> Iterator[Finding]:
    role = _role(run, "env_runner")
    if (held := role["held_pct"]) < 40:
        return
    window = run.ranks[0].roles["env_runner"]
    evidence = {"held_pct": held}
    seen = f"The job waits for its env runners {held:.0f} % of the time."
    means = {name: window.worker_ns[name] / steps / 1e6 for name, steps in window.worker_steps.items() if steps}
    if len(means) > 1 and (slowest := max(means.values())) >= 1.5 * (usual := _usual_ms(run, means)):
        name = max(means, key=means.__getitem__)
        seen += f" Runner {name} takes {short(slowest)} ms a step, and the others {short(usual)} ms."
        fix = run.advice("slow_runner", "Give runner $name the same work and hardware as the others.", name=name)
        gain = speedup_without(held * (1 - usual / slowest))
        yield Finding("slow_runner", f"runner {name}", evidence, seen, fix, gain)
        return
    # These are paid once for each call, however many envs it serves.
    per_call = _share_pct(role, "inference", "connectors") / max(100 * busy_share(window), 1)
    if per_call >= 0.5 and (envs := run.meta.env.get("n_envs") or 1) < 8:
        seen += f" Inference and connectors, on batches of {envs}, are {100 * per_call:.0f} % of their work."
        fix = run.advice("few_envs_per_runner", "Step more envs in each runner: $count.", count=4 * envs)
        yield Finding("few_envs_per_runner", "env_runner", evidence, seen, fix, speedup_without(held * per_call / 2))
    else:
        doubled = 2 * (role["threads"] or 1)
        fix = run.advice("few_runners", "Double the runners, to $count.", count=doubled)
        if _take_turns(role, window):
            fix = f"Run {max(role['threads'], 2)} runners as processes: threads take turns at Python's lock."
        elif _wanted_cores(role) > busy_share(window) / 2 and spare_cores(run) < 0.6:
            fix = run.advice("few_runners_and_cores", _MORE_CORES, count=doubled)
        yield Finding("few_runners", "env_runner", evidence, seen, fix, speedup_without(held / 2))


def _wanted_cores(role: dict[str, Any]) -> float:
    """By one of its members."""
    return ((role["cpu_util_pct"] or 0.0) + (role["cpu_contention_pct"] or 0.0)) / 100


def _take_turns(role: dict[str, Any], window: Window) -> bool:
    """Whether its members are threads that together keep about one core of their process busy, and never more."""
    threads_in_process = (role["threads"] or 1) / (role["processes"] or 1)
    if threads_in_process <= 1 and not window.peaks.get("in_owner"):
        return False
    used_cores = threads_in_process * (role["cpu_util_pct"] or 0.0) / 100
    return bool(threads_in_process * _wanted_cores(role) > busy_share(window) / 2 and used_cores < 1.2)


def _usual_ms(run: Steady, means: dict[str, float]) -> float:
    """The time of one step in the runners other than the slowest. Of many runners only the slow ones are listed."""
    window = run.ranks[0].roles["env_runner"]
    name = max(means, key=means.__getitem__)
    busy_ns = window.wall_ns * busy_share(window) - window.worker_ns[name]
    return max(busy_ns, 1) / max(window.env_steps - window.worker_steps[name], 1) / 1e6


def slow_learner(run: Steady) -> Iterator[Finding]:
    if (held := _role(run, "learner")["held_pct"]) < 50:
        return
    seen = f"The job waits for its learner {held:.0f} % of the time."
    usual_fix = "Halve the learner's time: fewer passes over each batch, larger minibatches, more learners$or_gpu."
    fix = run.advice("slow_learner", usual_fix, or_gpu="" if run.meta.on_gpu else ", or a GPU")
    yield Finding("slow_learner", "learner", {"held_pct": held}, seen, fix, speedup_without(held / 2))


def idle_runners(run: Steady) -> Iterator[Finding]:
    """Fewer runners gain no speed, but cost less."""
    role = _role(run, "env_runner")
    count = role.get("threads") or 0
    held = role["held_pct"]
    if count >= 2 and (waiting := role["waits_for_others_pct"]) >= 75 and held <= 25:
        seen = f"{count} env runners wait {waiting:.0f} % of their time."
        seen += f" Half as many would slow the job by at most {held:.0f} %."
        fix = run.advice("idle_runners", "Rent fewer runners: $count.", count=math.ceil(count / 2))
        yield Finding("idle_runners", "env_runner", {"waiting_pct": waiting, "held_pct": held}, seen, fix, None)


def slow_weight_sync(run: Steady) -> Iterator[Finding]:
    if (share := run.share_pct("weight_sync")) >= 15:
        seen = f"Sending and loading weights takes {share:.0f} % of the run."
        fix = run.advice("slow_weight_sync", "Sync less often, or send only the acting network.")
        evidence = {"time_fraction_pct": share}
        yield Finding("slow_weight_sync", "weight_sync", evidence, seen, fix, speedup_without(share), ("weight_sync",))


def slow_inference_server(run: Steady) -> Iterator[Finding]:
    if (held := _role(run, "inference_server")["held_pct"]) >= 50:
        seen = f"The job waits for its inference server {held:.0f} % of the time."
        fix = "Let it serve larger batches, from more envs in each runner, or run a second one."
        gain = speedup_without(held / 2)
        yield Finding("slow_inference_server", "inference_server", {"held_pct": held}, seen, fix, gain)


RULES = (slow_sampling, slow_inference_server, slow_learner, idle_runners, slow_weight_sync)

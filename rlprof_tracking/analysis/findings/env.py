"""Findings about the env. Each needs a large share of the run and a cost that is large in itself."""

from __future__ import annotations

from collections.abc import Iterator

from rlprof_tracking.analysis.findings.base import Finding, Steady, short, spare_cores, speedup_without
from rlprof_tracking.analysis.findings.hardware import worker_threads


def slow_layers(run: Steady) -> Iterator[Finding]:
    env = run.figures.get("env")
    if env is None:
        return
    names = [layer["name"] for layer in env["wrappers"]]
    vector = run.meta.env.get("vector_layer")
    for index, layer in enumerate(env["wrappers"]):
        name = layer["name"]
        ms = layer["overhead_ms"]
        share = run.share_pct("env_step") * layer["overhead_pct"] / 100
        repeated = env["kind"] == "serial" and vector in names[:index]
        each_ms = ms / (env["n_envs"] or 1) if repeated else ms
        evidence = {"time_fraction_pct": share, "ms_per_step": each_ms}
        cost = f"{name} takes {short(each_ms)} ms a step{' in each env' if repeated else ''}, {share:.0f} % of the run."
        if name in run.meta.env.get("base_layers", ()):
            if share >= 35 and each_ms >= 0.4 and not any(worker_threads(run)):
                fix = "Use a compiled or batched version of the simulator, or run more copies of it on more cores."
                yield Finding("slow_env", name, evidence, cost, fix, speedup_without(share), ("env_step", name))
        elif name != vector and share >= 15 and each_ms >= 0.1:
            fix = "Do its work in place, once for all envs in a vector wrapper, or in the policy on the device."
            yield Finding("slow_wrapper", name, evidence, cost, fix, speedup_without(share), ("env_step", name))


def slow_reset(run: Steady) -> Iterator[Finding]:
    share = run.share_pct("env_reset")
    ms = run.call_ms("env_reset")
    if share >= 15 and ms >= 1:
        seen = f"A reset takes {short(ms)} ms, {share:.0f} % of the run."
        fix = (
            "Build the world once in __init__ and only restore its state in reset(), draw from start states made in "
            "advance, or let episodes run longer."
        )
        evidence = {"time_fraction_pct": share, "ms_per_reset": ms}
        yield Finding("slow_reset", "env_reset", evidence, seen, fix, speedup_without(share), ("env_reset",))


def serial_envs(run: Steady) -> Iterator[Finding]:
    env = run.figures.get("env")
    if (
        env is None
        or run.figures.get("bottleneck_role")
        or env["kind"] != "serial"
        or (n_envs := env["n_envs"] or 1) < 2
    ):
        return
    vector = run.meta.env.get("vector_layer")
    layer = next((layer for layer in env["wrappers"] if layer["name"] == vector), None)
    if layer is None or not env["total_overhead_ms"]:
        return
    inner_ms = layer["mean_cumulative_ms"] - layer["overhead_ms"]
    share = run.share_pct("env_step") * inner_ms / env["total_overhead_ms"]
    spare = spare_cores(run)
    if share >= 30 and inner_ms / n_envs >= 0.5 and spare >= 0.6:
        each = f"{short(inner_ms / n_envs)} ms a step"
        seen = f"{n_envs} envs of {each} run one after another, with {spare:.1f} cores idle."
        fix = run.advice("serial_envs", "Run the envs in subprocesses, as SubprocVecEnv and AsyncVectorEnv do.")
        # Envs that wait need no core meanwhile, so more of them than there are cores can overlap.
        cores_each = (run.phase("env_step").get("cpu_util_pct", run.phase("env_step")["avg_util_pct"]) or 0) / 100
        cores_each *= run.meta.cores
        at_once = min(n_envs, 1 + spare / max(cores_each, 0.01))
        evidence = {"time_fraction_pct": share, "ms_per_step": inner_ms / n_envs, "spare_cores": spare}
        yield Finding("serial_envs", str(vector), evidence, seen, fix, speedup_without(share * (1 - 1 / at_once)))


def parallel_envs(run: Steady) -> Iterator[Finding]:
    env = run.figures.get("env")
    parts = run.parts_pct("env_step")
    if env is None or "transport" not in parts or not run.share_pct("env_step"):
        return
    ms = {part: env["total_overhead_ms"] * share / run.share_pct("env_step") for part, share in parts.items()}
    simulation, straggling, transport = (ms.get(part, 0.0) for part in ("simulation", "straggler_wait", "transport"))
    vector = str(run.meta.env.get("vector_layer"))
    n_envs = env["n_envs"] or 1
    if parts["transport"] >= 15 and transport > simulation:
        waited = simulation + straggling + transport
        if simulation * n_envs < waited:
            fix = (
                f"In this process the {n_envs} envs would take about {short(simulation * n_envs)} ms a step, against "
                f"{short(waited)} ms now: use DummyVecEnv, or Gymnasium's SyncVectorEnv."
            )
        else:
            fix = "Send less: uint8 observations, small infos, shared memory."
        if n_envs > run.meta.cores:
            fix += f" With {n_envs} workers on {run.meta.cores:g} cores, part of that time is waiting for a core."
        seen = f"Reaching the workers takes {short(transport)} ms a step, and the env itself {short(simulation)} ms."
        evidence = {"time_fraction_pct": parts["transport"], "transport_ms": transport, "simulation_ms": simulation}
        yield Finding("env_transport", vector, evidence, seen, fix, speedup_without(parts["transport"]))
    if (share := parts.get("straggler_wait", 0.0)) >= 15 and straggling >= 0.5:
        means = {worker: stats["mean_step_ms"] for worker, stats in env.get("workers", {}).items()}
        slowest = max(means, key=means.__getitem__, default=None)
        if slowest is not None and means[slowest] > 2 * min(means.values()):
            fix = f"Worker {slowest} is slow throughout ({short(means[slowest])} ms): give the workers equal work."
        else:
            fix = "Some steps are far slower than most: find them, or put several envs in each worker to even them out."
        seen = f"Every step waits {short(straggling)} ms for its slowest worker."
        evidence = {"time_fraction_pct": share, "straggler_wait_ms": straggling, "simulation_ms": simulation}
        evidence.update({f"step_{name}_ms": value for name, value in env.get("step_time_ms", {}).items()})
        yield Finding("env_stragglers", vector, evidence, seen, fix, speedup_without(share))


RULES = (slow_layers, slow_reset, serial_envs, parallel_envs)

"""From raw amounts to figures: the same arithmetic for one window and for a whole run."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from rlprof_tracking.analysis.gpu_fit import MAX_ERROR_PCT, PhaseUtil
from rlprof_tracking.analysis.gpu_phases import gpu_phase_util
from rlprof_tracking.analysis.phases import layer_statistics, percent, phase_statistics
from rlprof_tracking.analysis.work import busy_share
from rlprof_tracking.records.meta import RunMeta
from rlprof_tracking.records.roles import is_program
from rlprof_tracking.records.window import HIST_BINS_PER_OCTAVE, Window, add_windows

_ROUNDING = 1e-4
#: From this idle fraction on, what holds a GPU back matters more than what takes longest.
_IDLE_GPU_PCT = 25.0
#: Warm-up does not grow with the run, so it is the bottleneck only if it is this much of all the time.
_MOSTLY_WARMUP = 0.6


def figures(ranks: Sequence[Window], meta: RunMeta) -> dict[str, Any]:
    """The figures of one stretch of time, from one window for each rank.

    Counts and rates are those of the job. Times are those of an average rank, over the first one's wall time.
    """
    window = ranks[0] if len(ranks) == 1 else add_windows(ranks)
    to_ms = ranks[0].wall_ns / window.wall_ns / 1e6 if window.wall_ns else 0.0
    cpu_util = min(100.0, percent(sum(window.phase_cpu_ns.values()), window.core_ns)) if window.core_ns else None
    on_gpu = bool(window.gpu_held_ns) or meta.timed_by_trainer
    util = gpu_util(window) if on_gpu else cpu_util
    result: dict[str, Any] = {
        "total_time_ms": ranks[0].wall_ns / 1e6,
        "env_steps": window.env_steps,
        "updates": ranks[0].updates,  # ranks make each update together
        "steps_per_s": steps_per_s(ranks) if meta.counts_steps else None,
        "updates_per_s": ranks[0].updates / ranks[0].wall_ns * 1e9 if ranks[0].wall_ns else None,
        "profiler_overhead_pct": _overhead_pct(window),
        "avg_util_pct": util,
        "idle_fraction_pct": None if util is None else 100 - util,
        "cpu_util_pct": cpu_util,
        "waiting_pct": _thread_pct(window, "blocked"),
        "cpu_contention_pct": _thread_pct(window, "ready"),
    }
    if ranks[0].suspended_ns:
        result["suspended_ms"] = ranks[0].suspended_ns / 1e6
    if window.tokens:
        result["tokens"] = window.tokens
        result["tokens_per_s"] = sum(rank.tokens / rank.wall_ns * 1e9 for rank in ranks if rank.wall_ns)
    if on_gpu:
        result.update(avg_gpu_util_pct=util, gpu_idle_fraction_pct=result["idle_fraction_pct"])
    if seen_ns := sum(window.gpu_sm_seen_ns.values()):
        result["gpu_sm_active_pct"] = percent(sum(window.gpu_sm_active_ns.values()), seen_ns)
    result.update(_phases(window, util, on_gpu, to_ms))
    if meta.timed_by_trainer:
        _adapt_to_trainer(result, window)
    if env := _env(window, meta):
        result["env"] = env
    if window.held_ns:
        result["roles"] = {name: _role(window, name, meta) for name in window.roles}
        longest = max(window.held_ns, key=window.held_ns.__getitem__)
        result["bottleneck_role"] = longest if len(window.held_ns) > 1 else None
    return result


def _adapt_to_trainer(result: dict[str, Any], window: Window) -> None:
    """Takes out what a trainer's own timers do not tell, and adds what each phase cost."""
    result.update(env_steps=window.env_steps or None, profiler_overhead_pct=None)
    for stats in result["phase_stats"].values():
        hours = window.gpu_held_ns / 3.6e12 * stats["time_fraction_pct"] / 100
        util = stats["avg_util_pct"]
        stats["gpu_hours"] = hours or None
        stats["idle_gpu_hours"] = hours * (1 - util / 100) if hours and util is not None else None
        if "forward" in stats.get("parts", ()):  # here the rest of the update is not known to be that
            del stats["parts"]["forward"]


def _role(job: Window, name: str, meta: RunMeta) -> dict[str, Any]:
    """Times add up over its processes. `held_pct` is the share of the job's time that goes to it or waits for it."""
    role = job.roles[name]
    result = figures([role], meta)
    names = [*result, "processes", "threads", "waits_for_others_pct", "busy_cores"]
    unknown: dict[str, Any] = {**dict.fromkeys(names), "phase_stats": {}}
    held_pct = percent(job.held_ns.get(name, 0), job.wall_ns)
    if not role.wall_ns:
        return {**unknown, "held_pct": held_pct}
    processes = role.peaks.get("processes", 1)
    busy_cores = sum(role.phase_cpu_ns.values()) / job.wall_ns if role.core_ns and job.wall_ns else None
    if is_program(role):
        memory_mb = role.peaks.get("host_memory_bytes", 0) / 1e6 or None
        known = {"processes": processes, "busy_cores": busy_cores, "host_memory_mb": memory_mb}
        return {**unknown, "held_pct": None, **known, "cpu_util_pct": result["cpu_util_pct"]}
    threads = role.peaks.get("threads", processes)
    wall_ns = role.wall_ns / threads  # reports come at odd times, so it need not be the job's
    return {
        "processes": processes,
        "threads": threads,
        "held_pct": held_pct,
        "waits_for_others_pct": 100 * (1 - busy_share(role)),
        "busy_cores": busy_cores,
        **result,
        "steps_per_s": role.env_steps * 1e9 / wall_ns if role.env_steps and wall_ns else None,
    }


def _overhead_pct(window: Window) -> float | None:
    restarts_ns = window.restart_ns
    return percent(window.overhead_ns + restarts_ns, window.wall_ns + restarts_ns) if window.wall_ns else None


def _thread_pct(window: Window, state: str) -> float | None:
    total = sum(window.thread_ns.get(name, 0) for name in ("running", "ready", "blocked"))
    return percent(window.thread_ns.get(state, 0), total) if total else None


def steps_per_s(ranks: Sequence[Window]) -> float | None:
    rates = [window.env_steps / window.wall_ns * 1e9 for window in ranks if window.wall_ns]
    return sum(rates) if rates else None


def gpu_util(window: Window) -> float | None:
    seen = sum(window.gpu_seen_ns.values())
    return min(100.0, percent(sum(window.gpu_busy_ns.values()), seen)) if seen else None


def _cpu_phase_util(window: Window) -> dict[str, float]:
    cores = window.core_ns / window.wall_ns if window.wall_ns else 0
    return {
        name: min(100.0, percent(window.phase_cpu_ns.get(name, 0), time * cores))
        for name, time in window.phase_ns.items()
        if time and cores
    }


def _phases(window: Window, util: float | None, on_gpu: bool, to_ms: float) -> dict[str, Any]:
    time_ms = {name: time * to_ms for name, time in window.phase_ns.items() if time}
    if not time_ms:
        return {"bottleneck_phase": None, "bottleneck_basis": None, "slowest_phase": None, "phase_stats": {}}
    cpu = _cpu_phase_util(window)
    by_phase = gpu_phase_util(window, util) if on_gpu else PhaseUtil(cpu)
    phases = phase_statistics(time_ms, by_phase.util_pct, by_phase.joint_util_pct)
    for name, stats in phases.stats.items():
        stats["calls"] = window.phase_calls.get(name)
        if window.estimated_ns.get(name):
            stats["estimated"] = True
        if name in by_phase.error_pct:
            stats["util_error_pct"] = by_phase.error_pct[name]
        if on_gpu:
            stats["cpu_util_pct"] = cpu.get(name)
        if (seen_ns := window.gpu_sm_seen_ns.get(name, 0)) > window.phase_ns[name] / 4:
            stats["gpu_sm_active_pct"] = percent(window.gpu_sm_active_ns.get(name, 0), seen_ns)
    for key, time in window.part_ns.items():
        name, _, part = key.partition("/")
        if name in phases.stats:
            phases.stats[name].setdefault("parts", {})[part] = time * to_ms
    # Algorithms share no entry point for the forward pass, so it is what the other parts leave. Where nothing marks
    # the update, they are all that is seen of it, and leave only rounding errors.
    parts = phases.stats.get("update", {}).get("parts")
    if parts and (forward := time_ms["update"] - sum(parts.values())) > _ROUNDING * time_ms["update"]:
        phases.stats["update"]["parts"] = {"forward": forward, **parts}
    goes_by_waste = on_gpu and util is not None and 100 - util >= _IDLE_GPU_PCT
    ranked = phases
    if 0 < time_ms.get("warmup", 0) < _MOSTLY_WARMUP * sum(time_ms.values()):
        lasting_ms = {name: ms for name, ms in time_ms.items() if name != "warmup"}
        ranked = phase_statistics(lasting_ms, by_phase.util_pct, by_phase.joint_util_pct)
    result = {
        "bottleneck_phase": ranked.bottleneck if goes_by_waste else ranked.slowest,
        "bottleneck_basis": ranked.basis if goes_by_waste else "time",
        "slowest_phase": ranked.slowest,
        "phase_stats": phases.stats,
    }
    if by_phase.joint_error_pct is not None and by_phase.joint_error_pct <= MAX_ERROR_PCT:
        result["joint_util"] = {
            "phases": [name for name in phases.stats if name not in by_phase.util_pct],
            "avg_util_pct": by_phase.joint_util_pct,
            "util_error_pct": by_phase.joint_error_pct,
        }
    return result


def _env(window: Window, meta: RunMeta) -> dict[str, Any] | None:
    order = dict.fromkeys([*meta.env.get("layers", ()), *window.layer_ns])
    names = [name for name in order if name in window.layer_ns]
    if not names or not window.env_calls:
        return None
    inward = accumulate(window.layer_ns[name] / window.env_calls / 1e6 for name in reversed(names))
    env = {"n_envs": meta.env.get("n_envs"), "kind": meta.env.get("kind")}
    env.update(layer_statistics(names, list(inward)[::-1]))
    if meta.env.get("observation_bytes"):
        env["observation_bytes"] = meta.env["observation_bytes"]
    if any(window.step_hist.values()):
        longest = window.peaks.get("step_ns", 0) / 1e6
        env["step_time_ms"] = {
            "p50": min(_quantile_ms(window, 0.5), longest),
            "p99": min(_quantile_ms(window, 0.99), longest),
            "max": longest,
        }
    if window.worker_steps:
        env["workers"] = {
            worker: {"steps": steps, "mean_step_ms": window.worker_ns.get(worker, 0) / steps / 1e6}
            for worker, steps in window.worker_steps.items()
            if steps
        }
    return env


def _quantile_ms(window: Window, quantile: float) -> float:
    bins = sorted((int(index), count) for index, count in window.step_hist.items())
    wanted = quantile * sum(window.step_hist.values())
    counts = accumulate(count for _, count in bins)
    index = next((index for (index, _), count in zip(bins, counts, strict=True) if count >= wanted), bins[-1][0])
    return float(2 ** ((index + 0.5) / HIST_BINS_PER_OCTAVE) / 1e6)


def wasted_pct(result: dict[str, Any], unresolved: str) -> dict[str, float]:
    """The idle fraction, divided among the phases. Those without a figure of their own share the key `unresolved`."""
    idle = result["idle_fraction_pct"]
    if idle is None:
        return {}
    waste = {
        name: stats["time_fraction_pct"] * (1 - stats["avg_util_pct"] / 100)
        for name, stats in result["phase_stats"].items()
        if stats["avg_util_pct"] is not None
    }
    if len(waste) < len(result["phase_stats"]):
        waste[unresolved] = max(idle - sum(waste.values()), 0.0)
    # Estimates by phase need not add up to the measured total exactly.
    total = sum(waste.values())
    return {name: value * idle / total if total else 0.0 for name, value in waste.items()}

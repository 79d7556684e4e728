"""The compute report: what a run used and cost, and how that stands to its budget."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from rlprof_tracking.analysis.figures import gpu_util, steps_per_s
from rlprof_tracking.analysis.phases import percent
from rlprof_tracking.records.meta import RunMeta
from rlprof_tracking.records.window import Window, add_windows

NS_PER_HOUR = 3.6e12
_SETTINGS = ("algorithm", "seed", "precision")


def held_ns(window: Window) -> int:
    """How long the hardware was held. That may be billed also while the process is suspended."""
    return window.wall_ns + window.suspended_ns


def compute_report(ranks: Sequence[Window], meta: RunMeta) -> dict[str, Any]:
    """Hours are those for which the hardware was held, busy or not."""
    job = add_windows(ranks)
    first = ranks[0]
    report: dict[str, Any] = {
        "wall_hours": held_ns(first) / NS_PER_HOUR,
        "cpu_cores": meta.total_cores,
        "cpu_core_hours": job.core_ns * (held_ns(job) / job.wall_ns if job.wall_ns else 1) / NS_PER_HOUR,
        "busy_cpu_core_hours": sum(job.phase_cpu_ns.values()) / NS_PER_HOUR,
        "env_steps": job.env_steps,
        "steps_per_s": steps_per_s(ranks) if meta.counts_steps else None,
        "suspended_hours": first.suspended_ns / NS_PER_HOUR or None,
        "updates": first.updates,
        "updates_per_s": first.updates / first.wall_ns * 1e9 if first.wall_ns else None,
        "peak_host_memory_mb": sum(window.peaks.get("host_peak_bytes", 0) for window in ranks) / 1e6 or None,
    }
    if meta.timed_by_trainer:
        report.update(cpu_cores=None, cpu_core_hours=None, busy_cpu_core_hours=None, env_steps=job.env_steps or None)
    if job.gpu_held_ns:
        hours = job.gpu_held_ns / NS_PER_HOUR
        util = gpu_util(job)
        report.update(
            gpu_model=", ".join(sorted({str(gpu["name"]) for gpu in meta.gpus if gpu.get("name")})) or None,
            gpu_count=len(meta.gpus) or None,
            avg_gpu_util_pct=util,
            gpu_hours=hours,
            idle_gpu_hours=None if util is None else hours * (1 - util / 100),
            steps_per_gpu_hour=job.env_steps / hours if meta.counts_steps else None,
            energy_kwh=sum(job.gpu_energy_mj.values()) / 3.6e9 if job.gpu_energy_mj else None,
            peak_gpu_memory_mb=job.peaks.get("gpu_memory_bytes", 0) / 1e6 or None,
        )
    if len(job.cost) == 1:
        ((currency, cost),) = job.cost.items()
        per_million = cost / job.env_steps * 1e6 if job.env_steps else None
        report.update(cost=cost, currency=currency or None, cost_per_million_steps=per_million)
    elif job.cost:  # resumed in another currency
        report["cost_by_currency"] = dict(job.cost)
    report.update({name: meta.settings.get(name) for name in _SETTINGS})
    report.update(env_id=meta.env.get("id"), n_envs=meta.env.get("n_envs"))
    for phase in ("eval", "checkpoint"):
        settings = {name: value for name, value in meta.settings.items() if name.startswith(f"{phase}_")}
        report.update(settings)
        if settings or phase in job.phase_ns:
            report[f"{phase}_overhead_pct"] = percent(job.phase_ns.get(phase, 0), job.wall_ns)
    report.update(versions=dict(meta.versions), slurm=dict(meta.slurm) or None)
    return {name: value for name, value in report.items() if value is not None}


def recoverable(steady: Sequence[Window], findings: Sequence[Mapping[str, Any]]) -> dict[str, float | None]:
    """The wall hours and the money that the best finding would have saved. Findings say nothing of warm-up.

    Args:
        steady: The run without its warm-up; empty if that is too short to judge.
    """
    if not steady:
        return {"recoverable_hours": None, "recoverable_cost": None}
    share = 1 - 1 / max([1.0, *(finding["max_speedup"] or 0 for finding in findings)])
    first = steady[0]
    working_share = first.wall_ns / held_ns(first)  # faster code does not shorten a suspension
    cost = share * working_share * sum(first.cost.values()) if len(first.cost) == 1 else None
    return {"recoverable_hours": share * first.wall_ns / NS_PER_HOUR, "recoverable_cost": cost}


def spending(ranks: Sequence[Window]) -> dict[str, float]:
    """In the units of a budget."""
    return {
        "gpu_hours": sum(window.gpu_held_ns for window in ranks) / NS_PER_HOUR,
        "wall_hours": held_ns(ranks[0]) / NS_PER_HOUR,
        "cost": sum(ranks[0].cost.values()),
    }


def spent_pct(limits: Mapping[str, float], spent: Mapping[str, float]) -> tuple[float, str]:
    """How much is spent of the limit that is nearest its end, and that limit's name."""
    return max((percent(spent.get(name, 0.0), limit), name) for name, limit in limits.items())


def budget_report(ranks: Sequence[Window], steady: Sequence[Window], meta: RunMeta) -> dict[str, Any]:
    """With a target and a steady rate, also `forecast_pct`: the share of the budget that the whole run needs."""
    spent = spending(ranks)
    report: dict[str, Any] = {"limits": dict(meta.budget), "spent_pct": spent_pct(meta.budget, spent)[0]}
    for unit in ("env_steps", "updates"):
        if unit in meta.target and steady and getattr(steady[0], unit):
            repeats = max(meta.target[unit] - getattr(ranks[0], unit), 0) / getattr(steady[0], unit)
            needed = {name: spent[name] + amount * repeats for name, amount in spending(steady).items()}
            report["forecast_pct"] = spent_pct(meta.budget, needed)[0]
            report["target_fits"] = report["forecast_pct"] <= 100
    return report

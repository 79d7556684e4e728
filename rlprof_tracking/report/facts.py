"""The report's lists of labelled figures: the headline, the compute figures and the run's set-up."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from rlprof_tracking.analysis.verdict import device_kind
from rlprof_tracking.records.meta import RunMeta
from rlprof_tracking.report.page import clip
from rlprof_tracking.report.text import duration, exact, number, pct

_MAX_FACTS = 60

#: By key of the compute report: its label and unit.
_COMPUTE = {
    "wall_hours": ("Wall time", "h"),
    "gpu_model": ("GPU", ""),
    "gpu_count": ("GPUs", ""),
    "gpu_hours": ("GPU hours", ""),
    "idle_gpu_hours": ("Idle GPU hours", ""),
    "avg_gpu_util_pct": ("GPU utilisation", "%"),
    "steps_per_gpu_hour": ("Steps per GPU hour", ""),
    "energy_kwh": ("GPU energy", "kWh"),
    "peak_gpu_memory_mb": ("Peak GPU memory", "MB"),
    "cpu_cores": ("CPU cores", ""),
    "cpu_core_hours": ("Core hours held", ""),
    "busy_cpu_core_hours": ("Core hours busy", ""),
    "peak_host_memory_mb": ("Peak host memory", "MB"),
    "env_steps": ("Env steps", ""),
    "steps_per_s": ("Env steps per second", ""),
    "updates": ("Updates", ""),
    "updates_per_s": ("Updates per second", ""),
    "eval_overhead_pct": ("Time in evaluation", "%"),
    "checkpoint_overhead_pct": ("Time in checkpoints", "%"),
}


class Fact(NamedTuple):
    label: str
    value: str
    aside: str = ""


def headline(summary: Mapping[str, Any]) -> list[Fact]:
    idle, steady, warmup_ms = summary["idle_fraction_pct"], summary["steady_steps_per_s"], summary["warmup_ms"]
    if summary["env_steps"] or not summary["updates"]:
        later = f"{number(steady)} after warm-up" if steady and warmup_ms else ""
        rate = Fact("Steps per second", number(summary["steps_per_s"]), later)
        updates = "1 update" if summary["updates"] == 1 else f"{summary['updates']:,} updates"
        count = Fact("Env steps", f"{summary['env_steps']:,}", updates)
    else:
        rate = Fact("Updates per second", number(summary["updates_per_s"]))
        count = Fact("Updates", f"{summary['updates']:,}")
    tokens = [Fact("Tokens per second", number(summary["tokens_per_s"]))] if "tokens_per_s" in summary else []
    kind = device_kind(summary)
    cores = summary["compute"].get("cpu_cores")
    device = f"of {cores:g} {'core' if cores == 1 else 'cores'}" if kind == "CPU" else clip(summary["device"], 40)
    return [
        Fact(f"{kind} idle", "unknown" if idle is None else f"{idle:.0f} %", device),
        rate,
        *tokens,
        count,
        Fact("Wall time", duration(summary["total_time_ms"]), f"{duration(warmup_ms)} of warm-up" if warmup_ms else ""),
    ]


def compute_facts(summary: Mapping[str, Any]) -> Iterator[Fact]:
    compute = summary["compute"]
    for key, (label, unit) in _COMPUTE.items():
        if key in compute:
            value = compute[key]
            whole = not isinstance(value, str) and float(value).is_integer()
            text = clip(value) if isinstance(value, str) else f"{value:,.0f}" if whole else number(value)
            yield Fact(label, f"{text} {unit}".rstrip())
    if summary.get("gpu_sm_active_pct") is not None:
        yield Fact("GPU multiprocessors active", pct(summary["gpu_sm_active_pct"]))
    if summary.get("suspended_ms"):
        yield Fact("Suspended", duration(summary["suspended_ms"]), "in no phase")
    for key, label in (("cost", "Cost"), ("cost_per_million_steps", "Cost per million steps")):
        if key in compute:
            yield Fact(label, number(compute[key], clip(compute.get("currency", ""))))
    for currency, cost in list(compute.get("cost_by_currency", {}).items())[:_MAX_FACTS]:
        yield Fact("Cost", number(cost, clip(currency)))
    if summary["recoverable_hours"]:
        cost = summary["recoverable_cost"]
        money = number(cost, clip(compute.get("currency", ""))) if cost else ""
        yield Fact("Best finding saves", duration(summary["recoverable_hours"] * 3.6e6), money)
    if budget := summary.get("budget"):
        limits = ", ".join(f"{name}={exact(limit)}" for name, limit in budget["limits"].items())
        yield Fact("Budget spent", pct(budget["spent_pct"]), clip(f"of {limits}"))
        if "forecast_pct" in budget:
            yield Fact("Budget needed to finish", pct(budget["forecast_pct"]))
    if summary["profiler_overhead_pct"] is not None:
        yield Fact("Profiler overhead", pct(summary["profiler_overhead_pct"]))


def setup_facts(meta: RunMeta) -> dict[str, list[Fact]]:
    env = {key: meta.env[key] for key in ("id", "n_envs", "kind") if meta.env.get(key) is not None}
    groups: dict[str, Mapping[str, Any]] = {
        "Settings": meta.settings, "Env": env, "Tags": meta.tags, "Slurm": meta.slurm, "Versions": meta.versions,
    }  # fmt: skip
    facts = {}
    for title, values in groups.items():
        if values:
            facts[title] = [Fact(clip(key, 64), clip(value)) for key, value in list(values.items())[:_MAX_FACTS]]
            if len(values) > _MAX_FACTS:
                facts[title].append(Fact(f"{len(values) - _MAX_FACTS:,} more", "in run.json"))
    return facts

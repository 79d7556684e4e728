"""A run's result in a few sentences, for the terminal and the report alike."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from rlprof_tracking.report.text import number


def device_kind(summary: Mapping[str, Any]) -> str:
    return "GPU" if "gpu_idle_fraction_pct" in summary else "CPU"


def verdict(summary: Mapping[str, Any]) -> list[str]:
    """How idle the device is, then the bottleneck."""
    phase, idle, kind = summary["bottleneck_phase"], summary["idle_fraction_pct"], device_kind(summary)
    if phase is None:
        return ["Nothing has been measured yet."]
    stats = summary["phase_stats"][phase]
    bottleneck = f"Bottleneck: {phase}, {stats['time_fraction_pct']:.0f} % of the time"
    if stats["avg_util_pct"] is not None:
        bottleneck += f" at {stats['avg_util_pct']:.0f} % utilisation"
    elif summary["bottleneck_basis"] == "time":
        bottleneck += " (the slowest phase; its utilisation cannot be told apart)"
    if phase == "env_step" and len(summary.get("env", {}).get("wrappers", ())) > 1:
        bottleneck += f"; its costliest layer is {summary['env']['bottleneck']}"
    idleness = (
        f"The {kind}'s idle fraction is unknown" if idle is None else f"The {kind} is idle {idle:.0f} % of the time"
    )
    return [f"{idleness}.", f"{bottleneck}."]


def gain(finding: Mapping[str, Any]) -> str:
    return "" if finding["max_speedup"] is None else f"up to {number(finding['max_speedup'])}x faster"

"""The figures that every format gives for a GPU, under the keys of `track_gpu_utilization`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from rlprof_tracking.analysis.phases import percent, phase_statistics


def overall_figures(total_ms: float | None, avg_util_pct: float | None) -> dict[str, Any]:
    """The figures that need no phases. An unknown time is left out, and an unknown utilisation is None."""
    figures: dict[str, Any] = {} if total_ms is None else {"total_time_ms": total_ms}
    figures["avg_gpu_util_pct"] = avg_util_pct
    figures["gpu_idle_fraction_pct"] = None if avg_util_pct is None else 100 - avg_util_pct
    return figures


def with_gpu_hours(gpus: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """The result for a tracker's run: its GPUs, each with its hours, and the same figures for all together."""
    each_gpu = {gpu: {**figures, **_hours([figures])} for gpu, figures in gpus.items()}
    return {"gpus": each_gpu, **_hours(gpus.values())}


def _hours(gpus: Iterable[Mapping[str, Any]]) -> dict[str, float]:
    """Empty if none of the GPUs was measured."""
    measured = [gpu for gpu in gpus if gpu["total_time_ms"] and gpu["gpu_idle_fraction_pct"] is not None]
    if not measured:
        return {}
    held = sum(gpu["total_time_ms"] for gpu in measured) / 3.6e6
    idle = sum(gpu["total_time_ms"] * gpu["gpu_idle_fraction_pct"] / 100 for gpu in measured) / 3.6e6
    return {
        "gpu_idle_fraction_pct": round(percent(idle, held), 2),
        "gpu_hours": round(held, 6),
        "idle_gpu_hours": round(idle, 6),
    }


def phase_figures(
    time_ms: Mapping[str, float], util_pct: Mapping[str, float], joint_util_pct: float | None = None
) -> dict[str, Any]:
    """The figures by phase. `bottleneck_basis` appears only where it is not the usual "waste"."""
    phases = phase_statistics(time_ms, util_pct, joint_util_pct)
    basis = {} if phases.basis == "waste" else {"bottleneck_basis": phases.basis}
    return {"phase_stats": phases.stats, "bottleneck_phase": phases.bottleneck, **basis}

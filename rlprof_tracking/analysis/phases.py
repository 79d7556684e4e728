"""Phase and layer statistics, for live runs, stored runs and plain arrays alike."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

#: Amounts that differ by less than this share of their scale are tied.
_TIE = 1e-12


def percent(part: float, whole: float) -> float:
    """`part` as a percentage of `whole`; 0.0 of a zero total."""
    return 100.0 * part / whole if whole else 0.0


def first_largest(values: Sequence[float], tolerance: float) -> int:
    """The index of the first value within `tolerance` of the largest."""
    least = max(values) - tolerance
    return next(index for index, value in enumerate(values) if value >= least)


@dataclass(frozen=True)
class PhaseStatistics:
    stats: dict[str, dict[str, Any]]  #: alphabetical; each `total_time_ms`, `avg_util_pct`, `time_fraction_pct`
    bottleneck: str
    basis: str  #: "waste", or "time" where utilisation is not known by phase
    slowest: str


def phase_statistics(
    time_ms: Mapping[str, float],
    util_pct: Mapping[str, float],
    joint_util_pct: float | None = None,
    resolution_ms: float = 0.0,
) -> PhaseStatistics:
    """Each phase's share of the time, and the phase that wastes most of the device.

    Args:
        time_ms: Time by phase, in the order first seen, which breaks ties. Not empty.
        util_pct: Utilisation of the phases where it is known.
        joint_util_pct: Utilisation of the other phases together, if known.
        resolution_ms: The rounding error of the times, within which phases are tied.
    """
    names = list(time_ms)
    total = sum(time_ms.values())
    tolerance = max(total * _TIE, resolution_ms)
    stats = {
        name: {
            "total_time_ms": time_ms[name],
            "avg_util_pct": util_pct.get(name),
            "time_fraction_pct": percent(time_ms[name], total),
        }
        for name in sorted(names)
    }
    slowest = names[first_largest(list(time_ms.values()), tolerance)]
    utils = [util_pct.get(name, joint_util_pct) for name in names]
    waste = [time_ms[name] * (1 - util / 100) for name, util in zip(names, utils, strict=True) if util is not None]
    if len(waste) == len(names):
        worst = names[first_largest(waste, tolerance)]
        # Among phases that share a joint figure, time alone decides.
        if worst in util_pct or worst != slowest:
            return PhaseStatistics(stats, worst, "waste", slowest)
    return PhaseStatistics(stats, slowest, "time", slowest)


def layer_statistics(names: Sequence[str], cumulative_ms: Sequence[float]) -> dict[str, Any]:
    """The layer table, from the mean time at or below each layer, outermost first."""
    overheads = [outer - inner for outer, inner in zip(cumulative_ms, [*cumulative_ms[1:], 0.0], strict=True)]
    total = cumulative_ms[0]
    return {
        "wrappers": [
            {"name": name, "mean_cumulative_ms": mean, "overhead_ms": own, "overhead_pct": percent(own, total)}
            for name, mean, own in zip(names, cumulative_ms, overheads, strict=True)
        ],
        "bottleneck": names[first_largest(overheads, max(cumulative_ms) * _TIE)],
        "total_overhead_ms": total,
    }

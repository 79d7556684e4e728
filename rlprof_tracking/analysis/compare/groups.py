"""The speed of runs that share their settings, and how it stands to that of other runs."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any

from rlprof_tracking.analysis.compare.pace import Pace, StepCost
from rlprof_tracking.analysis.noise import ROUNDING, Noise, Scatter, gap, run_to_run

#: Two single runs do not show how runs vary. So their range must clear 1 by this factor to count.
SINGLE_RUN_ALLOWANCE = 1.2
COST_KINDS = ("phases", "layers")
_MAX_LOG_MARGIN = 20.0


def typical(values: Iterable[float | None]) -> float | None:
    """The geometric mean of the values above 0, or else the 0 that was measured."""
    known = [value for value in values if value is not None]
    positive = [value for value in known if value]
    if not positive:
        return known[0] if known else None
    # Relative to the first, so that equal values give exactly that value.
    first = positive[0]
    return first * math.exp(fmean(math.log(value / first) for value in positive))


def mean_of(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


class RunGroup:
    """The runs of one setting. Speeds are compared as logarithms, so that a range is a factor either way."""

    def __init__(self, name: str, paces: Sequence[Pace]) -> None:
        self.name = name
        self.paces = paces
        self.timed = [pace for pace in paces if pace.rate]  #: those that made steps
        self.rate = typical(pace.rate for pace in paces)
        log_rates = [math.log(pace.rate) for pace in paces if pace.rate]
        noise_within = self.timed[0].relative_noise if len(self.timed) == 1 else None
        self.speed = Scatter.of(log_rates, noise_within) if log_rates else None
        self.costs = {kind: self._costs(kind) for kind in COST_KINDS}

    def _costs(self, kind: str) -> dict[str, Scatter]:
        """Milliseconds a step, scaled so that the phases add up to the group's own time for a step."""
        if not self.rate:
            return {}
        mean_step_ms = fmean(pace.total.ms for pace in self.timed if pace.total)
        scale = 1000 / self.rate / mean_step_ms
        tables = [pace.costs[kind] for pace in self.timed]
        samples = {}
        for name in dict.fromkeys(name for table in tables for name in table):
            costs = [table.get(name, StepCost(0.0, None)) for table in tables]
            noise_within = costs[0].noise if len(costs) == 1 else None
            samples[name] = Scatter.of([cost.ms * scale for cost in costs], noise_within)
        return samples

    def figures(self) -> dict[str, Any]:
        runs = [pace.part.figures for pace in self.paces]
        bottlenecks = Counter(run["bottleneck_phase"] for run in runs if run["bottleneck_phase"])
        return {
            "steps_per_s": typical(run["steps_per_s"] for run in runs),
            "updates_per_s": typical(run["updates_per_s"] for run in runs),
            "ms_per_step": 1000 / self.rate if self.rate else None,
            "idle_fraction_pct": mean_of(run["idle_fraction_pct"] for run in runs),
            "bottleneck_phase": max(bottlenecks, key=bottlenecks.__getitem__, default=None),
        }


class Yardstick:
    """Judges differences by the noise that `groups` show.

    Args:
        comparisons: How many are made, of which at most 5 % may hold any false alarm.
        allowance: The factor by which a range from windows alone must clear 1.
    """

    def __init__(self, groups: Sequence[RunGroup], comparisons: int = 1, allowance: float = 1.0) -> None:
        self._groups = groups
        self._comparisons = comparisons
        self._allowance = allowance
        self._speed_noise = run_to_run(group.speed for group in groups if group.speed)
        self._cost_noise: dict[tuple[str, str], Noise | None] = {}

    def speed(self, group: RunGroup, baseline: RunGroup) -> dict[str, Any]:
        speedup = group.rate / baseline.rate if baseline.rate and group.rate is not None else None
        result: dict[str, Any] = {"speedup": speedup, "speedup_range": None, "beyond_noise": None, "noise_from": None}
        if group is baseline or not (speedup and group.speed and baseline.speed):
            return result
        found = gap(group.speed, baseline.speed, self._comparisons, self._speed_noise)
        if found.margin is None:
            return result
        factor = math.exp(min(found.margin, _MAX_LOG_MARGIN))
        beyond_noise = found.exceeds_noise()
        clearance = abs(found.size) - found.margin
        if beyond_noise and not found.between_runs and clearance < math.log(self._allowance):
            beyond_noise = None
        result["speedup_range"] = [speedup / factor, speedup * factor]
        result["beyond_noise"] = beyond_noise
        result["noise_from"] = "runs" if found.between_runs else "windows"
        return result

    def entry(self, group: RunGroup, baseline: RunGroup) -> dict[str, Any]:
        """All that a comparison says of the group's speed."""
        entry = {"name": group.name, **group.figures(), **self.speed(group, baseline)}
        for kind in COST_KINDS:
            entry[kind] = {
                name: {"ms_per_step": cost.centre, "beyond_noise": self._differs(kind, name, group, baseline)}
                for name, cost in group.costs[kind].items()
            }
        return entry

    def _differs(self, kind: str, name: str, group: RunGroup, baseline: RunGroup) -> bool | None:
        before = baseline.costs[kind].get(name)
        if group is baseline or before is None:
            return None
        if (kind, name) not in self._cost_noise:
            tables = (each.costs[kind] for each in self._groups)
            self._cost_noise[kind, name] = run_to_run(table[name] for table in tables if name in table)
        found = gap(group.costs[kind][name], before, self._comparisons, self._cost_noise[kind, name])
        return found.exceeds_noise(before.centre * ROUNDING)

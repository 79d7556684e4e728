"""`rlprof usage`: what many runs used together, in all and for each value of a tag."""

from __future__ import annotations

import json
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rlprof_tracking.analysis.compare.groups import mean_of
from rlprof_tracking.analysis.compare.learning import Attempt, Attempts, cheapest
from rlprof_tracking.records.meta import STATUSES, RunMeta

#: The figures of a compute report that add up over runs.
AMOUNTS = (
    "wall_hours", "gpu_hours", "idle_gpu_hours", "cpu_core_hours", "busy_cpu_core_hours", "energy_kwh", "env_steps",
)  # fmt: skip


@dataclass(frozen=True)
class RunUsage:
    meta: RunMeta
    compute: Mapping[str, Any]  #: see `compute_report`
    episode_return: float | None
    attempt: Attempt | None  #: with a target


def group_name(value: str | None) -> str:
    return "(no tag)" if value is None else value


def env_id(meta: RunMeta) -> object:
    return meta.env.get("id") or meta.settings.get("env_id")


def add_up_usage(runs: Sequence[RunUsage], by: str | None, target: float | None) -> dict[str, Any]:
    """With `by`, also a group for each value of that tag, in order, and then one for the runs that lack it."""
    groups: defaultdict[str | None, list[RunUsage]] = defaultdict(list)
    if by is not None:
        for run in runs:
            value = str(run.meta.tags[by]) if by in run.meta.tags else None
            groups[value].append(run)
    values = sorted(groups, key=lambda value: (value is None, value))
    total = _total(runs)
    attempts = {group_name(value): _attempts(groups[value]) for value in values}
    return {
        "by": by,
        "groups": [{"value": value, **_total(groups[value])} for value in values],
        "total": total,
        "target_return": target,
        "cheapest": cheapest(attempts, None) if len(total["env_ids"]) <= 1 else None,
    }


def _attempts(runs: Sequence[RunUsage]) -> Attempts:
    return Attempts(run.attempt for run in runs if run.attempt)


def _total(runs: Sequence[RunUsage]) -> dict[str, Any]:
    """An amount that no run measured is left out."""
    reports = [run.compute for run in runs]
    statuses = Counter(run.meta.status for run in runs)
    by_status = {name: statuses[name] for name in STATUSES if statuses[name]}
    total: dict[str, Any] = {"runs": len(runs), "statuses": by_status}
    for name in AMOUNTS:
        if amounts := [report[name] for report in reports if name in report]:
            total[name] = sum(amounts)
    if total.pop("busy_cpu_core_hours", None):
        total["idle_cpu_core_hours"] = math.fsum(
            max(report.get("cpu_core_hours", 0) - report["busy_cpu_core_hours"], 0)
            for report in reports
            if report.get("busy_cpu_core_hours")
        )
    if "gpu_hours" in total:
        unmeasured = (report for report in reports if "idle_gpu_hours" not in report)
        total["unmeasured_gpu_hours"] = sum(report.get("gpu_hours", 0) for report in unmeasured)
    if "energy_kwh" in total:
        total["runs_with_energy"] = sum("energy_kwh" in report for report in reports)
    costs = [_costs(report) for report in reports]
    currencies = sorted({currency for cost in costs for currency in cost})
    if currencies:
        total["cost"] = {currency: math.fsum(cost.get(currency, 0) for cost in costs) for currency in currencies}
    seeds = [str(run.meta.settings["seed"]) for run in runs if "seed" in run.meta.settings]
    total.update(
        runs_without_gpu_count=sum(run.meta.timed_by_trainer and not run.meta.gpus for run in runs) or None,
        runs_without_cost=costs.count({}),
        hardware=_hardware(reports),
        seeds=len(set(seeds)) or None,
        runs_without_seed=len(runs) - len(seeds),
        configurations=len({_configuration(run.meta) for run in runs}),
        algorithms=_names(report.get("algorithm") for report in reports),
        env_ids=_names(env_id(run.meta) for run in runs),
        to_target=_attempts(runs).to_json() if runs[0].attempt else None,
    )
    if len(total["env_ids"]) <= 1:  # returns of different envs have no mean
        total["episode_return"] = mean_of(run.episode_return for run in runs)
    return {name: value for name, value in total.items() if value is not None}


def _costs(report: Mapping[str, Any]) -> dict[str, float]:
    if "cost" in report:
        return {str(report.get("currency", "")): report["cost"]}
    return dict(report.get("cost_by_currency", {}))


def _hardware(reports: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Each kind of machine that a run held, the most used first. A GPU's model and count may be unknown."""
    kinds: dict[str, dict[str, Any]] = {}
    for report in reports:
        kind = {"cpu_cores": report.get("cpu_cores")}
        if "gpu_hours" in report:
            kind.update(gpu_model=report.get("gpu_model"), gpu_count=report.get("gpu_count"))
        entry = kinds.setdefault(json.dumps(kind), {**kind, "runs": 0})
        entry["runs"] += 1
        for name in ("wall_hours", "gpu_hours"):
            if name in report:
                entry[name] = entry.get(name, 0) + report[name]
    return sorted(kinds.values(), key=lambda entry: -entry["wall_hours"])


def _configuration(meta: RunMeta) -> str:
    settings = {name: value for name, value in meta.settings.items() if name != "seed"}
    return json.dumps([settings, meta.env.get("id"), meta.env.get("n_envs")], sort_keys=True)


def _names(values: Iterable[object]) -> list[str]:
    return sorted({str(value) for value in values if value})

"""Runs and groups of runs beside the first: speed, its cause, the cost of a target, settings and noise.

Each run is cut down to a `ComparedRun`. Its speed is a `Pace`, and the paces of one setting are a `RunGroup`.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from rlprof_tracking.analysis.compare import notes
from rlprof_tracking.analysis.compare.causes import cause
from rlprof_tracking.analysis.compare.grouping import Grouping, differing, group_by, group_seeds
from rlprof_tracking.analysis.compare.groups import SINGLE_RUN_ALLOWANCE, RunGroup, Yardstick, mean_of
from rlprof_tracking.analysis.compare.learning import Attempts, cheapest
from rlprof_tracking.analysis.compare.pace import Pace, common_unit
from rlprof_tracking.analysis.compare.runs import ComparedRun
from rlprof_tracking.analysis.noise import ROUNDING, margin


def compare_runs(
    runs: Sequence[ComparedRun], by: Sequence[str] = (), target: float | None = None, basis: str = "wall"
) -> dict[str, Any]:
    """The figures of `rlprof compare --json`. The first run is the baseline, and what cannot be known is `None`.

    Args:
        by: The tags or settings that make a group. By default, runs that differ only in their seed do.
        target: The return whose cost is compared.
        basis: With "cpu", speeds and phases go by CPU time.
    """
    if not runs:
        raise ValueError("there is no run to compare")
    unit = common_unit(runs)
    paces = [Pace(run, unit, basis) for run in runs]
    settings = [run.settings for run in runs]
    grouping = group_by(settings, by) if by else group_seeds([run.name for run in runs], settings)
    grouping = _numbered(grouping)
    groups = [RunGroup(name, _distinct([paces[index] for index in members])) for name, members in grouping]
    result = compare_groups(groups, unit, target)

    group_of = {index: name for name, members in grouping for index in members}
    yardstick = Yardstick(groups)
    singles = [RunGroup(pace.name, [pace]) for pace in paces]
    entries = []
    for index, single in enumerate(singles):
        speed = yardstick.entry(single, singles[0])
        entries.append({**speed, "group": group_of[index], **_run_facts(paces[index], target)})
    all_notes = [*notes.about_runs(paces, unit), *notes.about_grouping(grouping, groups, settings), *result["notes"]]
    starved = notes.about_starving(paces) if basis == "wall" else None
    all_notes = [starved, *all_notes] if starved else [*notes.about_basis(paces, basis), *all_notes]
    return {
        **result,
        "basis": basis,
        "starved_unequally": bool(starved),
        "runs": entries,
        "settings": differing(settings),
        "notes": all_notes,
    }


def compare_groups(groups: Sequence[RunGroup], unit: str, target: float | None) -> dict[str, Any]:
    """Each group against the first, and which is fastest and cheapest. Their names must differ."""
    comparisons = max(len(groups) - 1, 1)
    yardstick = Yardstick(groups, comparisons, SINGLE_RUN_ALLOWANCE)
    entries = [_group_entry(group, groups[0], yardstick) for group in groups]
    by_speed = sorted((group for group in groups if group.rate), key=lambda group: -(group.rate or 0))
    all_notes = [*notes.about_noise(groups, entries), *notes.about_returns(groups, target)]
    best = None
    if target is not None:
        attempts = {group.name: Attempts(pace.run.attempt for pace in group.paces) for group in groups}
        for entry in entries:
            entry["to_target"] = attempts[entry["name"]].to_json()
        best = cheapest(attempts, by_speed[0].name if by_speed else None)
        all_notes += notes.about_attempts(attempts, best)
    cheapest_name = best["name"] if best else None
    return {
        "unit": unit,
        "target_return": target,
        "groups": entries,
        "fastest": _fastest(groups, by_speed, cheapest_name, yardstick) if by_speed else None,
        "cheapest": best,
        "notes": all_notes,
    }


def _fastest(
    groups: Sequence[RunGroup], by_speed: Sequence[RunGroup], cheapest_name: str | None, yardstick: Yardstick
) -> dict[str, Any]:
    """The fastest group beside a `rival`: the cheapest, or else the first, or else the slowest."""
    fastest, *others = by_speed
    candidates = [group for group in others if group.name == cheapest_name]
    candidates += [groups[0], by_speed[-1]]
    rival = next((group for group in candidates if group in others), None)
    leads = [yardstick.speed(fastest, other)["beyond_noise"] for other in others]
    if groups[0] not in (fastest, rival):  # any two groups could have been this pair
        pairs = max(math.comb(len(groups), 2), 1)
        yardstick = Yardstick(groups, pairs, SINGLE_RUN_ALLOWANCE)
    speed = yardstick.speed(fastest, rival or fastest)
    may_differ = speed["beyond_noise"] is not False
    return {
        "name": fastest.name,
        "rival": rival and rival.name,
        **speed,
        "cause": cause(rival, fastest) if rival and may_differ else None,
        "ahead_of_all": _all_hold(leads),
    }


def _all_hold(answers: Sequence[bool | None]) -> bool | None:
    """`None` stands for unknown."""
    if False in answers:
        return False
    if None in answers or not answers:
        return None
    return True


def _numbered(grouping: Grouping) -> Grouping:
    """With a number after each name that stands twice."""
    counts = Counter(name for name, _ in grouping)
    return [(name if counts[name] == 1 else f"{name} #{members[0] + 1}", members) for name, members in grouping]


def _distinct(paces: Sequence[Pace]) -> list[Pace]:
    """A run that is named twice, or once as a tracker's copy, is no repeat, and would make the noise look small."""
    distinct: dict[int, Pace] = {}
    for pace in paces:
        distinct.setdefault(pace.run.identity, pace)
    return list(distinct.values())


def _group_entry(group: RunGroup, first: RunGroup, yardstick: Yardstick) -> dict[str, Any]:
    entry = {"name": group.name, "runs": len(group.paces), **yardstick.entry(group, first)}
    why = None
    if group is not first and entry["speedup"] and entry["beyond_noise"] is not False:
        why = cause(first, group) if entry["speedup"] > 1 else cause(group, first)
    return {
        **entry,
        "cause": why,
        "episode_return": mean_of(pace.run.episode_return for pace in group.paces),
        "to_target": None,
    }


def _run_facts(pace: Pace, target: float | None) -> dict[str, Any]:
    """What is said of a run and not of a group."""
    noise = pace.relative_noise
    return {
        "noise_pct": 100 * margin(noise) if noise else None,
        "windows": pace.part.window_count,
        "basis": "steady" if pace.is_steady else "whole_run",
        "status": pace.run.meta.status,
        "cpu_contention_pct": pace.part.figures["cpu_contention_pct"],
        "device": pace.run.meta.device,
        "episode_return": pace.run.episode_return,
        "to_target": None if target is None else pace.run.to_target,
    }


def slower_runs(entries: Sequence[Mapping[str, Any]], limit_pct: float) -> dict[str, float]:
    """By name, how many percent below the first one's rate each run or group is, where that is more than `limit_pct`.

    Raises `ValueError` if a speed-up is unknown, since passing in silence would hide a broken check.
    """
    slower = {}
    for entry in entries:
        if entry["speedup"] is None:
            raise ValueError(f"cannot tell whether a run is slower: {entry['name']} has no measured steps")
        loss_pct = 100 * (1 - entry["speedup"])
        if loss_pct > limit_pct + ROUNDING:
            slower[entry["name"]] = loss_pct
    return slower

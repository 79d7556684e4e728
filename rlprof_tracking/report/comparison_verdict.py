"""The one sentence of a comparison: which setting is faster, which reaches the target cheaper, and why."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from rlprof_tracking.report.text import ABSENT, SPENDING_HEADINGS, duration, exact, number, reached_runs, spent_phrase

Figures = Mapping[str, Any]

_REASONS = {
    "steps": "it needs {} fewer env steps",
    "speed": "its steps are {} as fast",
    "time": "it needs {} less time",
    "hardware": "its hour costs {} less",
    "reliability": "more of its runs get there",
}
#: A return that is lower by less than this share is not worth a warning: seeds of one setting differ as much.
_SAME_RETURN = 0.2
#: A range whose ends are further apart than this factor says nothing.
_WIDEST_RANGE = 1000
#: Between settings of the same speed, a phase is named if it differs by this share of a step.
_NOTABLE_SHARE = 0.1
#: In place of "cheaper", where prices in several currencies cannot be compared.
_LESS = {"wall_hours": "in less time", "gpu_hours": "in fewer GPU hours"}


def times(factor: float | None) -> str:
    if factor is None:
        return ABSENT
    return f"{factor:,.2f}x" if factor >= 0.1 else f"{number(factor)}x"


def range_text(ends: Sequence[float] | None) -> str:
    if not ends:
        return ABSENT
    return "too wide to tell" if ends[1] > _WIDEST_RANGE * ends[0] else " to ".join(map(times, ends))


def is_by_cpu(comparison: Figures) -> bool:
    return comparison.get("basis") == "cpu"


def step_name(comparison: Figures) -> str:
    return str(comparison["unit"]).replace("_", " ")


def verdict(comparison: Figures, labels: Mapping[str, str] | None = None) -> str:
    """From the result of `compare_groups`. `labels` stand in for the groups' names."""
    groups = {group["name"]: group for group in comparison["groups"]}
    labels = labels or {name: name for name in groups}
    speed = _speed(comparison, labels)
    if is_by_cpu(comparison) and len(groups) > 1:
        speed = f"By CPU time, {speed}"
    lead = comparison["fastest"]
    if comparison["target_return"] is None:
        return f"{speed}{_lower_return(groups, lead, labels)}."
    best = comparison["cheapest"]
    attempts = {name: group["to_target"] for name, group in groups.items()}
    learning = target_clause(attempts, best, comparison["target_return"], labels)
    if best is None:
        return f"{speed}{_lower_return(groups, lead, labels)}; {learning}."
    winners_differ = _may_lead(lead) and _may_lead(best) and lead["name"] != best["name"]
    return f"{speed}, but {learning}." if winners_differ else f"{speed}; {learning}."


def _may_lead(winner: Figures | None) -> bool:
    """Whether it has a rival, and its lead is not known to be noise."""
    return winner is not None and winner["rival"] is not None and winner["beyond_noise"] is not False


def _speed(comparison: Figures, labels: Mapping[str, str]) -> str:
    lead = comparison["fastest"]
    first, *others = comparison["groups"]
    if not others:
        runs = f"all {first['runs']} runs are" if first["runs"] > 1 else "the only run is"
        pace = f", at {number(first['steps_per_s'])} steps/s" if first["steps_per_s"] else ""
        return f"No settings to compare: {runs} of {labels[first['name']]}{pace}"
    if lead is None or lead["rival"] is None:
        blank = next(group for group in comparison["groups"] if not group["ms_per_step"])
        other = others[0] if blank is first else first
        return f"{labels[other['name']]} cannot be compared with {labels[blank['name']]}, which counted no steps"
    name = labels[lead["name"]]
    rival = labels[lead["rival"]]
    # The table holds each group against the first, so the sentence gives that figure too.
    is_reversed = lead["name"] == first["name"]
    shown = next(group for group in others if group["name"] == lead["rival"]) if is_reversed else lead
    size = f"{rival} runs at {times(shown['speedup'])}" if is_reversed else times(shown["speedup"])
    if shown["speedup_range"]:
        size += f", range {range_text(shown['speedup_range'])}"
    if lead["beyond_noise"] is False or round(lead["speedup"], 2) == 1:
        earlier, later = (group for group in comparison["groups"] if group["name"] in (lead["name"], lead["rival"]))
        yet = _phase_that_differs(first, later, comparison, labels) if earlier is first else ""
        return f"{name} and {rival} do not differ in speed beyond the noise ({size}){yet}"
    if lead["noise_from"] != "runs":
        size += "; single runs" if lead["beyond_noise"] else "; single runs cannot tell that from noise"
    why = f" because {rival} {cause_text(lead['cause'], comparison)}" if lead["cause"] else ""
    verb = "is" if lead["beyond_noise"] else "looks"
    return f"{name} {verb} faster than {rival} ({size}){why}"


def _phase_that_differs(first: Figures, other: Figures, comparison: Figures, labels: Mapping[str, str]) -> str:
    """One phase may clearly differ while another makes up for it, or makes the total too noisy to tell."""
    extra_ms = {
        phase: cost["ms_per_step"] - first["phases"][phase]["ms_per_step"]
        for phase, cost in other["phases"].items()
        if cost["beyond_noise"]
    }
    phase = max(extra_ms, key=lambda name: abs(extra_ms[name]), default=None)
    if phase is None or abs(extra_ms[phase]) < _NOTABLE_SHARE * first["ms_per_step"]:
        return ""
    slower = other if extra_ms[phase] > 0 else first
    cause = {"phase": phase, "extra_ms_per_step": abs(extra_ms[phase]), "layer": None, "hotspot": None}
    return f", though {labels[slower['name']]} {cause_text(cause, comparison)}"


def cause_text(cause: Figures, comparison: Figures) -> str:
    """What the slower group does, as in "spends 2 ms more per env step in update"."""
    places = [f"the layer {cause['layer']}"] if cause["layer"] else []
    if spot := cause["hotspot"]:
        places.append(f"{spot['file']}:{spot['line']} in {spot['function']}")
    where = f" ({', '.join(places)})" if places else ""
    extra_ms = cause["extra_ms_per_step"]
    extra = number(extra_ms, "ms") if extra_ms < 1000 else duration(extra_ms)
    clock = " CPU time" if is_by_cpu(comparison) else ""
    return f"spends {extra} more{clock} per {step_name(comparison)} in {cause['phase']}{where}"


def _lower_return(groups: Mapping[str, Figures], lead: Figures | None, labels: Mapping[str, str]) -> str:
    if lead is None or not _may_lead(lead):
        return ""
    returns = {name: group["episode_return"] for name, group in groups.items() if group["episode_return"] is not None}
    if lead["name"] not in returns:
        return ""
    top = max(returns, key=returns.__getitem__)
    own = returns[lead["name"]]
    highest = returns[top]
    if highest - own <= _SAME_RETURN * max(abs(own), abs(highest)):
        return ""
    return f", but {labels[top]} ends with a higher return ({number(highest)} against {number(own)})"


def target_clause(
    attempts: Mapping[str, Figures], best: Figures | None, target: float, labels: Mapping[str, str]
) -> str:
    """From each group's `to_target`, and the result of `cheapest`."""
    goal = f"a return of {exact(target)}"
    if best is None:
        tried = sum(each["runs_with_returns"] for each in attempts.values())
        return f"no run reached {goal}" if tried else f"no run has returns, so what {goal} costs is unknown"
    name = labels[best["name"]]
    own = attempts[best["name"]]
    price = spent_phrase(own, best["measure"])
    if best["rival"] is None:
        return f"{name} reaches {goal} for {price} ({reached_runs(own)} runs)"
    rival = labels[best["rival"]]
    other = attempts[best["rival"]]
    counts = f"{reached_runs(own)} runs got there, against {reached_runs(other)}"
    if not other["reached_runs"]:
        return f"{name} reaches {goal} for {price} and {rival} never did ({counts})"
    prices = f"{price} against {spent_phrase(other, best['measure'])}"
    if best["beyond_noise"] is False or best["reason"] is None:
        alike = "at costs" if best["currencies"] is None else f"in amounts of {SPENDING_HEADINGS[best['measure']]}"
        return f"{name} and {rival} reach {goal} {alike} that the runs cannot tell apart ({prices}; {counts})"
    why = _REASONS[best["reason"]["kind"]].format(times(best["reason"]["factor"]))
    if best["reason"]["kind"] == "hardware" and best["measure"] == "gpu_hours":
        why = f"it holds {times(best['reason']['factor'])} fewer GPUs"
    reaches = "reaches" if best["beyond_noise"] else "seems to reach"
    better = "cheaper" if best["currencies"] is None else _LESS[best["measure"]]
    return f"{name} {reaches} {goal} {better} than {rival} because {why} ({prices}; {counts})"

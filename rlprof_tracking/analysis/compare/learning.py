"""What a target return costs a setting, over all its runs, and which setting gets there cheapest."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from rlprof_tracking.analysis.noise import Scatter, gap, run_to_run
from rlprof_tracking.analysis.returns import SPENDING, LearningCurve, spent_in_all, to_target
from rlprof_tracking.records.meta import RunMeta
from rlprof_tracking.records.window import Window


@dataclass(frozen=True)
class Attempt:
    """One run's try at a target."""

    reached: bool | None  #: `None` for a run without returns
    spent: Mapping[str, Any]  #: until it reached the target, or else until it ended; by the keys of `SPENDING`
    currency: str | None
    seed: tuple[str, ...] = ()  #: see `seed_of`

    @classmethod
    def of(cls, curve: LearningCurve, ranks: Sequence[Window], target: float, seed: tuple[str, ...] = ()) -> Attempt:
        result = to_target(curve, ranks, target)
        spent = result if result["reached"] else spent_in_all(ranks)
        return cls(result["reached"], spent, next(iter(ranks[0].cost), None), seed)


class Attempts:
    """Those of one setting. The target costs it all that its runs spent on it, over the number that got there.

    So a run that never gets there counts against the setting, with all that it used.
    """

    def __init__(self, attempts: Iterable[Attempt]) -> None:
        self.known = [attempt for attempt in attempts if attempt.reached is not None]
        self.reached = sum(bool(attempt.reached) for attempt in self.known)
        self.missed = len(self.known) - self.reached

    @property
    def success_rate(self) -> float:
        return self.reached / len(self.known)

    def amounts(self, measure: str) -> list[float]:
        """Of each run; empty unless all have one in the same unit."""
        amounts = [attempt.spent[measure] for attempt in self.known]
        is_mixed = measure == "cost" and len({attempt.currency for attempt in self.known}) > 1
        return [] if is_mixed or None in amounts else amounts

    def per_success(self, measure: str) -> float | None:
        amounts = self.amounts(measure)
        return sum(amounts) / self.reached if amounts and self.reached else None

    def to_json(self) -> dict[str, Any]:
        spent = {measure: self.per_success(measure) for measure in SPENDING}
        if spent["env_steps"] is not None:
            spent["env_steps"] = round(spent["env_steps"])
        currency = None if spent["cost"] is None else self.known[0].currency
        return {
            "reached_runs": self.reached if self.known else None,
            **spent,
            "currency": currency or None,
            "runs_with_returns": len(self.known),
        }

    def sample(self, measure: str) -> Scatter | None:
        """The logarithm of `per_success`. A run moves it by what it spent, and by whether it got there."""
        amounts = self.amounts(measure)
        cost = self.per_success(measure)
        if not cost or not all(amounts):
            return None
        mean_amount = fmean(amounts)
        influences = []
        for attempt, amount in zip(self.known, amounts, strict=True):
            by_spending = math.log(amount / mean_amount)
            by_outcome = bool(attempt.reached) / self.success_rate
            influences.append(by_spending - by_outcome)
        return Scatter(math.log(cost), self._by_seed(influences).deviations)

    def floor(self, measure: str) -> Scatter | None:
        """The logarithm of what a run needs at the least: as if those that missed had got there as they ended."""
        amounts = self.amounts(measure)
        if not amounts or not all(amounts):
            return None
        return self._by_seed([math.log(amount) for amount in amounts])

    def _by_seed(self, values: Sequence[float]) -> Scatter:
        """From a value for each run. Runs of one seed learn alike, so together they are one sample."""
        seeds: dict[object, list[float]] = {}
        for index, (attempt, value) in enumerate(zip(self.known, values, strict=True)):
            seeds.setdefault(attempt.seed or index, []).append(value)
        return Scatter.of([fmean(own) for own in seeds.values()])

    @property
    def repeats_a_seed(self) -> bool:
        seeds = [attempt.seed for attempt in self.known if attempt.seed]
        return len(set(seeds)) < len(seeds)


def shared_target(runs: Iterable[RunMeta]) -> float | None:
    """The `target_return` of the runs that have one, if they agree."""
    own = {meta.target_return for meta in runs} - {None}
    return own.pop() if len(own) == 1 else None


def common_measure(attempts: Iterable[Attempt]) -> str:
    """Money if every run has a price in one currency, or else GPU hours if every run has those, or else time."""
    everything = Attempts(attempts)
    for measure in ("cost", "gpu_hours"):
        if min(everything.amounts(measure), default=0) > 0:
            return measure
    return "wall_hours"


def cheapest(groups: Mapping[str, Attempts], fastest: str | None) -> dict[str, Any] | None:
    """The group that reaches the target for least, beside a `rival`: the fastest group, or else the next cheapest."""
    measure = common_measure(attempt for group in groups.values() for attempt in group.known)
    costs = {name: cost for name, group in groups.items() if (cost := group.per_success(measure)) is not None}
    if not costs:
        return None
    samples = {name: sample for name, group in groups.items() if (sample := group.sample(measure))}
    floors = {name: floor for name, group in groups.items() if (floor := group.floor(measure))}
    noise = run_to_run(samples.values())
    pairs = max(math.comb(len(floors), 2), 1)

    def differ(one: str, other: str | None) -> bool | None:
        """Whether `other` costs more than `one` beyond the noise; `None` if the runs cannot tell."""
        if one not in samples or other not in floors:
            return None
        if not groups[one].missed:
            least = gap(floors[other], floors[one], pairs, noise)
            is_dearer = least.exceeds_noise() and least.size > 0
            # A miss makes a cost very uncertain, but only upwards.
            if is_dearer or not groups[other].missed:
                return is_dearer
        if other not in samples:
            return None
        return gap(samples[one], samples[other], pairs, noise).exceeds_noise()

    ranked = sorted(costs, key=costs.__getitem__)
    # Where the costs cannot be told apart, the setting that gets there more often is the better bet.
    close = [name for name in ranked if not differ(ranked[0], name)]
    best = max(close, key=lambda name: groups[name].success_rate)
    others = [name for name in dict.fromkeys([*ranked, *groups]) if name != best and groups[name].known]
    rival = fastest if fastest in others else next(iter(others), None)
    known_leads = {differ(best, other) for other in others} - {None}
    currencies = {attempt.currency for group in groups.values() for attempt in group.known} - {None}
    return {
        "name": best,
        "measure": measure,
        "currencies": sorted(each or "no currency" for each in currencies) if len(currencies) > 1 else None,
        "rival": rival,
        "beyond_noise": differ(best, rival),
        "ahead_of_all": all(known_leads) if known_leads else None,
        "reason": _reason(groups[best], groups[rival], measure) if rival in costs else None,
    }


def _reason(best: Attempts, rival: Attempts, measure: str) -> dict[str, Any] | None:
    """A cost is tries × steps a try × time a step × price of time. This is the factor that favours `best` most."""

    def ratio(name: str) -> float | None:
        own = best.per_success(name)
        other = rival.per_success(name)
        return other / own if own and other else None

    steps = ratio("env_steps")
    hours = ratio("wall_hours")
    cost = ratio(measure)
    if not hours or not cost or cost <= 1:
        return None
    tries = best.success_rate / rival.success_rate
    factors = {"reliability": tries, "hardware": cost / hours}
    if steps:
        factors["steps"] = steps / tries
        factors["speed"] = hours / steps
    else:
        factors["time"] = hours / tries
    kind = max(factors, key=factors.__getitem__)
    return {"kind": kind, "factor": factors[kind]}

"""From a trial's turns to the speed-up of each switch, with its range.

The logarithm of a turn's time for one step is fitted as a sum: a level for its round, which takes up the machine's
slow changes, and a term for each switch that was on.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rlprof_tracking.analysis.findings.effects import CHANGES_LEARNING
from rlprof_tracking.analysis.noise import Noise, margin
from rlprof_tracking.switches.log import Ended, Event, Offered, Turn, Unusable
from rlprof_tracking.switches.table import BY_NAME

#: With fewer turns to spare than this, the noise is unknown.
_LEAST_FREEDOM = 3
#: A smaller gain is not worth a line of code.
_LEAST_GAIN = 1.01
#: A turn that is further from the fit than so many typical errors met an evaluation or a stall, and counts as less.
_OUTLIER = 4.0
_UNKNOWN = {"speedup": None, "speedup_range": None, "beyond_noise": None}


class _Fit:
    def __init__(self, turns: Sequence[Turn], names: Sequence[str]) -> None:
        self._names = list(names)
        rounds = _round_of_each(turns)
        switches = [[name in turn.on for name in names] for turn in turns]
        self._design = np.hstack([np.array(switches, float), np.equal.outer(rounds, sorted(set(rounds)))])
        self._solver = np.linalg.pinv(self._design)
        self.freedom = len(turns) - int(np.linalg.matrix_rank(self._design))
        costs = self._tamed(np.log([turn.seconds / turn.work for turn in turns]))
        self._terms = self._solver @ costs
        errors = costs - self._design @ self._terms
        self._variance = float(errors @ errors) / max(self.freedom, 1)

    def _tamed(self, costs: Any) -> Any:
        if self.freedom < 4 * _LEAST_FREEDOM:  # too few to tell what is typical
            return costs
        fitted = self._design @ self._solver @ costs
        limit = _OUTLIER * 1.48 * np.median(np.abs(costs - fitted))
        return np.clip(costs, fitted - limit, fitted + limit)

    def gain(self, names: Sequence[str]) -> dict[str, Any]:
        """Of these switches together. The ranges of all switches hold at once, in 95 % of trials."""
        chosen = np.zeros(self._design.shape[1])
        chosen[[self._names.index(name) for name in names]] = 1
        weights = chosen @ self._solver
        can_be_told = np.allclose(weights @ self._design, chosen)
        if not names or not can_be_told or self.freedom < _LEAST_FREEDOM:
            return dict(_UNKNOWN)
        saved = -float(chosen @ self._terms)
        noise = Noise(math.sqrt(self._variance * weights @ weights), self.freedom)
        half = margin(noise, comparisons=len(self._names))
        speedup = math.exp(saved)
        return {
            "speedup": speedup,
            "speedup_range": [math.exp(saved - half), math.exp(saved + half)],
            "beyond_noise": abs(saved) > max(half, math.log(_LEAST_GAIN)),
        }


def _round_of_each(turns: Sequence[Turn]) -> list[int]:
    """A last round that was cut short joins the one before it."""
    sizes = Counter(turn.round for turn in turns)
    last = max(sizes)
    is_short = sizes[last] < sizes[last - 1]
    return [min(turn.round, last - is_short) for turn in turns]


def is_gain(result: Mapping[str, Any]) -> bool:
    return bool(result["beyond_noise"]) and result["speedup"] > 1


def estimate(events: Sequence[Event]) -> dict[str, Any]:
    """The result of `rlprof try --json`. The best switch comes first."""
    errors = {event.name: event.error for event in events if isinstance(event, Unusable)}
    turns = [event for event in events if isinstance(event, Turn) and errors.keys().isdisjoint(event.on)]
    codes = {event.name: event.code for event in events if isinstance(event, Offered)}
    fit = _Fit(turns, list(codes)) if turns and codes else None
    switches = [
        {
            "name": name,
            **(fit.gain([name]) if fit else _UNKNOWN),
            "effect": BY_NAME[name].effect,
            "code": code,
            "error": errors.get(name),
        }
        for name, code in codes.items()
    ]
    switches.sort(key=lambda switch: -(switch["speedup"] or 0))
    names = _safe_gains(switches)
    together = fit.gain(names) if fit else _UNKNOWN
    return {
        "switches": switches,
        "together": {"names": names, "speedup": together["speedup"], "speedup_range": together["speedup_range"]},
        "turns": len(turns),
        "note": _note(events, switches, len(turns)),
    }


def _safe_gains(best_first: Sequence[dict[str, Any]]) -> list[str]:
    names: list[str] = []
    for switch in best_first:
        name = switch["name"]
        has_rival = any(other == BY_NAME[name].replaces or name == BY_NAME[other].replaces for other in names)
        if is_gain(switch) and switch["effect"] != CHANGES_LEARNING and not has_rival:
            names.append(name)
    return names


def _note(events: Sequence[Event], switches: Sequence[dict[str, Any]], turns: int) -> str | None:
    """Why some switches have no figure, unless they raised."""
    unjudged = [switch["name"] for switch in switches if switch["speedup"] is None and not switch["error"]]
    if switches and not unjudged:
        return None
    by_script = any(isinstance(event, Ended) and event.by_script for event in events)
    remedy = "Let it train for longer" if by_script else "Give it more --seconds"
    if not switches:
        return (
            "The run was too short to judge, or does not train with torch: no iteration with a torch optimizer's step "
            f"was completed. {remedy}."
        )
    which = "" if len(unjudged) == len(switches) else f" {', '.join(unjudged)}"
    return f"The run was too short to judge{which}: too few iterations were timed ({turns}). {remedy}."

"""Utilisation by phase from a counter that is slower than the phases.

A reading averages a recent stretch of time, so it is the sum over phases of (share of that stretch) ×
(utilisation of the phase). `ReadingSums` collects the sums of that regression, which add up over windows, and
`fit_phases` solves it.

Keys of the sums, with x a phase's share and y the reading: `n`, `yy`, `xy/<p>`, `xx/<p>/<q>`, and for readings
that lie within one phase `pure_n/<p>`, `pure_y/<p>`, `pure_yy/<p>`.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

#: A figure with a wider error than this is withheld.
MAX_ERROR_PCT = 15.0
#: The longest stretch before a reading that it can depend on.
LOOKBACK_S = 2.0

# NVML averages over a period of 1/6 s to 1 s that it does not disclose. A reading may be fresh, or held since the
# last period ended. (An H200 averages 0.1 s out of every 0.2 s, which the held models cover.)
# Each model is (period in s, the ages that a reading may have, in periods).
_PERIODS_S = (1 / 6, 0.2, 0.25, 1 / 3, 0.4, 0.5, 0.6, 0.72, 0.85, 1.0)
_MODELS = [(period, ages) for period in _PERIODS_S for ages in ((0.0,), (0.1, 0.3, 0.5, 0.7, 0.9))]
# Phases whose mix varies by less than about this much are pulled to the mean, and the pull counts as error. A longer
# run does not lift this: on real hardware such small variations come from host jitter, which says nothing true.
_SHRINK = 0.02
_PURE_SHARE = 0.99
_ROUNDING_PCT = 0.5


class ReadingSums:
    """Turns readings into regression sums, under the model of the counter that has fitted best so far."""

    def __init__(self) -> None:
        # For each model, the products of [reading, share of each phase] with one another.
        self._products = np.zeros((len(_MODELS), 1, 1))

    def add(
        self, phases: Sequence[str], times_s: Floats, cumulative_s: Floats, read_s: Floats, util_pct: Floats
    ) -> dict[str, float]:
        """The sums for these readings.

        Args:
            phases: Their names. A later call may add names at the end.
            times_s: Increasing times, which should reach `LOOKBACK_S` before the first reading.
            cumulative_s: Shape (phases, times): the time spent in each phase up to each of `times_s`. Every instant
                belongs to a phase.
            read_s: When each reading was taken, in order.
            util_pct: The readings.
        """
        grow = len(phases) + 1 - self._products.shape[1]
        self._products = np.pad(self._products, ((0, 0), (0, grow), (0, grow)))
        usable = (read_s >= times_s[0] + _MODELS[0][0]) & (read_s <= times_s[-1])
        read_s = read_s[usable]
        util_pct = util_pct[usable]
        if len(read_s) < 2:
            return {}
        rows = [np.vstack([util_pct, _shares(times_s, cumulative_s, read_s, *model)]) for model in _MODELS]
        self._products += np.array([row @ row.T for row in rows])
        residuals = np.array([_residual(products) for products in self._products])
        # Of the models that fit about equally well, take the slowest: it claims least.
        fits_well = residuals <= 1.05 * max(residuals.min(), 0) + 1
        best = int(np.flatnonzero(fits_well)[-1])
        period, ages = _MODELS[best]
        # Readings closer together than the stretch that they cover are not independent.
        covered_s = period * (1 + ages[-1])
        weight = min(1.0, float(np.diff(read_s).mean()) / covered_s)

        products = weight * rows[best] @ rows[best].T
        sums = {"n": weight * len(read_s), "yy": products[0, 0]}
        for row, name in enumerate(phases, 1):
            sums[f"xy/{name}"] = products[0, row]
            for column, other in enumerate(phases[:row], 1):
                sums[_pair(name, other)] = products[row, column]
            pure = util_pct[rows[best][row] >= _PURE_SHARE]
            sums[f"pure_n/{name}"] = weight * len(pure)
            sums[f"pure_y/{name}"] = weight * pure.sum()
            sums[f"pure_yy/{name}"] = weight * (pure @ pure)
        return {key: float(f"{value:.7g}") for key, value in sums.items() if value > 1e-7}


def _pair(name: str, other: str) -> str:
    return f"xx/{min(name, other)}/{max(name, other)}"


def _shares(times_s: Floats, cumulative_s: Floats, read_s: Floats, period: float, ages: Sequence[float]) -> Floats:
    """Shape (phases, readings): each phase's share of the time that a reading covers."""
    ends = read_s - period * np.array(ages)[:, None]
    starts = ends - period
    by_age = [np.interp(ends, times_s, phase) - np.interp(starts, times_s, phase) for phase in cumulative_s]
    spent = np.sum(by_age, axis=1)
    return np.asarray(spent / np.maximum(spent.sum(axis=0), 1e-12))


def _residual(products: Floats) -> float:
    gram = products[1:, 1:]
    xy = products[0, 1:]
    ridge = np.diag(1e-4 * gram.sum(axis=1) + 1e-9)
    return float(products[0, 0] - xy @ np.linalg.solve(gram + ridge, xy))


class UtilEstimate(NamedTuple):
    util_pct: float
    error_pct: float


@dataclass(frozen=True)
class PhaseUtil:
    """Utilisation of the phases that could be told apart, and of the rest together."""

    util_pct: dict[str, float] = field(default_factory=dict)
    error_pct: dict[str, float] = field(default_factory=dict)
    joint_util_pct: float | None = None  #: may be rough: see `joint_error_pct`
    joint_error_pct: float | None = None


def fit_phases(sums: Mapping[str, float], time_by_phase: Mapping[str, float], avg_util_pct: float) -> PhaseUtil:
    """Each phase's utilisation, where the readings pin it down to `MAX_ERROR_PCT`."""
    total = sum(time_by_phase.values())
    names = [name for name in time_by_phase if _pair(name, name) in sums]
    has_enough_readings = sums.get("n", 0) >= len(names) + 3
    fitted = _solve(sums, names, avg_util_pct) if names and has_enough_readings else {}
    found = {}
    for name, time in time_by_phase.items():
        if time <= 0:
            continue
        # Whatever the fit says, a phase cannot hold more busy or more idle time than the whole run has.
        low = max(0.0, 100 - (100 - avg_util_pct + _ROUNDING_PCT) * total / time)
        high = min(100.0, (avg_util_pct + _ROUNDING_PCT) * total / time)
        bounded = min(max(avg_util_pct, low), high)
        best = UtilEstimate(bounded, max(high - avg_util_pct, avg_util_pct - low))
        if name in fitted and fitted[name].error_pct < best.error_pct:
            best = fitted[name]
        if best.error_pct <= MAX_ERROR_PCT:
            found[name] = best
    return with_joint(found, time_by_phase, avg_util_pct)


def with_joint(
    found: Mapping[str, tuple[float, float]], time_by_phase: Mapping[str, float], avg_util_pct: float
) -> PhaseUtil:
    """`found` (utilisation and error by phase), with what the average leaves for the other phases."""
    utils = {name: util for name, (util, _) in found.items()}
    errors = {name: error for name, (_, error) in found.items()}
    rest = sum(time for name, time in time_by_phase.items() if name not in found)
    if not rest:
        return PhaseUtil(utils, errors)
    total = sum(time_by_phase.values())
    busy = avg_util_pct * total - sum(utils[name] * time_by_phase[name] for name in found)
    error = _ROUNDING_PCT * total + sum(errors[name] * time_by_phase[name] for name in found)
    joint_util = min(100.0, max(0.0, busy / rest))
    return PhaseUtil(utils, errors, joint_util, error / rest)


def solve_in_percent(matrix: Floats, target: Floats) -> Floats:
    """The least-squares solution within 0 to 100, given its normal equations, by the active-set method.

    SciPy has this, but importing it takes most of a second, for which training would stall in its first window.
    """
    solution = np.full(len(target), 50.0)
    at_bound = np.zeros(len(target), bool)
    for _ in range(10 * len(target)):
        free = ~at_bound
        gradient = target - matrix @ solution
        step = np.zeros(len(target))
        step[free] = np.linalg.solve(matrix[np.ix_(free, free)], gradient[free])
        distance = np.where(step > 0, 100 - solution, solution)
        steps_to_bound = np.where(at_bound, np.inf, distance / (np.abs(step) + 1e-30))
        solution += min(steps_to_bound.min(), 1.0) * step
        if steps_to_bound.min() < 1:
            at_bound[steps_to_bound.argmin()] = True
            continue
        gradient = target - matrix @ solution
        pull_inward = at_bound * np.sign(50 - solution) * gradient / np.diag(matrix)
        if pull_inward.max() < 1e-6:
            break
        at_bound[pull_inward.argmax()] = False
    return solution.clip(0, 100)


def _solve(sums: Mapping[str, float], names: list[str], prior: float) -> dict[str, UtilEstimate]:
    gram = np.array([[sums.get(_pair(name, other), 0.0) for other in names] for name in names])
    xy = np.array([sums.get(f"xy/{name}", 0.0) for name in names])
    readings = gram.sum(axis=1)  # shares add up to 1, so this is how many readings' worth each phase has
    pull = _SHRINK * readings + 1e-6
    utils = solve_in_percent(gram + np.diag(pull), xy + pull * prior)

    inverse = np.linalg.inv(gram + np.diag(pull))
    resolution = inverse @ gram
    residual = sums.get("yy", 0.0) - 2 * utils @ xy + utils @ gram @ utils
    variance = max(residual / (sums["n"] - np.trace(resolution)), _ROUNDING_PCT**2)
    noise = np.sqrt(np.maximum(variance * np.diag(resolution @ inverse), 0))
    leak = np.abs(resolution - np.eye(len(names))).sum(axis=1) * max(prior, 100 - prior)
    errors = 3 * noise + leak + _ROUNDING_PCT

    result = {}
    for index, name in enumerate(names):
        result[name] = UtilEstimate(float(utils[index]), float(errors[index]))
        count = sums.get(f"pure_n/{name}", 0.0)
        if count >= max(3.0, readings[index] / 2):  # the phase outlasts the counter's period: read it directly
            mean = sums.get(f"pure_y/{name}", 0.0) / count
            spread = max(sums.get(f"pure_yy/{name}", 0.0) / count - mean**2, 0.0)
            other_phases_pct = 100 * (1 - _PURE_SHARE)
            result[name] = UtilEstimate(mean, 3 * math.sqrt(spread / count) + other_phases_pct + _ROUNDING_PCT)
    return result

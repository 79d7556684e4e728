"""Choosing a unit and a precision for each operation, for the least total time."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rlprof_tracking.placement.conflict import explain
from rlprof_tracking.placement.costs import Costs, Op, Option
from rlprof_tracking.placement.program import Candidate, Problem, solve


@dataclass(frozen=True)
class Placement:
    chosen: dict[str, Candidate]  #: by operation
    time_ms: float
    transfer_ms: float  #: the edges' part of `time_ms`
    single_unit_ms: dict[str, float | None]  #: the least time with everything on one unit; None where it cannot be
    single_unit_obstacle: dict[str, str]  #: why it cannot be
    rejected: list[tuple[str, Option]]  #: options over the error bound, with their operation
    optimal: bool  #: false if time ran out before the proof

    @property
    def assignment(self) -> dict[str, dict[str, str]]:
        return {op: {"unit": each.unit, "precision": each.precision} for op, each in self.chosen.items()}

    def speedup(self, unit: str) -> float | None:
        """The predicted gain over running everything on `unit`."""
        alone_ms = self.single_unit_ms[unit]
        ratio = alone_ms / self.time_ms if alone_ms is not None and self.time_ms else math.inf
        return ratio if math.isfinite(ratio) else None

    def to_json(self) -> dict[str, Any]:
        shown = ("unit", "precision", "error", "overflow")
        rejected = [{"op": op} | {key: getattr(each, key) for key in shown} for op, each in self.rejected]
        return {
            "assignment": self.assignment,
            "time_ms": self.time_ms,
            "transfer_ms": self.transfer_ms,
            "single_unit_ms": self.single_unit_ms,
            "speedup": {unit: self.speedup(unit) for unit in self.single_unit_ms},
            "rejected": rejected,
            "optimal": self.optimal,
        }


def place(costs: Costs, timeout_s: float = math.inf) -> Placement:
    """The fastest placement within the error bound and the capacities.

    Raises `ValueError` with the reason if there is none, and `TimeoutError` if none was found in time.
    """
    deadline = time.monotonic() + timeout_s
    capacities = {unit: capacity for unit, capacity in costs.units.items() if capacity is not None}
    usable = {op.name: _candidates(op, costs.max_error, capacities) for op in costs.ops}
    problem = Problem(usable, capacities, costs.edges)

    # These are small, and go first so that a hard problem cannot use up their time.
    solutions = []
    single_unit_ms: dict[str, float | None] = dict.fromkeys(costs.units)
    obstacles = {}
    for unit in costs.units:
        there = {op: [each for each in every if each.unit == unit] for op, every in problem.candidates.items()}
        if missing := [op for op, candidates in there.items() if not candidates]:
            obstacles[unit] = f"{missing[0]!r} has no usable option there"
        elif alone := solve(Problem(there, capacities, ()), deadline):
            solutions.append(alone)
            single_unit_ms[unit] = _time_ms(costs, alone.chosen)
        else:
            obstacles[unit] = "over its capacity"

    try:
        mixed = solve(problem, deadline)
    except TimeoutError:
        if not solutions:
            raise
        optimal = False
    else:
        optimal = mixed is not None and all(solution.optimal for solution in (*solutions, mixed))
        if mixed:
            solutions.append(mixed)
    if not solutions:
        raise ValueError(f"no placement is possible: {explain(problem, deadline)}")

    # A tie goes to the first, and so to a single unit.
    chosen = min(solutions, key=lambda solution: _time_ms(costs, solution.chosen)).chosen
    return Placement(
        chosen=chosen,
        time_ms=_time_ms(costs, chosen),
        transfer_ms=math.fsum(_transfers_ms(costs, chosen)),
        single_unit_ms=single_unit_ms,
        single_unit_obstacle=obstacles,
        rejected=[(op.name, each) for op in costs.ops for each in op.options if not _accurate(each, costs.max_error)],
        optimal=optimal,
    )


def _transfers_ms(costs: Costs, chosen: Mapping[str, Candidate]) -> list[float]:
    return [edge.time_ms(chosen[edge.source].unit, chosen[edge.target].unit) or 0.0 for edge in costs.edges]


def _time_ms(costs: Costs, chosen: Mapping[str, Candidate]) -> float:
    operations_ms = [candidate.time_ms for candidate in chosen.values()]
    return math.fsum(operations_ms + _transfers_ms(costs, chosen))


def _accurate(option: Option, max_error: float | None) -> bool:
    if option.overflow:
        return False
    return max_error is None or (option.error is not None and option.error <= max_error)


def _candidates(op: Op, max_error: float | None, capacities: Mapping[str, float]) -> list[Candidate]:
    """The options of `op` that the best placement might take."""
    accurate = [
        Candidate(option.unit, option.precision, op.calls * option.ms, option.error, option.uses or 0.0)
        for option in op.options
        if option.ms is not None and _accurate(option, max_error)
    ]
    if not accurate:
        raise ValueError(f"no placement is possible: {_why_inaccurate(op, max_error)}")
    fitting = [each for each in accurate if each.uses <= capacities.get(each.unit, math.inf)]
    if not fitting:
        least = min(accurate, key=lambda each: each.uses - capacities[each.unit])
        raise ValueError(
            f"no placement is possible: every option of {op.name!r} within the error bound is over capacity; "
            f"the nearest uses {least.uses:.15g} of {least.unit!r}, which has {capacities[least.unit]:.15g}"
        )
    return _undominated(fitting, capacities)


def _why_inaccurate(op: Op, max_error: float | None) -> str:
    errors = {each.error: each for each in op.options if each.error is not None and not each.overflow}
    if not errors:
        return f"every option of {op.name!r} overflows or has no measured error"
    best = errors[min(errors)]
    return (
        f"{op.name!r} has no option within max_error {max_error:.15g}; its least error is {best.error:.15g}, "
        f"on {best.unit!r} in {best.precision!r}"
    )


def _undominated(candidates: Sequence[Candidate], capacities: Mapping[str, float]) -> list[Candidate]:
    """Without those that another on the same unit matches in both time and use. A tie goes to the smaller error."""

    def uses(candidate: Candidate) -> float:
        return candidate.uses if candidate.unit in capacities else 0.0

    def rank(candidate: Candidate) -> tuple[float, float, float]:
        error = math.inf if candidate.error is None else candidate.error
        return candidate.time_ms, uses(candidate), error

    kept = []
    least_uses: dict[str, float] = {}
    for candidate in sorted(candidates, key=rank):
        if uses(candidate) < least_uses.get(candidate.unit, math.inf):
            least_uses[candidate.unit] = uses(candidate)
            kept.append(candidate)
    return kept

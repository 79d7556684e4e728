"""Why no placement exists: the capacities and edges that rule each other out."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from rlprof_tracking.placement.costs import Edge
from rlprof_tracking.placement.program import Problem, exact_sum, is_feasible

_Limit = str | Edge  # a unit's capacity, or an edge
_MOST_NAMED = 6


def explain(problem: Problem, deadline: float) -> str:
    """Names limits of an infeasible problem that cannot all be kept, none of them needlessly if time allows."""
    for unit, capacity in problem.capacities.items():
        bound = {
            op: min(candidate.uses for candidate in candidates)
            for op, candidates in problem.candidates.items()
            if all(candidate.unit == unit for candidate in candidates)
        }
        need = exact_sum(bound.values())
        if need > exact_sum([capacity]):
            names = _listed(repr(op) for op, uses in bound.items() if uses)
            return (
                f"unit {unit!r} has capacity {capacity:.15g}, but the operations that can run nowhere else "
                f"({names}) use at least {float(need):.15g}"
            )

    def feasible(limits: Sequence[_Limit]) -> bool:
        capacities = {unit: problem.capacities[unit] for unit in limits if isinstance(unit, str)}
        edges = [edge for edge in limits if isinstance(edge, Edge)]
        return is_feasible(Problem(problem.candidates, capacities, edges), deadline)

    conflict = _least_conflict([], [*problem.capacities, *problem.edges], feasible)
    units = [f"{unit!r} ({problem.capacities[unit]:.15g})" for unit in conflict if isinstance(unit, str)]
    edges = [edge for edge in conflict if isinstance(edge, Edge)]
    if len(conflict) == len(edges) == 1:
        source = edges[0].source
        target = edges[0].target
        return (
            f"the edge from {source!r} to {target!r} lists no pair of units that they can use: {source!r} can run on "
            f"{_units_of(problem, source)} and {target!r} on {_units_of(problem, target)}"
        )
    in_capacity = f"the capacity of {_listed(units)}"
    edge_names = [f"the edge from {edge.source!r} to {edge.target!r}" for edge in edges]
    on_edges = f"the pairs of units listed for {_listed(edge_names)}"
    if units and edges:
        return f"the operations do not fit into {in_capacity} with only {on_edges}"
    return f"the operations do not fit into {in_capacity}" if units else f"{on_edges} contradict each other"


def _least_conflict(
    kept: list[_Limit], limits: list[_Limit], feasible: Callable[[Sequence[_Limit]], bool]
) -> list[_Limit]:
    """Those of `limits` that it takes to make the feasible `kept` infeasible, found by halving."""
    if len(limits) <= 1:
        return limits
    first = limits[: len(limits) // 2]
    second = limits[len(limits) // 2 :]
    if not feasible(kept + first):
        return _least_conflict(kept, first, feasible)
    needed = _least_conflict(kept + first, second, feasible)
    if not feasible(kept + needed):
        return needed
    return _least_conflict(kept + needed, first, feasible) + needed


def _units_of(problem: Problem, op: str) -> str:
    return _listed(dict.fromkeys(repr(candidate.unit) for candidate in problem.candidates[op]))


def _listed(names: Iterable[str]) -> str:
    every = list(names)
    more = f" and {len(every) - _MOST_NAMED} more" if len(every) > _MOST_NAMED else ""
    return ", ".join(every[:_MOST_NAMED]) + more

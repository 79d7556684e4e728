"""The integer program that gives each operation one of its options.

There is a binary variable for each option. Each pair of connected operations has one for each allowed pair
of units, and these must add up to the choices at both ends. That bounds the optimum far more tightly than one
inequality for each product of two choices.
"""

from __future__ import annotations

import math
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from rlprof_tracking.placement.costs import Edge

# HiGHS stops at an absolute gap of 1e-6, which SciPy cannot change. So the largest cost is scaled to this.
_LARGEST_COST = 1e6
# If the answer is this many times smaller than the largest cost, its own digits may have drowned: solve again.
_RESCALE_ABOVE = 100
# HiGHS can miss the optimum when some options fill a capacity to within its tolerance of 1e-6. So it counts a capacity
# in whole steps, at most this many. Uses are rounded down, which loses no placement, and its answer is then checked.
_CAPACITY_STEPS = 200_000
# SciPy's statuses.
_OPTIMAL = 0
_OUT_OF_TIME = 1
_INFEASIBLE = 2


@dataclass(frozen=True)
class Candidate:
    unit: str
    precision: str
    time_ms: float  #: of all calls
    error: float | None
    uses: float


@dataclass(frozen=True)
class Problem:
    candidates: Mapping[str, Sequence[Candidate]]  #: by operation
    capacities: Mapping[str, float]
    edges: Sequence[Edge]


@dataclass(frozen=True)
class Solution:
    chosen: dict[str, Candidate]
    optimal: bool  #: false if time ran out before the proof


def exact_sum(amounts: Iterable[float]) -> Fraction:
    """The sum of the amounts as they were written, so that 0.1 and 0.2 fit into 0.3."""
    return sum((Fraction(str(amount)) for amount in amounts), Fraction())


def solve(problem: Problem, deadline: float) -> Solution | None:
    """The fastest placement, or None if there is none. `deadline` is on the clock of `time.monotonic`.

    Raises `TimeoutError` if by then there is neither a placement nor a proof that there is none.
    """
    program = _Program(problem)
    costs = np.array(program.costs)
    usable = np.ones(len(costs), dtype=bool)
    best: NDArray[np.bool_] | None = None
    while True:
        largest = costs[usable].max()
        scaled = np.where(usable, costs, 0) / (largest or 1) * _LARGEST_COST
        taken, finished = program.run(scaled, usable, deadline)
        if taken is not None and (best is None or math.fsum(costs[taken]) < math.fsum(costs[best])):
            best = taken
        if best is None:
            if finished:
                return None
            raise TimeoutError("the solver found no placement in time")
        total = math.fsum(costs[best])
        if not finished or taken is None or total == 0 or largest <= total * _RESCALE_ABOVE:
            return Solution(program.chosen(best), optimal=finished)
        usable &= costs <= total


def is_feasible(problem: Problem, deadline: float) -> bool:
    """False only if it is proven by the deadline that there is no placement."""
    program = _Program(problem)
    size = len(program.costs)
    taken, finished = program.run(np.zeros(size), np.ones(size, dtype=bool), deadline)
    return taken is not None or not finished


class _Program:
    """Columns for the options, then for the pairs of units, and the rows that tie them together."""

    def __init__(self, problem: Problem) -> None:
        self.costs: list[float] = []
        self._capacities = problem.capacities
        self._options: list[tuple[str, Candidate]] = []
        self._rows: list[tuple[dict[int, float], float, float]] = []  # factors by column, and the bounds of their sum
        self._columns: dict[str, dict[str, list[int]]] = {}  # by operation and unit
        for op, candidates in problem.candidates.items():
            self._add_op(op, candidates)
        for unit, capacity in problem.capacities.items():
            self._add_capacity(unit, capacity)
        between = defaultdict(list)
        for edge in problem.edges:
            if edge.source != edge.target:
                first, second = sorted((edge.source, edge.target))
                between[first, second].append(edge)
        for (first, second), edges in between.items():
            self._add_edges(first, second, edges)

    def _add_costs(self, times_ms: Sequence[float]) -> range:
        """Adds columns of which exactly one will be taken. What they all cost is left out, to keep digits."""
        least = min(times_ms, default=0)
        self.costs += [time_ms - least for time_ms in times_ms]
        return range(len(self.costs) - len(times_ms), len(self.costs))

    def _add_op(self, op: str, candidates: Sequence[Candidate]) -> None:
        columns = self._add_costs([candidate.time_ms for candidate in candidates])
        self._columns[op] = {}
        for column, candidate in zip(columns, candidates, strict=True):
            self._options.append((op, candidate))
            self._columns[op].setdefault(candidate.unit, []).append(column)
        self._rows.append((dict.fromkeys(columns, 1.0), 1, 1))

    def _uses(self, unit: str) -> dict[int, float]:
        return {column: each.uses for column, (_, each) in enumerate(self._options) if each.unit == unit}

    def _add_capacity(self, unit: str, capacity: float) -> None:
        if capacity == 0:
            need_room = {column: 1.0 for column, use in self._uses(unit).items() if use}
            self._rows.append((need_room, -math.inf, 0))
            return
        room = exact_sum([capacity])
        # A whole multiple of a power of ten, so that round figures are not rounded at all.
        scale = Fraction(10) ** math.floor(math.log10(_CAPACITY_STEPS) - math.log10(capacity))
        scale *= max(1, _CAPACITY_STEPS // (room * scale))
        steps = {column: float(math.floor(exact_sum([use]) * scale)) for column, use in self._uses(unit).items()}
        self._rows.append((steps, -math.inf, math.floor(room * scale)))

    def _add_edges(self, first: str, second: str, edges: Sequence[Edge]) -> None:
        allowed = {}
        for here in self._columns[first]:
            for there in self._columns[second]:
                times = [e.time_ms(here, there) if e.source == first else e.time_ms(there, here) for e in edges]
                if None not in times:
                    allowed[here, there] = math.fsum(filter(None, times))
        pair_columns = self._add_costs(list(allowed.values()))
        pairs = dict(zip(allowed, pair_columns, strict=True))
        for end, op in enumerate((first, second)):
            for unit, columns in self._columns[op].items():
                row = {column: 1.0 for pair, column in pairs.items() if pair[end] == unit}
                self._rows.append((row | dict.fromkeys(columns, -1.0), 0, 0))

    def chosen(self, taken: NDArray[np.bool_]) -> dict[str, Candidate]:
        return dict(option for option, is_taken in zip(self._options, taken, strict=False) if is_taken)

    def run(
        self, costs: NDArray[np.float64], usable: NDArray[np.bool_], deadline: float
    ) -> tuple[NDArray[np.bool_] | None, bool]:
        """The columns taken, if a placement was found, and whether the search was finished."""
        from scipy.optimize import Bounds, LinearConstraint, milp
        from scipy.sparse import csc_matrix

        while True:
            rows, lower, upper = zip(*self._rows, strict=True)
            entries = [(value, index, column) for index, row in enumerate(rows) for column, value in row.items()]
            values, *positions = zip(*entries, strict=True)
            matrix = csc_matrix((values, positions), (len(rows), len(costs)))
            result = milp(
                costs,
                integrality=1,
                bounds=Bounds(0, usable),
                constraints=LinearConstraint(matrix, lower, upper),
                options={"mip_rel_gap": 0, "time_limit": max(deadline - time.monotonic(), 0)},
            )
            if result.status not in (_OPTIMAL, _OUT_OF_TIME, _INFEASIBLE):
                raise ValueError(f"the solver cannot handle these costs: {result.message}")
            if result.x is None:
                return None, result.status == _INFEASIBLE
            taken = result.x > 0.5
            if not self._forbid_overfull(taken):
                return taken, result.status == _OPTIMAL

    def _forbid_overfull(self, taken: NDArray[np.bool_]) -> bool:
        """Adds a row against each set of options that fits a capacity only because its uses were rounded down."""
        rows_before = len(self._rows)
        for unit, capacity in self._capacities.items():
            uses = self._uses(unit)
            cover = sorted((column for column in uses if taken[column]), key=uses.__getitem__, reverse=True)
            excess = exact_sum(uses[column] for column in cover) - exact_sum([capacity])
            if excess <= 0:
                continue
            while (smallest := exact_sum([uses[cover[-1]]])) < excess:
                excess -= smallest
                cover.pop()
            no_smaller = [column for column, use in uses.items() if use >= uses[cover[0]]]
            self._rows.append((dict.fromkeys(cover + no_smaller, 1.0), -math.inf, len(cover) - 1))
        return len(self._rows) > rows_before

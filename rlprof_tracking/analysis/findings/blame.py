"""Chooses the line to change, which is not always the one in which the time went.

Where a function's time is spread over its lines, or a loop calls something cheap very often, it is the caller's.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from itertools import pairwise

from rlprof_tracking.analysis.hotspots import Trails
from rlprof_tracking.records.trails import Trail

#: What a network costs is the work itself, and an env's step has rules of its own.
THE_WORK = re.compile(r"\.(forward|backward|step|step_wait|reset|predict|zero_grad)$|^(torch|jax)\.(compile$|[A-Z])")
#: A function's time is spread if none of its lines has this much of it.
_MOST = 0.6
#: A call is no specific cause if this much of it is other phases or a network's work.
_MIXED = 0.15
#: Nor is a call that is all of one of these, such as `agent.act(observation)`.
_NEEDED_PHASES = ("inference", "generation", "update", "buffer_add", "buffer_sample")
_CHEAP_CALLS = re.compile(r"(math|random)\.\w+|abs|min|max|len|int|float|round|append")

Site = tuple[str, int]


def _sites(trail: Trail) -> list[Site]:
    """Innermost first."""
    return [(trail.file, trail.line), *((caller.file, caller.line) for caller in trail.via)]


class Blame:
    """Knows what each of the user's calling lines leads to, from all the trails of a run."""

    def __init__(self, trails: Trails) -> None:
        self._inner_ns: defaultdict[Site, Counter[Site]] = defaultdict(Counter)
        self._phase_ns: defaultdict[Site, Counter[str]] = defaultdict(Counter)  # but for a network's work
        self._cheap_ns: Counter[Site] = Counter()
        self._all_ns: Counter[str] = Counter()
        for trail, time_ns in trails:
            self._all_ns[trail.phase] += time_ns
            sites = _sites(trail)
            for inner, outer in pairwise(sites):
                self._inner_ns[outer][inner] += time_ns
                self._cheap_ns[outer] += time_ns * _is_cheap(trail)
                if not any(map(THE_WORK.search, trail.calls[:1])):
                    self._phase_ns[outer][trail.phase] += time_ns

    def line_to_change(self, trail: Trail) -> Trail:
        """`trail`, or if a caller is to blame, the trail of that line. It then calls a function of the user's."""
        blamed = trail
        called = trail.function
        for depth, caller in enumerate(trail.via):
            site = (caller.file, caller.line)
            inner_ns = self._inner_ns[site]
            if not self._is_specific(site, trail.phase) or _holds_the_loop(trail, depth):
                break
            is_spread = max(inner_ns.values()) < _MOST * inner_ns.total()
            is_often = caller.repeats and self._cheap_ns[site] > _MOST * inner_ns.total()
            if is_spread or is_often:
                blamed = trail._replace(
                    file=caller.file,
                    line=caller.line,
                    function=caller.function,
                    source=caller.source,
                    calls=(called,),
                    via=trail.via[depth + 1 :],
                )
            called = caller.function
        return blamed

    def _is_specific(self, site: Site, phase: str) -> bool:
        time_ns = self._phase_ns[site][phase]
        is_the_phase = phase in _NEEDED_PHASES and time_ns > (1 - _MIXED) * self._all_ns[phase]
        return time_ns >= (1 - _MIXED) * self._inner_ns[site].total() and not is_the_phase


def _holds_the_loop(trail: Trail, depth: int) -> bool:
    """Whether that caller's line runs only once, as the call of `main()` does."""
    outer = trail.via[depth:]
    return trail.phase == "other" and outer[-1].function == "<module>" and not any(each.repeats for each in outer)


def _is_cheap(trail: Trail) -> bool:
    """Whether one pass through the line surely takes next to no time."""
    has_own_loop = re.search(r"\b(for|while)\b", trail.source)
    return not trail.waiting and not has_own_loop and all(map(_CHEAP_CALLS.fullmatch, trail.calls))

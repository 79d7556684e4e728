"""Findings about how a run changes, from its first, middle and last third."""

from __future__ import annotations

import re
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise

from rlprof_tracking.analysis.findings.base import Finding, Steady, short, speedup_without
from rlprof_tracking.analysis.phases import percent
from rlprof_tracking.records.window import Window, add_windows

_CAPACITY = re.compile(r"(.*[._])?(replay|buffer|memory)(_buffer|_memory)?[._]?(size|capacity|len|length)")
_LEAST_MB = 50.0
_KEPT_GRAPHS = 4
_FIND_THE_GROWTH = "Look there for something that grows: a list that is scanned, objects never removed from a scene."
_CUT_THE_GRAPH = (
    "Call detach() on the hidden state, the running loss or whatever else is carried from one update to the next, and "
    "drop retain_graph=True. Each backward pass goes further, so a graph is kept alive."
)


def _thirds(series: Sequence[Window]) -> list[Sequence[Window]]:
    size = len(series) // 3
    return [series[:size], series[size:-size], series[-size:]] if size else []


def slowdown(run: Steady) -> Iterator[Finding]:
    thirds = [add_windows(part) for part in _thirds(run.series)]
    if not thirds:
        return
    costs = {}
    for phase in thirds[0].phase_ns:
        calls = [third.env_steps if phase == "other" else third.phase_calls.get(phase, 0) for third in thirds]
        # Evaluations rightly get longer as the agent learns.
        if phase != "eval" and min(calls) >= 3 and thirds[0].phase_ns[phase]:
            costs[phase] = [third.phase_ns.get(phase, 0) / n / 1e6 for third, n in zip(thirds, calls, strict=True)]
    growth = {phase: late / early for phase, (early, _, late) in costs.items()}
    for phase, (early, middle, late) in costs.items():
        # A busy machine slows every phase alike.
        usual = statistics.median([factor for other, factor in growth.items() if other != phase] or [1.0])
        # One long pause, as of the garbage collector, is no trend.
        if growth[phase] < max(1.8, 1.4 * usual) or not 1.15 * early < middle < 1.1 * late:
            continue
        share = percent(thirds[2].phase_ns[phase], thirds[2].wall_ns) * (1 - early / late)
        if share >= 20:
            seen = f"{phase} has slowed from {short(early)} to {short(late)} ms a call."
            fix = _CUT_THE_GRAPH if phase == "update" and _backward_grows(thirds) else _FIND_THE_GROWTH
            evidence = {"early_ms_per_call": early, "late_ms_per_call": late, "growth_factor": growth[phase]}
            yield Finding("slowdown", phase, evidence, seen, fix, speedup_without(share), (phase,))


def _backward_grows(thirds: Sequence[Window]) -> bool:
    early, _, late = (third.part_ns.get("update/backward", 0) / max(third.updates, 1) for third in thirds)
    return late > 1.8 * early > 0


def _after_buffer_is_full(run: Steady) -> list[Window]:
    """The stretches in which no replay buffer of unknown size in bytes can still be filling."""
    if run.ranks[0].peaks.get("buffer_bytes"):
        return list(run.series)
    named = [value for name, value in run.meta.settings.items() if _CAPACITY.fullmatch(name)]
    capacities = [value for value in (*named, run.ranks[0].peaks.get("buffer_capacity")) if type(value) in (int, float)]
    if capacities:
        return [window for window in run.series if window.step > max(map(float, capacities))]  # type: ignore[arg-type]
    is_on_policy = "n_steps" in run.meta.settings
    has_buffer = run.phase("buffer_add") or run.phase("buffer_sample")
    return [] if has_buffer and not is_on_policy else list(run.series)


def memory_growth(run: Steady) -> Iterator[Finding]:
    series = [window for window in _after_buffer_is_full(run) if "host_memory_bytes" in window.peaks]
    if len(series) >= 4 and series[-1].wall_ns < series[-2].wall_ns / 4:
        series.pop()  # a short last window would look like the end of the growth
    if len(series) < 4:
        yield from _growth_by_readings(run, series)
        return
    points = [series[0], *(part[-1] for part in _thirds(series[1:]))]
    mb = [(point.peaks["host_memory_bytes"] - point.peaks.get("buffer_bytes", 0)) / 1e6 for point in points]
    grown = mb[-1] - mb[0]
    steps = [after - before for before, after in pairwise(mb)]
    buffer_mb = _growth_mb(points, "buffer_bytes")
    # An array that was made at the start takes resident memory as it is filled, but no more addresses.
    only_fills = "host_virtual_bytes" in points[0].peaks and _growth_mb(points, "host_virtual_bytes") < grown / 4
    if grown >= max(_LEAST_MB, 0.05 * mb[0], 0.25 * buffer_mb) and min(steps) >= grown / 10 and not only_fills:
        yield _growing(run, grown, sum(window.wall_ns for window in series[1:]))
    elif _keeps_graphs(run):
        yield from _growth_by_readings(run, series)


def _keeps_graphs(run: Steady) -> bool:
    """Whether the autograd graphs of updates that are long past are still alive."""
    return run.ranks[0].peaks.get("kept_graphs", 0) >= _KEPT_GRAPHS


def _growth_by_readings(run: Steady, series: Sequence[Window]) -> Iterator[Finding]:
    """For a run with few windows, or with a buffer that could explain the growth if no graphs were being kept."""
    whole = add_windows(run.series if _keeps_graphs(run) else series)
    changes = Counter(whole.memory_changes)
    grown = (changes["gained_bytes"] - changes["lost_bytes"] - whole.peaks.get("buffer_bytes", 0)) / 1e6
    is_steady = changes["higher"] >= max(5, 3 * changes["others"])
    only_fills = changes["reserved_bytes"] / 1e6 < grown / 4
    is_leak = grown >= _LEAST_MB and is_steady and not only_fills
    if is_leak or (_keeps_graphs(run) and grown >= _LEAST_MB / 5):
        yield _growing(run, grown, whole.wall_ns)


def _growing(run: Steady, grown_mb: float, wall_ns: int) -> Finding:
    per_hour = grown_mb / wall_ns * 3.6e12
    seen = f"Memory has grown steadily by {grown_mb:,.0f} MB ({per_hour:,.0f} MB an hour)"
    evidence = {"growth_mb": grown_mb, "mb_per_hour": per_hour}
    if _keeps_graphs(run):
        seen += ", and the autograd graphs of earlier updates are still alive."
        fix = "Call item() or detach() on each loss or value that is stored or summed, so that its graph is freed."
        # It ends the run sooner or later, which matters as much as a good gain.
        return Finding("memory_growth", "host_memory", evidence, seen, fix, None, at_stake_pct=50)
    fix = (
        "Look for lists of observations or infos that are never cleared, and for graphs kept alive by a loss or "
        "a value that is stored or summed without detach() or item()."
    )
    return Finding("memory_growth", "host_memory", evidence, f"{seen}, beyond any known buffer.", fix, None)


def _growth_mb(points: Sequence[Window], peak: str) -> float:
    return (points[-1].peaks.get(peak, 0) - points[0].peaks.get(peak, 0)) / 1e6


RULES = (slowdown, memory_growth)

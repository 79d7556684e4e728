"""Where the slower of two groups spends its extra time: the phase, and in it the env layer and the line of code."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

from rlprof_tracking.analysis.compare.groups import RunGroup
from rlprof_tracking.analysis.noise import ROUNDING

#: A layer or a line is named if it holds this much of what its phase gained.
_TELLING_SHARE = 1 / 3

K = TypeVar("K")


class _CodeLine(NamedTuple):
    file: str
    line: int
    function: str
    inside: str | None
    source: str


def cause(slower: RunGroup, faster: RunGroup) -> dict[str, Any] | None:
    """The phase that `slower` has most of beyond `faster`, and in it the layer and the line, if one stands out."""
    extra_by_phase = _extra(_times(slower, "phases"), _times(faster, "phases"))
    if not faster.costs["phases"] or not extra_by_phase:
        return None
    phase = max(extra_by_phase, key=extra_by_phase.__getitem__)
    extra_ms = extra_by_phase[phase]
    least_ms = _TELLING_SHARE * extra_ms
    layer = None
    if phase == "env_step" and faster.costs["layers"]:
        extra_by_layer = _extra(_times(slower, "layers"), _times(faster, "layers"))
        layer = _largest(extra_by_layer, least_ms)
    line = _slower_line(slower, faster, phase, least_ms)
    return {
        "slower": slower.name,
        "phase": phase,
        "extra_ms_per_step": extra_ms,
        "share_pct": 100 * extra_ms / sum(extra_by_phase.values()),
        "layer": layer,
        "hotspot": line._asdict() if line else None,
    }


def _times(group: RunGroup, kind: str) -> dict[str, float]:
    return {name: cost.centre for name, cost in group.costs[kind].items()}


def _extra(slow: Mapping[K, float], fast: Mapping[K, float]) -> dict[K, float]:
    """By how much each time in `slow` is longer, for those that are."""
    return {key: ms - fast.get(key, 0.0) for key, ms in slow.items() if ms > fast.get(key, 0.0) * (1 + ROUNDING)}


def _largest(times: Mapping[K, float], least_ms: float) -> K | None:
    large_enough = [key for key, ms in times.items() if ms >= least_ms]
    return max(large_enough, key=times.__getitem__, default=None)


def _slower_line(slower: RunGroup, faster: RunGroup, phase: str, least_ms: float) -> _CodeLine | None:
    slow = _line_times(slower, phase)
    fast = _line_times(faster, phase)
    if slow is None or fast is None:
        return None
    # An edit moves lines, and a copy of the script has another name. Functions keep theirs.
    extra_by_function = _extra(_by_function(slow), _by_function(fast))
    function = _largest(extra_by_function, least_ms)
    slow_lines = [line for line in slow if line.function == function]
    fast_lines = [line for line in fast if line.function == function]
    slow_sources = {line.source for line in slow_lines if line.source}
    edited = [line for line in fast_lines if line.source not in slow_sources]

    def counterpart_ms(line: _CodeLine) -> float:
        same_text = [other for other in fast_lines if line.source and other.source == line.source]
        same_call = [other for other in edited if line.inside and other.inside == line.inside]
        same_place = [other for other in edited if other.line == line.line]
        candidates = same_text or same_call or same_place
        nearest = min(candidates, key=lambda other: abs(other.line - line.line), default=None)
        return fast[nearest] if nearest else 0.0

    return _largest({line: slow[line] - counterpart_ms(line) for line in slow_lines}, 0)


def _line_times(group: RunGroup, phase: str) -> dict[_CodeLine, float] | None:
    """Milliseconds a step by line; `None` if no run was sampled."""
    sampled = [pace.part.hotspots for pace in group.timed if pace.part.hotspots]
    if not sampled or not group.rate:
        return None
    step_ms = 1000 / group.rate
    lines: dict[tuple[str, int], _CodeLine] = {}
    times: defaultdict[_CodeLine, float] = defaultdict(float)
    for hotspots in sampled:
        for spot in hotspots:
            if spot["phase"] == phase:
                seen_here = _CodeLine(*(spot[key] for key in _CodeLine._fields))
                line = lines.setdefault((seen_here.file, seen_here.line), seen_here)
                times[line] += spot["time_fraction_pct"] / 100 * step_ms / len(sampled)
    return times


def _by_function(line_times: Mapping[_CodeLine, float]) -> dict[str, float]:
    times: defaultdict[str, float] = defaultdict(float)
    for line, ms in line_times.items():
        times[line.function] += ms
    return times

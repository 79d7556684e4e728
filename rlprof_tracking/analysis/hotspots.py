"""The lines in which the time went, and the stalls."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from rlprof_tracking.analysis.phases import percent
from rlprof_tracking.records.trails import Trail, longest
from rlprof_tracking.records.window import Window

MAX_HOTSPOTS = 20
_MAX_QUOTE = 80

Trails = Sequence[tuple[Trail, int]]


@dataclass(frozen=True)
class Line:
    """One line of code in one phase."""

    trail: Trail  #: its largest
    time_ns: int
    waiting_ns: int
    inside: str | None  #: the library function in which most of the time went

    @property
    def where(self) -> str:
        return f"{self.trail.file}:{self.trail.line}"

    def __str__(self) -> str:
        return quoted(self.trail.file, self.trail.line, self.trail.source)


def quoted(file: str, line: int, source: str) -> str:
    source = source.partition("  #")[0]
    source = source if len(source) <= _MAX_QUOTE else f"{source[: _MAX_QUOTE - 3]}..."
    return f"{file}:{line} (`{source}`)" if source else f"{file}:{line}"


def lines(trails: Iterable[tuple[Trail, int]]) -> list[Line]:
    """Largest first. Imports and first compilations are left out, as no line is to blame for them."""
    grouped: defaultdict[tuple[str, str, int], Counter[Trail]] = defaultdict(Counter)
    for trail, time in trails:
        if time and trail.phase != "warmup":
            grouped[trail.phase, trail.file, trail.line][trail] += time
    return sorted(map(_line, grouped.values()), key=lambda line: -line.time_ns)


def _line(times: Counter[Trail]) -> Line:
    inside: Counter[str | None] = Counter()
    for trail, time in times.items():
        inside[trail.calls[0] if trail.calls else None] += time
    waiting_ns = sum(time for trail, time in times.items() if trail.waiting)
    return Line(times.most_common(1)[0][0], times.total(), waiting_ns, inside.most_common(1)[0][0])


def hotspots(window: Window) -> list[dict[str, Any]]:
    """As in the summary. `waiting_pct` is a share of the line's own time."""
    return [
        {
            "phase": line.trail.phase,
            "file": line.trail.file,
            "line": line.trail.line,
            "function": line.trail.function,
            "inside": line.inside,
            "time_fraction_pct": percent(line.time_ns, window.wall_ns),
            "waiting_pct": percent(line.waiting_ns, line.time_ns),
            "source": line.trail.source,
        }
        for line in lines(window.trails)[:MAX_HOTSPOTS]
    ]


def hotspot_text(spot: dict[str, Any]) -> str:
    inside = f", inside {spot['inside']}" if spot["inside"] else ""
    share = f"{spot['time_fraction_pct']:.0f} % of the time, in {spot['phase']}"
    return f"{spot['file']}:{spot['line']} in {spot['function']}{inside} ({share})"


def stalls(ranks: Sequence[Window]) -> list[dict[str, Any]]:
    """The longest of any rank. Steps are the job's, whose ranks keep pace with each other."""
    step = sum(window.step for window in ranks)
    return [
        {
            "step": max(step - stall.steps_ago * len(ranks), 0),
            "duration_ms": stall.duration_ns / 1e6,
            "phase": stall.phase,
            "stack": list(stall.stack),
        }
        for stall in longest([stall for window in ranks for stall in window.stalls])
    ]

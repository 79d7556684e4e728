"""The report's views of the code: the hot lines, the flame graph and the stalls."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from rlprof_tracking.analysis.phases import percent
from rlprof_tracking.records.trails import Trail
from rlprof_tracking.records.window import Window
from rlprof_tracking.report.page import REST_COLOUR, Cell, Column, PageTable, Segment, clip
from rlprof_tracking.report.text import duration, pct

_LEAST_HOTSPOT_PCT = 1.0
_MAX_HOTSPOTS = 12
_LEAST_BOX_PCT = 0.1
_MAX_BOXES = 500
_MAX_LISTED_BOXES = 60
_MAX_CALLERS = 3


class _Level(NamedTuple):
    label: str
    tip: str
    ending: str = ""


_Stack = tuple[_Level, ...]  #: outermost first, which is the phase


class Box(NamedTuple):
    """One of the flame graph, which hangs from the phases down."""

    row: int
    x_pct: float
    width_pct: float
    label: str
    ending: str  #: a line's number, which stays when the label is cut
    title: str
    colour: str


def hotspot_table(spots: Sequence[Mapping[str, Any]], colours: Mapping[str, str]) -> PageTable:
    rows: list[list[Cell | str]] = []
    for spot in spots[:_MAX_HOTSPOTS]:
        share = spot["time_fraction_pct"]
        if share < _LEAST_HOTSPOT_PCT:
            continue
        colour = colours.get(spot["phase"], REST_COLOUR)
        line = Cell(f"{clip(spot['file'])}:{spot['line']}", clip(spot["source"] or spot["function"]), style="code")
        phase = Cell(clip(spot["phase"]), clip(spot["inside"] or ""), colour, style="inside")
        width = percent(share, spots[0]["time_fraction_pct"])
        waiting = spot["waiting_pct"] / 100
        bar = [Segment(width * (1 - waiting), colour), Segment(width * waiting, colour, "idle")]
        rows.append([line, phase, Cell(bar=bar), pct(share)])
    columns = [Column("Line", "name"), Column("Phase, and inside", "words"), Column("", "bar wide"), Column("Share")]
    return PageTable(columns, rows, ["From samples. A bar is pale where the line was waiting."] if rows else [])


def flame_graph(window: Window, colours: Mapping[str, str]) -> list[Box]:
    stacks = [(_stack(trail), time) for trail, time in window.trails]
    total = max(window.wall_ns, sum(time for _, time in stacks))
    boxes = _boxes(stacks, 0, 0.0, total, colours)
    return _widest(list(boxes), _MAX_BOXES)


def flame_outline(boxes: Sequence[Box]) -> list[Box]:
    """Those that are also listed in full words, for a reader who cannot zoom."""
    return _widest(boxes, _MAX_LISTED_BOXES)


def _widest(boxes: Sequence[Box], most: int) -> list[Box]:
    """In their order, in which each follows the one that it hangs from."""
    by_width = sorted(range(len(boxes)), key=lambda index: -boxes[index].width_pct)
    return [boxes[index] for index in sorted(by_width[:most])]


def _stack(trail: Trail) -> _Stack:
    part = [trail.part] if trail.part else []
    above = [trail.phase, *part, *trail.callers[-_MAX_CALLERS:], trail.function]
    file_name = trail.file.rpartition("/")[2]
    line = _Level(file_name, f"{trail.file}:{trail.line}: {trail.source}", f":{trail.line}")
    return *(_Level(name, name) for name in above), line, *(_Level(name, name) for name in trail.calls)


def _boxes(
    stacks: Sequence[tuple[_Stack, int]], row: int, x_pct: float, total: int, colours: Mapping[str, str]
) -> Iterator[Box]:
    """Those from `row` down, for stacks that are alike above it."""
    by_level: defaultdict[_Level, list[tuple[_Stack, int]]] = defaultdict(list)
    for stack, time in stacks:
        if len(stack) > row:
            by_level[stack[row]].append((stack, time))
    widths = {level: percent(sum(time for _, time in below), total) for level, below in by_level.items()}
    for level in sorted(widths, key=lambda level: -widths[level]):
        width = widths[level]
        if width < _LEAST_BOX_PCT:
            break
        stack, _ = by_level[level][0]
        colour = colours.get(stack[0].label, REST_COLOUR)
        title = f"{clip(level.tip, 200)} ({pct(width)})"
        yield Box(row, x_pct, width, clip(level.label, 60), level.ending, title, colour)
        yield from _boxes(by_level[level], row + 1, x_pct, total, colours)
        x_pct += width


def stall_rows(stalls: Sequence[Mapping[str, Any]]) -> list[tuple[str, list[str]]]:
    """Each one's caption and stack."""
    rows = []
    for stall in stalls:
        caption = f"{duration(stall['duration_ms'])} in {clip(stall['phase'])}, at step {stall['step']:,}"
        innermost = [clip(frame, 240) for frame in stall["stack"][-12:]]
        rows.append((caption, innermost))
    return rows

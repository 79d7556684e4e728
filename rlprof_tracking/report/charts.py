"""The geometry of the report's charts, in percent of their width and height."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby, pairwise
from typing import Any, NamedTuple

from rlprof_tracking.analysis.figures import gpu_util, steps_per_s
from rlprof_tracking.analysis.noise import whole_windows
from rlprof_tracking.analysis.phases import percent
from rlprof_tracking.records.timeline import MAX_STRETCH_INTERVALS, Interval, Timeline
from rlprof_tracking.records.window import Window
from rlprof_tracking.report.labels import short_labels
from rlprof_tracking.report.page import REST_COLOUR
from rlprof_tracking.report.text import duration, exact, number

_MAX_BANDS = 12
_MAX_STRETCHES = 2
_MAX_LANES = 16
_MAX_LABEL = 80


class Tick(NamedTuple):
    x: float
    label: str


class Band(NamedTuple):
    name: str
    colour: str
    path: list[str]  #: SVG path commands


class Plot(NamedTuple):
    name: str
    top: str  #: the label at the top of its axis
    path: list[str]


class Mark(NamedTuple):
    x: float
    width: float
    title: str


@dataclass(frozen=True)
class OverTime:
    bands: list[Band]
    lines: list[Plot]
    warmups: list[Mark]
    alerts: list[float]
    ticks: list[Tick]


class Lane(NamedTuple):
    name: str
    colour: str
    marks: list[Mark]
    words: str  #: its marks in short


@dataclass(frozen=True)
class StretchChart:
    caption: str
    lanes: list[Lane]
    ticks: list[Tick]


def over_time(
    series: Sequence[Window], colours: Mapping[str, str], alerts: Iterable[Mapping[str, Any]]
) -> OverTime | None:
    windows = [window for window in series if window.wall_ns]
    if not windows:
        return None
    edges = _edges(windows)
    return OverTime(
        bands=_bands(windows, colours),
        lines=_lines(whole_windows(windows)),
        warmups=_warmups(windows, edges),
        alerts=_alert_places(windows, edges, alerts),
        ticks=time_ticks(sum(window.wall_ns for window in windows) / 1e6),
    )


def _warmups(windows: Sequence[Window], edges: Sequence[float]) -> list[Mark]:
    marks = []
    for is_warmup, group in groupby(range(len(windows)), lambda index: windows[index].warmup):
        if is_warmup:
            indices = list(group)
            left = edges[indices[0]]
            right = edges[indices[-1] + 1]
            marks.append(Mark(left, right - left, "warm-up"))
    return marks


def _alert_places(
    windows: Sequence[Window], edges: Sequence[float], alerts: Iterable[Mapping[str, Any]]
) -> list[float]:
    """The middle of each window in which an alert fired."""
    closed_ms = [window.unix_ms for window in windows]
    fired_ms = [alert["unix_ms"] for alert in alerts if isinstance(alert.get("unix_ms"), int)]
    indices = {min(bisect_left(closed_ms, ms), len(windows) - 1) for ms in fired_ms}
    return [(edges[index] + edges[index + 1]) / 2 for index in sorted(indices)]


def _edges(windows: Sequence[Window]) -> list[float]:
    ends = [0, *accumulate(window.wall_ns for window in windows)]
    return [percent(end, ends[-1]) for end in ends]


def _bands(windows: Sequence[Window], colours: Mapping[str, str]) -> list[Band]:
    """Stacked, the largest at the bottom."""
    totals: Counter[str] = Counter()
    for window in windows:
        totals.update(window.phase_ns)
    ranked = [name for name, ns in totals.most_common() if ns]
    shown = [name for name in ranked if name in colours][:_MAX_BANDS]
    labels = short_labels(ranked[: _MAX_BANDS + 1] + shown, _MAX_LABEL)
    groups = [(labels[name], colours[name], [name]) for name in shown]
    if rest := [name for name in ranked if name not in shown]:
        label = labels[rest[0]] if len(rest) == 1 else f"{len(rest)} more phases"
        groups.append((label, REST_COLOUR, rest))
    edges = _edges(windows)
    floor = [100.0] * len(windows)
    bands = []
    for label, colour, names in groups:
        heights = [_share_pct(window, names) for window in windows]
        roof = [y - height for y, height in zip(floor, heights, strict=True)]
        there = [f"V{y:.1f}H{x:.2f}" for y, x in zip(roof, edges[1:], strict=True)]
        back = [f"V{y:.1f}H{x:.2f}" for y, x in zip(floor, edges[:-1], strict=True)]
        bands.append(Band(label, colour, ["M0 100", *there, *reversed(back), "Z"]))
        floor = roof
    return bands


def _share_pct(window: Window, phases: Sequence[str]) -> float:
    return percent(sum(window.phase_ns.get(phase, 0) for phase in phases), window.wall_ns)


def _lines(windows: Sequence[Window]) -> list[Plot]:
    lines = []
    edges = _edges(windows)
    on_gpu = any(window.gpu_held_ns for window in windows)
    utils = [gpu_util(window) if on_gpu else _cpu_util(window) for window in windows]
    if any(util is not None for util in utils):
        lines.append(Plot(f"{'GPU' if on_gpu else 'CPU'} utilisation", "100 %", _steps(edges, utils, 100)))
    name = "Env steps per second"
    rates = [steps_per_s([window]) or 0.0 for window in windows]
    if not any(rates):
        name = "Updates per second"
        rates = [window.updates / window.wall_ns * 1e9 for window in windows]
    if any(rates):
        top = _round_up(max(rates), (1, 1.5, 2, 3, 4, 5, 6, 8, 10))
        lines.append(Plot(name, _plain(top), _steps(edges, rates, top)))
    return lines


def _cpu_util(window: Window) -> float | None:
    return percent(sum(window.phase_cpu_ns.values()), window.core_ns) if window.core_ns else None


def _steps(edges: Sequence[float], values: Sequence[float | None], top: float) -> list[str]:
    """A stepped line, with a gap where a value is unknown."""
    path = []
    drawing = False
    for (left, right), value in zip(pairwise(edges), values, strict=True):
        if value is not None:
            y = 100 - min(percent(value, top), 100)
            path.append(f"V{y:.1f}H{right:.2f}" if drawing else f"M{left:.2f} {y:.1f}H{right:.2f}")
        drawing = value is not None
    return path


def _round_up(value: float, digits: Sequence[float]) -> float:
    scale = 10.0 ** math.floor(math.log10(value))
    return next((digit * scale for digit in digits if digit * scale >= value), 10 * scale)


def _plain(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else exact(float(f"{value:g}"))


def time_ticks(span_ms: float) -> list[Tick]:
    unit, unit_ms = _unit_for(span_ms, {"h": 3_600_000, "min": 60_000, "s": 1000, "ms": 1})
    span = span_ms / unit_ms
    ticks = []
    for value in _marks(span, 6):
        label = f"{_plain(value)} {unit}" if value else "0"
        ticks.append(Tick(percent(value, span), label))
    return ticks


def even_ticks(span: float) -> list[Tick]:
    """Fewer than for times, since the labels can be long."""
    suffix, size = _unit_for(span, {"M": 1e6, "k": 1e3, "": 1})
    ticks = []
    for value in _marks(span, 4):
        digits = f"{value / size:,.10f}".rstrip("0").rstrip(".")
        ticks.append(Tick(percent(value, span), digits + suffix if value else "0"))
    return ticks


def _unit_for(span: float, sizes: Mapping[str, float]) -> tuple[str, float]:
    """The first unit of which the span has three, or else the last."""
    units = list(sizes.items())
    return next(((unit, size) for unit, size in units if span >= 3 * size), units[-1])


def _marks(span: float, most: int) -> list[float]:
    step = _round_up(span / most, (1, 2, 5, 10))
    # A label at the very end would stick out of the page.
    return [index * step for index in range(most + 1) if index * step <= 0.94 * span]


def stretches(timeline: Timeline, shares_pct: Mapping[str, float], colours: Mapping[str, str]) -> list[StretchChart]:
    """The stretch whose phases make up most of the run, and another if it shows a large phase that the first lacks."""
    candidates = [stretch for stretch in timeline.stretches if stretch and stretch[-1].end_ms > stretch[0].start_ms]
    # Ties go to the middle of the run, which is more typical than its start or its end.
    middle = len(candidates) // 2
    from_middle = sorted(range(len(candidates)), key=lambda index: abs(index - middle))
    candidates = [candidates[index] for index in from_middle]
    unseen = dict(shares_pct)
    chosen: list[list[Interval]] = []

    def unseen_pct(stretch: Sequence[Interval]) -> int:
        phases = {interval.phase for interval in stretch}
        return round(sum(unseen.get(phase, 0.0) for phase in phases))

    while candidates and len(chosen) < _MAX_STRETCHES:
        best = max(candidates, key=unseen_pct)
        if chosen and unseen_pct(best) < 10:
            break
        chosen.append(best[:MAX_STRETCH_INTERVALS])
        for interval in best:
            unseen.pop(interval.phase, None)
    labels = short_labels((interval.phase for stretch in chosen for interval in stretch), _MAX_LABEL)
    chosen.sort(key=lambda stretch: stretch[0].start_ms)
    return [_stretch(intervals, colours, labels) for intervals in chosen]


def _stretch(intervals: Sequence[Interval], colours: Mapping[str, str], labels: Mapping[str, str]) -> StretchChart:
    start = intervals[0].start_ms
    span = intervals[-1].end_ms - start
    lanes: dict[str, list[Mark]] = {}
    for begin, end, phase, util in intervals:
        title = duration(end - begin)
        if util is not None:
            title += f" at {number(util)} % utilisation"
        mark = Mark(percent(begin - start, span), percent(end - begin, span), title)
        lanes.setdefault(phase, []).append(mark)
    longest = sorted(lanes, key=lambda name: -sum(mark.width for mark in lanes[name]))
    shown = [_lane(labels[name], colours.get(name, REST_COLOUR), lanes[name], span) for name in longest[:_MAX_LANES]]
    if rest := longest[_MAX_LANES:]:
        shown.append(_lane(f"{len(rest)} more", REST_COLOUR, [mark for name in rest for mark in lanes[name]], span))
    return StretchChart(f"{duration(span)}, starting {duration(start)} into the run", shown, time_ticks(span))


def _lane(name: str, colour: str, marks: list[Mark], span_ms: float) -> Lane:
    by_length = sorted(marks, key=lambda mark: mark.width)
    words = f"once, for {marks[0].title}"
    if len(marks) > 1:
        total = duration(sum(mark.width for mark in marks) / 100 * span_ms)
        median = by_length[len(marks) // 2].title
        words = f"{len(marks):,} times, {total} in all; the median {median}, the longest {by_length[-1].title}"
    return Lane(name, colour, marks, words)

"""The view of a run that is going: redrawn in place in a terminal, and printed anew anywhere else."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.text import Text

from rlprof_tracking.analysis.figures import steps_per_s
from rlprof_tracking.analysis.history import History
from rlprof_tracking.analysis.noise import whole_windows
from rlprof_tracking.analysis.phases import percent
from rlprof_tracking.records.window import Window
from rlprof_tracking.report.terminal import summary_lines
from rlprof_tracking.report.text import console, encodable, number, pct, table

_MAX_PHASES = 6
_BAR_WIDTH = 24
_TREND_POINTS = 32
_LEVELS = "▁▂▃▄▅▆▇█"
_ASCII_LEVELS = "_.-=*#"


class View(NamedTuple):
    summary: Mapping[str, Any]
    recent: Sequence[Window]  #: the latest stretches of the run, the last of them last
    run_dir: Path


def view_of(summary: Mapping[str, Any], history: History, run_dir: Path) -> View:
    windows = whole_windows([window for window in history.series() if window.wall_ns])
    return View(summary, windows[-_TREND_POINTS:], run_dir)


def show_views(views: Iterable[View]) -> None:
    out = console()
    if not out.is_terminal or out.is_dumb_terminal:
        for view in views:
            out.print(Group(*_parts(view, out)))
            out.print()
        return
    with Live(console=out, auto_refresh=False, redirect_stdout=False) as live:
        for view in views:
            live.update(Group(*_parts(view, out)), refresh=True)


def _parts(view: View, out: Console) -> Iterator[RenderableType]:
    levels = _ASCII_LEVELS if out.options.ascii_only else _LEVELS
    for line, style in summary_lines(view.summary):
        yield Text(encodable(line), style)
    if view.recent:
        yield Text()
        yield table(["phase", "", "lately", "whole run"], _phase_rows(view, levels[-1]), text_columns=2)
        rates = [steps_per_s([window]) or 0.0 for window in view.recent]
        if any(rates):
            trend = "".join(levels[round(rate / max(rates) * (len(levels) - 1))] for rate in rates)
            yield Text(f"\nsteps/s {trend} {number(rates[-1])}")
    measured_ms = view.recent[-1].unix_ms if view.recent else 0
    as_of = time.strftime(", as of %H:%M:%S", time.localtime(measured_ms / 1000)) if measured_ms else ""
    yield Text(encodable(f"{view.run_dir}{as_of}"), "dim")


def _phase_rows(view: View, block: str) -> Iterator[tuple[str, ...]]:
    last = view.recent[-1]
    lately = {name: percent(ns, last.wall_ns) for name, ns in last.phase_ns.items()}
    whole = {name: stats["time_fraction_pct"] for name, stats in view.summary["phase_stats"].items()}
    for name in sorted(whole, key=lambda name: -max(whole[name], lately.get(name, 0.0)))[:_MAX_PHASES]:
        share = lately.get(name, 0.0)
        yield encodable(name), (block * round(share / 100 * _BAR_WIDTH)).ljust(_BAR_WIDTH), pct(share), pct(whole[name])

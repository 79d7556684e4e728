"""A run's summary as short tables."""

from __future__ import annotations

import io
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rlprof_tracking.analysis.verdict import device_kind, gain
from rlprof_tracking.records.streams import write_safely
from rlprof_tracking.report.text import (
    ROLE_HEADINGS,
    console,
    duration,
    hours_columns,
    number,
    pct,
    printable,
    role_cells,
    table,
)

if TYPE_CHECKING:
    from rich.console import Console

_MAX_HOTSPOTS = 5


def print_summary(summary: Mapping[str, Any], report: Path | None) -> None:
    """Whatever has become of stdout, this neither raises nor exits, as rich does by itself on a broken pipe."""
    out = console()
    out.file = draft = _Draft()
    _write_summary(out, summary, report)
    write_safely(sys.stdout, draft.getvalue())


class _Draft(io.StringIO):
    """Has stdout's encoding and is a terminal if that is, so that rich lays the text out for it."""

    encoding = property(lambda self: getattr(sys.stdout, "encoding", None))

    def isatty(self) -> bool:
        return bool(getattr(sys.stdout, "isatty", bool)())


def _write_summary(out: Console, summary: Mapping[str, Any], report: Path | None) -> None:
    def say(text: str, style: str | None = None) -> None:
        out.print(printable(text), style=style, soft_wrap=True)

    out.print()
    pace = duration(summary["total_time_ms"])
    if summary["steps_per_s"] is not None:
        pace = f"{summary['env_steps']:,} steps in {pace}, {number(summary['steps_per_s'])} steps/s"
    elif "trainer" in summary:
        pace = f"{summary['updates']:,} steps of {summary['trainer']} in {pace}"
    if "tokens_per_s" in summary:
        pace += f", {number(summary['tokens_per_s'])} tokens/s"
    say(f"rlprof: {summary['name']} ({summary['status']}): {pace}", "bold")
    if summary["phase_stats"]:
        headings = ["phase", "time", "share", f"{device_kind(summary)} use", "calls", *hours_columns(summary).values()]
        out.print(table(headings, _phase_rows(summary)))
    if env := summary.get("env"):
        rows = [
            (
                layer["name"],
                number(layer["overhead_ms"]),
                pct(layer["overhead_pct"]),
                number(layer["mean_cumulative_ms"]),
            )
            for layer in env["wrappers"]
        ]
        out.print()
        out.print(table([f"env layer (n_envs={env['n_envs']})", "own ms/step", "share", "with inner"], rows))
    if spot_rows := list(_hotspot_rows(summary)):
        out.print()
        out.print(table(["line", "phase", "inside", "share", "waiting"], spot_rows, text_columns=3))
    if roles := summary.get("roles"):
        role_rows = [(name, *role_cells(role)) for name, role in roles.items()]
        out.print()
        out.print(table(["role", *ROLE_HEADINGS], role_rows, text_columns=2))
    if ranks := summary.get("ranks"):
        rank_rows = [
            (rank, item["slowest_phase"], number(item["steps_per_s"]), pct(item["idle_fraction_pct"]))
            for rank, item in ranks.items()
        ]
        out.print()
        out.print(table(["rank", "slowest phase", "steps/s", "idle"], rank_rows, text_columns=2))
    out.print()
    say(summary["verdict"], "bold")
    if joint := summary.get("joint_util"):
        say(f"Together, {', '.join(joint['phases'])} use the GPU {joint['avg_util_pct']:.0f} % of their time.")
    for finding in summary["findings"]:
        say(f"- {', '.join(filter(None, (finding['id'], gain(finding))))}: {finding['advice']}")
    for line in (*_progress(summary), *_spending(summary), *(f"Note: {note}." for note in summary["notes"])):
        say(line)
    if report is not None:
        say(f"Report: {report}")


def _phase_rows(summary: Mapping[str, Any]) -> Iterator[tuple[str, ...]]:
    for name, stats in sorted(summary["phase_stats"].items(), key=lambda item: -item[1]["total_time_ms"]):
        util = pct(stats["avg_util_pct"])
        if "util_error_pct" in stats:
            util = f"{stats['avg_util_pct']:.0f} +/- {stats['util_error_pct']:.0f} %"
        calls = "" if stats["calls"] is None else f"{stats['calls']:,}"
        calls = "estimated" if stats.get("estimated") else calls
        hours = [number(stats[key]) for key in hours_columns(summary)]
        yield name, duration(stats["total_time_ms"]), pct(stats["time_fraction_pct"]), util, calls, *hours
        for part, ms in stats.get("parts", {}).items():
            yield f"  {part}", duration(ms), pct(100 * ms / summary["total_time_ms"]), "", ""


def _hotspot_rows(summary: Mapping[str, Any]) -> Iterator[tuple[str, ...]]:
    for spot in summary["hotspots"][:_MAX_HOTSPOTS]:
        if spot["time_fraction_pct"] >= 2:
            line, shares = f"{spot['file']}:{spot['line']}", (spot["time_fraction_pct"], spot["waiting_pct"])
            yield line, spot["phase"], spot["inside"] or "", *map(pct, shares)


def _progress(summary: Mapping[str, Any]) -> Iterator[str]:
    for stall in summary["stalls"][:1]:
        where = f", at {stall['stack'][-1]}" if stall["stack"] else ""
        longest = f"{duration(stall['duration_ms'])} in {stall['phase']} at step {stall['step']:,}{where}"
        yield f"Longest stall: {longest}."
    if summary["episode_return"] is not None:
        when = "in the last step" if "trainer" in summary else f"after {summary['episodes'] or 0:,} episodes"
        yield f"Return: {number(summary['episode_return'])}, {when}."
    if target := summary.get("to_target"):
        outcome = "was not reached" if target["reached"] is False else "cannot be judged: no episode's return was seen"
        if target["reached"]:
            steps = f" and {target['env_steps']:,} steps" if target["env_steps"] else ""
            outcome = f"was reached after {duration(target['wall_hours'] * 3.6e6)}{steps}"
        yield f"The target return of {target['target_return']:g} {outcome}."


def _spending(summary: Mapping[str, Any]) -> Iterator[str]:
    compute = summary["compute"]
    used = []
    if "gpu_hours" in compute:
        used.append(f"{number(compute['gpu_hours'])} GPU hours")
    if "cost" in compute:
        used.append(f"cost {number(compute['cost'], compute.get('currency', ''))}")
    if budget := summary.get("budget"):
        used.append(f"{budget['spent_pct']:.0f} % of the budget")
    if used:
        yield f"Used: {', '.join(used)}."
    if alerts := summary["alerts"]:
        yield f"Alerts: {len(alerts)}, the last for {alerts[-1]['rule']}."

"""The result of `rlprof analyze`, for a terminal."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from rlprof_tracking.report import text

if TYPE_CHECKING:
    from rich.console import Console

_MOST_ROWS = 40


def print_result(result: Mapping[str, Any]) -> None:
    console = text.console()
    if "wrappers" in result:
        _print_wrappers(console, result)
    for position, (gpu, figures) in enumerate(result.get("gpus", {}).items()):
        if position and "phase_stats" in figures:
            console.print()
        console.print(f"GPU {text.printable(gpu)}: {_headline(figures)}")
        if "phase_stats" in figures:
            _print_phases(console, figures)
    if "gpu_hours" in result:
        idle = text.number(result["idle_gpu_hours"])
        held = text.number(result["gpu_hours"])
        console.print(f"Idle: {idle} of {held} GPU hours ({text.pct(result['gpu_idle_fraction_pct'])}).")


def _headline(figures: Mapping[str, Any]) -> str:
    line = "utilisation unknown"
    if figures["avg_gpu_util_pct"] is not None:
        line = f"busy {text.pct(figures['avg_gpu_util_pct'])}, idle {text.pct(figures['gpu_idle_fraction_pct'])}"
    if "total_time_ms" in figures:
        line += f" over {text.duration(figures['total_time_ms'])}"
    if "gpu_busy_ms" in figures:
        line += f" ({text.duration(figures['gpu_busy_ms'])} of GPU work)"
    return line


def _print_phases(console: Console, figures: Mapping[str, Any]) -> None:
    is_trace = "gpu_busy_ms" in figures
    headings = ["phase", "time", "share", "utilisation"]
    if is_trace:
        headings += ["busy during", "launched"]
    rows = []
    for name, stats in sorted(figures["phase_stats"].items(), key=lambda item: -item[1]["total_time_ms"]):
        row = [name, text.duration(stats["total_time_ms"]), text.pct(stats["time_fraction_pct"]), _utilization(stats)]
        if is_trace:
            row += [text.duration(stats["busy_during_ms"]), text.duration(stats["busy_launched_ms"])]
        rows.append(row)
    _print_table(console, headings, rows)
    if "joint_util" in figures:
        console.print(f"The phases with no figure, together: {_utilization(figures['joint_util'])}.")
    by_time = figures.get("bottleneck_basis") == "time"
    why = "takes most time; utilisation is not known by phase" if by_time else "wastes most GPU time"
    console.print(f"Bottleneck: {text.printable(figures['bottleneck_phase'])} {why}.")


def _utilization(stats: Mapping[str, Any]) -> str:
    if "util_error_pct" in stats:
        return f"{stats['avg_util_pct']:.1f} +/- {text.pct(stats['util_error_pct'])}"
    return text.pct(stats["avg_util_pct"])


def _print_wrappers(console: Console, result: Mapping[str, Any]) -> None:
    rows = [
        [
            layer["name"],
            text.duration(layer["mean_cumulative_ms"]),
            text.duration(layer["overhead_ms"]),
            text.pct(layer["overhead_pct"]),
        ]
        for layer in result["wrappers"]
    ]
    console.print(f"One env step takes {text.duration(result['total_overhead_ms'])}.")
    _print_table(console, ["layer", "with inner layers", "own time", "share"], rows)
    console.print(f"Bottleneck: {text.printable(result['bottleneck'])} adds most time.")


def _print_table(console: Console, headings: list[str], rows: list[list[str]]) -> None:
    console.print(text.table(headings, rows[:_MOST_ROWS]))
    if len(rows) > _MOST_ROWS:
        console.print(f"... and {len(rows) - _MOST_ROWS:,} more, which --json lists")

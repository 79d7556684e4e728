"""Figures and users' names as text, and the plain tables that a terminal shows them in."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rich.console import Console
    from rich.table import Table

ABSENT = "-"
#: For what a target takes, by measure.
SPENDING_HEADINGS = {"env_steps": "env steps", "wall_hours": "time", "gpu_hours": "GPU hours", "cost": "cost"}


def printable(text: object) -> str:
    """`text` with control characters spelled out, so that it cannot steer a terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))


def number(value: float | None, unit: str = "") -> str:
    """About three significant digits, never in exponent form."""
    if value is None:
        return ABSENT
    decimals = 0
    if value:
        exponent = math.floor(math.log10(abs(value)))
        decimals = min(6, max(0, 2 - exponent))
    return f"{value:,.{decimals}f} {unit}".rstrip()


def pct(value: float | None) -> str:
    return ABSENT if value is None else f"{value:.1f} %"


def duration(ms: float | None) -> str:
    if ms is None:
        return ABSENT
    for unit, size, least in (("h", 3_600_000, 2), ("min", 60_000, 2), ("s", 1000, 1)):
        if abs(ms) >= size * least:
            return number(ms / size, unit)
    return number(ms, "ms")


def spent_figure(spent: Mapping[str, Any], measure: str) -> str:
    """For a column under the measure's heading."""
    amount = spent[measure]
    if amount is None:
        return ABSENT
    if measure == "wall_hours":
        return duration(amount * 3_600_000)
    if measure == "env_steps":
        return f"{amount:,}"
    currency = spent.get("currency") if measure == "cost" else None
    return number(amount, currency or "")


def spent_phrase(spent: Mapping[str, Any], measure: str) -> str:
    """For a sentence."""
    figure = spent_figure(spent, measure)
    if measure == "cost" and not spent.get("currency"):
        return f"a cost of {figure}"
    return f"{figure} {SPENDING_HEADINGS[measure]}" if measure in ("env_steps", "gpu_hours") else figure


def reached_runs(to_target: Mapping[str, Any]) -> str:
    if to_target["reached_runs"] is None:
        return "unknown"
    return f"{to_target['reached_runs']} of {to_target['runs_with_returns']}"


def hours_columns(summary: Mapping[str, Any]) -> dict[str, str]:
    """The headings of the GPU hours that this run knows by phase, by their keys."""
    headings = {"gpu_hours": "GPU hours", "idle_gpu_hours": "idle GPU hours"}
    phases = summary["phase_stats"].values()
    return {key: heading for key, heading in headings.items() if any(stats.get(key) is not None for stats in phases)}


def location_text(location: Mapping[str, object]) -> str:
    """Where a tracker keeps a run."""
    return ", ".join(f"{key} {value}" for key, value in location.items() if isinstance(value, str))


def console() -> Console:
    """A console that prints strings as they are, with no markup."""
    from rich.console import Console

    result = Console(markup=False, emoji=False, highlight=False)
    if not result.is_terminal:
        result.width = max(result.width, 120)
    return result


def table(headings: Sequence[str], rows: Iterable[Sequence[object]], text_columns: int = 1) -> Table:
    """A plain table: `text_columns` columns of names, then figures aligned right."""
    from rich import box
    from rich.table import Table
    from rich.text import Text

    result = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, heading in enumerate(headings):
        is_name = index < text_columns
        result.add_column(Text(printable(heading)), justify="left" if is_name else "right", overflow="fold")
    for row in rows:
        result.add_row(*(Text(printable(cell)) for cell in row))
    return result


ROLE_HEADINGS = ("longest work", "processes", "holds the job", "waits", "idle", "busy cores")


def role_cells(role: Mapping[str, Any]) -> tuple[str, ...]:
    if role["processes"] is None:
        return ABSENT, ABSENT, pct(role["held_pct"]), ABSENT, ABSENT, ABSENT
    shares = {name: stats["time_fraction_pct"] for name, stats in role["phase_stats"].items() if name != "wait"}
    longest = max(shares, key=shares.__getitem__, default=ABSENT)
    size = f"{role['processes']:,}"
    if (role["threads"] or 0) > role["processes"]:
        size += f" ({role['threads']:,} threads)"
    cores = ABSENT if role["busy_cores"] is None else f"{role['busy_cores']:.1f}"
    return (
        longest,
        size,
        pct(role["held_pct"]),
        pct(role["waits_for_others_pct"]),
        pct(role["idle_fraction_pct"]),
        cores,
    )

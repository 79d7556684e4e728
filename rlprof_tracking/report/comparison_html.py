"""A comparison of runs as one HTML page."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from rlprof_tracking.analysis.compare.learning import Attempt, common_measure
from rlprof_tracking.analysis.compare.runs import ComparedRun
from rlprof_tracking.analysis.phases import percent
from rlprof_tracking.report.comparison import ComparisonTables, TextTable
from rlprof_tracking.report.comparison_verdict import is_by_cpu, step_name, verdict
from rlprof_tracking.report.curves import Curve, ReturnAxes, ReturnChart
from rlprof_tracking.report.labels import short_labels
from rlprof_tracking.report.page import (
    NEUTRAL_COLOUR,
    REST_COLOUR,
    Cell,
    Column,
    PageTable,
    Segment,
    phase_colours,
    render,
)
from rlprof_tracking.report.text import number

#: Okabe and Ito's, which colour-blind readers can tell apart. With more groups than these, each gets its own chart.
_GROUP_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00")
#: Later groups are drawn on top. Their gaps differ, so that curves which coincide all show.
_GROUP_DASHES = ("none", "9 9", "3 11", "14 17", "1 7", "5 20")
#: So many columns of figures fit a phone.
_COLUMNS = 3
_MAX_ROW_LABEL = 60
_BASIS = "Warm-up is left out."


def render_comparison(comparison: Mapping[str, Any], runs: Sequence[ComparedRun]) -> str:
    """`runs` are those that were compared."""
    tables = ComparisonTables(comparison)
    labels = tables.labels
    phases = tables.costs("phases")
    phase_names = [row[0] for row in phases.rows[:-1]]  # the last row is their sum
    colours = {}
    if len(labels) <= len(_GROUP_COLOURS):
        colours = dict(zip(labels.values(), _GROUP_COLOURS, strict=False))
    count = f"{len(runs)} runs in {len(labels)} groups" if tables.has_repeats else f"{len(runs)} runs"
    names = {**labels, **tables.run_labels}
    return render(
        "comparison.html",
        title=" vs ".join(labels.values()) if len(labels) <= 2 else count,
        verdict=verdict(comparison, labels),
        notes=[_relabelled(note, names) for note in comparison["notes"]],
        step=step_name(comparison),
        clock="CPU time" if is_by_cpu(comparison) else "Time",
        colours=colours,
        learning=_capitalised(tables.learning()),
        charts=_charts(comparison, runs, labels, colours),
        speed=_capitalised(tables.speed()._replace(notes=[_BASIS, *tables.causes()])),
        bars=_bars(comparison["groups"], tables, phase_names),
        phases=_pieces(phases, colours=phase_colours(phase_names)),
        layers=_pieces(tables.costs("layers")),
        settings=_pieces(tables.settings(), "words"),
        runs=_capitalised(tables.runs()),
        full_names=[(label, name) for name, label in names.items() if "…" in label and label != name],
    )


def _relabelled(note: str, labels: Mapping[str, str]) -> str:
    for name in sorted(labels, key=len, reverse=True):
        if len(labels[name]) < len(name):
            note = note.replace(name, labels[name])
    return note


def _charts(
    comparison: Mapping[str, Any], runs: Sequence[ComparedRun], labels: Mapping[str, str], colours: Mapping[str, str]
) -> list[ReturnChart]:
    """With `colours`, all groups share a chart for cost and one for steps. Without, each has its own for cost."""
    group_labels = [labels[entry["group"]] for entry in comparison["runs"]]
    drawn = [(run, label) for run, label in zip(runs, group_labels, strict=True) if run.has_returns]
    if not drawn:
        return []
    whole_runs = [Attempt(False, run.spent, run.currency) for run, _ in drawn]
    cost = comparison["cheapest"]["measure"] if comparison["cheapest"] else common_measure(whole_runs)
    measures = [cost, "env_steps"] if colours else [cost]
    dashes = dict(zip(colours, _GROUP_DASHES, strict=False))
    charts: list[ReturnChart] = []
    for measure in measures:
        groups: dict[str, list[Curve]] = {}
        for run, label in drawn:
            if points := run.curve.against(measure):
                curve = Curve(run.name, colours.get(label, NEUTRAL_COLOUR), points, dashes.get(label, "none"))
                groups.setdefault(label, []).append(curve)
        curves = [curve for group in groups.values() for curve in group]
        if not curves:
            continue
        axes = ReturnAxes(curves, measure, whole_runs[0].currency, comparison["target_return"])
        if colours:
            charts.append(axes.chart(curves))
        else:
            charts += [axes.chart(group, f"{axes.heading}: {label}") for label, group in groups.items()]
    return charts


def _bars(groups: Sequence[Mapping[str, Any]], tables: ComparisonTables, phases: Sequence[str]) -> PageTable:
    colours = phase_colours(phases)
    longest = max(group["ms_per_step"] or 0 for group in groups)
    rows: list[list[Cell | str]] = []
    for group in groups:
        costs = [(name, group["phases"][name]["ms_per_step"]) for name in phases if name in group["phases"]]
        bar = [
            Segment(percent(ms, longest), colours.get(name, REST_COLOUR), title=f"{name}: {number(ms, 'ms')}")
            for name, ms in costs
        ]
        rows.append([tables.labels[group["name"]], Cell(bar=bar), number(group["ms_per_step"], "ms")])
    columns = [Column(tables.subject.capitalize(), "name"), Column("", "bar long"), Column("Total")]
    return PageTable(columns, rows)


def _capitalised(plain: TextTable) -> TextTable:
    return plain._replace(headings=[heading[:1].upper() + heading[1:] for heading in plain.headings])


def _pieces(whole: TextTable, style: str = "figure", colours: Mapping[str, str] | None = None) -> list[PageTable]:
    """A table with a column for each group, as tables that are narrow enough. `colours` are those of its rows."""
    if not whole.rows:
        return []
    colours = colours or {}
    labels = short_labels((row[0] for row in whole.rows), _MAX_ROW_LABEL)
    tables = []
    for piece in whole.in_pieces(_COLUMNS):
        first, *others = piece.headings
        columns = [Column(first.capitalize(), "name"), *(Column(heading, style) for heading in others)]
        rows: list[list[Cell | str]] = []
        for name, *values in piece.rows:
            rows.append([Cell(labels[name], colour=colours.get(name, "")), *values])
        tables.append(PageTable(columns, rows, piece.notes))
    return tables

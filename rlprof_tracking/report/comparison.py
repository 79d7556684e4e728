"""A comparison of runs as tables, and their form in a terminal."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from rlprof_tracking.report.comparison_verdict import cause_text, is_by_cpu, range_text, step_name, times, verdict
from rlprof_tracking.report.labels import short_labels
from rlprof_tracking.report.text import (
    ABSENT,
    SPENDING_HEADINGS,
    console,
    encodable,
    exact,
    number,
    pct,
    reached_runs,
    spent_figure,
    table,
)

_NOISE = {True: "beyond noise", False: "within noise", None: "noise unknown"}
_UNREACHED = {False: "never", None: "unknown"}
_MAX_LABEL = 36
_TERMINAL_COLUMNS = 5
_PER_SUCCESS = "All that a group's runs spent until they reached the target or ended, over the number that reached it."


class TextTable(NamedTuple):
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]
    notes: Sequence[str] = ()

    def in_pieces(self, most: int) -> Iterator[TextTable]:
        """Each with the first column and at most so many of the others."""
        for start in range(1, len(self.headings), most):
            end = start + most
            headings = [self.headings[0], *self.headings[start:end]]
            rows = [[row[0], *row[start:end]] for row in self.rows]
            is_last = end >= len(self.headings)
            yield TextTable(headings, rows, self.notes if is_last else ())


class ComparisonTables:
    """Of the result of `compare_groups`; `runs` and `settings` need that of `compare_runs`."""

    def __init__(self, comparison: Mapping[str, Any]) -> None:
        self._comparison = comparison
        self._groups = comparison["groups"]
        self._rate_key = "updates_per_s" if comparison["unit"] == "update" else "steps_per_s"
        self._rate_heading = self._rate_key.replace("_per_", "/CPU " if is_by_cpu(comparison) else "/")
        self.labels = short_labels((group["name"] for group in self._groups), _MAX_LABEL)
        self.has_repeats = any(group["runs"] > 1 for group in self._groups)
        runs = comparison.get("runs", ()) if self.has_repeats else ()
        self.run_labels = short_labels((run["name"] for run in runs), _MAX_LABEL)
        self.subject = "group" if self.has_repeats else "run"

    def _rate(self, entry: Mapping[str, Any]) -> str:
        if is_by_cpu(self._comparison):
            return number(1000 / entry["ms_per_step"] if entry["ms_per_step"] else None)
        return number(entry[self._rate_key])

    def speed(self) -> TextTable:
        headings = [
            self.subject,
            "runs",
            self._rate_heading,
            "speed-up",
            "95 % range",
            "difference",
            "idle",
            "bottleneck",
        ]
        rows = [
            [
                self.labels[group["name"]],
                str(group["runs"]),
                self._rate(group),
                times(group["speedup"]),
                range_text(group["speedup_range"]),
                _NOISE[group["beyond_noise"]] if index else "baseline",
                pct(group["idle_fraction_pct"]),
                group["bottleneck_phase"] or ABSENT,
            ]
            for index, group in enumerate(self._groups)
        ]
        if not self.has_repeats:
            for row in (headings, *rows):
                del row[1]  # the count of runs
        return TextTable(headings, rows)

    def causes(self) -> list[str]:
        """Of each difference from the first group. With two groups the verdict has said it."""
        if len(self._groups) < 3:
            return []
        first = self._groups[0]["name"]
        lines = []
        for group in self._groups:
            cause = group["cause"]
            if cause and group["beyond_noise"]:
                faster = group["name"] if cause["slower"] == first else first
                slower = self.labels[cause["slower"]]
                lines.append(f"Beside {self.labels[faster]}, {slower} {cause_text(cause, self._comparison)}.")
        return lines

    def learning(self) -> TextTable:
        groups = {self.labels[group["name"]]: group for group in self._groups}
        return learning_table(self.subject, groups, self._comparison["target_return"])

    def runs(self) -> TextTable:
        """Each run, under its group. Without rows if each group is one run."""
        if not self.has_repeats:
            return TextTable([], [])
        order = {name: index for index, name in enumerate(self.labels)}
        runs = sorted(self._comparison["runs"], key=lambda run: order[run["group"]])
        headings = ["run", "group", self._rate_heading]
        rows = [[self.run_labels[run["name"]], self.labels[run["group"]], self._rate(run)] for run in runs]
        if any(run["episode_return"] is not None for run in runs):
            headings.append("last return")
            for row, run in zip(rows, runs, strict=True):
                row.append(number(run["episode_return"]))
        if best := self._comparison["cheapest"]:
            measure = best["measure"]
            currency = next(group["to_target"]["currency"] for group in self._groups if group["name"] == best["name"])
            headings.append(f"{SPENDING_HEADINGS[measure]} to {exact(self._comparison['target_return'])}")
            for row, run in zip(rows, runs, strict=True):
                row.append(_outcome({**run["to_target"], "currency": currency}, measure))
        return TextTable(headings, rows)

    def costs(self, kind: str) -> TextTable:
        """For the `kind` "phases", costliest first, or "layers", outermost first."""
        groups = self._groups
        tables = [group[kind] for group in groups]
        names = _merged_order(tables)
        if kind == "phases":
            names.sort(key=lambda name: -max(table[name]["ms_per_step"] for table in tables if name in table))
        rows = [[name, *(_cost(table.get(name)) for table in tables)] for name in names]
        if kind == "phases" and rows:
            rows.append(["all phases", *map(_cost, groups)])
        marked = any(cell.startswith("*") for row in rows for cell in row[1:])
        notes = [f"* differs from the first {self.subject} by more than the noise."] if marked else []
        unit = "CPU ms" if is_by_cpu(self._comparison) else "ms"
        heading = f"{kind.removesuffix('s')}, {unit} per {step_name(self._comparison)}"
        return TextTable([heading, *self.labels.values()], rows, notes)

    def settings(self) -> TextTable:
        rows = []
        for key, values in self._comparison["settings"].items():
            by_group: dict[str, list[str]] = {name: [] for name in self.labels}
            for run, value in zip(self._comparison["runs"], values, strict=True):
                by_group[run["group"]].append(ABSENT if value is None else str(value))
            cells = [", ".join(dict.fromkeys(texts)) for texts in by_group.values()]
            rows.append([key, *cells])
        notes = [] if rows else ["No recorded setting differs."]
        return TextTable(["setting", *self.labels.values()], rows, notes)


def _merged_order(tables: Sequence[Mapping[str, Any]]) -> list[str]:
    """The keys of all the tables. A layer that only a later group has goes above the next one in."""
    names: list[str] = []
    for keys in tables:
        place = len(names)
        for name in reversed(list(keys)):
            if name in names:
                place = names.index(name)
            else:
                names.insert(place, name)
    return names


def learning_table(subject: str, groups: Mapping[str, Mapping[str, Any]], target: float | None) -> TextTable:
    """From each group's `episode_return` and `to_target`. Without rows if no run has returns."""
    returns = {name: group.get("episode_return") for name, group in groups.items()}
    results = [group["to_target"] for group in groups.values() if target is not None]
    has_means = any(mean is not None for mean in returns.values())
    if not has_means and not any(result["runs_with_returns"] for result in results):
        return TextTable([], [])
    rows = [[name, number(mean)] for name, mean in returns.items()]
    if target is None:
        return TextTable([subject, "last return"], rows)
    measures = [measure for measure in SPENDING_HEADINGS if any(result[measure] is not None for result in results)]
    for row, result in zip(rows, results, strict=True):
        row += [reached_runs(result), *(spent_figure(result, measure) for measure in measures)]
    headings = [
        subject,
        "last return",
        f"reached {exact(target)}",
        *(SPENDING_HEADINGS[measure] for measure in measures),
    ]
    has_repeats = any(result["runs_with_returns"] > 1 for result in results)
    return TextTable(headings, rows, [_PER_SUCCESS] if has_repeats and measures else [])


def _outcome(to_target: Mapping[str, Any], measure: str) -> str:
    return spent_figure(to_target, measure) if to_target["reached"] else _UNREACHED[to_target["reached"]]


def _cost(cost: Mapping[str, Any] | None) -> str:
    if cost is None:
        return ABSENT
    return f"* {number(cost['ms_per_step'])}" if cost["beyond_noise"] else number(cost["ms_per_step"])


def print_tables(*tables: TextTable) -> None:
    out = console()
    for headings, rows, notes in tables:
        if rows:
            cells = [list(map(encodable, row)) for row in rows]
            out.print(table(list(map(encodable, headings)), cells))
        if rows or notes:
            out.print("".join(f"{encodable(note)}\n" for note in notes), soft_wrap=True)


def print_comparison(comparison: Mapping[str, Any]) -> None:
    out = console()
    tables = ComparisonTables(comparison)
    by_column = (tables.costs("phases"), tables.costs("layers"), tables.settings())
    pieces = (piece for whole in by_column for piece in whole.in_pieces(_TERMINAL_COLUMNS))
    speed = tables.speed()._replace(notes=tables.causes())
    print_tables(tables.runs(), *pieces, speed, tables.learning())
    for note in comparison["notes"]:
        out.print(encodable(f"Note: {note}."), soft_wrap=True)
    out.print(encodable(verdict(comparison)), style="bold", soft_wrap=True)

"""A sweep's progress and its comparison, for the terminal."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from rlprof_tracking.report.comparison import ComparisonTables, print_tables
from rlprof_tracking.report.comparison_verdict import times
from rlprof_tracking.report.text import ABSENT, console, duration, number, pct, printable, table
from rlprof_tracking.sweep.grid import Combination, label_of
from rlprof_tracking.sweep.ranking import Trial
from rlprof_tracking.sweep.trials import Sweep

_LEADS = {
    True: "",
    False: " Its lead over the others is within the noise.",
    None: " More --repeats would tell its lead from noise.",
}
_MERITS = {"speed": "the fastest", "target": "the cheapest way to the target"}


def run_with_progress(
    sweep: Sweep, combinations: Sequence[Combination], repeats: int, warn: Callable[[str], None]
) -> list[Trial]:
    """Shows a line for each trial on stderr, and below them a bar if that is a terminal."""
    out = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
    # Round by round, so that a machine that slows down does not count against one combination.
    order = [(combination, repeat) for repeat in range(1, repeats + 1) for combination in combinations]
    trials = {}
    for position, (combination, repeat) in enumerate(order):
        if earlier := sweep.earlier(combination, repeat):
            trials[position] = earlier
    if trials:
        out.print(printable(f"Resuming {sweep.path}: {len(trials)} of {len(order)} runs have finished."))
    if sweep.script_has_changed:
        warn("the script has changed, so the runs of its earlier version are made again")
    current = TextColumn("{task.description}", markup=False)
    columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), current
    # Each redraw takes CPU time from the run that is being measured.
    bar = Progress(*columns, console=out, transient=True, refresh_per_second=1)
    task = bar.add_task("", total=len(order))
    try:
        with bar if out.is_terminal else contextlib.nullcontext():
            for position, (combination, repeat) in enumerate(order):
                if position in trials:
                    continue
                label = label_of(combination.settings) + (f", repeat {repeat}" if repeats > 1 else "")
                bar.update(task, description=printable(label), completed=len(trials))
                trial = sweep.run(combination, repeat)
                trials[position] = trial
                outcome = "finished" if trial.reason is None else f"skipped, {trial.reason} (see {trial.log})"
                out.print(printable(f"[{len(trials)}/{len(order)}] {label}: {outcome}"))
    except KeyboardInterrupt:
        out.print("Interrupted. The same command resumes the sweep.")
        raise
    return [trials[position] for position in sorted(trials)]


def print_sweep(result: Mapping[str, Any]) -> None:
    out = console()
    rows = result["combinations"]
    rate = "updates_per_s" if result["basis"] == "updates_per_s" else "steps_per_s"
    names = [*rows[0]["settings"], "bottleneck"]
    figures = ["time", rate.replace("_per_", "/"), "speed-up", "idle", "runs"]
    out.print(table([*names, *figures], [_cells(row, rate) for row in rows], text_columns=len(names)))
    out.print()
    tables = ComparisonTables(result)
    if len(result["groups"]) < sum(row["status"] == "finished" for row in rows):  # seeds were swept
        print_tables(tables.speed())
    print_tables(tables.learning())
    for line in _lines(result):
        out.print(printable(line), soft_wrap=True)


def _cells(row: Mapping[str, Any], rate: str) -> list[str]:
    runs = f"{row['finished_repeats']}/{len(row['runs'])}"
    if row["status"] != "finished":
        return [*row["settings"].values(), ABSENT, row["status"].replace("_", " "), *[ABSENT] * 3, runs]
    spread = ""
    if row["speedup_range"]:
        ends = [times(end).removesuffix("x") for end in row["speedup_range"]]
        spread = f" ({'-'.join(ends)})"
    return [
        *row["settings"].values(),
        row["bottleneck_phase"] or ABSENT,
        duration(row["total_time_ms"]),
        number(row[rate] or None),
        f"{row['speedup']:.2f}x{spread}",
        pct(row["idle_fraction_pct"]),
        runs,
    ]


def _lines(result: Mapping[str, Any]) -> Iterator[str]:
    for row in result["combinations"]:
        for reason in dict.fromkeys(run["reason"] for run in row["runs"] if run["reason"]):
            yield f"Skipped {label_of(row['settings'])}: {reason}"
    yield from (f"Note: {note}." for note in result["notes"])
    yield f"Runs and logs: {result['sweep_dir']}"
    finished = [row for row in result["combinations"] if row["status"] == "finished"]
    if len(finished) == 1:
        yield f"Best: {label_of(result['best'])}, the only one that finished."
    elif len(result["groups"]) > 1:
        best = next(row["group"] for row in finished if row["settings"] == result["best"])
        yield f"Best: {best}, {_MERITS[result['best_by']]}.{_LEADS[result['best_beyond_noise']]}"
    yield result["verdict"]

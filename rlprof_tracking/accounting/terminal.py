"""A plan and the usage of many runs as tables for the terminal, and usage as a paper's compute statement."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from rlprof_tracking.accounting.usage import group_name
from rlprof_tracking.live.sources import MLFLOW
from rlprof_tracking.report.comparison import learning_table, print_tables
from rlprof_tracking.report.comparison_verdict import target_clause
from rlprof_tracking.report.text import ABSENT, console, duration, encodable, exact, number, printable, table

_HOURS = {
    "wall_hours": "wall hours",
    "gpu_hours": "GPU hours",
    "idle_gpu_hours": "idle GPU hours",
    "cpu_core_hours": "core hours",
    "idle_cpu_core_hours": "idle core hours",
}


def print_plan(plan: Mapping[str, Any]) -> None:
    out = console()
    runs = _counted(plan["runs"], "run")
    grid = f"{_counted(plan['seeds'], 'seed')} x {_counted(plan['configs'], 'configuration')}"
    out.print(f"{runs} ({grid}) of {plan['steps']:,} steps.", style="bold", soft_wrap=True)
    if goal := plan["to_target"]:
        pilots = f"{goal['reached_runs']} of {_counted(goal['runs'], 'pilot')} got there"
        out.print(f"That is what a return of {exact(goal['target_return'])} took; {pilots}.", soft_wrap=True)
    pace = f"At {number(plan['steps_per_s'])} steps/s one run ideally takes {_hours(plan['ideal_hours_per_run'])}."
    pilot = f" Pilot: {plan['pilot']}." if plan["pilot"] else ""
    out.print(printable(pace + pilot), soft_wrap=True)
    out.print()
    margin = plan["margin"]
    out.print(table(["", f"low (x{margin['low']:g})", f"high (x{margin['high']:g})"], _plan_rows(plan)))


def _plan_rows(plan: Mapping[str, Any]) -> Iterator[tuple[str, str, str]]:
    def row(label: str, key: str, as_text: Callable[[float], str]) -> tuple[str, str, str]:
        return label, as_text(plan[key]["low"]), as_text(plan[key]["high"])

    yield row("one run", "hours_per_run", _hours)
    yield row("all runs, one after another", "wall_hours", _hours)
    if plan["gpu_hours"]:
        yield row(f"GPU hours, {_counted(plan['gpus'], 'GPU')} a run", "gpu_hours", number)
    if plan["cost"]:
        price = f"{plan['price_per_hour']:g} {plan['currency'] or ''}".rstrip()
        yield row(f"cost, at {price} an hour", "cost", "{:,.2f}".format)


def _hours(hours: float | None) -> str:
    return duration(None if hours is None else hours * 3_600_000)


def print_usage(usage: Mapping[str, Any]) -> None:
    out = console()
    total = usage["total"]
    out.print(table(*_cells(usage)))
    out.print()
    named = {group_name(group["value"]): group for group in usage["groups"]} or {"(all)": total}
    print_tables(learning_table(usage["by"] or "", named, usage["target_return"]))
    out.print(f"{_counted(total['runs'], 'run')}: {_statuses(total)}.", soft_wrap=True)
    for line in _gaps(usage):
        out.print(line, soft_wrap=True)
    if usage["copies"]:
        out.print(f"Left out as copies of counted runs: {_counted(usage['copies'], 'folder')}.", soft_wrap=True)
    if advice := _learning_line(usage, named):
        out.print(printable(advice), style="bold", soft_wrap=True)
    if "top" in usage:
        _print_top(usage["top"], "money" if usage["top_by"] == "recoverable_cost" else "time")


def _print_top(runs: Sequence[Mapping[str, Any]], measure: str) -> None:
    """A verdict is too long for a table's cell, so it stands under its run."""
    out = console()
    out.print(f"\nBy the {measure} that each run's best finding would have saved, as estimated:", soft_wrap=True)
    names = [run["name"] for run in runs]
    for place, run in enumerate(runs, 1):
        name = run["name"] if names.count(run["name"]) == 1 else f"{run['name']} ({run['run']})"
        saving = "an unknown part" if run["recoverable_hours"] is None else _hours(run["recoverable_hours"])
        line = f"{place:2}. {name}: {saving} of {_hours(run['wall_hours'])}"
        if run["recoverable_cost"] is not None:
            line += f", {_money(run['recoverable_cost'])} {run['currency'] or ''}".rstrip()
        out.print(encodable(line), style="bold", soft_wrap=True)
        out.print(encodable(f"    {run['verdict'] or 'Nothing was measured.'}"), soft_wrap=True)


def print_listing(runs: Sequence[Mapping[str, Any]], earlier: int, log_dir: Path) -> None:
    """For `rlprof ls`."""
    out = console()
    if not runs:
        out.print(printable(f"There is no run in {log_dir}."), soft_wrap=True)
        return
    rows = []
    for run in runs:
        started_ms = run["started_unix_ms"]
        started = time.strftime("%b %d %H:%M", time.localtime(started_ms / 1000)) if started_ms else ABSENT
        words = [os.path.relpath(run["run"], log_dir), run["status"], started, run["bottleneck_phase"] or ABSENT]
        rows.append([*map(encodable, words), _hours(run["wall_hours"]), number(run["steps_per_s"])])
    out.print(table(["run", "status", "started", "bottleneck", "took", "steps/s"], rows, text_columns=4))
    more = f" --limit shows more than these; there are {earlier:,} earlier runs." if earlier else ""
    out.print(printable(f"In {log_dir}, the latest last.{more}"), soft_wrap=True)


def _learning_line(usage: Mapping[str, Any], groups: Mapping[str, Mapping[str, Any]]) -> str | None:
    """Hours alone would recommend whichever setting stops first."""
    if len(groups) < 2 or len(usage["total"]["env_ids"]) > 1:
        return None
    if usage["target_return"] is not None:
        attempts = {name: group["to_target"] for name, group in groups.items()}
        labels = {name: f"{usage['by']}={name}" for name in groups}
        return f"To learn: {target_clause(attempts, usage['cheapest'], usage['target_return'], labels)}."
    if any("episode_return" in group for group in groups.values()):
        return "A row that used less may have learnt less; --target-return compares what it costs to learn."
    return None


def compute_statement(usage: Mapping[str, Any]) -> str:
    """As Markdown."""
    paragraph = " ".join([*_sentences(usage["total"]), *_gaps(usage)])
    lines = ["## Compute", "", _escape(paragraph), ""]
    lines += [f"- {_escape(_machine(kind))}" for kind in usage["total"]["hardware"]]
    if usage["groups"]:
        headings, rows = _cells(usage)
        alignment = "|---|" + "--:|" * (len(headings) - 1)
        lines += ["", _markdown_row(headings), alignment, *map(_markdown_row, rows)]
    return "\n".join(lines)


def _markdown_row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(map(_escape, cells))} |"


def _cells(usage: Mapping[str, Any]) -> tuple[list[str], list[list[str]]]:
    total = usage["total"]
    hours = [name for name in _HOURS if name in total or (name == "idle_gpu_hours" and "gpu_hours" in total)]
    currencies = list(total.get("cost", ()))
    headings = [usage["by"] or "", "runs", "seeds", *(_HOURS[name] for name in hours)]
    headings += [f"cost {currency}".rstrip() for currency in currencies]
    named = [(group_name(group["value"]), group) for group in usage["groups"]]
    rows = []
    for name, group in (*named, ("(all)", total)):
        row = [name, f"{group['runs']:,}", str(group.get("seeds", ABSENT))]
        row += [number(group.get(amount)) for amount in hours]
        row += [_money(group.get("cost", {}).get(currency)) for currency in currencies]
        rows.append(row)
    return headings, rows


def _money(amount: float | None) -> str:
    return number(amount) if amount is None or 0 < amount < 0.01 else f"{amount:,.2f}"


def _statuses(total: Mapping[str, Any]) -> str:
    return _listed([f"{count:,} {status}" for status, count in total["statuses"].items()])


def _sentences(total: Mapping[str, Any]) -> Iterator[str]:
    subject = f" of {_listed(total['algorithms'])}" if total["algorithms"] else ""
    subject += f" on {_listed(total['env_ids'])}" if total["env_ids"] else ""
    yield f"This work took {_counted(total['runs'], 'training run')}{subject} ({_statuses(total)})."
    variety = _counted(total["configurations"], "recorded configuration")
    if "seeds" in total:
        variety += f" and {_counted(total['seeds'], 'distinct seed')}"
    unseeded = f"; {_counted(total['runs_without_seed'], 'run')} recorded no seed" if total["runs_without_seed"] else ""
    yield f"The trials cover {variety}{unseeded}."
    used = [f"{number(total['cpu_core_hours'])} CPU core hours"] if "cpu_core_hours" in total else []
    if "gpu_hours" in total:
        idle = f" ({number(total['idle_gpu_hours'])} measured as idle)" if "idle_gpu_hours" in total else ""
        used.insert(0, f"{number(total['gpu_hours'])} GPU hours{idle}")
    work = f"made {_counted(total['env_steps'], 'environment step')} in" if "env_steps" in total else "took"
    hours = number(total["wall_hours"])
    hardware = f" and used {_listed(used)}" if used else ""
    yield f"Together they {work} {hours} hours of wall time{hardware}."
    if "energy_kwh" in total:
        measured = _counted(total["runs_with_energy"], "run")
        yield f"The GPUs drew {number(total['energy_kwh'])} kWh, measured in {measured}."
    if "cost" in total:
        costs = [f"{_money(cost)} {currency}".rstrip() for currency, cost in total["cost"].items()]
        yield f"The cost was {_listed(costs)}."


def _gaps(usage: Mapping[str, Any]) -> Iterator[str]:
    """What the sums leave out."""
    total = usage["total"]
    if total.get("unmeasured_gpu_hours"):
        yield f"Idle time was not measured for {number(total['unmeasured_gpu_hours'])} of the GPU hours."
    if "runs_without_gpu_count" in total:
        yield f"The GPU hours leave out {_counted(total['runs_without_gpu_count'], 'run')} with no GPU count."
    if "cost" in total and total["runs_without_cost"]:
        yield f"The cost leaves out {_counted(total['runs_without_cost'], 'run')} with no price."
    if usage["skipped"]:
        kind = "run" if any(item["path"].startswith(MLFLOW) for item in usage["skipped"]) else "folder"
        yield f"The sums leave out {_counted(len(usage['skipped']), kind)} that could not be read."


def _machine(kind: Mapping[str, Any]) -> str:
    count = kind["cpu_cores"]
    cores = "unknown CPUs" if count is None else f"{count:g} CPU {'core' if count == 1 else 'cores'}"
    used = f"{_counted(kind['runs'], 'run')}, {number(kind['wall_hours'])} hours"
    if "gpu_hours" not in kind:
        return f"unknown hardware: {used}" if count is None else f"{cores}, no GPU: {used}"
    model = kind["gpu_model"] or "GPU of unknown model"
    gpus = f"{kind['gpu_count']} × {model}" if kind["gpu_count"] else model
    return f"{gpus} with {cores}: {used}, {number(kind['gpu_hours'])} GPU hours"


def _escape(text: str) -> str:
    """As Markdown that shows it unchanged. The colon of a URL is escaped too, or some renderers would link it."""
    return re.sub(r"[\\`*_\[\]<>&|~$@]|:(?=\S)|(?<=www)\.", r"\\\g<0>", printable(text))


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _listed(items: Sequence[str]) -> str:
    """As in "a, b and c"."""
    if len(items) < 2:
        return "".join(items)
    return f"{', '.join(items[:-1])} and {items[-1]}"

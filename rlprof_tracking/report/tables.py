"""The report's tables, each bounded in length."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rlprof_tracking.analysis.figures import wasted_pct
from rlprof_tracking.analysis.phases import percent
from rlprof_tracking.analysis.verdict import device_kind
from rlprof_tracking.records.keys import UNRESOLVED
from rlprof_tracking.report.page import REST_COLOUR, UNKNOWN, Cell, Column, PageTable, Segment, clip, left_out
from rlprof_tracking.report.text import ABSENT, ROLE_HEADINGS, duration, hours_columns, number, pct, role_cells

_MAX_PHASES = 80
_MAX_DIVIDED_PHASES = 6
_MAX_PARTS = 10
_MAX_LAYERS = 40
_MAX_WORKERS = 16
_MAX_RANKS = 32
_MAX_SEGMENTS = 8
_MAX_ALERTS = 30
_ENV_KINDS = {"serial": ", one after another", "subprocess": " in parallel"}

Row = list[Cell | str]


def by_time(summary: Mapping[str, Any]) -> list[str]:
    return sorted(summary["phase_stats"], key=lambda name: -summary["phase_stats"][name]["total_time_ms"])


def _known(value: float | None, error: float | None = None) -> Cell:
    if value is None:
        return UNKNOWN
    return Cell(pct(value)) if error is None else Cell(f"{value:.0f} %", aside=f"± {error:.0f}")


def _calls(count: int | None) -> str:
    return ABSENT if count is None else f"{count:,}"


def _split(width: float, util: float | None, colour: str) -> list[Segment]:
    if util is None:
        return [Segment(width, colour, "unknown")]
    return [Segment(width * util / 100, colour), Segment(width * (1 - util / 100), colour, "idle")]


def _name_cell(name: str, mark: str, is_marked: bool, colour: str = "") -> Cell:
    return Cell(clip(name), mark, colour, style="worst") if is_marked else Cell(clip(name), colour=colour)


def phase_table(summary: Mapping[str, Any], colours: Mapping[str, str]) -> PageTable:
    names = by_time(summary)
    stats = summary["phase_stats"]
    waste = wasted_pct(dict(summary), UNRESOLVED)
    hours = hours_columns(summary)
    widest = stats[names[0]]["time_fraction_pct"] if names else 0
    divided = [name for name in names if stats[name].get("parts")][:_MAX_DIVIDED_PHASES]
    rows: list[Row] = []
    for name in names[:_MAX_PHASES]:
        phase = stats[name]
        colour = colours.get(name, REST_COLOUR)
        util = phase["avg_util_pct"]
        no_figure = Cell("joint", style="muted") if summary.get("joint_util") and util is None else UNKNOWN
        width = percent(phase["time_fraction_pct"], widest)
        rows.append(
            [
                _name_cell(name, "bottleneck", name == summary["bottleneck_phase"], colour),
                Cell(bar=_split(width, util, colour)),
                pct(phase["time_fraction_pct"]),
                no_figure if util is None else _known(util, phase.get("util_error_pct")),
                pct(waste[name]) if name in waste else no_figure,
                duration(phase["total_time_ms"]),
                Cell("estimated", style="muted") if phase.get("estimated") else _calls(phase["calls"]),
                *(number(phase[key]) for key in hours),
            ]
        )
        if name in divided:
            rows += _part_rows(phase["parts"], summary["total_time_ms"])
    unresolved = [stats[name] for name in names if stats[name]["avg_util_pct"] is None]
    if unresolved and UNRESOLVED in waste:
        rows.append(_joint_row(unresolved, summary.get("joint_util"), waste[UNRESOLVED]))
    columns = [
        Column("Phase", "name"),
        Column("", "bar"),
        Column("Share"),
        Column(f"{device_kind(summary)} use"),
        Column("Wasted"),
        Column("Time", "figure wide"),
        Column("Calls", "figure wide"),
        *(Column(heading[0].upper() + heading[1:], "figure wide") for heading in hours.values()),
    ]
    for row in rows:
        row += [""] * (len(columns) - len(row))
    return PageTable(columns, rows, list(_phase_notes(summary, waste)))


def _joint_row(phases: Sequence[Mapping[str, Any]], joint: Mapping[str, Any] | None, waste_pct: float) -> Row:
    """For the phases that have no utilisation of their own."""
    return [
        Cell("joint, together" if joint else "unknown, together", style="muted"),
        "",
        pct(sum(phase["time_fraction_pct"] for phase in phases)),
        _known(joint["avg_util_pct"], joint["util_error_pct"]) if joint else UNKNOWN,
        pct(waste_pct),
        duration(sum(phase["total_time_ms"] for phase in phases)),
        "",
    ]


def _phase_notes(summary: Mapping[str, Any], waste: Mapping[str, float]) -> Iterator[str]:
    kind = device_kind(summary)
    phases = summary["phase_stats"].values()
    yield (
        f"A bar is solid where the {kind} is busy and pale where it is idle. "
        f"Wasted is a phase's part of the {kind}'s idle fraction."
    )
    if any(phase["avg_util_pct"] is None for phase in phases):
        yield "A striped bar has no utilisation figure of its own."
        if kind == "GPU" and UNRESOLVED in waste and not summary.keys() & {"gpu_trace", "trainer"}:
            yield "The GPU's counter is too slow to tell these phases apart; gpu_trace=True measures each."
    if summary.get("joint_util") or any("util_error_pct" in phase for phase in phases):
        yield "± is the error of an estimate, in percentage points."
    yield from left_out(len(phases) - _MAX_PHASES, "smaller phases")


def _part_rows(parts: Mapping[str, float], total_ms: float) -> Iterator[Row]:
    ranked = sorted(parts.items(), key=lambda part: -part[1])
    if len(ranked) > _MAX_PARTS:
        rest = ranked[_MAX_PARTS - 1 :]
        ranked[_MAX_PARTS - 1 :] = [(f"{len(rest)} more parts", sum(ms for _, ms in rest))]
    for name, ms in ranked:
        share = Cell(pct(percent(ms, total_ms)), style="muted")
        time = Cell(duration(ms), style="muted")
        yield [Cell(clip(name), style="part"), "", share, "", "", time, ""]


def trace_table(trace: Mapping[str, Any]) -> PageTable:
    headings = ("Traced", "GPU busy during it", "GPU work it launched")
    rows = [
        [clip(name), *(duration(phase[key]) for key in ("traced_ms", "busy_during_ms", "busy_launched_ms"))]
        for name, phase in sorted(trace["phases"].items(), key=lambda item: -item[1]["traced_ms"])
    ]
    notes = [
        f"Stretches traced: {trace['stretches']}; discarded: {trace['discarded']}. "
        f"Tracing cost {duration(trace['cost_ms'])} in all."
    ]
    if trace["slowdown_pct"] is not None:
        notes.append(f"Traced calls took {pct(trace['slowdown_pct'])} longer than the others.")
    notes += left_out(len(rows) - _MAX_PHASES, "smaller phases")
    return PageTable([Column("Phase", "name"), *map(Column, headings)], rows[:_MAX_PHASES], notes)


def layer_table(env: Mapping[str, Any], colour: str) -> PageTable:
    layers = env["wrappers"]
    costliest = sorted(range(len(layers)), key=lambda index: -layers[index]["overhead_ms"])[:_MAX_LAYERS]
    widest = layers[costliest[0]]["overhead_ms"]
    rows: list[Row] = []
    for index in sorted(costliest):
        layer = layers[index]
        worst = len(layers) > 1 and layer["name"] == env["bottleneck"]
        rows.append(
            [
                _name_cell(layer["name"], "costliest", worst),
                Cell(bar=[Segment(percent(layer["overhead_ms"], widest), colour)]),
                pct(layer["overhead_pct"]),
                number(layer["overhead_ms"]),
                number(layer["mean_cumulative_ms"]),
            ]
        )
    notes = ["Outermost first. Times are for one step of the outermost env, without resets."]
    if env["n_envs"] and env["n_envs"] > 1:
        notes.append(f"One such step advances {env['n_envs']} envs{_ENV_KINDS.get(env['kind'], '')}.")
    if times := env.get("step_time_ms"):
        p50 = duration(times["p50"])
        p99 = duration(times["p99"])
        longest = duration(times["max"])
        whose = "A worker's" if env.get("workers") else "The"
        notes.append(f"{whose} median step takes {p50}, the 99th percentile {p99} and the longest {longest}.")
    columns = [Column("Layer", "name"), Column("", "bar"), Column("Share"), Column("Own ms")]
    notes += left_out(len(layers) - len(rows), "cheaper layers")
    return PageTable([*columns, Column("With inner ms", "figure wide")], rows, notes)


def worker_table(workers: Mapping[str, Any], colour: str) -> PageTable:
    slowest = sorted(workers, key=lambda name: -workers[name]["mean_step_ms"])
    widest = workers[slowest[0]]["mean_step_ms"]
    rows: list[Row] = [
        [
            clip(name),
            Cell(bar=[Segment(percent(workers[name]["mean_step_ms"], widest), colour)]),
            number(workers[name]["mean_step_ms"]),
            f"{workers[name]['steps']:,}",
        ]
        for name in slowest[:_MAX_WORKERS]
    ]
    notes = ["Slowest first. Each step waits for the slowest worker."]
    if len(slowest) > len(rows):
        notes.append(f"The fastest takes {duration(workers[slowest[-1]]['mean_step_ms'])} a step.")
    columns = [Column("Worker", "name"), Column("", "bar"), Column("Mean step ms"), Column("Steps")]
    return PageTable(columns, rows, [*notes, *left_out(len(slowest) - len(rows), "faster workers")])


def rank_table(summary: Mapping[str, Any], colours: Mapping[str, str]) -> PageTable:
    ranks = summary["ranks"]
    names = by_time(summary)[:_MAX_SEGMENTS]

    # Of many ranks, those are shown whose shares are furthest from the job's: a straggler is among them.
    def oddness(rank: str) -> float:
        distance = 0.0
        for name in names:
            share = ranks[rank]["phase_stats"].get(name, {}).get("time_fraction_pct", 0)
            distance += abs(share - summary["phase_stats"][name]["time_fraction_pct"])
        return distance

    shown = set(sorted(ranks, key=oddness, reverse=True)[:_MAX_RANKS])
    rows: list[Row] = []
    for name, rank in ranks.items():
        if name in shown:
            idle = _known(rank["idle_fraction_pct"])
            slowest = clip(rank["slowest_phase"] or ABSENT)
            rows.append([name, _shares_bar(rank, names, colours), slowest, number(rank["steps_per_s"]), idle])
    columns = [Column("Rank", "name short"), Column("Phase shares", "bar"), Column("Slowest phase", "words")]
    notes = left_out(len(ranks) - len(rows), "more typical ranks")
    return PageTable([*columns, Column("Steps/s"), Column("Idle")], rows, notes)


def role_table(summary: Mapping[str, Any], colours: Mapping[str, str]) -> PageTable:
    rows: list[Row] = []
    for name, role in list(summary["roles"].items())[:_MAX_RANKS]:
        label = _name_cell(name, "bottleneck", name == summary["bottleneck_role"])
        bar = _shares_bar(role, by_time(role)[:_MAX_SEGMENTS], colours)
        rows.append([label, bar, *map(clip, role_cells(role))])
    longest, processes, held, waits, idle, cores = map(str.capitalize, ROLE_HEADINGS)
    columns = [Column("Role", "name"), Column("Phase shares", "bar"), Column(longest, "words wide")]
    columns += [
        Column(processes, "figure wide"),
        Column(held),
        Column(waits),
        Column(idle, "figure wide"),
        Column(cores),
    ]
    note = "The job's own phases and lines are those of the roles that hold it."
    return PageTable(columns, rows, [note])


def _shares_bar(figures: Mapping[str, Any], names: Sequence[str], colours: Mapping[str, str]) -> Cell:
    stats = figures["phase_stats"]
    shares = {phase: stats[phase]["time_fraction_pct"] for phase in names if phase in stats}
    return Cell(
        bar=[
            Segment(share, colours.get(phase, REST_COLOUR), title=f"{clip(phase, 32)}: {pct(share)}")
            for phase, share in shares.items()
        ]
    )


def alert_table(alerts: Sequence[Mapping[str, Any]]) -> PageTable:
    def figure(value: object) -> str:
        if isinstance(value, int):
            return f"{value:,}"
        return number(value) if isinstance(value, float) else ABSENT

    rows: list[Row] = [
        [
            Cell(clip(alert["rule"]), "stopped training" if alert.get("stop") else ""),
            figure(alert.get("value")),
            figure(alert.get("step")),
            clip(alert.get("bottleneck_phase") or ABSENT),
        ]
        for alert in alerts[-_MAX_ALERTS:]
    ]
    columns = [Column("Rule", "name"), Column("Value"), Column("Step"), Column("Bottleneck", "words")]
    return PageTable(columns, rows, left_out(len(alerts) - len(rows), "earlier alerts"))

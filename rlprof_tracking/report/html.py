"""A run's report as one HTML page, which needs no network, and reads without its script."""

from __future__ import annotations

from collections.abc import Mapping
from datetime import datetime, timezone
from typing import Any

from rlprof_tracking.analysis.history import History
from rlprof_tracking.analysis.verdict import gain, verdict
from rlprof_tracking.records.meta import RunMeta
from rlprof_tracking.records.timeline import Timeline
from rlprof_tracking.records.window import add_windows
from rlprof_tracking.report import charts, code, curves, facts, roles, tables
from rlprof_tracking.report.page import NEUTRAL_COLOUR, clip, left_out, phase_colours, render

_MAX_FINDINGS = 12
_MAX_NOTES = 20
_LAST_UNIX_MS = 32_000_000_000_000

_STATUS_NOTES = {
    "running": "This run was running as of {as_of}, when its last window closed. If it has been killed since, "
    "rlprof report rebuilds this page from its folder, and rlprof push completes it in a tracker.",
    "interrupted": "This run was interrupted. The figures end with its last closed window.",
    "failed": "Training ended with an error. The figures are those up to then.",
    "stopped": "This run was stopped early.",
}


def render_report(summary: Mapping[str, Any], meta: RunMeta, history: History, timeline: Timeline) -> str:
    """Every list and every text on the page is bounded, which keeps it under 1 MB."""
    roles_phases = [name for role in summary.get("roles", {}).values() for name in role["phase_stats"]]
    colours = phase_colours(dict.fromkeys([*tables.by_time(summary), *roles_phases]))
    shares = {name: stats["time_fraction_pct"] for name, stats in summary["phase_stats"].items()}
    env = summary.get("env")
    env_colour = colours.get("env_step", NEUTRAL_COLOUR)
    findings = summary["findings"]
    notes = summary["notes"]
    flames = code.flame_graph(add_windows(history.totals()), colours)
    last_ms = history.totals()[0].unix_ms
    return render(
        "report.html",
        title=clip(summary["name"] or "Unnamed run"),
        status=summary["status"],
        status_note=_STATUS_NOTES.get(summary["status"], "").format(as_of=_utc(last_ms) or "its start"),
        about=_about(meta),
        verdict=verdict(summary, meta.total_cores, summary["hotspots"], findings),
        headline=facts.headline(summary) if shares else [],
        findings=[{**item, "subject": clip(item["subject"]), "gain": gain(item)} for item in findings[:_MAX_FINDINGS]],
        findings_notes=_findings_notes(summary),
        returns=curves.run_charts(summary, history),
        returns_caption=curves.run_caption(summary),
        over_time=charts.over_time(history.series(), colours, summary["alerts"]),
        phases=tables.phase_table(summary, colours) if shares else None,
        hotspots=code.hotspot_table(summary["hotspots"], colours),
        flames=flames,
        flame_outline=code.flame_outline(flames),
        stalls=code.stall_rows(summary["stalls"]),
        trace=tables.trace_table(summary["gpu_trace"]) if "gpu_trace" in summary else None,
        layers=tables.layer_table(env, env_colour) if env else None,
        workers=tables.worker_table(env["workers"], env_colour) if env and env.get("workers") else None,
        ranks=tables.rank_table(summary, colours) if "ranks" in summary else None,
        roles=tables.role_table(summary, colours) if "roles" in summary else None,
        role_picture=roles.role_picture(summary),
        stretches=charts.stretches(timeline, shares, colours),
        alerts=tables.alert_table(summary["alerts"]) if summary["alerts"] else None,
        notes=[*notes[:_MAX_NOTES], *left_out(len(notes) - _MAX_NOTES, "more notes")],
        compute=list(facts.compute_facts(summary)),
        setup=facts.setup_facts(meta),
    )


def _utc(unix_ms: int) -> str | None:
    if not 0 < unix_ms < _LAST_UNIX_MS:
        return None
    return datetime.fromtimestamp(unix_ms / 1000, timezone.utc).strftime("%Y-%m-%d %H:%M UTC")


def _about(meta: RunMeta) -> list[str]:
    ranks = f"{meta.world_size} ranks" if meta.world_size > 1 else None
    started = _utc(meta.started_unix_ms)
    trainer = meta.framework if meta.timed_by_trainer else None
    items = (
        trainer,
        meta.settings.get("algorithm"),
        meta.env.get("id"),
        meta.device,
        ranks,
        meta.script,
        meta.git_commit[:8],
        started,
    )
    return [clip(item) for item in items if item]


def _findings_notes(summary: Mapping[str, Any]) -> list[str]:
    if summary["findings"]:
        return left_out(len(summary["findings"]) - _MAX_FINDINGS, "lesser findings")
    if summary["warmup_ms"] >= summary["total_time_ms"]:
        return ["No findings: they are judged after warm-up, and this run has not got that far."]
    return ["No findings: none of the known causes of slow training stands out."]

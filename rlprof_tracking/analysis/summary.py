"""A run's summary: the content of `summary.json`."""

from __future__ import annotations

from typing import Any

from rlprof_tracking.analysis.compute import budget_report, compute_report, recoverable
from rlprof_tracking.analysis.figures import figures, steps_per_s
from rlprof_tracking.analysis.findings import can_judge, find
from rlprof_tracking.analysis.gpu_phases import trace_report
from rlprof_tracking.analysis.history import History
from rlprof_tracking.analysis.hotspots import hotspots, stalls
from rlprof_tracking.analysis.returns import episode_return, to_target
from rlprof_tracking.analysis.shape import shape_report
from rlprof_tracking.analysis.verdict import verdict
from rlprof_tracking.records.meta import FORMAT_VERSION, RunMeta
from rlprof_tracking.records.window import add_windows


def summarise(meta: RunMeta, history: History) -> dict[str, Any]:
    ranks = history.totals()
    steady = history.steady_totals(meta.framework)
    result = figures(ranks, meta)
    spots = hotspots(add_windows(ranks))
    findings = find(meta, history)
    summary: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "name": meta.name,
        "status": meta.status,
        "device": meta.device,
        "verdict": " ".join(verdict(result, meta.total_cores, spots, findings)),
        **result,
        "warmup_ms": (ranks[0].wall_ns - (steady[0].wall_ns if steady else 0)) / 1e6,
        "steady_steps_per_s": steps_per_s(steady) if meta.counts_steps else None,
        "episode_return": episode_return(ranks),
        "episodes": sum(window.episodes for window in ranks) or None,
        **recoverable(steady if can_judge(meta, history) else [], findings),
        "script": meta.script or None,
        "git_commit": meta.git_commit or None,
    }
    if meta.timed_by_trainer:
        summary.update(trainer=meta.framework, read_from=meta.read_from or None)
    if meta.target_return is not None:
        summary["to_target"] = to_target(history.curve, ranks, meta.target_return)
    if meta.world_size > 1:
        summary["ranks"] = {str(window.rank): figures([window], meta) for window in ranks}
    for name, role in add_windows(ranks).roles.items():
        summary["roles"][name]["hotspots"] = hotspots(role)
    if any(window.gpu_trace for window in ranks):
        summary["gpu_trace"] = trace_report(add_windows(ranks))
    if ranks[0].shape:
        summary["shape"] = shape_report(ranks[0])
    if meta.budget:
        summary["budget"] = budget_report(ranks, steady, meta)
    summary.update(
        hotspots=spots,
        stalls=stalls(ranks),
        findings=findings,
        alerts=[dict(alert) for alert in history.alerts],
        compute=compute_report(ranks, meta),
        settings=dict(meta.settings),
        tags=dict(meta.tags),
        notes=list(meta.notes),
    )
    return summary

"""What to change: pure rules over a run's steady state."""

from __future__ import annotations

from typing import Any

from rlprof_tracking.analysis.figures import figures
from rlprof_tracking.analysis.findings import env, hardware, loop, roles, shape, trainers, trends
from rlprof_tracking.analysis.findings.base import Steady
from rlprof_tracking.analysis.findings.lines import with_lines
from rlprof_tracking.analysis.history import History
from rlprof_tracking.records.meta import RunMeta

_MIN_STEADY_NS = 200_000_000


def can_judge(meta: RunMeta, history: History) -> bool:
    ranks = history.steady_totals(meta.framework)
    return bool(ranks) and ranks[0].wall_ns >= _MIN_STEADY_NS


def find(meta: RunMeta, history: History) -> list[dict[str, Any]]:
    """The findings, best gain first."""
    if not can_judge(meta, history):
        return []
    ranks = history.steady_totals(meta.framework)
    run = Steady(meta, figures(ranks, meta), ranks, history.steady_series(meta.framework))
    modules = (trainers,) if meta.timed_by_trainer else (env, loop, shape, roles, trends, hardware)
    findings = [finding for module in modules for rule in module.RULES for finding in rule(run)]
    ranked = sorted(with_lines(run, findings), key=lambda finding: -finding.worth)
    return [finding.as_dict() for finding in ranked]

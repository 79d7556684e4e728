"""A run's report as one HTML page."""

from __future__ import annotations

import html
from collections.abc import Mapping, Sequence
from typing import Any

from rlprof_tracking.records.meta import RunMeta
from rlprof_tracking.records.timeline import Timeline
from rlprof_tracking.records.window import Window
from rlprof_tracking.report.verdict import verdict


def render_report(summary: Mapping[str, Any], meta: RunMeta, series: Sequence[Window], timeline: Timeline) -> str:
    return f"<!doctype html><meta charset=utf-8><p>{html.escape(' '.join(verdict(summary)))}</p>"

"""The timeline in Chrome's trace format, which Perfetto opens."""

from __future__ import annotations

import gzip
import json
from typing import Any

from rlprof_tracking.records.timeline import Timeline


def perfetto_trace(timeline: Timeline, run_name: str) -> bytes:
    events: list[dict[str, Any]] = [{"ph": "M", "name": "process_name", "pid": 1, "args": {"name": run_name}}]
    for stretch in timeline.stretches:
        for start_ms, end_ms, phase, util_pct in stretch:
            event = {"ph": "X", "name": phase, "cat": "phase", "pid": 1, "tid": 1}
            event.update(ts=round(start_ms * 1000, 1), dur=round((end_ms - start_ms) * 1000, 1))
            events.append(event if util_pct is None else {**event, "args": {"util_pct": round(util_pct, 1)}})
    return gzip.compress(json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}).encode(), 3, mtime=0)

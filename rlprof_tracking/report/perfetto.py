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
            event: dict[str, Any] = {"ph": "X", "name": phase, "cat": "phase", "pid": 1, "tid": 1}
            event["ts"] = round(start_ms * 1000, 1)
            event["dur"] = round((end_ms - start_ms) * 1000, 1)
            if util_pct is not None:
                event["args"] = {"util_pct": round(util_pct, 1)}
            events.append(event)
    text = json.dumps({"traceEvents": events, "displayTimeUnit": "ms"})
    return gzip.compress(text.encode(), compresslevel=3, mtime=0)

"""Puts a log of readings and a table of phases on one clock."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from rlprof_tracking.analysis.arrays import Floats
from rlprof_tracking.records.folder import read_windows
from rlprof_tracking.records.meta import RunMeta
from rlprof_tracking.saved_logs.dates import UNIX_FROM_MS
from rlprof_tracking.saved_logs.readings import GpuLog
from rlprof_tracking.saved_logs.timings import PhaseIntervals

#: One GPU's reading times and phases, in milliseconds since the log's first reading.
Aligned = tuple[Floats, PhaseIntervals]


def with_pauses(intervals: PhaseIntervals, run_dir: Path) -> PhaseIntervals:
    """A run's own times leave out every pause, such as that before a resume. Its windows show how long each was."""
    times = [(window.wall_ns / 1e6, window.unix_ms) for window in read_windows(run_dir) if window.rank == 0]
    if not times:
        return intervals
    lengths_ms, closed_unix_ms = np.array(times).T
    closed_ms = np.cumsum(lengths_ms)
    lag_ms = closed_unix_ms - closed_ms
    paused_ms = np.maximum.accumulate(lag_ms - lag_ms[0])
    middles_ms = (intervals.start_ms + intervals.end_ms) / 2
    window = np.searchsorted(closed_ms, middles_ms).clip(max=len(times) - 1)
    return intervals.moved(paused_ms[window])


def align(
    log: GpuLog, phases: dict[str, PhaseIntervals], run: RunMeta | None, offset_s: float | None, notes: list[str]
) -> dict[str, Aligned]:
    """Unix times and a run folder's times are matched to the log's dates, unless there is an `offset_s`.

    Any other time 0 is the first reading, plus `offset_s`.
    """
    first_ms = log.first_ms
    if first_ms is None:
        raise ValueError("--phases needs to know when each reading was taken; log the timestamp, or give --period-s")
    if log.backward_line:
        why = "the time goes backwards, so phases cannot be matched; split the log"
        raise ValueError(f"line {log.backward_line}: {why}")
    first_start = min(float(intervals.start_ms[0]) for intervals in phases.values())
    phases_are_unix = first_start > UNIX_FROM_MS
    origin_ms = run.started_unix_ms if run and log.unix and not phases_are_unix else 0
    by_date = origin_ms + first_start > UNIX_FROM_MS and offset_s is None
    if by_date and not log.unix:
        raise ValueError(
            "the phases have Unix times and the log has no certain date; "
            "give --phases-offset-s, the seconds from the first reading to the first phase"
        )
    if by_date:
        shift = origin_ms - first_ms
    else:
        zero_ms = first_start if phases_are_unix else 0
        shift = (offset_s or 0) * 1e3 - zero_ms
        if offset_s is None:
            notes.append("the phases' time 0 was taken as the log's first reading; --phases-offset-s moves it")

    aligned = {}
    for gpu, readings in log.gpus.items():
        own = phases.get(gpu) if len(phases) > 1 else next(iter(phases.values()))
        if own is not None and readings.time_ms is not None:
            aligned[gpu] = readings.time_ms - first_ms, own.moved(shift)
    if not aligned:
        raise ValueError(f"the phases are those of GPUs {', '.join(phases)}, and the log has none of them")
    if not any(_overlap(*pair) for pair in aligned.values()):
        span_s = max(time_ms[-1] for time_ms, _ in aligned.values()) / 1e3
        zone = "set TZ to the time zone of the machine that wrote the log, or " if by_date else ""
        raise ValueError(
            f"no phase lies within the log: it lasts {span_s:,.1f} s, and the phases begin "
            f"{(first_start + shift) / 1e3:,.1f} s after its first reading; {zone}give --phases-offset-s"
        )
    return aligned


def _overlap(time_ms: Floats, intervals: PhaseIntervals) -> bool:
    starts = intervals.start_ms.clip(time_ms[0], time_ms[-1])
    ends = intervals.end_ms.clip(time_ms[0], time_ms[-1])
    return bool((ends > starts).any())

"""Gives a log's windows the GPU use that its tracker's system metrics show."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean

from rlprof_tracking.records.window import Window

_Readings = Mapping[str, Sequence[tuple[int, float]]]


def job_readings(readings: _Readings, gpus: int | None, notes: list[str]) -> _Readings:
    """Those of the job's GPUs, oldest first. A tracker reads every GPU of its own machine, and none of another."""
    mean_pct = {gpu: fmean(util for _, util in points) for gpu, points in readings.items()}
    busiest = sorted(mean_pct, key=lambda gpu: -mean_pct[gpu])
    if gpus is None:
        gpus = sum(util > 0 for util in mean_pct.values())
        if gpus:
            notes.append(f"the log has no GPU count, so it is that of the GPUs which the tracker saw at work: {gpus}")
    elif len(readings) > gpus:
        notes.append(f"the tracker read {len(readings)} GPUs, and the busiest {gpus} are taken to be the job's")
    elif len(readings) < gpus:
        notes.append(f"the idle fraction is that of the {len(readings)} GPUs which the tracker read, out of {gpus}")
    return {gpu: sorted(readings[gpu]) for gpu in busiest[:gpus]}


def with_gpu_use(windows: Sequence[Window], readings: _Readings, notes: list[str]) -> list[Window]:
    """Each window gets the readings from its own time, so that those of the start-up are left out."""
    during = [{gpu: _between(points, window) for gpu, points in readings.items()} for window in windows]
    if readings and not any(utils for by_gpu in during for utils in by_gpu.values()):
        notes.append("no reading of a GPU falls within a step, so the idle fraction is the mean of all readings")
        means = {gpu: [fmean(util for _, util in points)] for gpu, points in readings.items()}
        during = [means] * len(windows)
    return [_with_use(window, by_gpu) for window, by_gpu in zip(windows, during, strict=True)]


def _between(points: Sequence[tuple[int, float]], window: Window) -> list[float]:
    start_ms = window.unix_ms - window.wall_ns / 1e6
    first = bisect_left(points, start_ms, key=lambda point: point[0])
    end = bisect_right(points, window.unix_ms, key=lambda point: point[0])
    return [util for _, util in points[first:end]]


def _with_use(window: Window, utils_by_gpu: Mapping[str, Sequence[float]]) -> Window:
    # Numbered, since the tracker's names for them may hold those of machines.
    read = {str(index): utils for index, utils in enumerate(utils_by_gpu.values()) if utils}
    return replace(
        window,
        gpu_seen_ns=dict.fromkeys(read, window.wall_ns),
        gpu_busy_ns={gpu: round(window.wall_ns * fmean(utils) / 100) for gpu, utils in read.items()},
    )

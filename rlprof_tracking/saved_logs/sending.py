"""Sends the result of `rlprof analyze` to trackers, under the metric keys of a run."""

from __future__ import annotations

import contextlib
import itertools
import json
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from rlprof_tracking.analysis.figures import wasted_pct
from rlprof_tracking.records.folder import write_file
from rlprof_tracking.records.keys import LAYER_FAMILY, PREFIX, RUN_PREFIX, UNRESOLVED, safe_name
from rlprof_tracking.records.update import RunInfo, Update
from rlprof_tracking.report.text import printable
from rlprof_tracking.trackers import deliver

#: A trace can have a phase for every call. The attached file has them all.
MAX_NAMES = 100


def send(result: Mapping[str, Any], source: Path, trackers: list[str], log_dir: Path) -> dict[str, dict[str, Any]]:
    """To a new run in each tracker. Returns where those are."""
    name = f"analyze-{safe_name(source.stem)}-{time.strftime('%Y%m%d-%H%M%S')}"
    log_dir.mkdir(parents=True, exist_ok=True)
    for folder in (log_dir / numbered for numbered in _numbered(name, "-")):
        with contextlib.suppress(FileExistsError):
            folder.mkdir()
            break
    attached = folder / "analysis.json"
    write_file(attached, json.dumps(result, indent=2))
    info = RunInfo(folder.name, folder, {f"{PREFIX}source": printable(source.name)})
    return deliver(trackers, info, [_update(result)], [attached])


def _numbered(name: str, joint: str) -> Iterator[str]:
    yield name
    yield from (f"{name}{joint}{number}" for number in itertools.count(2))


def _update(result: Mapping[str, Any]) -> Update:
    """Several GPUs give their mean under the usual keys, and their own figures under `gpu/<index>/`."""
    if "wrappers" in result:
        layers = result["wrappers"][:MAX_NAMES]
        metrics = {"total_overhead_ms": result["total_overhead_ms"]}
        for name, layer in zip(_segments([layer["name"] for layer in layers]), layers, strict=True):
            metrics[f"{LAYER_FAMILY}/{name}"] = layer["overhead_ms"]
        texts = {"bottleneck_wrapper": result["bottleneck"]}
    else:
        metrics, texts = _of_gpus(result["gpus"])
        metrics |= {key: value for key, value in result.items() if key != "gpus"}
        if "gpu_hours" in result:  # the mean over GPUs gives way to that over their hours
            idle_pct = result["gpu_idle_fraction_pct"]
            metrics |= _under_both_keys(100 - idle_pct, idle_pct)
    return Update(
        index=0,
        step=0,
        unix_ms=round(time.time() * 1000),
        metrics={RUN_PREFIX + key: float(value) for key, value in metrics.items()},
        # JSON can hold half a surrogate pair, which no tracker can store.
        texts={RUN_PREFIX + key: text.encode(errors="replace").decode() for key, text in texts.items()},
    )


def _of_gpus(gpus: Mapping[str, Mapping[str, Any]]) -> tuple[dict[str, float], dict[str, str]]:
    longest: dict[str, float] = {}
    for figures in gpus.values():
        for name, stats in figures.get("phase_stats", {}).items():
            longest[name] = max(longest.get(name, 0.0), stats["total_time_ms"])
    phases = sorted(longest, key=lambda name: -longest[name])[:MAX_NAMES]
    segments = dict(zip(phases, _segments(phases), strict=True))

    metrics: dict[str, float] = {}
    values: dict[str, list[float]] = {}
    for gpu, figures in zip(_segments(list(gpus)), gpus.values(), strict=True):
        for key, value in _flat(figures, segments).items():
            values.setdefault(key, []).append(value)
            if len(gpus) > 1:
                metrics[f"gpu/{gpu}/{key}"] = value
    metrics |= {key: fmean(own) for key, own in values.items()}
    with_phases = [figures for figures in gpus.values() if "bottleneck_phase" in figures]
    idlest = max(with_phases, key=lambda figures: figures["gpu_idle_fraction_pct"] or 0, default=None)
    texts = {"bottleneck_phase": idlest["bottleneck_phase"]} if idlest else {}
    return metrics, texts


def _under_both_keys(util_pct: Any, idle_pct: Any) -> dict[str, Any]:
    """A run has a key for whatever device it trains on, and one for a GPU."""
    return {
        "avg_util_pct": util_pct,
        "avg_gpu_util_pct": util_pct,
        "idle_fraction_pct": idle_pct,
        "gpu_idle_fraction_pct": idle_pct,
    }


def _flat(figures: Mapping[str, Any], segments: Mapping[str, str]) -> dict[str, float]:
    flat = {key: figures.get(key) for key in ("total_time_ms", "gpu_busy_ms")}
    flat |= _under_both_keys(figures["avg_gpu_util_pct"], figures["gpu_idle_fraction_pct"])
    for name, stats in figures.get("phase_stats", {}).items():
        if name in segments:
            flat[f"time_fraction_pct/{segments[name]}"] = stats["time_fraction_pct"]
            flat[f"util_pct/{segments[name]}"] = stats["avg_util_pct"]
    if "phase_stats" in figures:
        # The phases that have no key of their own join those that have no figure.
        named = {segments[name]: own for name, own in figures["phase_stats"].items() if name in segments}
        if len(named) < len(figures["phase_stats"]):
            named[UNRESOLVED] = {"avg_util_pct": None}
        wasted = wasted_pct({**flat, "phase_stats": named}, UNRESOLVED)
        flat |= {f"wasted_pct/{name}": round(value, 2) for name, value in wasted.items()}
    return {key: value for key, value in flat.items() if value is not None}


def _segments(names: Sequence[str]) -> list[str]:
    """A key segment for each name; those that would be the same become `Name`, `Name_2`."""
    segments: list[str] = []
    for name in names:
        candidates = _numbered(safe_name(name), "_")
        segments.append(next(each for each in candidates if each not in segments))
    return segments

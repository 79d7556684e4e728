"""Each GPU's busy time, in all and by phase, from a Chrome trace of torch.profiler. NVIDIA and AMD read alike."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from decimal import Decimal
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import numpy as np

from rlprof_tracking.analysis.arrays import rounded
from rlprof_tracking.analysis.gpu_busy import Ints, busy_by_phase, union_ns
from rlprof_tracking.analysis.phases import percent
from rlprof_tracking.records.user_files import ContentError, parse_json
from rlprof_tracking.saved_logs.figures import overall_figures, phase_figures
from rlprof_tracking.saved_logs.gpu_rows import MAX_GPUS

# Categories in lower case; the short ones are those of torch 1.x.
_OPERATIONS = {"kernel", "gpu_memcpy", "gpu_memset", "memcpy", "memset"}
_LAUNCHES = {"cuda_runtime", "cuda_driver", "runtime"}
_STEP = re.compile(r"ProfilerStep#\d+")
_STEPS = "ProfilerStep"
_LATEST_US = 4 * 10**15  # an end, in nanoseconds, must fit 64 bits
_LOST_TIME_GAP_NS = 10**12


class Operations(NamedTuple):
    """The kernels, copies and memsets of one GPU."""

    start_ns: Ints
    end_ns: Ints
    launch_ns: Ints  #: -1 where the trace has no launch call


class Annotation(NamedTuple):
    start_ns: int
    end_ns: int
    name: str


def trace_figures(text: str, picks: Sequence[str], notes: list[str]) -> dict[str, dict[str, Any]]:
    """Each GPU's figures. `picks` are names or shell patterns of the annotations that are phases.

    With none, those of the training thread are.
    """
    events = _Events()
    # A float would round microseconds since the epoch to a quarter of one, which is much of a small kernel.
    parse_json(text, parse_float=Decimal, object_hook=events.take)
    if not events.operations:
        raise ValueError(
            "the trace has no GPU kernels, copies or memsets; record it on a GPU, with ProfilerActivity.CUDA"
        )
    if len(events.operations) > MAX_GPUS:
        raise ValueError(f"the trace is over the limit of {MAX_GPUS} GPUs")
    gpus = {}
    for device, rows in sorted(events.operations.items()):
        starts, ends, correlations = zip(*rows, strict=True)
        launches = [events.launches.get(correlation, -1) for correlation in correlations]
        columns = [np.array(column, np.int64) for column in (starts, ends, launches)]
        gpus[str(device)] = Operations(*columns)
    annotations = _picked(events.threads, picks) if picks else _of_training_thread(events.threads, notes)
    return _figures(_without_lost_times(gpus, notes), annotations)


class _Events:
    """Keeps what matters of each event as it is parsed, so that the events are never all in memory."""

    def __init__(self) -> None:
        self.operations: dict[int, list[tuple[int, int, int | None]]] = {}
        self.launches: dict[int | None, int] = {}
        self.threads: dict[str, list[Annotation]] = {}
        self._count = 0

    def take(self, event: dict[str, Any]) -> dict[str, Any] | None:
        if "ph" not in event:
            return event
        self._count += 1
        category = event.get("cat")
        if event["ph"] != "X" or not isinstance(category, str):
            return None
        category = category.strip().lower()
        args = event["args"] if isinstance(event.get("args"), dict) else {}
        correlation = _identifier(args.get("correlation"))
        if category in _OPERATIONS:
            device = _identifier(args.get("device", event.get("pid")))
            if device is None:
                raise self._error(event, "does not say which GPU it ran on")
            start, end = self._span(event)
            self.operations.setdefault(device, []).append((start, end, correlation))
        elif category in _LAUNCHES and correlation is not None:
            start = self._ns(event, "ts")
            self.launches[correlation] = min(start, self.launches.get(correlation, start))
        elif category == "user_annotation":
            if not isinstance(event.get("name"), str):
                raise self._error(event, "has no name")
            thread = f"{event.get('pid')}/{event.get('tid')}"
            self.threads.setdefault(thread, []).append(Annotation(*self._span(event), event["name"]))
        return None

    def _span(self, event: dict[str, Any]) -> tuple[int, int]:
        start = self._ns(event, "ts")
        return start, start + self._ns(event, "dur")

    def _ns(self, event: dict[str, Any], key: str) -> int:
        value = event.get(key)
        if isinstance(value, str) and re.fullmatch(r"\d{1,20}(\.\d{1,20})?", value):
            value = Decimal(value)
        if isinstance(value, (int, Decimal)) and not isinstance(value, bool) and 0 <= value < _LATEST_US:
            return round(value * 1000)
        raise self._error(event, f"has {key} = {value!s:.30}, which is not a time in microseconds")

    def _error(self, event: dict[str, Any], why: str) -> ContentError:
        return ContentError(f"trace event {self._count} ({event.get('name')!r:.40}) {why}")


def _identifier(value: object) -> int | None:
    """A whole number, which a tool that rewrote the trace may have turned into 7.0 or "7"."""
    if type(value) is int:
        return value
    match = re.fullmatch(r"(\d{1,20})(\.0+)?", str(value)) if isinstance(value, (str, Decimal)) else None
    return int(match[1]) if match else None


def _without_lost_times(gpus: dict[str, Operations], notes: list[str]) -> dict[str, Operations]:
    """Kineto writes 0 for a start that it lost, which would stretch the span by days."""
    starts = np.concatenate([ops.start_ns for ops in gpus.values()])
    if starts.all() or not starts.any() or starts[starts > 0].min() < _LOST_TIME_GAP_NS:
        return gpus
    notes.append(f"GPU operations with no start time were left out ({np.count_nonzero(starts == 0):,} in all)")
    kept = {}
    for gpu, ops in gpus.items():
        has_start = ops.start_ns > 0
        if has_start.any():
            kept[gpu] = Operations(*(column[has_start] for column in ops))
    return kept


def _of_training_thread(threads: dict[str, list[Annotation]], notes: list[str]) -> list[Annotation]:
    named = {thread: [a for a in own if not _STEP.fullmatch(a.name)] for thread, own in threads.items()}
    phases = {thread: own for thread, own in named.items() if own}
    if not phases:
        return []

    def rank(thread: str) -> tuple[bool, int]:
        """The thread that steps the profiler trains; failing that, the one with most annotated time."""
        has_steps = len(phases[thread]) < len(threads[thread])
        annotated_ns = sum(phase.end_ns - phase.start_ns for phase in phases[thread])
        return has_steps, annotated_ns

    annotations = phases.pop(max(phases, key=rank))
    if phases:
        others = _listed([annotation for own in phases.values() for annotation in own])
        notes.append(f"annotations of other threads are not phases unless --phase picks them: {others}")
    return annotations


def _picked(threads: dict[str, list[Annotation]], picks: Sequence[str]) -> list[Annotation]:
    annotations = [annotation for own in threads.values() for annotation in own]
    names = {annotation.name for annotation in annotations}
    phase_of: dict[str, str] = {}
    for pick in picks:
        if pick in names:
            matches = {pick: pick}
        elif pick == _STEPS:
            matches = {name: _STEPS for name in names if _STEP.fullmatch(name)}
        else:
            matches = {name: name for name in names if fnmatchcase(name, pick)}
        if not matches:
            raise ValueError(f"--phase {pick!r} matches no annotation; the trace has {_listed(annotations) or 'none'}")
        phase_of |= matches
    return [Annotation(start, end, phase_of[name]) for start, end, name in annotations if name in phase_of]


def _listed(annotations: list[Annotation], most: int = 15) -> str:
    counts = Counter(_STEPS if _STEP.fullmatch(name) else name for _, _, name in annotations)
    listed = ", ".join(f"{name!r:.60}" for name, _ in counts.most_common(most))
    return listed + (f" and {len(counts) - most:,} more" if len(counts) > most else "")


def _figures(gpus: dict[str, Operations], annotations: Sequence[Annotation]) -> dict[str, dict[str, Any]]:
    """Over the span from the first operation on any GPU to the last. The annotations may nest."""
    first = min(int(ops.start_ns.min()) for ops in gpus.values())
    last = max(int(ops.end_ns.max()) for ops in gpus.values())
    if first == last:
        raise ValueError("the trace's GPU operations take no time")
    edges, names = _innermost(annotations)
    result = {}
    for gpu, ops in gpus.items():
        busy = union_ns(ops.start_ns, ops.end_ns)
        figures = rounded(overall_figures(None, percent(busy, last - first)))
        # Times keep every nanosecond: a small network's kernels add up to less than 0.01 ms.
        result[gpu] = {"total_time_ms": (last - first) / 1e6, "gpu_busy_ms": busy / 1e6, **figures}
        if annotations:
            result[gpu] |= _by_phase(ops, edges, edges.clip(first, last), names)
    return result


def _by_phase(ops: Operations, edges: Ints, edges_in_span: Ints, names: list[str]) -> dict[str, Any]:
    # The first operations are launched before the span begins, so launches are matched to whole annotations.
    whole = busy_by_phase(*ops, edges[:-1], edges[1:], names)
    in_span = busy_by_phase(*ops, edges_in_span[:-1], edges_in_span[1:], names)
    phases = {name: busy for name, busy in in_span.items() if busy.wall_ns or whole[name].launched_ns}
    times_ms = {name: busy.wall_ns / 1e6 for name, busy in phases.items()}
    utils = {name: percent(busy.during_ns, busy.wall_ns) for name, busy in phases.items() if busy.wall_ns}
    figures = rounded(phase_figures(times_ms, utils, joint_util_pct=100))
    for name, busy in phases.items():
        figures["phase_stats"][name].update(
            total_time_ms=times_ms[name],
            busy_during_ms=busy.during_ns / 1e6,
            busy_launched_ms=whole[name].launched_ns / 1e6,
        )
    return figures


def _innermost(annotations: Sequence[Annotation]) -> tuple[Ints, list[str]]:
    """All of time in pieces, as their edges and phases. Of the open annotations, the one that began last wins."""
    never = int(np.iinfo(np.int64).max)
    edges = [0]
    names = []
    stack = [(never, "other")]

    def advance(until: int) -> None:
        while edges[-1] < until:
            end, name = stack[-1]
            if end <= edges[-1]:
                stack.pop()
            else:
                edges.append(min(end, until))
                names.append(name)

    for start, end, name in sorted(annotations, key=lambda each: (each.start_ns, -each.end_ns)):
        advance(start)
        stack.append((end, name))
    advance(never)
    return np.array(edges, np.int64), names

"""Finds the run that a new callback carries on: training in chunks, with one model and one run of a tracker."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rlprof_tracking.live.options import Options
from rlprof_tracking.live.publisher import Publisher
from rlprof_tracking.records.meta import RunMeta
from rlprof_tracking.trackers.base import FullTracker
from rlprof_tracking.trackers.choose import choose


@dataclass(frozen=True)
class _Chunk:
    run_dir: Path
    meta: RunMeta
    users_runs: frozenset[tuple[str, str]]
    model: weakref.ref[Any]  #: forgets this chunk when the model goes


# By the model's id: a model need not be hashable, and must hold nothing of ours.
_latest: dict[int, _Chunk] = {}


def _users_runs(trackers: Iterable[FullTracker]) -> frozenset[tuple[str, str]]:
    runs = ((tracker.name, tracker.users_run) for tracker in trackers)
    return frozenset((name, run) for name, run in runs if isinstance(run, str))


def remember(model: object, publisher: Publisher) -> None:
    """Call this as a call of the training ends, when every tracker has been joined."""
    key = id(model)
    joined = _users_runs(sender.tracker for sender in publisher.trackers.senders)
    _latest.pop(key, None)
    if joined and not publisher.options.is_named:
        reference = weakref.ref(model, lambda _: _latest.pop(key, None))
        _latest[key] = _Chunk(publisher.run.run_dir, publisher.run.meta, joined, reference)


def carried_on(model: object, options: Options, writers: Callable[[], Iterable[Any]]) -> Options:
    """`options`, with the folder of the model's last chunk if this is its next one."""
    last = _latest.get(id(model))
    if last is None or options.is_named or last.meta.status == "running":
        return options
    joined = _users_runs(choose(options.trackers, writers()))
    is_next = last.run_dir.parent == options.run_dir.parent and joined & last.users_runs
    return replace(options, run_dir=last.run_dir) if is_next else options

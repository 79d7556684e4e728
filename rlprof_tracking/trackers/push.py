"""Sends finished data to trackers, waiting for them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from rlprof_tracking.records.faults import describe
from rlprof_tracking.records.update import RunInfo, Snapshot, Update
from rlprof_tracking.trackers.base import FullTracker
from rlprof_tracking.trackers.choose import BY_NAME
from rlprof_tracking.trackers.delivery import Delivery, batches


def push(
    name: str,
    run: RunInfo,
    replay: Callable[[int], Iterable[Update]],
    status: str,
    files: Sequence[Path],
    snapshot: Snapshot | None = None,
    tracker: FullTracker | None = None,
) -> dict[str, Any]:
    """Send the updates that the tracker lacks, and the files. Returns its location; raises `OSError` if it fails."""
    if name not in BY_NAME:
        raise ValueError(f"unknown tracker {name!r}; choose from {', '.join(BY_NAME)}")
    tracker = tracker or BY_NAME[name]()
    delivery = Delivery(tracker, run)
    try:
        tracker.prepare(run, adopt=True)
        tracker.open(run)
        kept = delivery.take_up()
        # A run of the user's may have been joined late, so it gets everything. MLflow merges repeats.
        if kept and tracker.location["owned"]:
            delivery.delivered = kept
        for batch in batches(replay(delivery.delivered)):
            delivery.send(batch)
        if snapshot is not None:
            delivery.show(snapshot)
        tracker.close(status, files)
    except Exception as error:
        raise OSError(f"could not send to {name} ({describe(error)})") from error
    return delivery.location


def for_the_user(location: dict[str, Any]) -> dict[str, Any]:
    """`location` without our own bookkeeping."""
    return {key: value for key, value in location.items() if key not in ("shown", "process")}


def deliver(
    names: Sequence[str], info: RunInfo, updates: Iterable[Update], files: Sequence[Path]
) -> dict[str, dict[str, Any]]:
    """Send `updates` to a new run in each tracker. Returns the locations."""
    everything = list(updates)
    locations = {name: push(name, info, lambda start: everything, "finished", files) for name in dict.fromkeys(names)}
    return {name: for_the_user(location) for name, location in locations.items()}

"""Keeps account of what one tracker has of a run, for the live sender and for `push` alike."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from rlprof_tracking.records.keys import PREFIX, RUN_PREFIX
from rlprof_tracking.records.update import SO_FAR, RunInfo, Snapshot, Update
from rlprof_tracking.trackers.base import FullTracker

_BATCH = 50


class Delivery:
    """It knows how many updates the tracker has, and which figures of the whole run it shows.

    Both are stored with the tracker's location, so that a resumed run can withdraw a figure that it no longer has.
    """

    def __init__(self, tracker: FullTracker, run: RunInfo) -> None:
        self.tracker = tracker
        self.earlier = run.locations.get(tracker.name, {})
        self.delivered = 0
        # Without their prefix. They are replaced whole, since another thread reads them.
        self._metrics: frozenset[str] = frozenset()
        self._texts: frozenset[str] = frozenset()

    @property
    def location(self) -> dict[str, Any]:
        shown = {"metrics": sorted(self._metrics), "texts": sorted(self._texts)}
        return {**self.tracker.location, "delivered": self.delivered, "shown": shown}

    def take_up(self) -> int | None:
        """Returns how many updates the tracker has from before; `None` if it is in a new place."""
        kept = self.tracker.updates_kept(self.earlier)
        shown = {} if kept is None else self.earlier.get("shown", {})
        self._metrics = frozenset(shown.get("metrics", ()))
        self._texts = frozenset(shown.get("texts", ()))
        return kept

    def send(self, batch: list[Update]) -> None:
        self.tracker.send(batch)
        self.delivered = batch[-1].index + 1
        for update in batch:
            self._metrics |= _of_whole_run(update.metrics)
            self._texts |= _of_whole_run(update.texts)

    def show(self, snapshot: Snapshot) -> None:
        metrics = _of_whole_run(snapshot.metrics)
        texts = _of_whole_run(snapshot.texts)
        lost = sorted(self._metrics - metrics)
        withdrawn_metrics = [RUN_PREFIX + name for name in lost] + [PREFIX + name for name in lost if name in SO_FAR]
        withdrawn_texts = [RUN_PREFIX + name for name in sorted(self._texts - texts)]
        snapshot = replace(snapshot, withdrawn_metrics=withdrawn_metrics, withdrawn_texts=withdrawn_texts)
        self.tracker.take_snapshot(snapshot)
        self._metrics = metrics
        self._texts = texts


def _of_whole_run(values: Mapping[str, object]) -> frozenset[str]:
    return frozenset(key.removeprefix(RUN_PREFIX) for key in values if key.startswith(RUN_PREFIX))


def batches(updates: Iterable[Update]) -> Iterator[list[Update]]:
    remaining = iter(updates)
    while batch := list(itertools.islice(remaining, _BATCH)):
        yield batch

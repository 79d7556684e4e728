"""Hands each update to the trackers' senders."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from rlprof_tracking.live.sinks.base import Sink
from rlprof_tracking.live.sinks.folder import FolderSink
from rlprof_tracking.records.faults import Faults
from rlprof_tracking.records.update import Snapshot, Update
from rlprof_tracking.records.window import Window
from rlprof_tracking.trackers.base import Tracker, as_full, push_command
from rlprof_tracking.trackers.choose import BY_NAME
from rlprof_tracking.trackers.sender import Sender

_LOOK_S = 0.05
_MAX_HELD_WINDOWS = 6


class TrackerSink(Sink):
    name = "reach the trackers"

    def __init__(self, folder: FolderSink, faults: Faults, interval_s: float) -> None:
        self._folder = folder
        self._faults = faults
        self._interval_s = interval_s
        self.senders: list[Sender] = []
        self.lagging: set[str] = set()  #: those that were not done when the run was last completed
        self.patient = True  #: whether those are waited for again
        self._first_index = 0  # of the first update since the run was opened
        self._earlier_cpu_ns = 0  # of the senders that have ended

    @property
    def cpu_ns(self) -> int:  # type: ignore[override]
        return self._earlier_cpu_ns + sum(sender.cpu_ns for sender in self.senders)

    def open(self) -> None:
        self._earlier_cpu_ns = self.cpu_ns
        self.senders = []
        self._folder.run.meta.interval_s = self._interval_s
        self._first_index = self._folder.run.history.update_count

    def connect(self, trackers: Sequence[Tracker]) -> None:
        """A tracker of a kind that is connected already is passed over."""
        run = self._folder.run
        connected = {sender.name for sender in self.senders}
        hold_s = _MAX_HELD_WINDOWS * self._interval_s
        for tracker in map(as_full, trackers):
            if tracker.name not in connected:
                sender = Sender(tracker, run.info(), self._first_index, run.updates, self._faults, hold_s)
                self.senders = [*self.senders, sender]
        self.store_locations()

    def carry_on(self, trackers: Sequence[Tracker]) -> bool:
        """Returns whether `trackers`, chosen at a later start, lead to the same runs as those connected."""
        later = {tracker.name: tracker for tracker in map(as_full, trackers)}
        return all(sender.name in later and sender.tracker.carry_on(later[sender.name]) for sender in self.senders)

    def users_ends(self, for_good: bool = False) -> Iterator[tuple[Callable[..., Any], object]]:
        """Those of every tracker, or with `for_good` only of those whose runs take nothing after their end."""
        for sender in self.senders:
            if sender.tracker.ends_for_good or not for_good:
                yield from sender.tracker.users_ends()

    def release_ending(self, status: str, deadline: float) -> None:
        """Complete the trackers whose runs end for good, and go on without them."""
        self.store_locations()
        for sender in self.senders:
            if sender.tracker.ends_for_good:
                self.senders = [other for other in self.senders if other is not sender]
                sender.finish(status, self._folder.files)
                sender.wait(max(deadline - time.monotonic(), 0))
                sender.abandon()
                self._earlier_cpu_ns += sender.cpu_ns

    def show(self, snapshot: Snapshot) -> None:
        self._describe()
        for sender in self.senders:
            sender.show(snapshot)

    def _describe(self) -> None:
        """Much of a run, such as its env and what `describe` says, is known only after the trackers are opened."""
        for sender in self.senders:
            sender.describe(self._folder.run.info())

    def store_locations(self) -> None:
        meta = self._folder.run.meta
        meta.trackers = {**meta.trackers, **{sender.name: sender.location for sender in self.senders}}

    def take(self, window: Window, update: Update | None) -> None:
        if update is not None:
            self._describe()
            for sender in self.senders:
                sender.put(update)
        self.store_locations()

    def finish(self, deadline: float) -> None:
        run = self._folder.run
        files = self._folder.files
        try:
            if self.senders:
                with self._faults.guard("write the report"):
                    self.show(run.snapshot(run.summary(), {}))
            for sender in self.senders:
                sender.finish(run.meta.status, files)
            for sender in self.senders:
                while not sender.wait(_LOOK_S) and time.monotonic() < deadline:
                    if sender.is_still_down or (not self.patient and sender.name in self.lagging):
                        break
        finally:
            self.lagging = {sender.name for sender in self.senders if not sender.complete}
            for sender in self.senders:
                sender.abandon()
        self.store_locations()
        if not files:  # the folder could not be written, so there is nothing to push
            return
        for name in sorted(self.lagging & BY_NAME.keys()):
            command = push_command(run.run_dir, name)
            self._faults.warn(command, f"{name} lacks part of this run; to deliver it: {command}")

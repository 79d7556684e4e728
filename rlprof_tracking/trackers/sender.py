"""Feeds one tracker from a thread of its own, so that neither training nor another tracker waits for it."""

from __future__ import annotations

import itertools
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil

from rlprof_tracking.records.faults import Faults
from rlprof_tracking.records.update import RunInfo, Snapshot, Update
from rlprof_tracking.trackers.base import FullTracker, NotYet, TrackerGone, TrackerOff
from rlprof_tracking.trackers.delivery import Delivery, batches

MAX_QUEUED = 200
_MAX_RETRY_WAIT_S = 8.0
_TRIES_AT_END = 2
#: A tracker that works has been opened within this time.
_ANSWER_WAIT_S = 10.0
#: The longest that the start of training waits for a tracker's library to set itself up.
SET_UP_WAIT_S = 30.0
#: A set-up that has computed for less than `_BUSY_S` in `_LOOK_S` is waiting for its store.
_LOOK_S = 0.4
_BUSY_S = 0.025
#: Updates are held back for a while, and so batched, if sending would take more than this share of a core.
_CPU_BUDGET = 0.001


class Sender:
    """Memory is bounded: what the queue has dropped is read again from the run folder, through `replay`."""

    def __init__(
        self,
        tracker: FullTracker,
        run: RunInfo,
        next_index: int,
        replay: Callable[..., Iterable[Update]],
        faults: Faults,
        max_hold_s: float,
    ) -> None:
        self.tracker = tracker
        self.name = tracker.name
        self.complete = False
        self.cpu_ns = 0
        self.snapshot_ns = 0  #: the CPU time that the last snapshot took
        self._run = run
        self._first_index = next_index
        self._replay = replay
        self._faults = faults
        self._max_hold_s = max_hold_s
        self._delivery = Delivery(tracker, run)
        self._queue: deque[Update] = deque(maxlen=MAX_QUEUED)
        self._snapshot: Snapshot | None = None
        self._described: RunInfo | None = None  # as the tracker knows the run; `None` until it is open
        self._ending: tuple[str, Sequence[Path]] | None = None
        self._abandoned = False
        self._is_behind = False  # it has failed, or been waited for in vain, since its last success
        self._began_s = time.monotonic()
        self._is_set_up = threading.Event()
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._work, name=f"rlprof-{self.name}", daemon=True)
        self._thread.start()
        self._wait_while_set_up_computes()

    def _wait_while_set_up_computes(self) -> None:
        """Imports and the making of a new database hold the interpreter for seconds, which would distort the profile.

        Once the set-up waits for anything, such as a store that does not answer, training goes ahead.
        """
        deadline = time.monotonic() + SET_UP_WAIT_S
        used_s = 0.0
        while not self._is_set_up.wait(_LOOK_S) and time.monotonic() < deadline:
            earlier_s = used_s
            used_s = _cpu_seconds(self._thread)
            if used_s - earlier_s < _BUSY_S:
                return

    @property
    def location(self) -> dict[str, Any]:
        if self._is_set_up.is_set():
            return self._delivery.location
        return dict(self._delivery.earlier or self._delivery.location)

    def describe(self, run: RunInfo) -> None:
        """New params and tags go out with the next update or snapshot."""
        if (run.params, run.tags) != (self._run.params, self._run.tags):
            self._run = replace(self._run, params=run.params, tags=run.tags)

    def put(self, update: Update) -> None:
        with self._changed:
            self._queue.append(update)
            self._changed.notify_all()

    def show(self, snapshot: Snapshot) -> None:
        """It takes the place of one that is still waiting, and the updates that are held back go with it."""
        with self._changed:
            is_urgent = snapshot.urgent or bool(self._snapshot and self._snapshot.urgent)
            self._snapshot = replace(snapshot, urgent=is_urgent)
            self._changed.notify_all()

    def wait_for_snapshot(self, timeout_s: float) -> None:
        """Training may go on afterwards, so a tracker that is behind is not waited for."""
        if self._thread.is_alive() and threading.current_thread() is not self._thread:
            with self._changed:
                if not self._changed.wait_for(lambda: self._snapshot is None or self._is_behind, timeout_s):
                    self._is_behind = True

    @property
    def is_still_down(self) -> bool:
        """Whether it lacked updates at the run's last end, and has had time to answer since, and has not."""
        lagged = self._delivery.earlier.get("delivered", self._first_index) < self._first_index
        return lagged and self._described is None and time.monotonic() - self._began_s > _ANSWER_WAIT_S

    def finish(self, status: str, files: Sequence[Path]) -> None:
        with self._changed:
            self._ending = (status, files)
            self._changed.notify_all()

    def wait(self, timeout_s: float) -> bool:
        """Returns whether it has ended."""
        self._thread.join(timeout_s)
        return not self._thread.is_alive()

    def abandon(self) -> None:
        self._abandoned = True
        self.finish("interrupted", ())

    def _work(self) -> None:
        with self._faults.guard(f"set up {self.name}", ours=False):
            self.tracker.prepare(self._run)
        self._find_first_update()
        self._is_set_up.set()
        retry_s = 0.0
        tries_left = _TRIES_AT_END
        while not self._abandoned:
            ending = self._ending
            try:
                hold_s = self._deliver()
                if ending is not None:
                    self.tracker.close(*ending)
                    self.complete = True
                    return
            except TrackerOff:
                self.complete = True
                return
            except Exception as error:
                if ending is not None:
                    tries_left -= 1
                if ending is not None or not isinstance(error, NotYet):
                    self._warn_of(error)
                if isinstance(error, TrackerGone) or not tries_left:
                    return
                longest_s = 1.0 if isinstance(error, NotYet) else _MAX_RETRY_WAIT_S
                retry_s = min(max(2 * retry_s, 0.5), longest_s)
                with self._changed:
                    self._is_behind = not isinstance(error, NotYet)
                    self._changed.notify_all()
                    self._changed.wait_for(lambda: self._ending, retry_s)
            else:
                retry_s = 0.0
                with self._changed:
                    self._is_behind = False
                    self._changed.wait_for(self._cannot_wait, hold_s)
                    self._changed.wait_for(lambda: self._queue or self._cannot_wait())

    def _warn_of(self, error: Exception) -> None:
        outlook = "nothing more is sent to it" if isinstance(error, TrackerGone) else "it will be tried again"
        self._faults.warn_of(error, self.name, f"{self.name} failed", f", and {outlook}")

    def _cannot_wait(self) -> bool:
        return bool(self._ending or self._snapshot) or any(update.alerts for update in self._queue)

    def _find_first_update(self) -> int:
        """Returns how many updates the tracker has from before."""
        kept = self._delivery.take_up()
        if kept is not None:
            self._delivery.delivered = min(kept, self._first_index)
        elif self.tracker.location.get("owned"):  # a new run of our own gets the whole history
            self._delivery.delivered = 0
        else:  # and one of the user's only what happens from now on
            self._delivery.delivered = self._first_index
        return kept or 0

    def _open_or_describe(self) -> None:
        run = self._run
        if self._described is None:
            self.tracker.open(run)
            if self._find_first_update():  # again, since it may have had to go to another run
                self.tracker.recall(lambda: itertools.islice(self._replay(brief=True), self._delivery.delivered))
        elif self._described is not run:
            self.tracker.describe(run)
        self._described = run

    def _deliver(self) -> float:
        """Send all that is due, and return how long to hold the next updates back."""
        self._open_or_describe()
        with self._changed:
            queued = list(self._queue)
            snapshot = self._snapshot
        self._open_or_describe()  # opening may take long, and the run may have been described meanwhile
        # In the order of their making, so that what a tracker shows last is the latest.
        older = [update for update in queued if snapshot is None or update.unix_ms <= snapshot.unix_ms]
        spent_ns = self._send(older)
        if snapshot is not None and not self._abandoned:
            self._send_snapshot(snapshot)
        spent_ns += self._send(queued[len(older) :])
        return min(spent_ns / 1e9 / _CPU_BUDGET, self._max_hold_s)

    def _send(self, queued: Sequence[Update]) -> int:
        """Returns the CPU time that it took, in ns."""
        if not queued:
            return 0
        began_ns = time.thread_time_ns()
        first = self._delivery.delivered
        missed = queued[0].index - first
        dropped = itertools.islice(self._replay(first), missed) if missed > 0 else ()
        unsent = (update for update in queued if update.index >= first)
        for batch in batches(itertools.chain(dropped, unsent)):
            if self._abandoned:
                raise TrackerGone("the run has ended")
            self._delivery.send(batch)
        with self._changed:
            while self._queue and self._queue[0].index <= queued[-1].index:
                self._queue.popleft()
        spent_ns = time.thread_time_ns() - began_ns
        self.cpu_ns += spent_ns
        return spent_ns

    def _send_snapshot(self, snapshot: Snapshot) -> None:
        """One that fails is dropped, since the next will do as well; unless it is the last."""
        began_ns = time.thread_time_ns()
        is_settled = snapshot.status == "running"
        try:
            self._delivery.show(snapshot)
            is_settled = True
        finally:
            self.snapshot_ns = time.thread_time_ns() - began_ns
            self.cpu_ns += self.snapshot_ns
            with self._changed:
                if is_settled and self._snapshot is snapshot:
                    self._snapshot = None
                self._changed.notify_all()


def _cpu_seconds(thread: threading.Thread) -> float:
    """0 where the system does not tell."""
    try:
        threads = psutil.Process().threads()
    except psutil.Error:
        return 0.0
    return sum(each.user_time + each.system_time for each in threads if each.id == thread.native_id)

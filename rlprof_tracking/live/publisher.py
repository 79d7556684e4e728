"""Gives each closed window its place in the run, and takes it to the sinks."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from rlprof_tracking.analysis.metrics import Feed
from rlprof_tracking.live.options import Options
from rlprof_tracking.live.refresh import Refresher
from rlprof_tracking.live.run import Run
from rlprof_tracking.live.sinks.alerts import AlertSink
from rlprof_tracking.live.sinks.base import Sink
from rlprof_tracking.live.sinks.budget import BudgetSink
from rlprof_tracking.live.sinks.folder import FolderSink
from rlprof_tracking.live.sinks.trackers import TrackerSink
from rlprof_tracking.live.users_end import before_users_end
from rlprof_tracking.measure.patch.patching import PatchSet
from rlprof_tracking.records.faults import Faults
from rlprof_tracking.records.meta import RunMeta
from rlprof_tracking.records.window import Window, add_windows
from rlprof_tracking.report.terminal import print_summary
from rlprof_tracking.trackers.base import Tracker

#: The longest that the end of a run waits for other ranks, the disk, trackers and webhooks together.
END_WAIT_S = 12.0
#: After an error or a signal, the user's own emergency save may be waiting behind us.
_HASTY_WAIT_S = 5.0


def deadline_for(status: str) -> float:
    return time.monotonic() + (END_WAIT_S if status == "finished" else min(END_WAIT_S, _HASTY_WAIT_S))


class Publisher:
    """Opened and completed any number of times. Only rank 0 has one."""

    def __init__(self, options: Options, faults: Faults) -> None:
        self.options = options
        self.faults = faults
        self.folder = FolderSink(options.run_dir, faults)
        self.trackers = TrackerSink(self.folder, faults, options.interval_s)
        self._alerts = AlertSink(options, faults)
        self._refresher = Refresher(self.folder, self.trackers, faults)
        self._patches = PatchSet(liftable=False)
        self.stop_wanted = False  #: an alert or the budget has asked for it
        #: A framework has left a run that goes on. A tracker's run that ends now has all that it was opened for.
        self.is_between_trainings = False
        #: What ending one call of the training and starting the next have cost, since the last window.
        self.restart_ns = 0
        self._lock = threading.RLock()
        self._sinks: Sequence[Sink] = ()
        self._held: dict[bool, Window] = {}  # by whether they are warm-up
        self._booked_cpu_ns = 0
        self._aim: tuple[int | None, str, float] | None = None
        self._known_env: str | None = None
        self._caught_up_s = 0.0
        self._caught_up: set[object] = set()  # the senders at that time

    @property
    def run(self) -> Run:
        return self.folder.run

    def open(self) -> None:
        """Open the run, or take up a stored one."""
        self.folder.open()
        meta = self.run.meta
        history = self.run.history
        options = self.options
        meta.status = "running"
        meta.budget = options.budget
        meta.price_per_hour = options.price_per_hour
        meta.tags = {**meta.tags, **options.tags}
        if options.target_return is not None:
            meta.target_return = options.target_return
        self.is_between_trainings = False
        self._feed = Feed(meta, history)
        self._alerts.open(meta, self._feed)
        self._budget = BudgetSink(meta, history, options.price_per_hour or 0.0, self.faults)
        self.trackers.open()
        self._refresher.open()
        # A window is on the disk before any tracker hears of it.
        self._sinks = (self.folder, self.trackers, self._alerts, self._budget, self._refresher)
        totals = history.totals()
        self._steps = {window.rank: window.step for window in totals}
        self._unix_ms = totals[0].unix_ms
        self._has_stored_steps = bool(totals[0].env_steps)

    def describe(self, fill: Callable[[RunMeta], None], is_first: bool = False) -> None:
        """Let a session say what it knows of the run. It does so as it begins, and before each of its windows."""
        meta = self.run.meta
        if is_first:
            self._known_env = _env_name(meta.env)
        with self.faults.guard("describe the run"):
            fill(meta)
        meta.counts_steps |= self._has_stored_steps
        if self._known_env and (env := _env_name(meta.env)) and env != self._known_env:
            self.faults.note(f"this run began on {self._known_env} and went on with {env}; its figures mix the two")
            self._known_env = None
        self._take_aim()

    def connect(self, trackers: Sequence[Tracker]) -> None:
        with self._lock:
            before = self.trackers.senders
            self.trackers.connect(trackers)
            if self.trackers.senders is not before:
                self.folder.save()
                self._patches.undo()
                before_users_end(self._patches, self.trackers.users_ends(for_good=True), self.catch_up)

    def is_behind(self, now_s: float) -> bool:
        """Whether the trackers should catch up: unless they all did so less than a window ago."""
        senders = set(self.trackers.senders)
        if not senders or (now_s < self._caught_up_s + self.options.interval_s and senders <= self._caught_up):
            return False
        self._caught_up_s = now_s
        self._caught_up = set(senders)
        return True

    def catch_up(self, with_all: bool = False) -> None:
        """The user is about to end their run, after which it takes nothing more from us.

        Args:
            with_all: Wait also for the trackers whose runs take more after their end.
        """
        deadline = time.monotonic() + _HASTY_WAIT_S
        if not self._lock.acquire(timeout=_HASTY_WAIT_S):
            return
        try:
            if self.run.meta.status != "running":  # a paused run is completed instead
                return
            if not with_all:
                self._patches.undo()  # one of these functions calls another
            self._refresher.refresh(urgent=True)
        finally:
            self._lock.release()
        for sender in self.trackers.senders:
            if with_all or sender.tracker.ends_for_good:
                sender.wait_for_snapshot(max(deadline - time.monotonic(), 0))
        if self.is_between_trainings and not with_all:
            self.trackers.release_ending("stopped" if self.stop_wanted else "finished", deadline)

    def refresh(self, warming_up: bool, open_ns: int = 0) -> bool:
        """Show the run so far, if that is due. Returns whether it is overdue for want of a closed window.

        Args:
            open_ns: The time that is in no window yet.
        """
        with self._lock:
            self._refresher.refresh_if_due(warming_up)
            return self._refresher.is_overdue(open_ns)

    def aim(self, step: int | None, unit: str, remaining: float) -> None:
        """The loop means to make `remaining` more "env_steps" or "updates".

        Args:
            step: The framework's own count. Our step axis follows it, so that our curves lie beside the user's.
        """
        self._aim = (step, unit, remaining)

    def _take_aim(self) -> None:
        """Once the run is open, and before the next window."""
        if self._aim is None:
            return
        step, unit, remaining = self._aim
        self._aim = None
        if step is not None:
            self._steps[0] = step
        done = sum(getattr(window, unit) for window in (self.run.history.totals()[0], *self._held.values()))
        self.run.meta.target = {unit: done + int(remaining)} if 0 < remaining < float("inf") else {}

    def elapsed_ns(self) -> int:
        return self.run.history.totals()[0].wall_ns + self._held_ns()

    def take_cpu_ns(self) -> int:
        """What the sinks' threads have used since the last call."""
        before = self._booked_cpu_ns
        self._booked_cpu_ns = sum(sink.cpu_ns for sink in self._sinks)
        return self._booked_cpu_ns - before

    def add(self, window: Window, unix_ms: int) -> None:
        with self._lock:
            self._release(partial=True)
            self._publish(self._place(window, unix_ms))

    def hold(self, window: Window, unix_ms: int) -> None:
        """For the windows of short calls, which are published together once they fill an interval."""
        with self._lock:
            window = self._place(window, unix_ms)
            earlier = self._held.pop(window.warmup, None)
            self._held[window.warmup] = add_windows([earlier, window]) if earlier else window
            if self._held_ns() >= self.options.interval_s * 1e9:
                self._release()
                self.refresh(window.warmup)

    def _held_ns(self) -> int:
        return sum(window.wall_ns for window in list(self._held.values()))

    def _release(self, partial: bool = False) -> None:
        held = list(self._held.values())
        self._held = {}
        for window in held:
            self._publish(replace(window, partial=partial or window is not held[-1]))

    def _place(self, window: Window, unix_ms: int) -> Window:
        # Without steps to go by, a chart's axis counts windows.
        counts_window = not window.rank and not window.partial
        advance = window.env_steps if self.run.meta.counts_steps else int(counts_window)
        step = self._steps[window.rank] = self._steps.get(window.rank, 0) + advance
        # Trackers order rows of one step by time, so time must not go back when the wall clock does.
        self._unix_ms = max(unix_ms, self._unix_ms + 1)
        window = replace(window, step=step, unix_ms=self._unix_ms)
        if window.rank == 0:
            price = self.options.price_per_hour
            hours = (window.wall_ns + window.suspended_ns) / 3.6e12  # hardware is billed while it is held
            cost = {} if price is None else {self.options.currency: price * hours}
            window = replace(window, cost=cost, restart_ns=self.restart_ns)
            self.restart_ns = 0
            self._has_stored_steps |= bool(window.env_steps)
        return window

    def _publish(self, window: Window) -> None:
        update = self._feed.add(window)
        if update is not None:
            alerts = [alert for sink in self._sinks for alert in sink.judge(update)]
            update = self._feed.add_alerts(update, alerts)
            window = replace(window, alerts=update.alerts)
            self.stop_wanted |= any(alert["stop"] for alert in alerts)
        self._keep_notes()
        for sink in self._sinks:
            with self.faults.guard(sink.name):
                sink.take(window, update)

    def _keep_notes(self) -> None:
        self.run.meta.notes = list(dict.fromkeys([*self.run.meta.notes, *self.faults.notes]))

    def check_budget(self, open_ns: int, open_steps: int, unix_ms: int, cannot_stop: str = "") -> None:
        """`open_ns` and `open_steps` are in no published window yet. `cannot_stop` says why training will go on."""
        if self.run.meta.budget and not self.stop_wanted:
            step = sum(self._steps.values()) + open_steps
            if alert := self._budget.check(open_ns + self._held_ns(), step, unix_ms, self._feed.explain):
                if cannot_stop:
                    alert.update(stop=False, message=f"the budget is spent, and training goes on: {cannot_stop}")
                self.stop_wanted = True
                self._alerts.notify(alert)

    def summary(self) -> dict[str, Any]:
        with self._lock:
            self._release()
            self._keep_notes()
            return self.run.summary()

    def as_html(self) -> str:
        with self._lock:
            self._release()
            return self.run._repr_html_()

    def complete(self, status: str, deadline: float) -> None:
        """Complete the folder and the trackers' runs by `deadline`, and print the summary."""
        with self._lock:
            try:
                self._release()
                self.run.meta.status = status
                self._keep_notes()
                for sink in self._sinks:
                    with self.faults.guard(sink.name):
                        sink.finish(deadline)
            finally:
                self._patches.undo()
                self.folder.close(deadline)
        if self.options.verbose:
            print_summary(self.summary(), self.folder.report)


def _env_name(env: dict[str, Any]) -> str | None:
    return env.get("id") or ", ".join(env.get("base_layers", ())) or None

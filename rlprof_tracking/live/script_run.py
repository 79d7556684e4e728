"""The run of a script in which no framework has begun to train.

It is provisional at first, and is dropped if the script turns out to have been only loading data, checking its env,
filling a buffer, or starting trainings that are runs of their own.
"""

from __future__ import annotations

import threading

from rlprof_tracking.live import exits
from rlprof_tracking.live.hooks import Hooks
from rlprof_tracking.live.loop import Loop
from rlprof_tracking.live.session import Session
from rlprof_tracking.live.states import State
from rlprof_tracking.live.stopping import exit_at_a_step
from rlprof_tracking.measure.timing.stopwatch import Section

#: A loop around an env is kept from its first optimizer step, or after this long. Without an env it needs both.
_PROVISIONAL_S = 10.0
#: A script that does nothing which we know is kept once it has worked this long, or at its end, the second figure.
_UNKNOWN_KEPT_AFTER_S = 120.0
_UNKNOWN_LEAST_S = 1.0
_UNKNOWN = "no framework or env was recognised, so steps are not counted; Profiler's watch_env() or step() counts them"


class ScriptRun:
    """
    Args:
        needs_env: A script in which nothing steps an env is never stored.
    """

    def __init__(self, needs_env: bool = False) -> None:
        self.hooks = Hooks({})
        self._needs_env = needs_env
        self._has_env = False
        self._has_members = False
        self._has_updated = False  # by the last look from the loop
        self._has_begun = False  # set-up is over
        self._due_s = 0.0
        self._lock = threading.Lock()

    def start(self) -> None:
        hooks = self.hooks
        self._due_s = hooks.clock.now() + _PROVISIONAL_S
        hooks.run.on_wake = self._look_from_monitor
        hooks.run.on_new_thread = self._notice_member
        with hooks.start(Loop(is_hand_written=True), provisional=True):
            session = hooks.run.session
            assert session is not None
            session.begins_within_loop()
            session.stopwatch.tasks.append(self._look_from_loop)

    @property
    def _provisional(self) -> Session | None:
        return self.hooks.run.session if self.hooks.run.state is State.PROVISIONAL else None

    def hooks_for_env(self) -> Hooks | None:
        if not self.hooks.is_running:
            self.start()
        if not self._has_env:
            self._has_env = True
            exit_at_a_step(self.hooks, grace_s=0)
            if (session := self._provisional) is not None:
                session.stopwatch.hurry_tasks()
        return self.hooks

    def _begin(self, session: Session) -> None:
        """Scripts reset their env before they build their networks, so the run begins only with the first work."""
        if not self._has_begun:
            self._has_begun = True
            session.forget_past()
            self._due_s = self.hooks.clock.now() + min([_PROVISIONAL_S, *self._budgets_s()])

    def _budgets_s(self) -> list[float]:
        """A budget is followed only once the run is stored."""
        options = self.hooks.run.options
        price = options.price_per_hour or 1
        return [3600 * (limit / price if name == "cost" else limit) for name, limit in options.budget.items()]

    def _look_from_loop(self, entering: Section) -> bool:
        if (session := self._provisional) is None:
            return False
        if entering.phase == "update" and not self._has_begun:
            session.job.look_for_children()  # a learner may have its first batch before the monitor has looked
            self._has_members |= session.job.has_members
        if (self._has_env or (self._has_members and not self._has_updated)) and not self._has_begun:
            if entering.phase == "env_reset":
                return True
            self._begin(session)
        self._has_updated = session.stopwatch.has_updated
        self._keep_if_training(session)
        return False

    def _notice_member(self) -> None:
        with self._lock:  # a second thread must not begin its work in the time that the first one throws away
            session = self._provisional
            if session is not None and not self._has_members and not session.stopwatch.has_updated:
                self._begin(session)
            self._has_members = True

    def _look_from_monitor(self) -> None:
        if (session := self._provisional) is None:
            return
        session.job.look_for_children()
        if session.job.has_members:
            self._notice_member()
            self._keep_if_training(session)
        elif self._worked_s(session) >= _UNKNOWN_KEPT_AFTER_S:
            if self._may_keep(session):
                self._keep(session)
            else:
                session.forget_past()

    def _keep_if_training(self, session: Session) -> None:
        signs = (session.has_updated, self.hooks.clock.now() > self._due_s)
        is_training = any(signs) if self._has_env or self._has_members else all(signs)
        if is_training and self._may_keep(session):
            self._keep(session)

    def _may_keep(self, session: Session) -> bool:
        is_launcher = session.job.only_starts_runs and not session.has_updated and not session.counts.steps()
        has_env = self._has_env or session.job.has_runners
        return not is_launcher and (has_env or not self._needs_env)

    def _worked_s(self, session: Session) -> float:
        """The time in closed windows, less imports."""
        return sum(window.wall_ns - window.phase_ns.get("warmup", 0) for window in list(session.meter.closed)) / 1e9

    def _keep(self, session: Session) -> None:
        self._note_if_unknown(session)
        self.hooks.run.keep()

    def _note_if_unknown(self, session: Session) -> None:
        if not self._has_env and not session.job.has_members:
            self.hooks.note(_UNKNOWN, quietly=True)

    def hand_over(self) -> None:
        """To a framework, or to a profiler of the script's own."""
        self.hooks.run.end("finished", drop=True)

    def end(self, error: BaseException | None) -> None:
        """With the script."""
        self.end_as(exits.status_after(error))

    def end_as(self, status: str) -> None:
        is_empty = False
        if (session := self._provisional) is not None:
            session.job.look_for_children()
            if not self._has_env and not session.job.has_members:
                session.meter.close_window(partial=True)
                is_empty = self._worked_s(session) < _UNKNOWN_LEAST_S
            elif self._needs_env:
                self.hooks.run.flush()
            is_empty |= not self._may_keep(session)
            self._note_if_unknown(session)
        self.hooks.run.end(status, drop=is_empty)

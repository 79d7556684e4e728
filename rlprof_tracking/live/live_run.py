"""A run while this process trains it: its state, and what is done on the way from one state to the next.

    run.prepare(loop, ...)   # makes a session, to which an adapter adds its timers
    run.start()              # PROVISIONAL; `keep` makes that RUNNING
    run.end("finished")      # ENDING, and then COMPLETE or PAUSED

`states` has the table.
"""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from rlprof_tracking.job.mailbox import Mailbox
from rlprof_tracking.job.ranks import Ranks
from rlprof_tracking.live import exits, fork_warning, pauses
from rlprof_tracking.live.courier import Courier
from rlprof_tracking.live.loop import Loop
from rlprof_tracking.live.monitor import Monitor
from rlprof_tracking.live.options import Options
from rlprof_tracking.live.publisher import Publisher, deadline_for
from rlprof_tracking.live.run import load_run
from rlprof_tracking.live.session import Experience, Session
from rlprof_tracking.live.states import MEASURING, STORING, TRANSITIONS, State
from rlprof_tracking.live.trials import StudyTrial
from rlprof_tracking.measure.clock import Clock
from rlprof_tracking.measure.patch.hiding import own_work
from rlprof_tracking.measure.timing.phases import NamedSpans
from rlprof_tracking.measure.timing.timers import Timers
from rlprof_tracking.records.faults import Faults
from rlprof_tracking.records.interruptions import ignoring
from rlprof_tracking.trackers.base import Tracker
from rlprof_tracking.trackers.choose import choose

_MONITOR_WAIT_S = 2.0


class LiveRun:
    """Any thread may end it. Only rank 0 has a folder and trackers; other ranks send it their windows."""

    def __init__(self, options: Options, clock: Clock) -> None:
        self.options = options
        self.options_given = options  #: before a trial chose the folder
        self.trial: StudyTrial | None = None
        self.clock = clock
        self.state = State.NEW
        self.faults = Faults()
        self.publisher = Publisher(options, self.faults)
        self.session: Session | None = None
        self.rank: int | None = None  #: known once something has been stored
        #: Called by the monitor a few times a second. It may return how soon it wants to be called again.
        self.on_wake: Callable[[], float | None] = lambda: None
        self.on_new_thread: Callable[[], object] = lambda: None  #: called by a side thread before it becomes a member
        self.after_session: list[Callable[[], object]] = []
        self._experience = Experience()
        self._monitor: Monitor | None = None
        self._courier = Courier(self.publisher, clock)
        self._pause: pauses.Pause | None = None
        self._lock = threading.RLock()  # held on the way from one state to the next
        self._exits = exits.ExitWatch(self._end_for_exit, self._flush_for_exit, self._forget_in_child)

    def _move_to(self, state: State) -> None:
        if state not in TRANSITIONS[self.state]:
            raise RuntimeError(f"a run cannot go from {self.state.name} to {state.name}")
        self.state = state

    @contextlib.contextmanager
    def _changing_state(self) -> Iterator[bool]:
        """Gives whether the caller may. The monitor never waits here, since whoever is here may wait for it."""
        is_monitor = self._monitor is not None and self._monitor.is_current
        if not self._lock.acquire(blocking=not is_monitor):
            yield False
            return
        try:
            with exits.sigterm_held():
                yield True
        finally:
            self._lock.release()

    # Starting

    def join(self, trial: StudyTrial | None) -> None:
        """A trial's folder is chosen only when something is stored, since by then it has chosen its parameters."""
        self.trial = self.publisher.trial = trial
        if trial is not None and trial.has_folder(self.options_given):
            self._take_folder_of(trial)

    def _take_folder_of(self, trial: StudyTrial) -> None:
        if (options := trial.place(self.options_given)).run_dir != self.options.run_dir:
            self.options = options
            self.publisher.move_to(options)

    def _end_with_trial(self, status: str) -> None:
        self.end(status)
        self.complete_pause()
        with self._changing_state(), self.faults.guard("finish the run"):
            if self.state is State.COMPLETE:
                self.publisher.amend(deadline_for(status))

    def prepare(self, loop: Loop, timers: Timers, marked: NamedSpans) -> Session:
        if self.state is not State.PAUSED:
            self._experience.age_s = 0.0
            self._experience.is_warm = False
        self.session = Session(loop, timers, marked, self.options, self.clock, self._experience, self.faults)
        self.session.meter.on_warm.append(self.join_trackers)
        interval_s = self.options.interval_s
        has_budget = bool(self.options.budget)
        self._monitor = Monitor(self.session, self.clock, interval_s, has_budget, self._tick, self.on_wake, self.faults)
        return self.session

    def start(self, provisional: bool) -> None:
        """Begin to measure with the session that has been prepared."""
        session = self.session
        assert session is not None
        assert self._monitor is not None
        self.publisher.trackers.patient = False  # in case the pause is just ending in another thread
        with self._changing_state():
            self.publisher.trackers.patient = True
            if self.state is State.PAUSED:
                self._carry_on(session)
            if self.state is not State.RUNNING:
                self._move_to(State.PROVISIONAL)
            # A child must die by SIGTERM at once, as it would without us.
            self._exits.open(hears_sigterm=not session.loop.is_child)
            if not provisional:
                self.keep()
            session.start()
            self._monitor.start()
        if self.publisher.restart_ns:  # the first start and the last end are part of no call
            self.publisher.restart_ns += self.clock.now_ns() - session.made_ns

    def _carry_on(self, session: Session) -> None:
        """The paused run goes on, unless this call logs to other runs of the trackers."""
        trackers = self._choose_trackers(session)
        if not self.publisher.trackers.carry_on(trackers):
            self.complete_pause()
            return
        self._end_pause()
        self._move_to(State.RUNNING)
        self.publisher.run.meta.status = "running"
        self._connect(session, trackers)

    def keep(self) -> None:
        """Open the run folder and the trackers, unless they are open."""
        with self._changing_state() as may_change, self.faults.guard("start the profiler"):
            if may_change and self.state is State.PROVISIONAL and self.session is not None:
                self._open(self.session)
                self._move_to(State.RUNNING)

    def _open(self, session: Session) -> None:
        self.rank = session.rank
        if (mailbox := Mailbox.inherited()) is not None:
            with ignoring(OSError):
                mailbox.put(os.getpid(), "run")
        if session.world_size > 1:
            self._courier.ranks = Ranks(session.rank, session.world_size, self.faults)
        ranks = self._courier.ranks
        if ranks is not None and session.rank:
            ranks.send(session.report())
        else:
            if ranks is not None:
                session.job.add_transport(ranks)
            trackers = self._choose_trackers(session)
            if self.trial is not None:
                self._take_folder_of(self.trial)
                self.trial.on_end[self.options.run_dir] = self._end_with_trial
            self.publisher.open()
            self._experience.returns.restore(self.publisher.run.history.totals()[0].last_returns)
            self._connect(session, trackers, is_new=True)
        exits.end_runs_at_exit()

    def _connect(self, session: Session, trackers: Sequence[Tracker], is_new: bool = False) -> None:
        publisher = self.publisher
        publisher.describe(session.describe, is_first=True)
        session.timeline.continue_run(publisher.run.timeline, publisher.elapsed_ns())
        if is_new:
            publisher.folder.save()
        with self.faults.guard("join the trackers", ours=False):
            publisher.connect(trackers)
        self._courier.check_budget_at_start()

    def _choose_trackers(self, session: Session, choices: tuple[Any, ...] | None = None) -> Sequence[Tracker]:
        with self.faults.guard("join the trackers", ours=False):
            return choose(choices or self.options.trackers, session.loop.all_writers())
        return []

    def join_trackers(self) -> None:
        """Those that the script has opened since the start, as a later callback may."""
        if self.session is not None and self._is_publishing() and "auto" in self.options.trackers:
            trackers = self._choose_trackers(self.session, ("auto",))
            with self.faults.guard("join the trackers", ours=False):
                self.publisher.trackers.carry_on(trackers)  # a framework may open a new writer for each call
                self.publisher.connect(trackers)

    # Running

    def _is_publishing(self) -> bool:
        return self.state in STORING and self.rank == 0

    def should_stop(self) -> bool:
        """Whether a budget or an alert asks training to end. Ranks must all ask equally often."""
        if not self._courier.is_stop_wanted():
            return False
        with self._changing_state():
            if self.state is State.RUNNING:
                self._move_to(State.STOPPING)
        return self.state is State.STOPPING

    def flush(self) -> None:
        """Close the open window, and publish it."""
        session = self.session
        if self.state in MEASURING and session is not None and self._monitor is not None:
            if session.is_between_env_calls():
                session.envs.fetch()
            self._monitor.flush(_MONITOR_WAIT_S)

    def _tick(self, is_asked_for: bool) -> None:
        session = self.session
        if session is None:
            return
        if self.state in STORING:
            self._courier.deliver(session, is_urgent=is_asked_for)
        if self._is_publishing():
            self._courier.look_after_run(session)
        exits.check_sigterm()
        if not session.has_guest and session.has_left_loop():
            self.end(exits.unhandled_status())

    def catch_up(self) -> None:
        """A framework has left a run that goes on, and may be about to close its trackers."""
        if self.session is not None and self._is_publishing() and self.publisher.is_behind(self.clock.now()):
            self.session.meter.close_window()
            self.flush()
            self.publisher.catch_up(with_all=True)

    # Ending

    @own_work
    def end(self, status: str, drop: bool = False) -> None:
        """Undo every patch, and complete or pause the run. Safe to call again, and from any thread.

        Args:
            drop: If the run is still provisional, store nothing.
        """
        with self._changing_state() as may_change:
            session = self.session
            if not may_change or session is None or self.state is State.ENDING:
                return
            began_ns = self.clock.now_ns()
            try:
                if self.state in MEASURING:
                    self._end_session(session, status, drop or session.loop.is_member)
                else:  # it was prepared, but never started
                    session.stop(closes_window=False, asks_workers=False)
            finally:
                self.session = None
                self._monitor = None
                self._courier.ranks = None
                while self.after_session:
                    self.after_session.pop()()
                if self.state is not State.PAUSED:
                    self._exits.close()
                    fork_warning.remove_filter()
                self.publisher.restart_ns += self.clock.now_ns() - began_ns

    def _end_session(self, session: Session, status: str, drop: bool) -> None:
        deadline = deadline_for(status)
        if self.state is State.STOPPING and status == "finished":
            status = "stopped"
        if session.meter.warming_up and session.is_between_env_calls():
            self.join_trackers()
        is_open = self.state in STORING
        is_stored = is_open or (not drop and session.has_started)
        self._move_to(State.ENDING)
        outcome = State.COMPLETE if is_stored or self.rank is not None else State.NEW
        try:
            assert self._monitor is not None
            self._monitor.stop(_MONITOR_WAIT_S)
            with self.faults.guard("close the last window"):
                # After an interrupt the workers' pipes may be out of step.
                session.stop(closes_window=is_stored, asks_workers=status != "interrupted")
            with self.faults.guard("finish the run"):
                if is_stored and not is_open:
                    self._open(session)
                if is_stored:
                    outcome = self._store_the_end(session, status, deadline)
        finally:
            self._move_to(outcome)

    def _store_the_end(self, session: Session, status: str, deadline: float) -> State:
        ranks = self._courier.ranks
        if ranks is not None and session.rank:
            self._courier.deliver(session, is_urgent=True)
            ranks.finish()
            return State.COMPLETE
        if ranks is not None:
            session.job.finish()  # in case the run was opened only now
        may_pause = status == "finished" and ranks is None
        wait_s = pauses.wait_after(self.options.run_dir, self.publisher) if may_pause else None
        try:
            self._courier.deliver(session, is_urgent=True, hold=wait_s is not None)
        finally:
            if wait_s is None:
                self.publisher.complete(status, deadline)
            pauses.note_end(self.options.run_dir)
        if wait_s is None:
            return State.COMPLETE
        self.publisher.run.meta.status = "finished"
        self._experience.age_s = self.publisher.elapsed_ns() / 1e9
        self._experience.is_warm = not session.meter.warming_up
        self._pause = pauses.Pause(self, wait_s)
        return State.PAUSED

    def complete_pause(self) -> None:
        """If the run is paused, complete it, or wait for the thread that is doing so."""
        with self._changing_state():
            if self.state is not State.PAUSED:
                return
            self._move_to(State.COMPLETE)
            try:
                with self.faults.guard("finish the run"):
                    self.publisher.folder.drop_if_removed()
                    self.publisher.complete("finished", deadline_for("finished"))
            finally:
                self._end_pause()
                self._exits.close()

    def _end_pause(self) -> None:
        if self._pause is not None:
            self._pause.end()
            self._pause = None

    def _end_for_exit(self, status: str) -> None:
        self.end(status)
        self.complete_pause()

    def _flush_for_exit(self) -> None:
        self.flush()
        self.complete_pause()

    def _forget_in_child(self) -> None:
        """A forked child has no part in the run, and none of its threads."""
        self._lock = threading.RLock()
        self.state = State.COMPLETE
        self._end_pause()
        if self.session is not None:
            self.session.abandon()
        self.session = None
        self._monitor = None
        self._courier.ranks = None

    # Reading

    @property
    def run_dir(self) -> Path:
        """Whoever asks is about to read it, so a paused run is completed."""
        pauses.complete(self.options.run_dir)
        return self.publisher.run.run_dir

    def summary(self) -> dict[str, Any]:
        self.flush()
        if self.rank == 0:
            return self.publisher.summary()
        if not self.run_dir.exists():
            reason = "only rank 0 has the summary" if self.rank else "there is no summary before the run starts"
            raise RuntimeError(reason)
        return load_run(self.run_dir).summary()

    def as_html(self) -> str | None:
        """The report so far, for a notebook; `None` before the start, and on other ranks than 0."""
        self.flush()
        return self.publisher.as_html() if self.rank == 0 else None

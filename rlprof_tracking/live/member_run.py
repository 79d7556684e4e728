"""What a child process measures for the run of its job. It stores nothing, prints nothing and waits for nobody.

It begins with the child's first RL work. Its monitor sees when the owner wants reports, and posts them to the mailbox.
Its `LiveRun` stays provisional, and is dropped at the end, because it has no folder of its own.
"""

from __future__ import annotations

import os
import threading
from dataclasses import replace
from typing import Any, NoReturn

from rlprof_tracking.job.mailbox import ChildBriefing, Mailbox
from rlprof_tracking.job.member import Member, RoleSoFar, encode_reports
from rlprof_tracking.live import exits
from rlprof_tracking.live.hooks import Hooks
from rlprof_tracking.live.loop import Loop
from rlprof_tracking.live.options import OptionArguments, check_options
from rlprof_tracking.live.session import Session
from rlprof_tracking.measure import libraries
from rlprof_tracking.measure.envs.evaluation import EvaluationGuess
from rlprof_tracking.measure.stacks import frames_of
from rlprof_tracking.measure.suspensions import LOOK_EVERY_S
from rlprof_tracking.measure.timing.stopwatch import Section
from rlprof_tracking.records.interruptions import ignoring

#: Its windows close when the owner asks, so its own interval hardly matters.
_INTERVAL_S = 600
#: When nobody has asked for so many of the owner's windows, and for at least this long, the run is taken to be over.
_UNASKED_WINDOWS = 5
_UNASKED_S = 60.0
_FETCH_WAIT_S = 0.2
_SHORTEST_GAP_S = 0.02
_GAP_PER_AGE = 0.02


def is_measured_otherwise(is_just_forked: bool = False) -> bool:
    """As a vector env's worker is, or a framework's actor. A fork is one if the worker's module has made it."""
    functions = libraries.known("worker_functions")
    frames = frames_of(threading.main_thread().ident or 0)
    if is_just_forked:
        modules = {function.rpartition(".")[0] for function in functions}
        return any(frame.f_globals.get("__name__") in modules for frame in frames)
    return any(f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}" in functions for frame in frames)


class MemberRun:
    def __init__(self, mailbox: Mailbox, briefing: ChildBriefing, guess: EvaluationGuess | None) -> None:
        options: OptionArguments = {
            "trackers": [],
            "hotspots": briefing.hotspots,
            "interval_s": _INTERVAL_S,
            "gpu_trace": False,
            "children": False,  # they report to the owner themselves
            "verbose": 0,
        }
        self.hooks = Hooks(check_options(options, with_labs_defaults=False))
        self.hooks.run.faults.is_quiet = True
        self._mailbox = mailbox
        self._guess = guess
        self._patience_s = max(_UNASKED_WINDOWS * briefing.interval_s, _UNASKED_S)
        self._role = RoleSoFar()
        self._has_begun = False
        self._round = b""  # the last that it has answered
        self._age_s = 0.0
        self._unasked_s = 0.0
        self._is_over = False
        self._lock = threading.RLock()

    def start(self) -> None:
        """On the thread that does the first RL work."""
        with self._lock:
            if self._is_over or self.hooks.is_running:
                return
            if is_measured_otherwise():
                self._is_over = True
                return
            hooks = self.hooks
            hooks.run.on_wake = self._answer_if_asked
            hooks.run.on_new_thread = self.begin
            with hooks.start(Loop(is_hand_written=True, is_member=True), provisional=True):
                session = self._session
                session.begins_within_loop(self._guess)
                session.meter.warming_up = False
                session.stopwatch.tasks.append(self._begin_with_first_work)
                hooks.on_end(self._leave)
                session.timers_patches.variable(vars(os), "_exit", self._exit)
            exits.end_runs_at_exit()

    @property
    def _session(self) -> Session:
        assert self.hooks.run.session is not None
        return self.hooks.run.session

    def hooks_for_env(self) -> Hooks | None:
        self.start()
        return self.hooks if self.hooks.is_running else None

    def _begin_with_first_work(self, entering: Section) -> bool:
        """Many a child resets an env only to see its shapes."""
        if entering.phase != "env_reset":
            self.begin()
        return not self._has_begun

    def begin(self) -> None:
        """Tell the owner that this process is a member."""
        with self._lock:
            if not self._has_begun and self.hooks.is_running:
                if self._session.envs.has_any:
                    self._session.forget_past()
                with ignoring(OSError):
                    self._round = self._mailbox.round()
                    self._mailbox.put(os.getpid(), "member")
                self._has_begun = True

    def _answer_if_asked(self) -> float:
        """Returns the time until the next look. A child that lives only briefly must not keep its parent waiting."""
        # The clock would also count time in which the whole job was stopped.
        gap_s = min(max(self._age_s * _GAP_PER_AGE, _SHORTEST_GAP_S), LOOK_EVERY_S)
        self._age_s += gap_s
        if self._has_begun:
            self._unasked_s += gap_s
            with ignoring(OSError):  # the owner is between two trainings, or gone
                self._answer()
        if self._unasked_s > self._patience_s:
            self.hand_over()
        return gap_s

    def _answer(self) -> None:
        mailbox = self._mailbox
        latest = mailbox.round()
        is_called = mailbox.has(os.getpid(), "called")
        if latest == self._round and not is_called:
            return
        self._round = latest
        self._unasked_s = 0.0
        mailbox.put(os.getpid(), "member")  # each training has a folder of its own
        with mailbox.reporting():
            self._session.envs.ask_for_fetch(_FETCH_WAIT_S)
            self._post(is_last=False)
            if is_called:
                mailbox.remove(os.getpid(), "called")

    def _post(self, is_last: bool) -> None:
        session = self._session
        session.meter.close_window(is_last=is_last)
        own = session.report()
        reports = [(Member(self._role.after(own.windows), ""), own)]
        if session.threads is not None:
            session.threads.close_windows()
            reports += [(member, report) for member, report in session.threads.fetch(is_last).items() if report]
        facts: dict[str, Any] = {"env": own.env, "may_evaluate": not session.envs.records.has_trained}
        self._mailbox.post(encode_reports((member, replace(report, **facts)) for member, report in reports))

    def _leave(self) -> None:
        if self._has_begun:
            with ignoring(OSError), self._mailbox.reporting():
                if not self._is_over:
                    self._post(is_last=True)
                self._mailbox.remove(os.getpid(), "member")
        self._is_over = True

    def _exit(self, status: int) -> NoReturn:
        """Stands in for `os._exit`, by which the children of multiprocessing end without any exit handler."""
        try:
            self.end(None)
        finally:
            _real_exit(status)

    def hand_over(self) -> None:
        self._is_over = True
        self.hooks.run.end("finished", drop=True)

    def end(self, error: BaseException | None) -> None:
        self.hooks.run.end("finished", drop=True)


_real_exit = os._exit

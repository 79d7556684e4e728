"""The owner's end of the transport of child processes. `live.member_run` is the other end of the `mailbox`."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import time
from pathlib import Path

import psutil

from rlprof_tracking.job import mailbox
from rlprof_tracking.job.before_kill import LastCall
from rlprof_tracking.job.mailbox import ChildBriefing, Mailbox
from rlprof_tracking.job.member import Briefing, Member, News, Report, Transport, decode_reports
from rlprof_tracking.measure.patch.patching import PatchSet

_POLL_S = 0.02
_LAST_WAIT_S = 2.0
#: A member that has let so many rounds pass is no longer waited for.
_SILENT_ROUNDS = 2
_MAX_REPORT_BYTES = 4_000_000
#: Reading may take this long at a time. Reports that are left wait for the next time.
_READING_S = 0.1
_MAX_WAITING_REPORTS = 20
_MANY = 1000

_LOST = "a child process was killed; its open window is lost"
_SILENT = "a child process does not answer; it may hang, and its open window is left out"
_FLOOD = "a child process sent too much, or something unreadable; that was dropped"

# A mailbox has one reader, also if several threads each have a run.
_reading = threading.Lock()


def _forget_in_child() -> None:
    global _reading
    _reading = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)


class Children(Transport):
    is_local = True

    def __init__(self, briefing: ChildBriefing) -> None:
        self.members: set[int] = set()  #: the ids of the processes that measure themselves
        self.runs: set[int] = set()  #: of those that are runs of their own
        self._seen: set[int] = set()  # the first of those that have been members
        self._briefing = briefing
        self._mailbox: Mailbox | None = None
        self._unanswered: dict[int, int] = {}  # by process, how many rounds
        self._news: dict[Member, Report] = {}
        self._living: set[Member] = set()
        self._patches = PatchSet(liftable=False)
        self._lock = threading.RLock()

    @property
    def has_had_any(self) -> bool:
        return not self._seen <= self.runs

    @property
    def are_all_runs(self) -> bool:
        return bool(self.runs) and not self.has_had_any

    def open(self, briefing: Briefing) -> None:
        self._note = functools.partial(briefing.note, quietly=True)  # scripts kill their children every day
        if _reading.acquire(blocking=False):
            with contextlib.ExitStack() as on_error:
                on_error.callback(_reading.release)
                self._mailbox = mailbox.hold(self._briefing)
                on_error.pop_all()
            LastCall(self._mailbox, self._patches)

    def close(self) -> None:
        self._patches.undo()
        with self._lock:
            if self._mailbox is not None:
                mailbox.release(self._mailbox)
                self._mailbox = None
                _reading.release()

    def look(self) -> None:
        """For new members, sooner than the next `fetch` would."""
        self._read()

    def call_for_reports(self, timeout_s: float) -> None:
        """Begin a round, and wait for the members that have answered the last ones."""
        deadline = time.monotonic() + timeout_s
        with self._lock:
            self._read()
            if self._mailbox is None or not self.members:
                return
            self._unanswered = {pid: self._unanswered.get(pid, 0) + 1 for pid in self.members}
            self._mailbox.begin_round()
        while self._awaits_any() and time.monotonic() < deadline:
            time.sleep(_POLL_S)
            self._read()

    def _awaits_any(self) -> bool:
        with self._lock:
            for pid, rounds in list(self._unanswered.items()):
                if not _is_alive(pid):
                    self._read()  # it may have ended in good order just now
                    self._lose(pid)
                elif rounds > _SILENT_ROUNDS + 1:
                    self._note(_SILENT)
            return any(rounds <= _SILENT_ROUNDS for rounds in self._unanswered.values())

    def _lose(self, pid: int) -> None:
        if pid in self.members and self._mailbox is not None:
            self._mailbox.remove(pid, "member")
            self.members.discard(pid)
            self._note(_LOST)
        self._unanswered.pop(pid, None)

    def fetch(self, is_last: bool) -> News:
        if is_last:
            self.call_for_reports(_LAST_WAIT_S)
            if self._unanswered:
                self._note(_SILENT)
        with self._lock:
            self._read(float("inf") if is_last else _READING_S)
            news = self._news
            self._news = {}
            self._living = {member for member in (*self._living, *news) if _pid_of(member) in self.members}
            return {**dict.fromkeys(self._living), **news}

    def _read(self, time_s: float = _READING_S) -> None:
        deadline = time.monotonic() + time_s
        with self._lock:
            if self._mailbox is None:
                return
            members = set()
            reports: dict[int, list[Path]] = {}
            for pid, kind, path in self._mailbox.listing():
                if kind == "member":
                    members.add(pid)
                elif kind == "run":
                    self.runs.add(pid)
                elif kind == "report":
                    reports.setdefault(pid, []).append(path)
            self.members = members
            if len(self._seen) < _MANY:
                self._seen.update(members, reports)
            self._unanswered = {pid: rounds for pid, rounds in self._unanswered.items() if pid in members}
            for pid, paths in reports.items():
                if time.monotonic() < deadline:
                    self._unanswered.pop(pid, None)
                    for index, path in enumerate(paths):
                        self._take(pid, path, is_too_many=index >= _MAX_WAITING_REPORTS)

    def _take(self, pid: int, path: Path, is_too_many: bool) -> None:
        try:
            if is_too_many or path.stat().st_size > _MAX_REPORT_BYTES:
                raise ValueError("too much")
            reports = decode_reports(path.read_bytes())
        except ValueError:
            self._note(_FLOOD)
            reports = []
        path.unlink()
        for (role, thread), report in reports:
            member = Member(role, f"{pid}.{thread}" if thread else str(pid))
            self._news[member] = self._news[member].followed_by(report) if member in self._news else report


def _pid_of(member: Member) -> int:
    return int(member.name.partition(".")[0])


def _is_alive(pid: int) -> bool:
    if os.name != "posix":
        return psutil.pid_exists(pid)
    try:
        return bool(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return False

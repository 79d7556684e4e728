"""The folder through which child processes reach the owner of their job. Only its user can read or write it.

    briefing         what a child needs to know before it measures
    round            the owner changes it when it wants reports
    PID.member       there while that child measures itself
    PID.called       that child is about to be terminated, and removes this once it has reported
    PID.reporting    there while that child makes a report
    PID.run          that child is a whole training, and so a run of its own
    PID-N.report     the owner removes it once it has read it
    name-N           the N-th run under the name that the user has given

Files need no port and no thread, and they survive a child that is killed. A variable of the environment names the
folder, so that it reaches children however they are started.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import pickle
import secrets
import shutil
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from rlprof_tracking.records.interruptions import ignoring

JOB_VARIABLE = "RLPROF_JOB"  #: `rlprof_tracking.pth` reads it too


class ChildBriefing(NamedTuple):
    interval_s: float
    hotspots: bool
    options: dict[str, Any]  #: for a child that is a run of its own
    is_launch: bool  #: they were given to `rlprof run`, and so prevail over the child's own


class Mailbox:
    """Both ends use it. Its methods raise `OSError` while the folder is not there, as between two trainings."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._numbers = itertools.count()

    @classmethod
    def inherited(cls) -> Mailbox | None:
        """That of the job in which this process was started."""
        folder = _shared.outer if _shared.holders else os.environ.get(JOB_VARIABLE)
        return cls(Path(folder)) if folder else None

    def _path(self, name: str) -> Path:
        """Once the owner has removed the folder, another user could make one of the same name."""
        if hasattr(os, "getuid") and self.folder.lstat().st_uid != os.getuid():
            raise PermissionError(f"{self.folder} is another user's")
        return self.folder / name

    def _write(self, name: str, data: bytes) -> None:
        draft = self._path(f"{name}.draft")
        draft.write_bytes(data)
        draft.replace(self.folder / name)

    def briefing(self) -> ChildBriefing:
        return ChildBriefing(*pickle.loads(self._path("briefing").read_bytes()))

    def round(self) -> bytes:
        return self._path("round").read_bytes()

    def begin_round(self) -> None:
        self._write("round", secrets.token_hex(8).encode())

    def put(self, pid: int, kind: str) -> None:
        """One of the empty files: "member", "called", "reporting" or "run"."""
        self._path(f"{pid}.{kind}").touch()

    def has(self, pid: int, kind: str) -> bool:
        return self._path(f"{pid}.{kind}").exists()

    def remove(self, pid: int, kind: str) -> None:
        self._path(f"{pid}.{kind}").unlink(missing_ok=True)

    @contextlib.contextmanager
    def reporting(self) -> Iterator[None]:
        """Shows a parent who waits for the report that this child is slow, and not stuck."""
        self.put(os.getpid(), "reporting")
        try:
            yield
        finally:
            self.remove(os.getpid(), "reporting")

    def post(self, data: bytes) -> None:
        self._write(f"{os.getpid()}-{next(self._numbers):09d}.report", data)

    def listing(self) -> Iterator[tuple[int, str, Path]]:
        """The files of children, each with its process id and its kind. A child's reports are in their order."""
        for name in sorted(os.listdir(self.folder)):
            stem, _, kind = name.partition(".")
            if (pid := stem.partition("-")[0]).isdecimal():
                yield int(pid), kind, self.folder / name

    def has_runs(self) -> bool:
        return any(self.folder.glob("*.run"))

    def take_run_number(self) -> int:
        """From 1, and no two processes get the same."""
        for number in itertools.count(1):
            with contextlib.suppress(FileExistsError):
                self._path(f"name-{number}").touch(exist_ok=False)
                break
        return number


class _SharedMailbox:
    """The one that this process offers to its children, for as long as anything holds it."""

    def __init__(self) -> None:
        self.holders = 0
        self.outer: str | None = None  #: what the variable said before
        self._mailbox: Mailbox | None = None
        self._lock = threading.Lock()

    def hold(self, briefing: ChildBriefing) -> Mailbox:
        with self._lock:
            if self._mailbox is None or not self.holders:
                self._mailbox = self._make_folder()
                self._mailbox._write("briefing", pickle.dumps(tuple(briefing)))
                self._mailbox.begin_round()
                self.outer = os.environ.get(JOB_VARIABLE)
                os.environ[JOB_VARIABLE] = str(self._mailbox.folder)
            self.holders += 1
            return self._mailbox

    def _make_folder(self) -> Mailbox:
        """Under its old name if that can be had, since the children of an earlier training may still be there."""
        if self._mailbox is not None:
            with ignoring(OSError):
                self._mailbox.folder.mkdir(mode=0o700)
                return self._mailbox
        return Mailbox(Path(tempfile.mkdtemp(prefix="rlprof-job-")))

    def release(self, mailbox: Mailbox) -> None:
        with self._lock:
            if mailbox is not self._mailbox:  # a forked child has a copy of its parent's holders
                return
            self.holders -= 1
            if self.holders:
                return
            if self.outer is None:
                os.environ.pop(JOB_VARIABLE, None)
            else:
                os.environ[JOB_VARIABLE] = self.outer
            shutil.rmtree(mailbox.folder, ignore_errors=True)


def hold(briefing: ChildBriefing) -> Mailbox:
    """The first holder's briefing stands."""
    return _shared.hold(briefing)


def release(mailbox: Mailbox) -> None:
    _shared.release(mailbox)


def _forget_in_child() -> None:
    global _shared
    _shared = _SharedMailbox()


# The environment belongs to the whole process.
_shared = _SharedMailbox()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)

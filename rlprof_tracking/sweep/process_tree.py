"""Runs a command so that none of its processes outlives it.

Everywhere, the command's descendants are listed now and then, and killed at its end. Linux closes the two gaps that
this leaves: a daemon that detaches between two listings is handed to us, and the command is told if we are killed.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from subprocess import DEVNULL
from typing import IO

import psutil

#: How long a command gets to end after SIGTERM. The profiler needs most of it if a tracker is slow.
GRACE_S = 15.0
_POLL_S = 0.1
#: Listing processes takes CPU time from the run that is being measured, so it is rare.
_LISTING_S = 2.0
# From linux/prctl.h.
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


def run_tree(command: Sequence[str], stdout: Path, stderr: Path, timeout_s: float | None) -> int | None:
    """The exit status, which is negative for a signal, or None after a time-out.

    Raises `KeyboardInterrupt`, once the tree has ended, if this process was told to end meanwhile.
    """
    with _noting_signals() as signals, _adopting_orphans(), stdout.open("wb") as out, stderr.open("wb") as err:
        tree = _Tree(command, out, err)
        try:
            status = tree.wait(timeout_s or math.inf, gives_up=lambda: bool(signals))
            if status is None:
                tree.terminate()
                tree.wait(GRACE_S, gives_up=lambda: len(signals) > 1)
        finally:
            tree.kill()
    if signals:
        raise KeyboardInterrupt
    return status


class _Tree:
    """A running command and its descendants."""

    def __init__(self, command: Sequence[str], out: IO[bytes], err: IO[bytes]) -> None:
        self._others = set(psutil.Process().children(recursive=True))  # ours, and not the command's
        self._descendants: set[psutil.Process] = set()
        # In a session of its own, the tree can be ended as a group, and Ctrl-C reaches only us.
        self._root = psutil.Popen(
            command,
            stdin=DEVNULL,
            stdout=out,
            stderr=err,
            start_new_session=True,
            preexec_fn=_prctl(_PR_SET_PDEATHSIG, signal.SIGTERM),
        )

    def wait(self, limit_s: float, gives_up: Callable[[], bool]) -> int | None:
        """The exit status, if the command ends within the limit."""
        deadline = time.monotonic() + limit_s
        next_listing = time.monotonic() + _LISTING_S
        while not gives_up() and time.monotonic() < deadline:
            if time.monotonic() >= next_listing:
                self._list_descendants()
                next_listing = time.monotonic() + _LISTING_S
            with contextlib.suppress(psutil.TimeoutExpired):
                return self._root.wait(_POLL_S)
        return None

    def terminate(self) -> None:
        """The command alone, so that it can store its run while its workers still answer."""
        self._list_descendants()
        self._root.terminate()

    def kill(self) -> None:
        """Waits until all have gone, since the next run needs their memory, on the GPU too."""
        self._list_descendants()
        if sys.platform != "win32":
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._root.pid, signal.SIGKILL)
        for process in (self._root, *self._descendants):
            with contextlib.suppress(psutil.Error):
                process.kill()  # psutil refuses if the id has passed to another process
        self._root.wait()
        deadline = time.monotonic() + GRACE_S
        while any(map(_is_alive, self._descendants)) and time.monotonic() < deadline:
            time.sleep(_POLL_S)
        self._forget_the_dead()

    def _list_descendants(self) -> None:
        for child in set(psutil.Process().children()) - self._others:
            if child.pid != self._root.pid:  # an orphan that was handed to us
                self._descendants.add(child)
            with contextlib.suppress(psutil.Error):
                self._descendants.update(child.children(recursive=True))
        self._forget_the_dead()

    def _forget_the_dead(self) -> None:
        dead = {process for process in self._descendants if not _is_alive(process)}
        psutil.wait_procs(dead, timeout=0)  # an orphan that was handed to us is a zombie until we wait for it
        self._descendants -= dead


def _prctl(option: int, value: int) -> Callable[[], object] | None:
    """A call that sets this option of the calling process; `None` off Linux."""
    if sys.platform != "linux":
        return None
    return functools.partial(ctypes.CDLL(None).prctl, option, ctypes.c_ulong(value))


@contextlib.contextmanager
def _adopting_orphans() -> Iterator[None]:
    if adopt := _prctl(_PR_SET_CHILD_SUBREAPER, 1):
        adopt()
    try:
        yield
    finally:
        if stop_adopting := _prctl(_PR_SET_CHILD_SUBREAPER, 0):
            stop_adopting()


def _is_alive(process: psutil.Process) -> bool:
    """In a container with no init an orphan stays a zombie, for which psutil alone would wait in vain."""
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


@contextlib.contextmanager
def _noting_signals() -> Iterator[list[int]]:
    """Requests to end are noted, not raised, so that none can fall between starting a process and ending it."""
    signals: list[int] = []
    previous = {}
    if threading.current_thread() is threading.main_thread():
        for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT"):
            number = getattr(signal, name, None)
            if number is not None and signal.getsignal(number) not in (None, signal.SIG_IGN):  # ignored under nohup
                previous[number] = signal.signal(number, lambda number, frame: signals.append(number))
    try:
        yield signals
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)

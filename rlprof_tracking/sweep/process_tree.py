"""Runs a command so that none of its processes outlives it."""

from __future__ import annotations

import contextlib
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from subprocess import DEVNULL

import psutil

#: How long a command gets to end after SIGTERM. The profiler needs most of it if a tracker is slow.
GRACE_S = 15.0
_POLL_S = 0.1
#: Listing processes takes CPU time from the run that is being measured, so it is rare.
_LISTING_S = 2.0


def run_tree(command: Sequence[str], stdout: Path, stderr: Path, timeout_s: float | None) -> int | None:
    """The exit status, which is negative for a signal, or None after a time-out.

    Raises `KeyboardInterrupt`, once the tree has ended, if this process was told to end meanwhile.
    """
    with _noting_signals() as signals, stdout.open("wb") as out, stderr.open("wb") as err:
        # In a session of its own, the tree can be ended as a group, and Ctrl-C reaches only us.
        child = psutil.Popen(command, stdin=DEVNULL, stdout=out, stderr=err, start_new_session=True)
        # Those that leave the group, or outlive their parent, can be found later only if they were seen before.
        seen: set[psutil.Process] = set()
        try:
            status = _wait(child, seen, timeout_s or math.inf, lambda: bool(signals))
            if status is None:
                _note_descendants(child, seen)
                child.terminate()  # it alone, so that it can store its run while its workers still answer
                _wait(child, seen, GRACE_S, lambda: len(signals) > 1)
        finally:
            _kill(child, seen)
    if signals:
        raise KeyboardInterrupt
    return status


def _note_descendants(child: psutil.Popen, seen: set[psutil.Process]) -> None:
    seen -= {process for process in seen if not _is_alive(process)}
    with contextlib.suppress(psutil.Error):
        seen.update(child.children(recursive=True))


def _wait(child: psutil.Popen, seen: set[psutil.Process], limit_s: float, gives_up: Callable[[], bool]) -> int | None:
    """The exit status, if the command ends within the limit."""
    deadline = time.monotonic() + limit_s
    next_listing = time.monotonic() + _LISTING_S
    while not gives_up() and time.monotonic() < deadline:
        if time.monotonic() >= next_listing:
            _note_descendants(child, seen)
            next_listing = time.monotonic() + _LISTING_S
        with contextlib.suppress(psutil.TimeoutExpired):
            return child.wait(_POLL_S)
    return None


def _kill(child: psutil.Popen, seen: set[psutil.Process]) -> None:
    _note_descendants(child, seen)
    if sys.platform != "win32":
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(child.pid, signal.SIGKILL)
    for process in (child, *seen):
        with contextlib.suppress(psutil.Error):
            process.kill()  # psutil refuses if the id has passed to another process
    child.wait()
    # The next run needs their memory, on the GPU too.
    deadline = time.monotonic() + GRACE_S
    while any(map(_is_alive, seen)) and time.monotonic() < deadline:
        psutil.wait_procs(seen, _POLL_S)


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

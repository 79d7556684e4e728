"""Notices the ways in which a process leaves a run behind: SIGTERM, the interpreter's exit, and a fork."""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from rlprof_tracking.live.sigterm import Sigterm, die


def status_after(error: BaseException | None) -> str:
    """The status of a run that `error` ended."""
    if error is None or (type(error) is SystemExit and not error.code):
        return "finished"
    return "failed" if isinstance(error, Exception) else "interrupted"


def unhandled_status() -> str:
    """For a run that was left open: `failed` if the interpreter has reported an error."""
    return "failed" if isinstance(getattr(sys, "last_value", None), Exception) else "interrupted"


@dataclass(eq=False)
class ExitWatch:
    end: Callable[[str], None]  #: completes the run with a status, and closes this watch
    flush: Callable[[], None]  #: stores what has been measured, for when the script's handler decides what follows
    forget: Callable[[], None]  #: called in a forked child, which has no part in the run
    hears_sigterm: bool = True  #: if not, SIGTERM reaches it only when another watch hears it

    def open(self, hears_sigterm: bool = True) -> None:
        self.hears_sigterm = hears_sigterm
        with _lock:
            if self not in _watches:
                _watches.append(self)
            _sigterm.want(any(watch.hears_sigterm for watch in _watches))

    def close(self) -> None:
        with _lock:
            if self in _watches:
                _watches.remove(self)
            _sigterm.want(any(watch.hears_sigterm for watch in _watches))


def end_open_runs(status: str | None = None) -> None:
    for watch in _watches[::-1]:
        watch.end(status or unhandled_status())


def end_runs_at_exit() -> None:
    """Call this after the trackers are open: exit handlers run last first, and ours must come before theirs."""
    atexit.unregister(end_open_runs)
    atexit.register(end_open_runs)
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing and multiprocessing.parent_process() and os.getpid() not in _finalized:
        from multiprocessing.util import Finalize  # its processes run these in place of exit handlers

        Finalize(None, end_open_runs, exitpriority=100)
        _finalized.add(os.getpid())


@contextlib.contextmanager
def sigterm_held() -> Iterator[None]:
    """While a run is being started or ended, a fatal SIGTERM waits."""
    with _lock:
        _holds.append(None)
    try:
        yield
    finally:
        with _lock:
            _holds.pop()
        if _dying.is_set() and _end_for_sigterm():
            die()


def check_sigterm() -> None:
    _sigterm.check()


def _end_for_sigterm() -> bool:
    """Returns whether the process may end now. If not, it will when the hold is over."""
    if _holds:
        _dying.set()
        return False
    _dying.clear()
    end_open_runs("interrupted")
    return True


def _flush_open_runs() -> None:
    for watch in _watches[::-1] if not _holds else ():
        watch.flush()


def _forget_in_child() -> None:
    global _lock
    _lock = threading.RLock()
    _holds.clear()
    for watch in _watches[::-1]:
        watch.forget()
        watch.close()


# Signals and exits belong to the whole process.
_watches: list[ExitWatch] = []
_holds: list[None] = []
_finalized: set[int] = set()
_dying = threading.Event()
_lock = threading.RLock()
_sigterm = Sigterm(_end_for_sigterm, _flush_open_runs)

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)

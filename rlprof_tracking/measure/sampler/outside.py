"""Looks from a second thread at threads that can get no signal: side threads, and any thread on Windows and macOS.

A thread that simply asks for the GIL gets it where the other lets go of it, and so never sees plain Python. This one
wakes a little early and shortens the interpreter's switch interval. At the moment that it has chosen, it then gets the
GIL at once, wherever the other thread is. The interval is put back after each look.
"""

from __future__ import annotations

import os
import random
import sys
import threading
import time
from typing import Protocol

#: Python's usual switch interval and a little more: waking may take that long.
_LEAD_S = 0.006
_SHORT_INTERVAL_S = 0.00005


class Watched(Protocol):
    def gap_s(self) -> float:
        """The time that it wants between two looks."""

    def look_from_outside(self, weight_ns: float) -> None: ...


class OutsideWatcher:
    """One thread looks at all the others, and lives as long as there are any."""

    def __init__(self) -> None:
        self._watched: list[Watched] = []
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._stopped = threading.Event()

    @property
    def native_id(self) -> int | None:
        return None if self._thread is None else self._thread.native_id

    def add(self, watched: Watched) -> None:
        with self._lock:
            self._watched = [*self._watched, watched]
            if self._thread is None:
                self._stopped = threading.Event()
                self._thread = threading.Thread(None, self._run, "rlprof-sampler", [self._stopped], daemon=True)
                self._thread.start()

    def remove(self, watched: Watched) -> None:
        with self._lock:
            self._watched = [other for other in self._watched if other is not watched]
            thread = self._thread
            if self._watched or thread is None:
                return
            self._thread = None
            self._stopped.set()
        thread.join(1.0)

    def _run(self, stopped: threading.Event) -> None:
        chance = random.Random(0)
        looked_s = time.perf_counter()
        while watched := self._watched:
            # Threads that compete for the GIL lose time to the short interval, so the more there are, the rarer it is.
            gap_s = _LEAD_S + min(each.gap_s() for each in watched) * len(watched) ** 0.5
            look_s = time.perf_counter() + gap_s * chance.uniform(0.6, 1.4)
            if stopped.wait(look_s - _LEAD_S - time.perf_counter()):
                return
            if (left_s := look_s - time.perf_counter()) > 0:  # otherwise a long call has held the GIL until now
                _sleep_and_seize_gil(left_s)
            now_s = time.perf_counter()
            for each in chance.sample(watched, len(watched)):  # all but the first have run on a little
                each.look_from_outside((now_s - looked_s) * 1e9)
            looked_s = now_s


#: Has one while the interval is short, for a child that is forked just then.
_usual_intervals_s: list[float] = []


def _sleep_and_seize_gil(seconds: float) -> None:
    """The usual interval must be back within microseconds, which is too soon for a context manager.

    Otherwise the other thread asks for the GIL with the short one, and has run on before it is looked at.
    """
    usual_s = sys.getswitchinterval() + 1e-7  # Python rounds it down to whole microseconds
    _usual_intervals_s.append(usual_s)
    sys.setswitchinterval(_SHORT_INTERVAL_S)
    short_s = sys.getswitchinterval()
    time.sleep(seconds)
    if sys.getswitchinterval() == short_s:  # unless the program has set another meanwhile
        sys.setswitchinterval(usual_s)
    _usual_intervals_s.clear()


def _forget_in_child() -> None:
    global watcher
    watcher = OutsideWatcher()
    is_still_short = abs(sys.getswitchinterval() - _SHORT_INTERVAL_S) < 2e-6  # the program may have set another
    if _usual_intervals_s and is_still_short:
        sys.setswitchinterval(_usual_intervals_s[0])
    _usual_intervals_s.clear()


# The GIL belongs to the whole process.
watcher = OutsideWatcher()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)

"""The CPU time of all the processes below this one, whatever they are written in. Each second of it counts once.

When a process is reaped, its time moves to its parent's total for children. What we had read of it until then is
taken off that total, so the rest is the time of its last moments, or of children that came and went unseen.
"""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Container
from dataclasses import dataclass

import psutil

from rlprof_tracking.records.interruptions import ignoring, is_from_handler

#: Finding new children lists every process of the machine. It may take this share of the time.
_SEARCH_SHARE = 0.005
_LEAST_SEARCH_GAP_S = 0.5
_LONGEST_SEARCH_GAP_S = 5.0
#: In the command lines of processes that are no part of the training. Nor are their children.
_SERVICES = ("wandb-core", "multiprocessing.resource_tracker", "compile_worker", "rlprof_tracking.trackers")
_BUSY_S = 0.3
UNSEEN = "subprocesses"


@dataclass(eq=False)
class Descendant:
    process: psutil.Process
    parent: Descendant | None
    name: str = ""
    is_apart: bool = False  #: neither it nor anything below it belongs to this run
    is_counted_elsewhere: bool = False
    is_member: bool = False  #: it measures itself
    is_alive: bool = True
    own_s: float = 0.0
    reaped_s: float = 0.0
    unbooked_s: float = 0.0

    @property
    def belongs(self) -> bool:
        return not self.is_apart and (self.parent is None or self.parent.belongs)

    @property
    def counts(self) -> bool:
        return self.belongs and not self.is_counted_elsewhere

    def living_ancestor(self) -> Descendant | None:
        parent = self.parent
        return parent if parent is None or parent.is_alive else parent.living_ancestor()


@dataclass
class _Ended:
    """A process whose time may be about to turn up in an ancestor's total."""

    descendant: Descendant
    known_s: float
    readings_left: int = 2  #: it may have ended just after its parent was read


class Descendants:
    """An orphan stays with us. Any thread may call any method."""

    def __init__(self) -> None:
        self.has_other_ranks = False  #: some children may be ranks of this job, which measure themselves
        self.pid = os.getpid()
        self._root = Descendant(psutil.Process(), None, is_counted_elsewhere=True)
        self._living: dict[psutil.Process, Descendant] = {}  # parents first; psutil tells a reused id by its start
        self._ended: list[_Ended] = []
        self._unbooked: set[Descendant] = set()
        self._known_pids: set[int] = set()
        self._search_due_s = 0.0
        self._lock = threading.RLock()

    @property
    def are_busy(self) -> bool:
        """Whether they have done more than start, since the last `take`."""
        return sum(each.unbooked_s for each in list(self._unbooked) if each.counts) > _BUSY_S

    def living(self) -> list[Descendant]:
        return list(self._living.values())

    def look_if_due(self) -> None:
        if time.monotonic() >= self._search_due_s:
            self.look(search=True)

    def look(self, search: bool = False) -> None:
        with self._lock:
            if search or time.monotonic() >= self._search_due_s:
                is_first = not self._known_pids
                began_s = time.thread_time()
                self._search()
                cost_s = time.thread_time() - began_s
                gap_s = 0 if is_first else min(cost_s / _SEARCH_SHARE, _LONGEST_SEARCH_GAP_S)
                self._search_due_s = time.monotonic() + max(gap_s, _LEAST_SEARCH_GAP_S)
            reaped = {descendant: self._read(descendant) for descendant in (self._root, *self._living.values())}
            for parent, seconds in reaped.items():
                if seconds > 0:
                    self._book_reaped(parent, seconds)
            for ended in self._ended:
                ended.readings_left -= 1
            self._ended = [ended for ended in self._ended if ended.readings_left]

    def take(self) -> dict[Descendant, float]:
        """The CPU time in seconds since the last call, of those that count."""
        with self._lock:
            self.look()
            used_s = {descendant: descendant.unbooked_s for descendant in self._unbooked if descendant.counts}
            while self._unbooked:
                self._unbooked.pop().unbooked_s = 0.0
            return used_s

    def mark(self, pids: Container[int], flag: str) -> None:
        """Set one of the flags of `Descendant`, for good."""
        with self._lock:
            for descendant in (*self._living.values(), *self._unbooked):
                if descendant.process.pid in pids:
                    setattr(descendant, flag, True)

    def _search(self) -> None:
        """Only processes that are new on the machine are asked for their parents."""
        pids = set(psutil.pids())
        if self._known_pids:
            parents = {pid: _process_and_parent(pid) for pid in pids - self._known_pids}
        else:
            parents = {child.pid: _process_and_parent(child.pid) for child in self._root.process.children(True)}
        self._known_pids = pids
        ours = {descendant.process.pid: descendant for descendant in (self._root, *self._living.values())}
        while found := [item for pid, item in parents.items() if item and item[1] in ours and pid not in ours]:
            for process, parent_pid in found:
                self._living[process] = ours[process.pid] = Descendant(process, ours[parent_pid])

    def _read(self, descendant: Descendant) -> float:
        """Returns by how much its total for reaped children has grown."""
        process = descendant.process
        try:
            with process.oneshot():
                times = process.cpu_times()
                name = _name_of(process)
            if not process.is_running():
                raise psutil.NoSuchProcess(process.pid)
        except (psutil.Error, OSError) as error:
            if is_from_handler(error):
                raise
            descendant.is_alive = False
            self._living.pop(process, None)
            self._ended.append(_Ended(descendant, descendant.own_s + descendant.reaped_s))
            return 0.0
        if name != descendant.name and descendant is not self._root:
            descendant.name = name
            descendant.is_apart |= self._is_apart(process)
        self._book(descendant, times.user + times.system - descendant.own_s)
        descendant.own_s = times.user + times.system
        reaped_before_s = descendant.reaped_s
        descendant.reaped_s = times.children_user + times.children_system
        return descendant.reaped_s - reaped_before_s

    def _is_apart(self, process: psutil.Process) -> bool:
        with ignoring(psutil.Error, OSError):
            if self.has_other_ranks and process.environ().get("LOCAL_RANK", "0") != os.environ.get("LOCAL_RANK", "0"):
                return True
            command = " ".join(process.cmdline())
            return any(service in command for service in _SERVICES)
        return False

    def _book_reaped(self, parent: Descendant, seconds: float) -> None:
        ended = [item for item in self._ended if item.descendant.living_ancestor() is parent]
        for item in ended:
            known_s = min(item.known_s, seconds)
            item.known_s -= known_s
            seconds -= known_s
        # Those that we never saw are most likely like the last one that we did.
        like = ended[-1].descendant if ended else Descendant(parent.process, parent, UNSEEN, is_alive=False)
        self._book(like, seconds)

    def _book(self, descendant: Descendant, seconds: float) -> None:
        if seconds > 0:
            descendant.unbooked_s += seconds
            self._unbooked.add(descendant)


def _name_of(process: psutil.Process) -> str:
    with ignoring(psutil.AccessDenied, OSError):  # Windows may tell a process's times and not its name
        return str(process.name())
    return UNSEEN


def _process_and_parent(pid: int) -> tuple[psutil.Process, int] | None:
    with ignoring(psutil.Error, OSError):
        process = psutil.Process(pid)
        return process, process.ppid()
    return None

"""A member of a job, what it reports, and what a transport is."""

from __future__ import annotations

import json
import os
import socket
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import msgspec

from rlprof_tracking.measure import host
from rlprof_tracking.measure.returns import Episodes
from rlprof_tracking.records.roles import role_of
from rlprof_tracking.records.window import Window, add_windows

#: The role of members that all do the same as the owner. Each keeps windows of its own in the run.
RANK = "rank"
#: That of a member which has done no RL work so far.
NO_ROLE = ""


class Member(NamedTuple):
    role: str
    name: str  #: within its role


class RoleSoFar:
    """Follows what one member does. One that has once made an update stays a learner or a worker."""

    def __init__(self) -> None:
        self._done = Window()

    def after(self, windows: Iterable[Window]) -> str:
        new = [Window(updates=each.updates, phase_ns=each.phase_ns, phase_calls=each.phase_calls) for each in windows]
        if new:
            self._done = add_windows([self._done, *new])
        return role_of(self._done) or NO_ROLE


@dataclass(frozen=True)
class Hardware:
    """What one process runs on."""

    machine: str
    pid: int
    cores: float  #: its share of the machine, as far as it can tell by itself
    gpus: dict[str, dict[str, Any]]  #: facts, by a key that is the same in every process
    # From these the owner sees which cores its ranks share.
    allowed_cores: tuple[int, ...] = ()
    cgroup: str = ""
    quota: float | None = None  #: of that cgroup, in cores

    @classmethod
    def of_this_process(cls, cores: float, is_rank: bool) -> Hardware:
        if not is_rank:
            return cls(socket.gethostname(), os.getpid(), cores, {})
        quota = host.cgroup_quota()
        limit = quota if quota < float("inf") else None
        return cls(socket.gethostname(), os.getpid(), cores, {}, tuple(host.allowed_cores()), host.cgroup(), limit)

    def with_gpus(self, gpus: Sequence[dict[str, Any]]) -> Hardware:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        keys = [gpu.get("uuid") or f"{self.machine} {visible} {gpu['device']}" for gpu in gpus]
        return replace(self, gpus=dict(zip(keys, gpus, strict=True)))


@dataclass(frozen=True)
class Report:
    """What a member has measured since its last report."""

    windows: tuple[Window, ...]
    hardware: Hardware
    env: dict[str, Any]  #: see `RunMeta.env`
    notes: list[str]
    #: Their times count from the making of the report, since machines share no clock.
    episodes: tuple[Episodes, ...] = ()
    workers: tuple[int, ...] = ()  #: the ids of the processes to which its envs hand their steps
    is_thread: bool = False  #: its process is another member's
    #: All its steps were in functions that are named like an evaluation. Evolution strategies train in no other way.
    may_evaluate: bool = False
    unix_ns: int = 0  #: when it was made

    @property
    def wall_ns(self) -> int:
        return sum(window.wall_ns for window in self.windows)

    def followed_by(self, later: Report) -> Report:
        return replace(later, windows=self.windows + later.windows, episodes=self.episodes + later.episodes)


def encode_reports(reports: Iterable[tuple[Member, Report]]) -> bytes:
    encoded = []
    for member, report in reports:
        windows = [window.to_json() for window in report.windows]
        # The member's own count of steps means nothing outside it.
        episodes = [batch._replace(steps=0) for batch in report.episodes]
        encoded.append((member, {**vars(report), "windows": windows, "episodes": episodes}))
    return json.dumps(encoded, default=vars).encode()  # unlike msgspec, it takes any file's name


def decode_reports(data: bytes) -> list[tuple[Member, Report]]:
    """Raises `ValueError` for anything else."""
    return msgspec.convert(json.loads(data), list[tuple[Member, Report]])


News = Mapping[Member, Report | None]


class Briefing(NamedTuple):
    """What a transport is told of the run."""

    interval_s: float
    hotspots: bool
    note: Callable[..., object]  #: `Faults.note`


class Transport:
    """The owner's end of one way in which reports travel."""

    #: Whether its members are the owner's own threads or children. No framework knows of them, so their steps and
    #: updates add to the run's.
    is_local = False

    def open(self, briefing: Briefing) -> None:
        """Before the first `fetch`."""

    def call_for_reports(self, timeout_s: float) -> None:
        """The owner's window is due. Members that close theirs with it may be waited for this long."""

    def close_windows(self) -> None:
        """The owner's window is closing, due or not. Nothing may wait here."""

    def fetch(self, is_last: bool) -> News:
        """Each living member, with what it has reported since the last call. Only the last call may wait."""
        raise NotImplementedError

    def close(self) -> None:
        """After the last `fetch`."""

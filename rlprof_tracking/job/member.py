"""A member of a job, what it reports, and what a transport is."""

from __future__ import annotations

import os
import socket
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import msgspec

from rlprof_tracking.measure import host
from rlprof_tracking.measure.returns import Episodes
from rlprof_tracking.records.window import Window

#: The role of members that all do the same as the owner. Each keeps windows of its own in the run.
RANK = "rank"


class Member(NamedTuple):
    role: str
    name: str  #: within its role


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

    @property
    def wall_ns(self) -> int:
        return sum(window.wall_ns for window in self.windows)

    def followed_by(self, later: Report) -> Report:
        return replace(later, windows=self.windows + later.windows, episodes=self.episodes + later.episodes)

    def to_bytes(self) -> bytes:
        windows = [window.to_json() for window in self.windows]
        episodes = [batch._replace(steps=0) for batch in self.episodes]  # the member's own count means nothing outside
        return msgspec.json.encode([windows, self.hardware, self.env, self.notes, episodes])

    @classmethod
    def from_bytes(cls, data: bytes) -> Report:
        windows, hardware, env, notes, episodes = msgspec.json.decode(data, type=_Encoded)
        return cls(tuple(map(Window.from_json, windows)), hardware, env, notes, episodes)


_Encoded = tuple[list[Any], Hardware, dict[str, Any], list[str], tuple[Episodes, ...]]
News = Mapping[Member, Report | None]


class Briefing(NamedTuple):
    """What a transport is told of the run."""

    interval_s: float
    hotspots: bool
    note: Callable[[str], object]  #: keeps with the run why something is not measured


class Transport(Protocol):
    """The owner's end of one way in which reports travel."""

    def open(self, briefing: Briefing) -> None:
        """Before the first `fetch`."""

    def fetch(self, is_last: bool) -> News:
        """Each living member, with what it has reported since the last call. Only the last call may wait."""

"""The transport of Ray's actors: asks them for their reports, and never waits for one before the end.

The requests are plain Ray tasks. A framework's own `foreach` would wait for busy actors, and end one in which we fail.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from rlprof_tracking.job.member import Briefing, Member, News, Report, Transport
from rlprof_tracking.records.window import Window

#: A large job's actors take turns, so that the driver's work stays the same.
SECONDS_AN_ACTOR = 0.025
_LAST_WAIT_S = 3.0
_SILENT_S = 120.0

#: Runs in an actor, as `serve(actor, role, options, is_last)`. It starts measuring if need be, and returns
#: whether it has done so just now, and the report.
Serve = Callable[[Any, str, Any, bool], tuple[bool, Report | None]]


@dataclass
class _Actor:
    handle: Any
    due_s: float = 0.0
    asked_s: float = 0.0
    requests: list[Any] = field(default_factory=list)  #: one at a time, but for the last
    answers: int = 0
    reported_ns: int = 0
    is_lost: bool = False
    has_package: bool = True  #: one without it is not asked again, as Ray prints a traceback each time


class RayActors(Transport):
    """
    Args:
        handles: Gives the job's actors.
        local: Members that are objects in this process, such as a learner on a thread of its own.
    """

    def __init__(self, handles: Callable[[], Mapping[Member, Any]], local: Mapping[Member, Any], serve: Serve) -> None:
        self._handles = handles
        self._serve = serve
        self._local = local
        self._actors: dict[Member, _Actor] = {}
        self._started_s = 0.0  # of the first fetch: setting up the trackers takes seconds, which are no part of the run
        self._lock = threading.Lock()

    def open(self, briefing: Briefing) -> None:
        self._interval_s = briefing.interval_s
        self._note = briefing.note
        self._options = {"trackers": [], "hotspots": briefing.hotspots, "interval_s": max(briefing.interval_s, 10)}

    def fetch(self, is_last: bool) -> News:
        import ray

        with self._lock:
            self._started_s = self._started_s or time.monotonic()
            news = {
                member: self._serve(worker, member.role, self._options, is_last)[1]
                for member, worker in self._local.items()
            }
            if ray.is_initialized():  # otherwise each of its calls would start a cluster
                deadline = time.monotonic() + (_LAST_WAIT_S if is_last else 0)
                handles = self._handles()
                self._actors = {member: self._actors.get(member) or _Actor(handles[member]) for member in handles}
                self._ask(is_last)
                news.update(self._collect(max(deadline - time.monotonic(), 0)))
            return news

    def _ask(self, is_last: bool) -> None:
        now_s = time.monotonic()
        # Often at first, so that a short run has all its figures.
        gap_s = min(self._interval_s / 2, (now_s - self._started_s) / 4)
        round_s = max(gap_s, len(self._actors) * SECONDS_AN_ACTOR)
        for index, (member, actor) in enumerate(self._actors.items()):
            if actor.requests and now_s - actor.asked_s > _SILENT_S:
                self._note(f"a process of the role {member.role} has not answered for {_SILENT_S:.0f} s; it may hang")
            is_due = is_last or (not actor.requests and now_s >= actor.due_s)
            if is_due and actor.has_package:
                actor.requests.append(
                    actor.handle.__ray_call__.remote(self._serve, member.role, self._options, is_last)
                )
                # The first round is spread out, and the later ones keep that spread.
                turn = 1 if actor.asked_s else (index + 1) / len(self._actors)
                actor.asked_s = now_s
                actor.due_s = now_s + round_s * turn

    def _collect(self, timeout_s: float) -> dict[Member, Report | None]:
        import ray

        asked = {request: member for member, actor in self._actors.items() for request in actor.requests}
        answered = ray.wait(list(asked), num_returns=len(asked), timeout=timeout_s)[0] if asked else []
        reports: dict[Member, Report] = {}
        for request in answered:
            member = asked[request]
            if (report := self._read(member, request)) is not None:
                reports[member] = reports[member].followed_by(report) if member in reports else report
        living = [member for member, actor in self._actors.items() if not actor.is_lost]
        return {**dict.fromkeys(living), **reports}

    def _read(self, member: Member, request: Any) -> Report | None:
        import ray

        actor = self._actors[member]
        actor.requests.remove(request)
        try:
            is_new, report = ray.get(request, timeout=1)
        except ray.exceptions.RayError as error:
            self._lose(actor, member.role, error)
            return None
        if is_new and actor.answers:
            self._note(f"a process of the role {member.role} was restarted; its open window is lost")
        actor.answers += 1
        actor.is_lost = False
        return None if report is None else self._since_the_start(actor, report)

    def _since_the_start(self, actor: _Actor, report: Report) -> Report:
        """An actor that was slow to start, or was down, did no work for the job meanwhile."""
        due_ns = round((actor.asked_s - self._started_s) * 1e9)
        missing_ns = due_ns - actor.reported_ns - report.wall_ns
        if missing_ns > 0 and not actor.requests:
            wait = Window(wall_ns=missing_ns, phase_ns={"wait": missing_ns})
            report = replace(report, windows=(*report.windows, wait))
        actor.reported_ns += report.wall_ns
        return report

    def _lose(self, actor: _Actor, role: str, error: Exception) -> None:
        actor.is_lost = True
        actor.due_s = time.monotonic() + self._interval_s
        actor.has_package = "No module named 'rlprof_tracking" not in str(error)
        why = f"died or failed ({type(error).__name__}); its open window is lost"
        if not actor.has_package:
            why = "is not measured: rlprof_tracking is not installed on its node"
        self._note(f"a process of the role {role} {why}")

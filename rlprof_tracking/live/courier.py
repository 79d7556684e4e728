"""Carries what a session has measured to the publisher, or on any other rank than 0, to rank 0."""

from __future__ import annotations

from rlprof_tracking.job.ranks import Ranks
from rlprof_tracking.live.publisher import Publisher
from rlprof_tracking.live.session import Session
from rlprof_tracking.measure.clock import Clock

_REPORT_WAIT_S = 0.5
_OTHERS_STEP = "other threads or processes step the envs, and nothing reads should_stop"


class Courier:
    """It also carries the publisher's wish to stop back to the loop, and to the other ranks."""

    def __init__(self, publisher: Publisher, clock: Clock) -> None:
        self.ranks: Ranks | None = None  #: while a run of several is open
        self._publisher = publisher
        self._clock = clock
        self._is_asked_to_stop = False  # anything calls `is_stop_wanted`

    def deliver(self, session: Session, is_urgent: bool, hold: bool = False) -> None:
        """Take the closed windows on their way."""
        closed = session.meter.closed
        if self.ranks is not None and session.rank:
            if closed:
                self.ranks.send(session.report())
            return
        if not (is_urgent or session.job.is_assembled):
            return
        for window in session.job.windows([closed.popleft() for _ in range(len(closed))]):
            if window.rank == 0:
                self._publisher.describe(session.describe)
            if hold:
                self._publisher.hold(window, self._unix_ms())
            else:
                self._publisher.add(window, self._unix_ms())

    def check_budget_at_start(self) -> None:
        """A run that is resumed may have spent it already."""
        self._publisher.check_budget(0, 0, self._unix_ms())

    def look_after_run(self, session: Session) -> None:
        """On rank 0, at each tick: budgets and the report cannot wait for the window to close."""
        publisher = self._publisher
        meter = session.meter
        waiting = list(meter.closed)
        unpublished_ns = meter.open_ns + sum(window.wall_ns for window in waiting)
        unpublished_steps = session.counts.open_steps() + sum(window.env_steps for window in waiting)
        cannot_stop = _OTHERS_STEP if session.job.has_members and not self._is_asked_to_stop else ""
        publisher.check_budget(unpublished_ns, unpublished_steps, self._unix_ms(), cannot_stop)
        if publisher.refresh(meter.warming_up, meter.open_ns):
            session.job.call_for_reports(_REPORT_WAIT_S)
            meter.close_window(partial=True)
        meter.add_overhead(publisher.take_cpu_ns())
        if publisher.stop_wanted and self.ranks is not None:
            self.ranks.ask_all_to_stop()

    def is_stop_wanted(self) -> bool:
        self._is_asked_to_stop = True
        return self._publisher.stop_wanted if self.ranks is None else self.ranks.should_stop()

    def _unix_ms(self) -> int:
        return self._clock.unix_ns() // 1_000_000

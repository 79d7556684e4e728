"""The thread that closes windows on the clock, also while training hangs."""

from __future__ import annotations

import contextlib
import random
import threading
import time
from collections.abc import Callable
from queue import Empty, SimpleQueue

from rlprof_tracking.live.session import Session
from rlprof_tracking.measure.clock import Clock
from rlprof_tracking.measure.suspensions import LOOK_EVERY_S
from rlprof_tracking.records.faults import Faults

_TICK_S = 1.0
#: A budget is checked more often.
_BUDGET_TICK_S = 0.1
#: Irregular, so that the readings cannot keep time with the loop or with NVML's own period.
_GPU_TICK_S = (0.1, 0.2)
_FETCH_WAIT_S = 0.5
_FIRST_WAKE_S = 0.02
_STOP = "stop"

Request = str | threading.Event | None


class Monitor:
    """At each tick it polls the probes, closes the window if that is due, and calls `on_tick`.

    That is told whether the tick was asked for. Between ticks it wakes a few times a second, and calls `on_wake`.
    """

    def __init__(
        self,
        session: Session,
        clock: Clock,
        interval_s: float,
        has_budget: bool,
        on_tick: Callable[[bool], None],
        on_wake: Callable[[], float | None],
        faults: Faults,
    ) -> None:
        self._session = session
        self._meter = session.meter
        self._clock = clock
        self._interval_ns = round(interval_s * 1e9)
        self._has_budget = has_budget
        self._on_tick = on_tick
        self._on_wake = on_wake
        self._wake_gap_s = _FIRST_WAKE_S if session.loop.is_child else LOOK_EVERY_S
        self._faults = faults
        self._random = random.Random(0)
        # Unlike an Event, this may be used from a signal handler.
        self._requests: SimpleQueue[Request] = SimpleQueue()
        self._due_ns = 0
        self._continued_ns = 0  # the end of the last suspension that has closed a window
        self._thread = threading.Thread(target=self._run, name="rlprof-monitor", daemon=True)

    @property
    def is_current(self) -> bool:
        return threading.current_thread() is self._thread

    def start(self) -> None:
        self._due_ns = self._clock.now_ns() + self._interval_ns
        self._thread.start()

    def flush(self, timeout_s: float) -> None:
        """Close the open window, as a partial one unless it is due, and wait for the tick."""
        if self._thread.is_alive() and not self.is_current:
            done = threading.Event()
            self._requests.put(done)
            done.wait(timeout_s)

    def stop(self, timeout_s: float) -> None:
        self._requests.put(_STOP)
        if self._thread.is_alive() and not self.is_current:
            self._thread.join(timeout_s)

    def _run(self) -> None:
        with self._session.suspensions.watching() if self._clock.is_real else contextlib.nullcontext():
            self._tick_until_stopped()

    def _tick_until_stopped(self) -> None:
        cpu_ns = time.thread_time_ns()
        while (request := self._wait_for_tick()) != _STOP:
            with self._faults.guard("close a window"):
                self._meter.add_overhead(time.thread_time_ns() - cpu_ns)
                cpu_ns = time.thread_time_ns()
                self.tick(is_asked_for=request is not None)
                self._on_tick(request is not None)
            if isinstance(request, threading.Event):
                request.set()

    def _wait_for_tick(self) -> Request:
        tick_s = _BUDGET_TICK_S if self._has_budget else _TICK_S
        if self._session.gpus.gpus:
            tick_s = min(tick_s, self._random.uniform(*_GPU_TICK_S))
        deadline = time.monotonic() + max(min(tick_s, (self._due_ns - self._clock.now_ns()) / 1e9), 0.001)
        request = None
        while request is None and (left_s := deadline - time.monotonic()) > 0:
            with contextlib.suppress(Empty):
                request = self._requests.get(timeout=min(left_s, self._wake_gap_s))
            with self._faults.guard("close a window"):
                self._close_after_suspension()
            if request != _STOP:
                with self._faults.guard("follow the job"):
                    self._wake_gap_s = self._on_wake() or LOOK_EVERY_S
        return request

    def _close_after_suspension(self) -> None:
        """So that it lies at the very end of its window."""
        watch = self._session.suspensions
        for suspension in watch.look():
            if suspension.end_ns > self._continued_ns:
                self._continued_ns = suspension.end_ns
                self._due_ns += suspension.end_ns - suspension.start_ns
                self._meter.close_window(partial=True)
        if slept_ns := watch.take_slept_ns():
            self._meter.close_window(partial=True, slept_ns=slept_ns)

    def tick(self, is_asked_for: bool = False) -> None:
        session = self._session
        wait_s = min(_FETCH_WAIT_S, self._interval_ns / 1e9)
        if self._clock.now_ns() >= self._due_ns:
            if not is_asked_for:
                session.envs.ask_for_fetch(wait_s)
            session.job.call_for_reports(wait_s)
            self._due_ns = self._clock.now_ns() + self._interval_ns
            self._meter.close_window()
            session.follow_rewrites()
        elif is_asked_for:
            session.job.call_for_reports(wait_s)
            self._meter.close_window(partial=True)
        elif session.waits_for_warm_members():
            session.job.call_for_reports(wait_s)
            self._meter.end_warmup()
        else:
            self._meter.poll()

"""The hot path: the training thread notes where it is and when, and nothing more.

The log is a flat list of (code, value) pairs. A code of 0 or more indexes `Recorder.events`, and its value is the
time. The sums are made later and elsewhere, by `ledger`, so the training thread takes no lock.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from threading import get_ident
from typing import Any, TypeVar, cast

from rlprof_tracking.measure.bursts import COLD_FACTOR, BurstSchedule
from rlprof_tracking.measure.clock import Clock
from rlprof_tracking.measure.patching import Around, PatchSet
from rlprof_tracking.measure.places import Event, Place, Span, enter

F = TypeVar("F", bound=Callable[..., Any])

OWN = 0  #: the profiler is doing work of its own
ROOT = 1
CPU = -1  #: the value is the process's CPU time
BURST = -2  #: the value is whether a burst is on from here

#: Between bursts the CPU clock, which is a system call, is read at the first change of phase after this long.
CPU_GAP_NS = 20_000_000
_CHORES_GAP_NS = 50_000_000
_FULL_LOG = 80_000
_MAX_ENTRIES_UNCHECKED = 256
_NEVER = 1 << 62


class _Node(dict[Span, tuple["_Node", int]]):
    """A place, and a cache of where each span leads from it."""

    __slots__ = ("code", "place", "recorder")
    code: int
    place: Place
    recorder: Recorder

    def __missing__(self, span: Span) -> tuple[_Node, int]:
        event = enter(self.place, span)
        if event and event.updates:
            self.recorder.has_updated = True
            self.recorder.hurry()
        self[span] = (self.recorder.node_at(event.place), self.recorder.code_of(event)) if event else (self, self.code)
        return self[span]


class Recorder:
    """Logs one thread's way through the phases. Calls from other threads pass through untimed."""

    def __init__(self, clock: Clock, event_ns: float = 0.0, reads_cpu: bool = True) -> None:
        self.clock = clock
        self.event_ns = event_ns
        self.log: list[int] = []
        self.events = [Event(Place())]
        self._codes: dict[Event, int] = {}
        self._nodes: dict[Place, _Node] = {}
        self.node = self.node_at(Place())
        self.stack: list[_Node] = []
        self.thread: int | None = None
        self.due = self.countdown = _NEVER
        self.always = PatchSet()
        self.sampled = PatchSet()
        self.schedule = BurstSchedule(clock.now_ns())
        #: Run on the training thread when a span is about to begin, outside any env call. A chore that returns
        #: True is run at the next span too, and keeps a burst on meanwhile.
        self.chores: list[Callable[[Span], bool]] = []
        self.on_full: Callable[[], object] = lambda: None
        self.has_updated = False
        self._reads_cpu = reads_cpu
        self._bursting = True
        self._chores_due = self._granted = self._taken = self._burst_began = self._burst_own_ns = 0

    def start(self) -> int:
        """Begin to log this thread, and return the time."""
        now = self.clock.now_ns()
        self.schedule = BurstSchedule(now)
        self.log[:] = (ROOT, now)
        self.node, self.stack, self.has_updated = self.node_at(Place()), [], False
        for node in self._nodes.values():
            node.clear()
        self._bursting = True
        self.sampled.switch(True)
        self._taken = self._burst_began = self._burst_own_ns = 0
        self.thread = get_ident()
        self.countdown = self._granted = 0
        self.due = -1 if self._reads_cpu else _NEVER
        return now

    def stop(self) -> None:
        self.thread = None
        self.due = self.countdown = _NEVER
        self.chores = []
        self.always.undo()
        self.sampled.undo()

    def take(self) -> list[int]:
        """Remove and return the log so far. Any thread may call this."""
        size = len(self.log)
        taken = self.log[:size]
        del self.log[:size]
        self._taken += size
        return taken

    def hurry(self) -> None:
        """Run the chores at the next span that allows it."""
        self._granted -= self.countdown + 1
        self.countdown = -1

    def node_at(self, place: Place) -> _Node:
        if place not in self._nodes:
            node = self._nodes[place] = _Node()
            node.place, node.recorder, node.code = place, self, self.code_of(Event(place))
        return self._nodes[place]

    def code_of(self, event: Event) -> int:
        if event not in self._codes:
            self.events.append(event)
            self._codes[event] = len(self.events) - 1
        return self._codes[event]

    def time_method(self, target: object, name: str, span: Span) -> bool:
        return (self.sampled if span.sampled else self.always).method(target, name, self.timer(span))

    def timer(self, span: Span, on_error: Callable[[BaseException], None] | None = None) -> Around:
        """A patch that books its call to `span`. `on_error` hears of an exception that leaves every span.

        The steps of `Phase` are written out here to save two calls.
        """
        clock, log = self.clock.now_ns, self.log.extend
        counts = int(not span.sampled)

        def time_layer(original: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            here = self.node
            if get_ident() != self.thread:
                return original(*args, **kwargs)
            node, code = here[span]
            if node is here:
                return original(*args, **kwargs)
            self.node = node
            log((code, clock()))
            try:
                return original(*args, **kwargs)
            finally:
                log((here.code, clock()))
                self.node = here

        def time_phase(original: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            here = self.node
            if get_ident() != self.thread:
                return original(*args, **kwargs)
            node, code = here[span]
            if node is here:
                return original(*args, **kwargs)
            now = clock()
            self.countdown -= counts
            if now > self.due or self.countdown < 0:
                now = self.pause(now, span)
            self.node = node
            log((code, now))
            try:
                return original(*args, **kwargs)
            except BaseException as error:
                if on_error is not None and here.code == ROOT:
                    on_error(error)
                raise
            finally:
                now = clock()
                if now > self.due:
                    now = self.pause(now, None)
                log((here.code, now))
                self.node = here

        # A change of layer is no change of phase, so it needs no CPU reading.
        return time_layer if span.sampled and span.layer else time_phase

    def pause(self, now: int, entering: Span | None) -> int:
        """Do what is due between two spans, booked as our own time. Returns the time afterwards."""
        if self.thread is None:
            return now
        if now > self.due:
            self.log.extend((OWN, now, CPU, self.clock.cpu_ns()))
            self.due = -1 if self._bursting else now + CPU_GAP_NS
            if now > self._chores_due:
                self.hurry()
        else:
            self.log.extend((OWN, now))
        if self.countdown < 0 and entering is not None and not entering.sampled:
            place = self.node.place
            # Only here is no sampled call under way, seen or unseen.
            if place.anchor is None and not place.stepping and not place.resetting:
                self._switch(now, entering)
        after = self.clock.now_ns()
        if self._bursting:
            self._burst_own_ns += after - now
        return after

    def _switch(self, now: int, entering: Span) -> None:
        schedule = self.schedule
        self._chores_due = now + _CHORES_GAP_NS
        schedule.left -= self._granted - self.countdown
        if schedule.left <= 0:
            position = self._taken + len(self.log)
            events = (position - self._burst_began) / 2
            schedule.advance(now, events * self.event_ns * COLD_FACTOR + self._burst_own_ns)
            self._burst_began, self._burst_own_ns = position, 0
        self.countdown = self._granted = _NEVER  # a chore may enter spans
        own_ns = self.clock.now_ns()
        held = sum(chore(entering) for chore in self.chores)
        self._burst_own_ns -= (self.clock.now_ns() - own_ns) * (held or schedule.on)
        self.countdown = self._granted = 0 if held else min(schedule.left - 1, _MAX_ENTRIES_UNCHECKED)
        if self._bursting != (bool(held) or schedule.on):
            self._bursting = not self._bursting
            self.sampled.switch(self._bursting)
            self.log.extend((BURST, self._bursting))
            if self._reads_cpu and self._bursting:
                self.log.extend((CPU, self.clock.cpu_ns()))
                self.due = -1
        if len(self.log) > _FULL_LOG:
            self.on_full()


class Phase:
    """A context manager and decorator that books time to a span. One object serves every use, nested ones too."""

    __slots__ = ("_clock", "_log", "_recorder", "_span")

    def __init__(self, recorder: Recorder, span: Span) -> None:
        self._recorder, self._span = recorder, span
        self._clock, self._log = recorder.clock.now_ns, recorder.log.extend

    def __enter__(self) -> None:
        recorder = self._recorder
        if get_ident() == recorder.thread:
            here = recorder.node
            node, code = here[self._span]
            now = self._clock()
            recorder.countdown -= 1
            if now > recorder.due or recorder.countdown < 0:
                now = recorder.pause(now, self._span)
            recorder.stack.append(here)
            recorder.node = node
            self._log((code, now))

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        recorder = self._recorder
        if get_ident() == recorder.thread and recorder.stack:
            now = self._clock()
            if now > recorder.due:
                now = recorder.pause(now, None)
            recorder.node = node = recorder.stack.pop()
            self._log((node.code, now))

    def __call__(self, function: F) -> F:
        return decorated(function, lambda: self)


def decorated(function: F, context: Callable[[], AbstractContextManager[None]]) -> F:
    @functools.wraps(function)
    def timed(*args: Any, **kwargs: Any) -> Any:
        with context():
            return function(*args, **kwargs)

    return cast(F, timed)


def calibrate(clock: Clock) -> float:
    """What one entry of the log costs, in ns."""

    class Probe:
        def call(self, value: int) -> None:
            pass

    def fastest() -> float:
        best = math.inf
        for _ in range(8):
            began = clock.now_ns()
            for value in range(50):
                probe.call(value)
            best = min(best, (clock.now_ns() - began) / 50)
        return best

    probe, recorder = Probe(), Recorder(clock)
    recorder.thread = get_ident()
    bare = fastest()
    recorder.time_method(probe, "call", Span("probe"))
    timed = fastest()
    recorder.stop()
    return max(timed - bare, 0.0) / 2

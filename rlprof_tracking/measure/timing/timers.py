"""Timers: patches that book the time of a call to a span, on the stopwatch of the calling thread."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from threading import get_ident
from typing import Any

from rlprof_tracking.measure.clock import Clock
from rlprof_tracking.measure.patch.patching import PatchSet
from rlprof_tracking.measure.patch.stubs import Around, Original
from rlprof_tracking.measure.timing.spans import Span
from rlprof_tracking.measure.timing.stopwatch import Stopwatch


def no_stopwatch() -> Stopwatch | None:
    return None


class Timers:
    """Makes the timers of one profiler. They do nothing in a thread that has no stopwatch."""

    def __init__(self) -> None:
        self.stopwatches: dict[int, Stopwatch] = {}  #: by thread
        self.patches = PatchSet()
        #: Called when a thread without a stopwatch does RL work. It may give that thread one.
        self.adopt: Callable[[], Stopwatch | None] = no_stopwatch

    def stopwatch(self) -> Stopwatch | None:
        """That of the calling thread."""
        return self.stopwatches.get(get_ident())

    def timer(self, span: Span) -> Around:
        """A patch that books its calls to `span`."""
        find_stopwatch = self.stopwatches.get

        def timed(original: Original, /, *args: Any, **kwargs: Any) -> Any:
            stopwatch = find_stopwatch(get_ident())
            if stopwatch is None and (not span.updates or (stopwatch := self.adopt()) is None):
                return original(*args, **kwargs)
            outer = stopwatch.section
            try:
                stopwatch.enter(span)
                return original(*args, **kwargs)
            finally:
                try:
                    stopwatch.switch_to(outer)
                finally:
                    stopwatch.section = outer  # in case a signal handler has raised in the line above

        return timed


class EnvStep:
    """The step of one env that is under way, if any."""

    stopwatch: Stopwatch | None = None


def layer_timer(span: Span, step: EnvStep, on_result: Callable[[Any], object] | None = None) -> Around:
    """The timer of an inner layer's `step(self, action)`.

    Nine in ten timed calls are these. A layer lies within its env's step, so it runs no tasks, and leaves it to the
    outermost layer to find the stopwatch and to survive a signal handler that raises. Nor does it need `*args`.

    Args:
        on_result: Told what the step returns, which costs far less than a second patch would.
    """

    def timed(original: Original, env: object, action: object) -> Any:
        stopwatch = step.stopwatch
        if stopwatch is None:
            result = original(env, action)
        else:
            outer = stopwatch.section
            section = outer.inner.get(span) or stopwatch.add_section(span)
            section.entries += 1
            stopwatch.switch_to(section)
            try:
                result = original(env, action)
            finally:
                stopwatch.switch_to(outer)
        if on_result is not None:
            on_result(result)
        return result

    return timed


@functools.cache
def timer_cost_ns(clock: Clock) -> float:
    """What a timer adds to a call, measured once in a tight loop."""

    class Empty:
        def call(self, value: int) -> None:
            pass

    def fastest_call_ns() -> float:
        best_ns = math.inf
        for _ in range(8):
            began_ns = clock.now_ns()
            for value in range(50):
                empty.call(value)
            best_ns = min(best_ns, (clock.now_ns() - began_ns) / 50)
        return best_ns

    empty = Empty()
    bare_ns = fastest_call_ns()
    step = EnvStep()
    step.stopwatch = Stopwatch(clock)
    patches = PatchSet()
    patches.method(empty, "call", layer_timer(Span("other", "empty"), step))
    timed_ns = fastest_call_ns()
    patches.undo()
    return max(timed_ns - bare_ns, 0.0)

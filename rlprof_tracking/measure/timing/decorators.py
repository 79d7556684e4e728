"""A phase as the decorator of a function, a generator, a coroutine or an async generator."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
import types
from collections.abc import Callable, Generator
from contextlib import AbstractContextManager
from typing import Any, TypeVar, cast

from rlprof_tracking.measure.patch.hiding import compiled_as, never_compile
from rlprof_tracking.measure.patch.stubs import Original
from rlprof_tracking.measure.timing.spans import Span
from rlprof_tracking.measure.timing.stopwatch import Section, Stopwatch
from rlprof_tracking.measure.timing.timers import Timers

F = TypeVar("F", bound=Callable[..., Any])


def decorate(function: F, phase: Any) -> F:
    return cast(F, never_compile(functools.wraps(function)(_timed_function(function, phase))))


def _timed_function(function: Callable[..., Any], phase: Any) -> Callable[..., Any]:
    """A function of the same kind.

    A pickler may copy it by value, so it uses nothing of ours but `phase`. Where the copy is loaded without this
    package, that is a plain context manager.
    """

    @compiled_as(lambda: contextlib.nullcontext())  # the compiler cannot enter what was made outside its code
    def for_call() -> Any:
        return phase.for_call() if hasattr(phase, "for_call") else phase

    def for_suspendable(awaits: bool) -> Any:
        return phase.for_suspendable(awaits) if hasattr(phase, "for_suspendable") else phase

    def drive(steps: Any, running: AbstractContextManager[None]) -> Generator[Any, Any, Any]:
        """As `yield from steps`, within `running` whenever `steps` runs."""
        resume = steps.send
        value = None
        while True:
            try:
                with running:
                    item = resume(value)
            except StopIteration as stop:
                return stop.value
            try:
                value = yield item
                resume = steps.send
            except BaseException as error:
                value = error
                resume = steps.throw

    def plain(*args: Any, **kwargs: Any) -> Any:
        with for_call():
            return function(*args, **kwargs)

    def generator(*args: Any, **kwargs: Any) -> Any:
        return (yield from drive(function(*args, **kwargs), for_suspendable(False)))

    @types.coroutine
    def awaited(steps: Any, running: AbstractContextManager[None]) -> Generator[Any, Any, Any]:
        return (yield from drive(steps, running))

    async def coroutine(*args: Any, **kwargs: Any) -> Any:
        return await awaited(function(*args, **kwargs), for_suspendable(True))

    async def async_generator(*args: Any, **kwargs: Any) -> Any:
        items = function(*args, **kwargs)
        running = for_suspendable(True)
        steps = items.asend(None)
        while True:
            try:
                item = await awaited(steps, running)
            except StopAsyncIteration:
                return
            try:
                steps = items.asend((yield item))
            except BaseException as error:
                steps = items.athrow(error)

    if inspect.isasyncgenfunction(function):
        return async_generator
    if inspect.iscoroutinefunction(function):
        return coroutine
    return generator if inspect.isgeneratorfunction(function) else plain


class Suspendable(AbstractContextManager[None]):
    """One call of a generator or a coroutine. Each `with` on it is one stretch of running.

    While it is suspended, the phases that it has open are set aside, and the time is its caller's.
    """

    def __init__(self, timers: Timers, span: Span, awaits: bool) -> None:
        self._timers = timers
        self._span = span
        self._awaits = awaits
        self._stopwatch: Stopwatch | None = None
        self._section: Section | None = None  # in which it was suspended
        self._caller: Section | None = None
        self._other_phases: list[Any] = []  # its own while it is suspended, and the caller's while it runs

    def __enter__(self) -> None:
        stopwatch = self._timers.stopwatch() or self._timers.adopt()
        if stopwatch is None:
            return
        self._caller = stopwatch.section
        stopwatch.awaiting.pop(self, None)
        if stopwatch is self._stopwatch and self._section is not None:
            stopwatch.switch_to(self._section)
        else:
            stopwatch.enter(self._span)
        self._stopwatch = stopwatch
        self._swap_phases(stopwatch)

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        stopwatch = self._timers.stopwatch()
        caller = self._caller
        self._caller = None
        if caller is None or stopwatch is None or stopwatch is not self._stopwatch:
            return
        self._section = stopwatch.section
        self._swap_phases(stopwatch)
        stopwatch.switch_to(caller)
        if self._awaits and kind is None:
            stopwatch.awaiting[self] = self._section
            _book_idle_time(self._timers)

    def _swap_phases(self, stopwatch: Stopwatch) -> None:
        stopwatch.open_phases, self._other_phases = self._other_phases, stopwatch.open_phases


def _book_idle_time(timers: Timers) -> None:
    """While asyncio has nothing to run, the time goes to the phase that began to wait last."""

    def select(original: Original, /, *args: Any, **kwargs: Any) -> Any:
        stopwatch = timers.stopwatch()
        if stopwatch is None or not stopwatch.awaiting:
            return original(*args, **kwargs)
        outer = stopwatch.section
        try:
            stopwatch.switch_to(next(reversed(stopwatch.awaiting.values())))
            return original(*args, **kwargs)
        finally:
            stopwatch.switch_to(outer)

    event_loop = sys.modules["asyncio"]._get_running_loop() if "asyncio" in sys.modules else None
    selector = getattr(event_loop, "_selector", None)
    if selector is not None and not timers.patches.has(selector, "select"):
        timers.patches.method(selector, "select", select)

"""Phases that are marked with `with`, by the user or by an adapter."""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from threading import get_ident
from typing import Any, TypeVar

from rlprof_tracking.measure.patch.hiding import compiled_as
from rlprof_tracking.measure.timing.decorators import Suspendable, decorate
from rlprof_tracking.measure.timing.spans import Span
from rlprof_tracking.measure.timing.stopwatch import Section, Stopwatch
from rlprof_tracking.measure.timing.timers import Timers
from rlprof_tracking.records import keys

F = TypeVar("F", bound=Callable[..., Any])

#: How many names of their own users may give to phases. Later ones share the phase `MORE_PHASES`.
MAX_PHASES = 64
MORE_PHASES = "more_phases"

# What a pickled phase becomes, so that it loads also where this package is missing.
_UNPICKLE = """(
    __import__("rlprof_tracking").phase if __import__("importlib.util").util.find_spec("rlprof_tracking")
    else __import__("contextlib").nullcontext
)(name)"""


def no_phase(*arguments: object, name: object = None) -> AbstractContextManager[None]:
    """A graph has no place for a clock, so this is what a phase is in compiled code."""
    return contextlib.nullcontext()


class _OpenPhase(weakref.ref["Phase"]):
    """One open `with` block.

    A signal handler may raise just as `__exit__` begins, where nothing can catch that. The statement then lets go of
    its `Phase`, and this reference closes the block.
    """

    __slots__ = ("outer", "section", "stopwatch")

    stopwatch: Stopwatch
    outer: Section
    section: Section

    def close(self) -> None:
        stopwatch = self.stopwatch
        blocks = stopwatch.open_phases
        if stopwatch.thread != get_ident():
            return
        if blocks and blocks[-1] is self:
            if stopwatch.section is self.section:  # or a timer around the block has ended it already
                stopwatch.switch_to(self.outer)
            blocks.pop()
            return
        # Coroutines close their blocks in any order. The next one to have opened leads back to where this one did.
        for index, (block, following) in enumerate(itertools.pairwise(blocks)):
            if block is self:
                if following.outer is self.section:
                    following.outer = self.outer
                del blocks[index]
                return


class Phase:
    """A context manager and decorator that books time to a span. It may be used again, also within itself."""

    __slots__ = ("__weakref__", "_span", "_timers")

    def __init__(self, timers: Timers, span: Span) -> None:
        self._timers = timers
        self._span = span

    def __enter__(self) -> None:
        stopwatch = self._timers.stopwatches.get(get_ident()) or self._timers.adopt()
        if stopwatch is None:
            return
        block = _OpenPhase(self, _OpenPhase.close)
        block.stopwatch = stopwatch
        block.outer = block.section = stopwatch.section
        stopwatch.open_phases.append(block)
        try:
            stopwatch.enter(self._span)
        finally:
            block.section = stopwatch.section

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        stopwatch = self._timers.stopwatches.get(get_ident())
        if stopwatch is None:
            return
        for block in reversed(stopwatch.open_phases):
            if block() is self:
                block.close()
                return

    def __call__(self, function: F) -> F:
        return decorate(function, self)

    @property
    def name(self) -> str:
        return self._span.phase

    def for_call(self) -> Phase:
        """For one call of a decorated function."""
        return Phase(self._timers, self._span)

    @compiled_as(no_phase)
    def for_suspendable(self, awaits: bool) -> AbstractContextManager[None]:
        """For one call of a decorated generator or coroutine."""
        return Suspendable(self._timers, self._span, awaits)

    def __reduce__(self) -> tuple[Any, ...]:
        return eval, (_UNPICKLE, {"name": self.name})


def check_name(name: object) -> None:
    if not isinstance(name, str):
        raise TypeError(f'a phase needs a name, as in phase("inference"); got {name!r:.60}')
    if not name.strip():
        raise ValueError("a phase's name must not be empty")


class NamedSpans(dict[str, Span]):
    """The spans of the phases that the user has marked, by the user's names. Those are made safe for trackers."""

    def __init__(self, note: Callable[[str], object]) -> None:
        self._note = note
        self._own_names: set[str] = set()

    def __missing__(self, name: str) -> Span:
        check_name(name)
        if name in (*keys.PHASES, MORE_PHASES):
            self[name] = Span(name, updates=int(name == "update"))
        elif len(self._own_names) < MAX_PHASES:
            self[name] = Span(self._claim(keys.safe_name(name)))
        else:
            self._note(f"phase names beyond the first {MAX_PHASES} are booked as {MORE_PHASES}")
            return self[MORE_PHASES]
        return self[name]

    def _claim(self, wanted: str) -> str:
        taken = {*self._own_names, *keys.PHASES, keys.UNRESOLVED}
        numbered = (f"{wanted}_{number}" for number in itertools.count(2))
        name = next(name for name in itertools.chain([wanted], numbered) if name not in taken)
        self._own_names.add(name)
        return name

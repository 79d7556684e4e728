"""Walks the stack of a thread, and reads its variables, without changing what the program does."""

from __future__ import annotations

import gc
import inspect
import operator
import sys
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate, chain, compress, repeat, starmap, takewhile
from types import FrameType
from typing import Any

_REFERENCES_OF_OURS = 3  # the frame, our variable, and the argument of `getrefcount`


def outwards(frame: FrameType | None) -> Iterator[FrameType]:
    """From a frame of the calling thread."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def frames_of(thread: int) -> list[FrameType]:
    """Innermost first. Empty if the thread has ended.

    Python 3.11 may collect garbage in the middle of `f_back` or `_current_frames`. A finaliser can then let the other
    thread go on, which ends in a segmentation fault or a deadlock. So the collector is off meanwhile. All steps are
    lazy and native, and run within one call of `list`, so that no other thread gets to see it off.
    """
    was_on: list[bool] = []
    before = chain(map(was_on.append, _call(gc.isenabled)), _call(gc.disable))
    innermost = map(operator.methodcaller("get", thread), _call(sys._current_frames))
    frames = takewhile(bool, accumulate(chain(innermost, repeat("f_back")), getattr))
    after = _call(gc.enable, was_on)
    return list(filter(None, chain(before, frames, after)))


def _call(function: Callable[[], Any], conditions: Iterable[bool] = (True,)) -> Iterator[Any]:
    return starmap(function, compress([()], conditions))


def variables_of(frame: FrameType) -> dict[str, Any]:
    """A copy of the local variables of a frame of the calling thread.

    Before Python 3.13, reading them leaves a snapshot on the frame, which keeps alive what the function deletes later.
    It is emptied, unless a debugger may write it back, or the function has handed it out as `locals()`.
    """
    snapshot = frame.f_locals
    code = frame.f_code
    variables = dict(snapshot)
    is_ours = sys.getrefcount(snapshot) <= _REFERENCES_OF_OURS and sys.gettrace() is None
    if type(snapshot) is dict and code.co_flags & inspect.CO_OPTIMIZED and is_ours:
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            snapshot.pop(name, None)
    return variables


def values_in_scope() -> Iterator[Any]:
    """What the calling code holds in its local and global variables."""
    for frame in outwards(sys._getframe(1)):
        yield from [*variables_of(frame).values(), *frame.f_globals.values()]

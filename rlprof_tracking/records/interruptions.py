"""Tells what a program's signal handler has raised from a fault of ours.

A handler runs in whatever code the main thread is in, ours included. Its exception, such as a timeout or the notice of
a pre-emption, is meant for the program, so nothing of ours may swallow it.
"""

from __future__ import annotations

import contextlib
import inspect
import itertools
import signal
import threading
import traceback
from types import FrameType, TracebackType


def is_from_handler(error: BaseException) -> bool:
    """A handler may have removed itself, or deleted its arguments, so it is looked for in both ways."""
    if threading.get_ident() != threading.main_thread().ident:
        return False
    installed = [getattr(signal.getsignal(number), "__code__", None) for number in signal.valid_signals()]
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return any(
        frame.f_code in installed or _was_given_signal(frame, caller) for caller, frame in itertools.pairwise(frames)
    )


def _was_given_signal(frame: FrameType, caller: FrameType) -> bool:
    """Python calls a handler with the signal's number and the frame that it interrupts."""
    names, star, _, variables = inspect.getargvalues(frame)
    arguments = [variables.get(name) for name in names]
    if star is not None and type(variables.get(star)) is tuple:
        arguments += variables[star]
    return any(type(number) is int and given is caller for number, given in itertools.pairwise(arguments))


class ignoring(contextlib.suppress):
    """For code that may run on a program's main thread, where even an `OSError` can be a handler's `TimeoutError`."""

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> bool:
        return error is not None and super().__exit__(kind, error, trace) and not is_from_handler(error)

"""Carries a request to each worker of a vector env, and its answer back, over the env's own pipes."""

from __future__ import annotations

import operator
import pickle
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rlprof_tracking.measure.envs.layers import pool_class
from rlprof_tracking.measure.worker_side import Request, WorkerAnswer

# A worker's loop never sees our request. This text runs while the worker unpickles it: it answers, and then stands
# for the next message, which it receives itself. So the worker needs no command for us, and its env no attribute.
# Any exception ends a worker, a failed import included, which is why it is text that needs only the standard library.
_ATTEND = """
import sys

def attend():
    frame = sys._getframe(2)
    variables = []
    is_nested = False
    while frame is not None and frame.f_code.co_name != "_bootstrap":  # beyond that are a forked parent's frames
        is_nested |= frame.f_globals.get("source") == source
        variables += frame.f_locals.items()
        frame = frame.f_back
    pipe = next(value for _, value in variables if hasattr(type(value), "recv_bytes"))
    try:
        from rlprof_tracking.measure.worker_side import serve

        answer = serve(variables, request)
    except Exception as error:
        answer = f"{type(error).__name__}: {error}"
    del variables
    pipe.send(answer)
    message = ...
    while message is ... and not is_nested:
        message = pipe.recv()
    return message
"""


class _Message:
    """The request within it stays pickled, since a worker may lack this package."""

    def __init__(self, request: Request) -> None:
        self._request = pickle.dumps(request)

    def __reduce__(self) -> tuple[Any, ...]:
        return eval, ("exec(source, globals()) or attend()", {"source": _ATTEND, "request": self._request})


def _pipes(pool: Any) -> list[Any]:
    kind = pool_class(pool)
    assert kind is not None
    return list(getattr(pool, kind.pipes))


def is_idle(pool: Any) -> bool:
    """Whether a request now would get its own answer, and not that of a step."""
    kind = pool_class(pool)
    if kind is None or pool.closed or not all(process.is_alive() for process in pool.processes):
        return False
    if operator.attrgetter(kind.state)(pool) != kind.idle_state:
        return False
    return not any(pipe is None or pipe.poll() for pipe in _pipes(pool))


def fetch(pool: Any, request: Request) -> list[WorkerAnswer | str]:
    """Each worker's answer, or why it has none."""
    pipes = _pipes(pool)
    message = _Message(request)
    with _interrupt_deferred():
        for pipe in pipes:
            pipe.send(message)
        return [pipe.recv() for pipe in pipes]


@contextmanager
def _interrupt_deferred() -> Iterator[None]:
    """Hold Ctrl-C back until the block ends, or it would leave our answers in the pipes."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    held: list[tuple[Any, ...]] = []

    def hold(*received: Any) -> None:
        if held:  # a second one: the user means it
            handler(*held.pop())
        held.append(received)

    signal.signal(signal.SIGINT, hold)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if held:
            handler(*held[0])

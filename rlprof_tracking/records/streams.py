"""Printing beside a run, whose streams may be closed, broken, full or able to carry only ASCII."""

from __future__ import annotations

import os
import select
from typing import TextIO

from rlprof_tracking.records.interruptions import ignoring

_WAIT_MS = 1000


def write_safely(stream: TextIO | None, text: str) -> None:
    """A stream that fails raises nothing, and keeps nothing that would make the interpreter's own last flush fail."""
    with ignoring(Exception):
        if stream is None or not _has_reader(stream):
            return
        stream.flush()
        encoding = getattr(stream, "encoding", None) or "utf-8"
        with ignoring(OSError):
            stream.write(text.encode(encoding, "replace").decode(encoding))
            stream.flush()
            return
        _discard_buffer(stream)


def _has_reader(stream: TextIO) -> bool:
    """Writing to a pipe without one would kill a script that has restored SIGPIPE; to a full one, would block."""
    try:
        descriptor = stream.fileno()
        poll = select.poll()
    except (AttributeError, OSError):  # no file, or Windows
        return True
    poll.register(descriptor, select.POLLOUT)
    events = poll.poll(_WAIT_MS)
    return bool(events) and not events[0][1] & (select.POLLERR | select.POLLHUP)


def _discard_buffer(stream: TextIO) -> None:
    descriptor = stream.fileno()
    with open(os.devnull, "wb") as nowhere, open(os.dup(descriptor), "wb") as original:
        os.dup2(nowhere.fileno(), descriptor)
        try:
            stream.flush()
        finally:
            os.dup2(original.fileno(), descriptor)

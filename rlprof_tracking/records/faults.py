"""The boundary at which a fault becomes one warning, so that training goes on."""

from __future__ import annotations

import logging
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from rlprof_tracking.records.interruptions import ignoring, is_from_handler
from rlprof_tracking.records.redaction import redact
from rlprof_tracking.records.streams import write_safely

logger = logging.getLogger("rlprof_tracking")

_MAX_REMEMBERED = 1000


class Faults:
    """One run's warnings, each given once."""

    def __init__(self) -> None:
        self.notes: list[str] = []
        self.is_quiet = False  #: it keeps its notes, but warns of nothing
        self._warned: set[str] = set()

    def share(self, other: Faults) -> None:
        """From now on both have one record."""
        self.notes = other.notes
        self._warned = other._warned

    def warn(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            if not self.is_quiet:
                log_warning(message)

    def warn_of(self, error: BaseException, topic: str, what: str, outlook: str = "") -> None:
        """One cause may strike at several boundaries, and one boundary again and again."""
        cause = describe(error)
        if cause not in self._warned:
            self.warn(topic, f"{what} ({cause}); training goes on{outlook}")
            self._warned.add(cause if len(self._warned) < _MAX_REMEMBERED else topic)

    def note(self, message: str, quietly: bool = False) -> None:
        """Keep with the run why something cannot be measured, and unless `quietly`, warn about it."""
        if message not in self._warned:
            self.notes.append(redact(message))
        if quietly:
            self._warned.add(message)
        self.warn(message, message)

    @contextmanager
    def guard(self, action: str, *, ours: bool = True, note: bool = False) -> Iterator[None]:
        """Warn once if `action` fails. With RLPROF_STRICT=1, a fault in our own code raises.

        Args:
            note: The failure leaves a gap in the figures, so its reason is kept with the run.
        """
        try:
            yield
        except Exception as error:
            if is_from_handler(error) or (ours and os.environ.get("RLPROF_STRICT") == "1"):
                raise
            _log_traceback(action)
            if note and action not in self._warned:
                self.notes.append(redact(f"could not {action} ({describe(error)})"))
            self.warn_of(error, action, f"could not {action}")
            self._warned.add(action)


def _log_traceback(action: str) -> None:
    if logger.isEnabledFor(logging.DEBUG):
        with suppress(ValueError):  # which is how logging fails when stderr is closed
            logger.debug("rlprof: could not %s\n%s", action, redact(traceback.format_exc()))


def log_warning(message: str) -> None:
    message = redact(message)
    if logger.hasHandlers():
        with suppress(ValueError):  # which is how logging fails when stderr is closed
            logger.warning("rlprof: %s", message)
    elif logger.isEnabledFor(logging.WARNING):
        record = logger.makeRecord(logger.name, logging.WARNING, __file__, 0, "rlprof: %s", (message,), None)
        if logger.filter(record):
            write_safely(sys.stderr, f"{record.getMessage()}\n")


def describe(error: BaseException) -> str:
    """One line, without the secrets that the error may quote."""
    text = ""
    with ignoring(Exception):  # even saying what it is may fail
        text = redact(" ".join(str(error).split()))
    return f"{type(error).__name__}: {text:.200}"

"""From Python 3.12 on, a fork warns if the process has threads. Ours must not be the cause of that warning."""

from __future__ import annotations

import contextlib
import os
import re
import sys
import threading
import warnings

# As `warnings.filterwarnings` would make it. That function has no inverse.
_FILTER = ("ignore", re.compile(r"This process \(pid=\d+\) is multi-threaded"), DeprecationWarning, None, 0)


def _before_fork() -> None:
    """Python may warn after the hooks that follow a fork, so the filter stays until the next fork or the run's end."""
    remove_filter()
    others = [thread for thread in threading.enumerate() if thread is not threading.current_thread()]
    if others and all(thread.name.startswith("rlprof-") for thread in others):
        warnings.filters.insert(0, _FILTER)  # type: ignore[attr-defined]


def remove_filter() -> None:
    with contextlib.suppress(ValueError):
        warnings.filters.remove(_FILTER)  # type: ignore[attr-defined]


if sys.version_info >= (3, 12) and hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=remove_filter)

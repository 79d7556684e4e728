"""Tells whether the process that had a user's MLflow run open has died, which leaves that run Running for ever."""

from __future__ import annotations

import hashlib
import socket
from collections.abc import Mapping
from typing import Any

import psutil

#: The start of a process is worked out from the wall clock, which may be set meanwhile.
_START_TOLERANCE_S = 60


def this_process() -> dict[str, Any]:
    process = psutil.Process()
    return {"host": _host(), "pid": process.pid, "started": process.create_time()}


def has_died(process: Mapping[str, Any], status: str) -> bool:
    """`process` is what `this_process` gave. On another machine only our own run's `status` tells."""
    if process.get("host") != _host():
        return status == "interrupted"
    try:
        found = psutil.Process(process["pid"])
        is_same = abs(found.create_time() - process["started"]) < _START_TOLERANCE_S
        return not is_same or found.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def _host() -> str:
    """Tells machines apart without naming them."""
    return hashlib.sha256(socket.gethostname().encode()).hexdigest()[:12]

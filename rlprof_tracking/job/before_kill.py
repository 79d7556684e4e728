"""Lets a member report before its parent terminates it, as the end of `with Pool()` does.

A member cannot do that in a handler of SIGTERM, since one that is stuck in C would then no longer die.
"""

from __future__ import annotations

import sys
import time
from types import ModuleType
from typing import Any

from rlprof_tracking.job.mailbox import Mailbox
from rlprof_tracking.measure.patch.patching import PatchSet
from rlprof_tracking.measure.patch.stubs import Original
from rlprof_tracking.records.interruptions import ignoring

_WAIT_S = 0.5
#: How much longer a member gets that has begun its report, as on an overloaded machine.
_GRACE_S = 2.0
_POLL_S = 0.002


class LastCall:
    """A pool terminates its workers one by one, so all are asked together, and all share one wait."""

    def __init__(self, mailbox: Mailbox, patches: PatchSet) -> None:
        self._mailbox = mailbox
        self._patches = patches
        self._deadlines: dict[int, float] = {}  # by the id of each process that has been asked
        patches.on_import("multiprocessing.process", self._follow_multiprocessing)
        patches.on_import("subprocess", self._follow_subprocess)

    def _follow_multiprocessing(self, module: ModuleType) -> None:
        for method in (module.BaseProcess.terminate, module.BaseProcess.kill):
            self._patches.everywhere(method, self._call_first)

    def _follow_subprocess(self, module: ModuleType) -> None:
        for method in (module.Popen.terminate, module.Popen.kill):
            self._patches.everywhere(method, self._call_first)

    def _call_first(self, original: Original, process: Any, /, *args: Any, **kwargs: Any) -> Any:
        with ignoring(OSError, ValueError):  # the run is over, or the process object closed
            if process.pid and self._mailbox.has(process.pid, "member"):
                self._wait_for(process.pid)
        return original(process, *args, **kwargs)

    def _wait_for(self, pid: int) -> None:
        now_s = time.monotonic()
        if now_s > self._deadlines.get(pid, 0) + _WAIT_S:
            siblings = list(getattr(sys.modules.get("multiprocessing.process"), "_children", ()))
            self._deadlines = dict.fromkeys([pid, *(sibling.pid for sibling in siblings)], now_s + _WAIT_S)
            for each in self._deadlines:
                if self._mailbox.has(each, "member"):
                    self._mailbox.put(each, "called")
        grace_s = 0.0
        while self._is_awaited(pid):
            if self._mailbox.has(pid, "reporting"):
                grace_s = _GRACE_S
            if time.monotonic() > self._deadlines[pid] + grace_s:
                return
            time.sleep(_POLL_S)
        self._mailbox.remove(pid, "member")
        self._mailbox.remove(pid, "reporting")

    def _is_awaited(self, pid: int) -> bool:
        return self._mailbox.has(pid, "called") and self._mailbox.has(pid, "member")

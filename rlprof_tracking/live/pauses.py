"""When a run is paused between two short calls of the training, and what ends the pause.

Completing a run costs far more than a short `learn()` does. So from the third call in quick succession, the end of a
call only undoes the patches. The run is completed when no call follows, or as soon as anything needs it complete.
"""

from __future__ import annotations

import threading
import time
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from rlprof_tracking.live.options import Options
from rlprof_tracking.live.publisher import Publisher
from rlprof_tracking.live.run import before_loading
from rlprof_tracking.live.users_end import before_users_end
from rlprof_tracking.measure.patch.patching import PatchSet

#: Calls are in quick succession if each ends within this long of the one before.
QUICK_S = 10.0
#: The wait for the next call is twice the time between the last two ends, and at least this.
MIN_WAIT_S = 1.0
_COMPLETE_ENDS = 2


class PausedRun(Protocol):
    options: Options
    publisher: Publisher

    def complete_pause(self) -> None: ...


class _Streak(NamedTuple):
    """Ends that came in quick succession."""

    ends: int
    last_s: float


# By run folder, since each call may bring a callback of its own.
paused: dict[Path, Any] = {}
_streaks: dict[Path, _Streak] = {}


def note_end(run_dir: Path) -> None:
    ends = _streaks[run_dir].ends if run_dir in _streaks else 0
    _streaks[run_dir] = _Streak(ends + 1, time.monotonic())


def wait_after(run_dir: Path, publisher: Publisher) -> float | None:
    """How long the run may pause after the call that is now ending; `None` if it is to be completed."""
    now_s = time.monotonic()
    for path, streak in list(_streaks.items()):
        if now_s - streak.last_s > QUICK_S:
            _streaks.pop(path, None)
    streak = _streaks.get(run_dir, _Streak(0, now_s))
    # A tracker that has kept the script waiting in vain does not get to do so again.
    needed = 1 if publisher.trackers.lagging else _COMPLETE_ENDS
    return max(2 * (now_s - streak.last_s), MIN_WAIT_S) if streak.ends >= needed else None


def complete(run_dir: Path) -> None:
    """Complete the run in this folder, if it is paused."""
    for run in list(paused.values()):
        if run_dir.resolve() in (run.options.run_dir.resolve(), run.publisher.run.run_dir.resolve()):
            run.complete_pause()


before_loading.append(complete)


class Pause:
    """Completes the run after `wait_s`, or before the user ends a tracker's run that it has joined."""

    def __init__(self, run: PausedRun, wait_s: float) -> None:
        self._run = run
        self._patches = PatchSet(liftable=False)
        self._timer = threading.Timer(wait_s, run.complete_pause)
        self._timer.name = "rlprof-pause"
        self._timer.daemon = True
        paused[run.options.run_dir] = run
        before_users_end(self._patches, run.publisher.trackers.users_ends(), run.complete_pause)
        self._timer.start()

    def end(self) -> None:
        self._timer.cancel()
        self._patches.undo()
        if paused.get(self._run.options.run_dir) is self._run:
            del paused[self._run.options.run_dir]

"""Weights & Biases: decides whether the figures go to the user's run or to one of our own."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from rlprof_tracking.records.update import RunInfo, Snapshot, Update
from rlprof_tracking.trackers.base import FullTracker, NotYet, TrackerOff, require
from rlprof_tracking.trackers.wandb_feed import WandbFeed
from rlprof_tracking.trackers.wandb_own import RunInProcess


class WandbTracker(FullTracker):
    """Sends to `run`, or else to a run of its own, which it finishes.

    Args:
        commit: Give each window a row of its own in `run`. Only for a script that logs nothing there itself.
    """

    name = "wandb"
    ends_for_good = True

    def __init__(self, run: Any = None, commit: bool = False) -> None:
        require("wandb")
        self._users_run = run
        self._commit = commit
        self._target: FullTracker = RunInProcess() if run is None else WandbFeed(run, owned=False, commit=commit)

    @classmethod
    def active(cls) -> WandbTracker | None:
        run = _active_run()
        return None if run is None else cls(run)

    @property
    def is_disabled(self) -> bool:
        return self._users_run is not None and bool(self._users_run.disabled)

    @property
    def location(self) -> dict[str, Any]:
        return self._target.location

    @property
    def users_run(self) -> str | None:
        return None if self._users_run is None else str(self._users_run.id)

    def carry_on(self, later: FullTracker) -> bool:
        return isinstance(later, WandbTracker) and later._users_run is self._users_run

    def users_ends(self) -> list[tuple[Any, object]]:
        if (run := self._users_run) is None:
            return []
        # Leaving `with wandb.init()` goes straight to the second.
        return [(type(run).finish, run), (type(run)._finish, run)]

    def prepare(self, run: RunInfo, adopt: bool = False) -> None:
        self._target.prepare(run, adopt)

    def open(self, run: RunInfo) -> None:
        theirs = _active_run()
        if self._users_run is None and theirs is not None and theirs.disabled:
            raise TrackerOff("W&B is disabled")
        try:
            self._target.open(run)
        except NotYet:
            if theirs is None:
                raise
            self._users_run = theirs
            self._target = WandbFeed(theirs, owned=False, commit=self._commit)
            self._target.open(run)

    def updates_kept(self, earlier: Mapping[str, Any]) -> int | None:
        return self._target.updates_kept(earlier)

    def recall(self, earlier: Callable[[], Iterable[Update]]) -> None:
        self._target.recall(earlier)

    def describe(self, run: RunInfo) -> None:
        self._target.describe(run)

    def send(self, updates: Sequence[Update]) -> None:
        self._target.send(updates)

    def take_snapshot(self, snapshot: Snapshot) -> None:
        self._target.take_snapshot(snapshot)

    def close(self, status: str, files: Sequence[Path]) -> None:
        self._target.close(status, files)


def _active_run() -> Any:
    return getattr(sys.modules.get("wandb"), "run", None)

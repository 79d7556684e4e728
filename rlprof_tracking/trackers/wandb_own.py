"""A W&B run of our own, which lives in a process of its own.

W&B reads its environment and logs in once for each process. After a run of ours in the script's process, it would
ignore what the script sets later, such as offline mode, the project or the account. `wandb_process` is the other end.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from rlprof_tracking.records.faults import log_warning
from rlprof_tracking.records.update import RunInfo, Snapshot, Update
from rlprof_tracking.trackers.base import FullTracker, NotYet, TrackerGone

_SERVE = "from rlprof_tracking.trackers.wandb_process import serve; serve()"
#: What the script may have set with `wandb.setup` or `wandb.login`, and our run should follow.
_SHARED_SETTINGS = ("mode", "base_url", "api_key", "entity", "project", "root_dir", "sweep_id")


class Opened(NamedTuple):
    """The answer to `open`."""

    location: dict[str, Any]  #: with `offline`, the folder that `wandb sync` takes, if the run is offline
    updates_kept: int | None
    lacks_account: bool


class RunInProcess(FullTracker):
    """Passes each call on to the process, and raises what it raises."""

    name = "wandb"

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._earlier: Mapping[str, Any] = {}
        self._opened: Opened | None = None
        self._is_pushed = False
        self._set_aside: str | None = None  # why W&B would give us no run but the script's

    @property
    def location(self) -> dict[str, Any]:
        return dict(self._opened.location if self._opened else self._earlier)

    def updates_kept(self, earlier: Mapping[str, Any]) -> int | None:
        if self._opened is not None:
            return self._opened.updates_kept
        return self._earlier.get("delivered")

    def prepare(self, run: RunInfo, adopt: bool = False) -> None:
        # Rows added to a user's run afterwards would shift its steps, so only a run of our own is taken up again.
        earlier = run.locations.get(self.name, {})
        self._earlier = earlier if earlier.get("owned") else {}
        self._opened = None
        self._is_pushed = adopt

    def open(self, run: RunInfo) -> None:
        if self._set_aside:
            raise NotYet(self._set_aside)
        if self._process is None or self._process.poll() is not None:
            self._process = _start_process()
        try:
            opened: Opened = self._call("open", run, dict(self._earlier), self._is_pushed, _scripts_settings())
        except (NotYet, TrackerGone) as error:
            self._set_aside = str(error) if isinstance(error, NotYet) else None
            self._end_process()
            raise
        self._opened = opened
        if opened.lacks_account:
            folder = opened.location["offline"]
            log_warning(f"W&B finds no account, so our run is offline; wandb sync uploads {folder}")

    def describe(self, run: RunInfo) -> None:
        self._call("describe", run)

    def send(self, updates: Sequence[Update]) -> None:
        self._call("send", list(updates))

    def take_snapshot(self, snapshot: Snapshot) -> None:
        self._call("take_snapshot", snapshot)

    def close(self, status: str, files: Sequence[Path]) -> None:
        self._call("close", status, [path.absolute() for path in files])
        self._end_process()

    def _call(self, method: str, *arguments: object) -> Any:
        process = self._process
        if process is None or process.stdin is None or process.stdout is None or process.poll() is not None:
            raise TrackerGone("the process of our W&B run has ended")
        try:
            pickle.dump((method, arguments), process.stdin)
            process.stdin.flush()
            answer = pickle.load(process.stdout)
        except (BrokenPipeError, EOFError):
            raise TrackerGone("the process of our W&B run has ended") from None
        if isinstance(answer, Exception):
            raise answer
        return answer

    def _end_process(self) -> None:
        """It is told in words: a forked env worker may hold the pipe open."""
        process = self._process
        self._process = None
        if process is not None and process.poll() is None:
            with contextlib.suppress(BrokenPipeError), process:
                assert process.stdin is not None
                pickle.dump(("exit", ()), process.stdin)


def _start_process() -> subprocess.Popen[bytes]:
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    environment.pop("WANDB_SERVICE", None)  # the script may end its own service at any time
    return subprocess.Popen(
        [sys.executable, "-c", _SERVE],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=environment,
        start_new_session=True,  # Ctrl-C is the script's, and the run is completed after it
    )


def _scripts_settings() -> dict[str, Any]:
    """Read past W&B's own getters, which would start a session."""
    session = getattr(sys.modules.get("wandb.sdk.wandb_setup"), "_singleton", None)
    if session is None or session._settings is None:
        return {}
    settings = {name: getattr(session._settings, name) for name in _SHARED_SETTINGS}
    return {name: value for name, value in settings.items() if value is not None}

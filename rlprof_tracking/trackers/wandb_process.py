"""The process that holds a W&B run of our own. It answers the calls of `wandb_own`, which come on standard input."""

from __future__ import annotations

import inspect
import os
import pickle
import secrets
import signal
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil

from rlprof_tracking.records.faults import describe
from rlprof_tracking.records.update import RunInfo, Snapshot, Update
from rlprof_tracking.trackers.base import NotYet, TrackerGone, TrackerOff
from rlprof_tracking.trackers.wandb_feed import WandbFeed
from rlprof_tracking.trackers.wandb_own import Opened

#: How long we outlive the script, to finish the run. W&B itself would try a dead server for days.
_GRACE_S = 60.0


def serve() -> None:
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # so that nothing which W&B prints gets among the answers
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a scheduler sends it to all, and the script then completes the run
    threading.Thread(target=_end_after, args=(psutil.Process(os.getppid()),), daemon=True).start()
    keeper = _RunKeeper()
    # If the script dies, this raises, and W&B marks the run as failed.
    while (call := pickle.load(sys.stdin.buffer))[0] != "exit":
        pickle.dump(_answer(keeper, *call), answers)
        answers.flush()


def _end_after(script: psutil.Process) -> None:
    while script.is_running():
        time.sleep(1)
    time.sleep(_GRACE_S)
    os._exit(1)


def _answer(keeper: _RunKeeper, method: str, arguments: Sequence[object]) -> object:
    try:
        return getattr(keeper, method)(*arguments)
    except (NotYet, TrackerGone) as error:
        return error
    except Exception as error:  # W&B's own classes would make the script import W&B
        return OSError(describe(error))


class _RunKeeper:
    def open(self, run: RunInfo, earlier: Mapping[str, Any], is_pushed: bool, given: dict[str, Any]) -> Opened:
        import wandb

        settings = wandb.setup(wandb.Settings(**given)).settings  # with the environment and the settings files
        if settings.mode == "disabled":
            raise TrackerOff("W&B is disabled")
        if settings.sweep_id or settings.launch or settings.fork_from or settings.resume_from:
            # Whatever we asked for, W&B would hand us the run that it has set aside for the script.
            raise NotYet("W&B has set a run aside for the script, as in a sweep, and the script has not opened it")
        lacks_account = settings.mode not in ("offline", "dryrun") and not has_account(settings)
        is_offline = lacks_account or settings.mode in ("offline", "dryrun")
        project = settings.project or earlier.get("project") or "rlprof"
        if project != earlier.get("project"):
            earlier = {}
        # An offline run counts its rows from 0, so under one id two of them would overwrite each other when synced.
        resumes = bool(earlier) and not is_offline and not earlier.get("offline")
        is_next_part = bool(earlier) and is_offline and not is_pushed
        self._run = wandb.init(
            name=run.name,
            id=earlier["id"] if resumes else secrets.token_hex(4),  # or it would be WANDB_RUN_ID
            project=project,
            resume="allow",  # or it would be WANDB_RESUME
            mode="offline" if is_offline else None,
            settings=wandb.Settings(console="off", silent=True, x_stats_pid=os.getppid()),
        )
        self._feed = WandbFeed(self._run, owned=True, commit=True)
        self._feed.open(run)
        location = self._feed.location
        if is_offline:
            location["offline"] = os.path.dirname(self._run.dir)
        # The server has the last word: the earlier run may have been deleted, or never have been synced.
        continues = is_next_part or self._run.resumed
        return Opened(location, earlier.get("delivered") if continues else None, lacks_account)

    def describe(self, run: RunInfo) -> None:
        self._feed.describe(run)

    def send(self, updates: Sequence[Update]) -> None:
        self._feed.send(updates)

    def take_snapshot(self, snapshot: Snapshot) -> None:
        self._feed.take_snapshot(snapshot)

    def close(self, status: str, files: Sequence[Path]) -> None:
        self._feed.close(status, files)
        self._run.finish(exit_code=int(status in ("failed", "interrupted")))


def has_account(settings: Any) -> bool:
    """As W&B's client sees it. `wandb.login` would also tell, but it writes the user's settings."""
    import wandb

    find = getattr(getattr(wandb.sdk.lib, "wbauth", None), "authenticate_session", None)
    if find is not None and "update_session" in inspect.signature(find).parameters:
        return find(host=settings.base_url, source="rlprof", prompt=False, update_session=False) is not None
    return bool(settings.identity_token_file or wandb.api.api_key)

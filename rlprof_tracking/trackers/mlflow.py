"""MLflow. Its fluent calls are never used: they would open a second run from our thread."""

from __future__ import annotations

import importlib.util
import math
import os
import sys
import tempfile
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from rlprof_tracking.records.keys import PREFIX, RUN_PREFIX, safe_name
from rlprof_tracking.records.own_files import usual_name, write_file
from rlprof_tracking.records.redaction import redact
from rlprof_tracking.records.update import RunInfo, Snapshot, Update
from rlprof_tracking.trackers import mlflow_page
from rlprof_tracking.trackers.base import FullTracker, TrackerGone, delivered_at, push_command, require
from rlprof_tracking.trackers.mlflow_address import DEFAULT_URI, absolute, is_missing, storable
from rlprof_tracking.trackers.mlflow_local import ready_database
from rlprof_tracking.trackers.mlflow_orphan import has_died, this_process
from rlprof_tracking.trackers.mlflow_stores import Row, Store, StoredRun, connect
from rlprof_tracking.trackers.mlflow_writer import BatchWriter

_STATUSES = {"failed": "FAILED", "interrupted": "KILLED"}
_DESCRIPTION = "mlflow.note.content"
#: Says which run was profiled into an MLflow run. A param cannot be changed, so only one can get it.
_CLAIM = f"{PREFIX}run_id"
_RUN_NAME = f"{PREFIX}run_name"
#: A user's run that was given a metric so long after our last window has been taken up by another process.
_TAKEN_UP_AFTER_MS = 300_000


class MlflowTracker(FullTracker):
    """Sends to the run `run_id`, or else to a run of its own, which it ends.

    Without any argument, it joins the run that `MLFLOW_RUN_ID` names.

    Args:
        tracking_uri: By default the one that MLflow is set to, or else `mlflow.db` in the working directory.
        experiment: The name of the experiment for a run of its own; by default the active one.
    """

    name = "mlflow"

    def __init__(self, run_id: str | None = None, tracking_uri: str | None = None, experiment: str | None = None):
        require("mlflow")
        import mlflow

        if not (run_id or tracking_uri or experiment):
            run_id = os.environ.get("MLFLOW_RUN_ID") or None
        is_set = bool(os.environ.get("MLFLOW_TRACKING_URI") or mlflow.is_tracking_uri_set())
        self._uri_is_chosen = bool(tracking_uri or is_set)
        self._given_uri = str(tracking_uri or (mlflow.get_tracking_uri() if is_set or run_id else DEFAULT_URI))
        self._uri = absolute(self._given_uri)
        self._given_id = run_id
        self._run_id = run_id
        self._owned = run_id is None
        self._parent_id: str | None = None  # of a run of ours that is nested in the user's
        self._users_name: str | None = None  # what MLflow calls the user's run
        self._is_in_use = False  # whether this process has the user's run open
        self._process: Mapping[str, Any] | None = None  # the one that has, or had
        self._is_pushed = False
        self._connection: Store | None = None
        # In MLflow's own order. An id holds only in the store that MLflow is set to.
        active = getattr(sys.modules.get("mlflow.tracking.fluent"), "_active_experiment_id", None)
        self._experiment = experiment or (None if active else os.environ.get("MLFLOW_EXPERIMENT_NAME"))
        self._experiment_id = active or os.environ.get("MLFLOW_EXPERIMENT_ID")
        self._experiment_uri = absolute(mlflow.get_tracking_uri()) if is_set or active else None

    @classmethod
    def joining(cls, run_id: str, tracking_uri: str | None = None) -> MlflowTracker:
        """For a run that this process has open, so that its store is known to work."""
        tracker = cls(run_id, tracking_uri)
        tracker._is_in_use = True
        tracker._process = this_process()
        return tracker

    @classmethod
    def active(cls) -> MlflowTracker | None:
        """For the calling thread's active run, or else the one that `mlflow run` has opened for this process."""
        mlflow = sys.modules.get("mlflow")
        if mlflow is not None and (run := mlflow.active_run()) is not None:
            return cls.joining(run.info.run_id)
        if os.environ.get("MLFLOW_RUN_ID") and (mlflow or importlib.util.find_spec("mlflow")):
            return cls()
        return None

    @property
    def _place(self) -> dict[str, Any]:
        return {"uri": storable(self._uri), "run_id": self._run_id, "owned": self._owned}

    @property
    def location(self) -> dict[str, Any]:
        more = {"parent_id": self._parent_id, "process": self._process, "run_name": self._users_name}
        return self._place | {key: value for key, value in more.items() if value}

    def updates_kept(self, earlier: Mapping[str, Any]) -> int | None:
        return delivered_at(earlier, self._place)

    @property
    def users_run(self) -> str | None:
        return self._given_id

    def carry_on(self, later: FullTracker) -> bool:
        return later.users_run == self.users_run

    def users_ends(self) -> list[tuple[Any, object]]:
        return [(sys.modules["mlflow"].MlflowClient.set_terminated, self._given_id)] if self._given_id else []

    def prepare(self, run: RunInfo, adopt: bool = False) -> None:
        """Take up the run's earlier place. With `adopt`, also if that was a run of the user's."""
        earlier = run.locations.get(self.name, {})
        self._is_pushed = adopt
        if self._given_id is not None:
            self._run_id = self._given_id
            self._owned = False
            self._parent_id = None
            if earlier.get("parent_id") == self._given_id:
                self._take_up(earlier)
        elif self._run_id is None and earlier.get("uri") and (adopt or earlier.get("owned")):
            self._choose_store(earlier)
            if absolute(earlier["uri"]) == storable(self._uri):
                self._take_up(earlier)
        self._connect()

    def _choose_store(self, earlier: Mapping[str, Any]) -> None:
        # A relative address that leads nowhere was meant for the directory in which the run began.
        is_astray = self._given_uri != self._uri and is_missing(self._uri)
        if self._uri_is_chosen and not is_astray:
            return
        self._uri = absolute(earlier["uri"])
        if self._is_pushed and earlier.get("run_id") and is_missing(self._uri):
            raise TrackerGone(f"set MLFLOW_TRACKING_URI, since this run's store is not at {self._uri}")

    def _take_up(self, earlier: Mapping[str, Any]) -> None:
        self._run_id = earlier.get("run_id")
        self._owned = bool(earlier.get("owned"))
        self._parent_id = earlier.get("parent_id")
        if self._is_pushed:
            self._process = earlier.get("process")

    def _connect(self) -> Store:
        if self._connection is None and self._is_in_use:
            # MLflow knows the open store by the address as it was given, and the directory may have changed since.
            self._connection = connect(self._given_uri)
            if self._given_uri != self._uri:
                self._uri = self._connection.sqlite_uri() or self._uri
        elif self._connection is None:
            ready_database(self._uri)
            self._connection = connect(self._uri)
        return self._connection

    def open(self, run: RunInfo) -> None:
        store = self._connect()
        self._id, stored = self._find_run(store, run)
        self._users_name = None if self._owned else redact(stored.tags.get("mlflow.runName", ""))
        self._artifact_uri = stored.artifact_uri
        self._writer = BatchWriter(store, self._id, stored)
        self._command = push_command(run.run_dir, self.name)
        self._latest_ms = run.started_unix_ms or _now_ms()  # up to when the run is known to have gone on
        self.describe(run)
        # A param is for good, and a run's first guesses, such as its device, settle with its first window.
        identity = {_CLAIM: run.id, _RUN_NAME: run.params.get(_RUN_NAME, "")}
        self._writer.write(params=identity, tags={**self._users_tags, **self._status_tags("running")})

    def describe(self, run: RunInfo) -> None:
        self._params = run.params
        self._users_tags = {f"{PREFIX}tag/{safe_name(key)}": value for key, value in run.tags.items()}

    def _find_run(self, store: Store, run: RunInfo) -> tuple[str, StoredRun]:
        if self._run_id is not None and (stored := store.run(self._run_id)) is not None:
            if not _holds_another(stored, run):
                if self._owned:
                    store.set_status(self._run_id, "RUNNING", None)
                return self._run_id, stored
            if not self._owned:
                self._parent_id = self._run_id
        elif not self._owned and not self._is_pushed:
            raise TrackerGone(f"the MLflow run {self._run_id} does not exist, or has been deleted")
        return self._create_run(store, run)

    def _create_run(self, store: Store, run: RunInfo) -> tuple[str, StoredRun]:
        parent = store.run(self._parent_id) if self._parent_id else None
        if parent is None:
            self._parent_id = None
        tags = {"mlflow.parentRunId": self._parent_id} if self._parent_id else {}
        experiment_id = parent.experiment_id if parent else self._find_experiment(store)
        self._run_id = store.create_run(experiment_id, run.name, tags, run.started_unix_ms or _now_ms())
        self._owned = True
        if (stored := store.run(self._run_id)) is None:
            raise ConnectionError("MLflow does not know the run that it has just made")
        return self._run_id, stored

    def _find_experiment(self, store: Store) -> str:
        from mlflow.tracking.default_experiment.registry import get_experiment_id
        from mlflow.utils.uri import is_databricks_uri

        if self._experiment:
            return store.experiment_id(self._experiment)
        if self._experiment_id and self._experiment_uri in (None, self._uri):
            return self._experiment_id
        if self._experiment_id and self._experiment_uri and not is_missing(self._experiment_uri):
            return store.experiment_id(connect(self._experiment_uri).experiment_name(self._experiment_id))
        if not is_databricks_uri(self._uri):
            return "0"
        if (notebooks := get_experiment_id()) in (None, "0"):
            raise TrackerGone("Databricks has no default experiment; set MLFLOW_EXPERIMENT_NAME")
        return str(notebooks)

    def _status_tags(self, status: str) -> dict[str, str]:
        return mlflow_page.status_tags(status, self._latest_ms, self._command)

    def _write(self, metrics: Sequence[Row], tags: Mapping[str, str]) -> None:
        self._writer.write(metrics, self._params, {**self._users_tags, **mlflow_page.under_short_names(tags), **tags})

    def send(self, updates: Sequence[Update]) -> None:
        # Of the run's figures only the latest matter, and MLflow takes those at the highest step for the latest.
        # They go first, since the run's page lists the keys in the order in which they came.
        last = updates[-1]
        whole = {key: value for key, value in last.metrics.items() if key.startswith(RUN_PREFIX)}
        rows = _rows(whole, last.unix_ms, max(last.step, last.highest_step))
        tags: dict[str, str] = {}
        for update in updates:
            # MLflow merges rows that are equal in all four fields, so sending one twice does no harm.
            of_window = {key: value for key, value in update.metrics.items() if not key.startswith(RUN_PREFIX)}
            rows += _rows(of_window, update.unix_ms, update.step)
            tags.update(update.texts)
            tags.update(mlflow_page.alert_tags(update))
        self._latest_ms = last.unix_ms
        self._write(rows, {**tags, **self._status_tags("running")})

    def take_snapshot(self, snapshot: Snapshot) -> None:
        self._latest_ms = snapshot.unix_ms
        tags = {**mlflow_page.run_tags(snapshot), **self._status_tags(snapshot.status)}
        # The description is the user's field: we fill it in a run of our own, until they write one.
        stored = self._connect().run(self._id) if self._owned else None
        if stored and stored.tags.get(_DESCRIPTION, mlflow_page.HEADING).startswith(mlflow_page.HEADING):
            tags[_DESCRIPTION] = mlflow_page.description(snapshot, self._command)
        # A metric cannot be deleted. NaN as its latest value sorts last, and passes no filter on its size.
        withdrawn = dict.fromkeys(filter(self._writer.has_metric, snapshot.withdrawn_metrics), math.nan)
        self._write(_rows(withdrawn, snapshot.unix_ms + 1, snapshot.highest_step), tags)
        self._writer.delete_tags(snapshot.withdrawn_texts)
        with tempfile.TemporaryDirectory() as folder:
            for name, content in snapshot.files.items():
                write_file(Path(folder, name), content)
            self._upload(Path(folder, name) for name in snapshot.files)

    def _upload(self, paths: Iterable[Path]) -> None:
        for path in paths:
            self._connect().upload(self._artifact_uri, path, PREFIX.rstrip("/"), usual_name(path))

    def close(self, status: str, files: Sequence[Path]) -> None:
        self._write([], self._status_tags(status))
        self._upload(files)
        if status == "running":
            return
        if self._owned:
            self._connect().set_status(self._id, _STATUSES.get(status, "FINISHED"), self._latest_ms)
        if self._is_pushed and self._process and has_died(self._process, status):
            self._end_orphan(self._parent_id if self._owned else self._id)

    def _end_orphan(self, run_id: str | None) -> None:
        """End the user's run, as its process would have if it had not been killed."""
        stored = self._connect().run(run_id) if run_id else None
        if run_id is None or stored is None or stored.status != "RUNNING":
            return
        if stored.last_metric_ms <= self._latest_ms + _TAKEN_UP_AFTER_MS:
            self._connect().set_status(run_id, "KILLED", max(self._latest_ms, stored.last_metric_ms))


def _rows(metrics: Mapping[str, float], unix_ms: int, step: int) -> list[Row]:
    return [{"key": key, "value": value, "timestamp": unix_ms, "step": int(step)} for key, value in metrics.items()]


def _now_ms() -> int:
    return int(time.time() * 1000)


def _holds_another(stored: StoredRun, run: RunInfo) -> bool:
    """Whether another run was profiled into it. Release 0.1.0 left only the name."""
    if _CLAIM in stored.params:
        return stored.params[_CLAIM] != run.id
    return stored.params.get(_RUN_NAME, run.name) != run.name

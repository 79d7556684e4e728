"""Finds runs in MLflow and fetches them back. A run's artifacts under `rlprof/` are a run folder."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from rlprof_tracking.records.folder import META, WINDOWS
from rlprof_tracking.records.keys import PREFIX
from rlprof_tracking.records.redaction import bare_address, redact
from rlprof_tracking.trackers.base import require
from rlprof_tracking.trackers.mlflow_address import DEFAULT_URI, absolute, is_missing, local_path

# MLflow's client takes these from the environment only. Left alone, it retries a dead server for minutes.
_CLIENT_SETTINGS = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
}

#: Each run is a download.
MAX_FOUND_RUNS = 500


class NotProfiledError(ValueError):
    """The MLflow run exists, and holds no run folder."""


def fetch_run(run_id: str, target: Path, tracking_uri: str | None = None) -> Path:
    """Download the run's source files below `target`, and return their folder. Raises `ValueError` if it cannot."""
    with client_for_run(run_id, tracking_uri) as client:
        stored = {item.path for item in client.list_artifacts(run_id, PREFIX.rstrip("/"))}
        for name in (META, WINDOWS):
            if PREFIX + name not in stored:
                raise NotProfiledError(
                    f"the MLflow run {run_id} has no artifact {PREFIX}{name}; a profiled run gets it when it "
                    "ends, or from rlprof push"
                )
            path = client.download_artifacts(run_id, PREFIX + name, str(target))
    return Path(path).parent


def fetch_labels(run_id: str, tracking_uri: str | None = None) -> dict[str, str]:
    """The MLflow run's parameters and tags."""
    with client_for_run(run_id, tracking_uri) as client:
        data = client.get_run(run_id).data
    return {**data.params, **data.tags}


def fetch_metrics(
    run_id: str, keys: re.Pattern[str], tracking_uri: str | None = None
) -> dict[str, list[tuple[int, float]]]:
    """Each metric whose key matches, as Unix milliseconds and values, oldest first."""
    with client_for_run(run_id, tracking_uri) as client:
        return {
            key: sorted((point.timestamp, point.value) for point in client.get_metric_history(run_id, key))
            for key in client.get_run(run_id).data.metrics
            if keys.fullmatch(key)
        }


def search_runs(experiments: Sequence[str], query: str, tracking_uri: str | None = None) -> list[str]:
    """The ids of the runs that match an MLflow filter, oldest first; in all experiments if none is named."""
    with _client(tracking_uri, "search the MLflow runs of") as client:
        named = [_experiment_id(client, name) for name in dict.fromkeys(experiments)]
        scopes = [[each] for each in named] or [[each.experiment_id for each in _pages(client.search_experiments)]]
        found: dict[str, None] = {}
        for scope in scopes:
            for run in _pages(client.search_runs, scope, query, order_by=["attributes.start_time ASC"]):
                found[run.info.run_id] = None
                if len(found) > MAX_FOUND_RUNS:
                    raise ValueError(f"over {MAX_FOUND_RUNS} MLflow runs match; narrow them down with --search")
    return list(found)


def _experiment_id(client: Any, name: str) -> str:
    experiment = client.get_experiment_by_name(name)
    if experiment is None or experiment.lifecycle_stage != "active":
        known = ", ".join(each.name for each in client.search_experiments(max_results=10))
        raise ValueError(f"there is no MLflow experiment {name!r}; the latest: {known or 'none'}")
    return str(experiment.experiment_id)


def _pages(search: Any, *arguments: object, **options: object) -> Iterator[Any]:
    page = search(*arguments, **options)
    yield from page
    while page.token:
        page = search(*arguments, **options, page_token=page.token)
        yield from page


def client_for_run(run_id: str, tracking_uri: str | None) -> contextlib.AbstractContextManager[Any]:
    if not re.fullmatch(r"\w[\w-]*", run_id):
        raise ValueError(f"{run_id!r} is not an MLflow run id")
    return _client(tracking_uri, f"fetch the MLflow run {run_id} from")


@contextlib.contextmanager
def _client(tracking_uri: str | None, doing: str) -> Iterator[Any]:
    """MLflow's errors become a `ValueError`, without the address's password."""
    require("mlflow")
    import mlflow
    from mlflow.exceptions import MlflowException

    uri = existing_store(tracking_uri)
    try:
        with _client_settings():
            yield mlflow.MlflowClient(uri)
    except MlflowException as error:
        reason = f"{bare_address(uri)}: {redact(str(error))}"
        raise ValueError(f"cannot {doing} {reason:.300}") from None


def existing_store(uri: str | None) -> str:
    """MLflow would create a database that is missing, only to find no run in it."""
    import mlflow

    uri = uri or (mlflow.get_tracking_uri() if mlflow.is_tracking_uri_set() else absolute(DEFAULT_URI))
    if is_missing(uri):
        raise ValueError(f"there is no MLflow database at {local_path(uri)}; set MLFLOW_TRACKING_URI or --tracking-uri")
    return uri


@contextlib.contextmanager
def _client_settings() -> Iterator[None]:
    added = {name: value for name, value in _CLIENT_SETTINGS.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]

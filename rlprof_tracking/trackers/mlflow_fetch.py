"""Fetches a run back from MLflow, where its artifacts under `rlprof/` are a run folder."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from rlprof_tracking.records.folder import META, WINDOWS
from rlprof_tracking.records.keys import PREFIX
from rlprof_tracking.trackers.base import require

# MLflow's client takes these from the environment only. Left alone, it retries a dead server for minutes.
_CLIENT_SETTINGS = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
}


def fetch_run(run_id: str, target: Path, tracking_uri: str | None = None) -> Path:
    """Download the run's source files below `target`, and return their folder. Raises `ValueError` if it cannot."""
    if not re.fullmatch(r"\w[\w-]*", run_id):
        raise ValueError(f"{run_id!r} is not an MLflow run id")
    require("mlflow")
    import mlflow
    from mlflow.exceptions import MlflowException

    uri = _existing_store(tracking_uri or (mlflow.get_tracking_uri() if mlflow.is_tracking_uri_set() else None))
    try:
        with _client_settings():
            client = mlflow.MlflowClient(uri)
            client.get_run(run_id)
            stored = {item.path for item in client.list_artifacts(run_id, PREFIX.rstrip("/"))}
            for name in (META, WINDOWS):
                if PREFIX + name not in stored:
                    raise ValueError(
                        f"the MLflow run {run_id} has no artifact {PREFIX}{name}; a profiled run gets it when it "
                        "ends, or from rlprof push"
                    )
                path = client.download_artifacts(run_id, PREFIX + name, str(target))
    except MlflowException as error:
        reason = re.sub(r"(?<=://)[^/\s]*@", "", f"{uri}: {error}")
        raise ValueError(f"cannot fetch the MLflow run {run_id} from {reason:.300}") from None
    return Path(path).parent


def _existing_store(uri: str | None) -> str:
    """MLflow would create a database that is missing, only to find no run in it."""
    uri = uri or f"sqlite:///{Path('mlflow.db').resolve().as_posix()}"
    path = uri.removeprefix("sqlite:///").partition("?")[0]
    if uri.startswith("sqlite:///") and not Path(path).is_file():
        raise ValueError(f"there is no MLflow database at {path}; set MLFLOW_TRACKING_URI or --tracking-uri")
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

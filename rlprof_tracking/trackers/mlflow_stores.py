"""The few calls that we make to MLflow: to a server, or straight to a database or a folder."""

from __future__ import annotations

import contextlib
import inspect
import math
import secrets
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

_TIMEOUT_S = 10
_BUSY = (429, 502, 503, 504)
_MISSING = "RESOURCE_DOES_NOT_EXIST"

Row = dict[str, Any]  #: of a metric: key, value, timestamp, step


@dataclass(frozen=True)
class StoredRun:
    experiment_id: str
    status: str
    artifact_uri: str
    metrics: Sequence[str]  #: their keys
    last_metric_ms: int  #: in Unix time; 0 if there is none
    params: Mapping[str, str]
    tags: Mapping[str, str]


def connect(uri: str) -> Store:
    from mlflow import MlflowClient
    from mlflow.store.tracking.rest_store import RestStore

    client = MlflowClient(uri)
    is_server = isinstance(client._tracking_client.store, RestStore)
    return Server(client) if is_server else Store(client)


class Store:
    """Through MLflow's own store. Unlike the client, that prints nothing and draws no name from `random`."""

    def __init__(self, client: Any) -> None:
        self._client = client
        self._store = client._tracking_client.store
        self.keeps_files = type(self._store).__name__ == "FileStore"  #: one for each key, in a tree of folders

    def sqlite_uri(self) -> str | None:
        """The absolute address of the file that it has open, if it is a SQLite database."""
        if not self._client.tracking_uri.startswith("sqlite"):
            return None
        with self._store.engine.connect() as connection:
            file = connection.exec_driver_sql("PRAGMA database_list").first().file
        return f"sqlite:///{Path(file).as_posix()}"

    def _get_run(self, run_id: str) -> Any:
        return self._store.get_run(run_id)

    def run(self, run_id: str) -> StoredRun | None:
        """`None` if it has been deleted."""
        from mlflow.exceptions import MlflowException

        try:
            run = self._get_run(run_id)
        except MlflowException as error:
            if error.error_code == _MISSING:
                return None
            raise
        if run.info.lifecycle_stage == "deleted":
            return None
        return StoredRun(
            experiment_id=run.info.experiment_id,
            status=run.info.status,
            artifact_uri=run.info.artifact_uri,
            metrics=list(run.data.metrics),
            last_metric_ms=max((metric.timestamp for metric in run.data.to_proto().metrics), default=0),
            params=run.data.params,
            tags=run.data.tags,
        )

    def experiment_name(self, experiment_id: str) -> str:
        return str(self._store.get_experiment(experiment_id).name)

    def _find_experiment(self, name: str) -> str | None:
        found = self._store.get_experiment_by_name(name)
        return None if found is None else str(found.experiment_id)

    def _create_experiment(self, name: str) -> str:
        if not self.keeps_files:
            return str(self._client.create_experiment(name))
        # The file store would draw on the global random state for one id in ten.
        experiment_id = str(10**17 + secrets.randbelow(10**17))
        return str(self._store._create_experiment_with_id(name, experiment_id, None, None))

    def experiment_id(self, name: str) -> str:
        """It is made if it is missing, unless a job that started with us is quicker."""
        from mlflow.exceptions import MlflowException

        try:
            return self._find_experiment(name) or self._create_experiment(name)
        except MlflowException:
            if found := self._find_experiment(name):
                return found
            raise

    def create_run(self, experiment_id: str, name: str, tags: Mapping[str, str], start_ms: int) -> str:
        return str(self._client.create_run(experiment_id, start_ms, dict(tags), name).info.run_id)

    def set_status(self, run_id: str, status: str, end_ms: int | None) -> None:
        from mlflow.entities import RunStatus

        self._store.update_run_info(run_id, RunStatus.from_string(status), end_ms, None)

    def delete_tag(self, run_id: str, key: str) -> None:
        self._store.delete_tag(run_id, key)

    def log(self, run_id: str, metrics: Sequence[Row], params: Mapping[str, str], tags: Mapping[str, str]) -> None:
        from mlflow.entities import Metric, Param, RunTag

        self._store.log_batch(
            run_id,
            [Metric(**row) for row in metrics],
            [Param(*item) for item in params.items()],
            [RunTag(*item) for item in tags.items()],
        )

    def upload(self, artifact_uri: str, path: Path, folder: str, name: str) -> None:
        from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
        from mlflow.store.artifact.http_artifact_repo import HttpArtifactRepository
        from mlflow.store.artifact.mlflow_artifacts_repo import MlflowArtifactsRepository
        from mlflow.utils.credentials import get_default_host_creds
        from mlflow.utils.uri import add_databricks_profile_info_to_artifact_uri

        uri = self._client.tracking_uri
        if artifact_uri.startswith("mlflow-artifacts:"):  # older releases would resolve it by the process's own URI
            artifact_uri = MlflowArtifactsRepository.resolve_uri(artifact_uri, uri)
        repository = get_artifact_repository(add_databricks_profile_info_to_artifact_uri(artifact_uri, uri))
        if isinstance(repository, HttpArtifactRepository):
            with path.open("rb") as content:
                endpoint = quote(f"/{folder}/{name}")
                answer = _request(get_default_host_creds(artifact_uri), "PUT", endpoint, data=content)
            # A server may be set to take files only through links that it signs, which is the client's business.
            wants_link = getattr(repository, "_is_artifacts_presigned_only", bool)
            if answer.ok or answer.status_code in _BUSY or not wants_link():
                _content(answer, None)
                return
        if path.name == name:
            repository.log_artifact(str(path), folder)
            return
        with tempfile.TemporaryDirectory() as scratch:  # an artifact takes its file's name
            repository.log_artifact(str(shutil.copyfile(path, Path(scratch, name))), folder)


class Server(Store):
    """Through the REST API. The client's own retries take minutes and draw on the global random state."""

    def _call(self, method: str, path: str, field: str | None, **body: Any) -> Any:
        arguments = {"params" if method == "GET" else "json": body}
        answer = _request(self._store.get_host_creds(), method, f"/api/2.0/mlflow/{path}", **arguments)
        return _content(answer, field)

    def _get_run(self, run_id: str) -> Any:
        from mlflow.entities import Run
        from mlflow.protos.service_pb2 import GetRun
        from mlflow.utils.proto_json_utils import parse_dict

        answer = GetRun.Response()
        parse_dict({"run": self._call("GET", "runs/get", "run", run_id=run_id)}, answer)
        return Run.from_proto(answer.run)

    def experiment_name(self, experiment_id: str) -> str:
        return str(self._call("GET", "experiments/get", "experiment", experiment_id=experiment_id)["name"])

    def _find_experiment(self, name: str) -> str | None:
        from mlflow.exceptions import MlflowException

        try:
            found = self._call("GET", "experiments/get-by-name", "experiment", experiment_name=name)
            return str(found["experiment_id"])
        except MlflowException as error:
            if error.error_code == _MISSING:
                return None
            raise

    def _create_experiment(self, name: str) -> str:
        return str(self._call("POST", "experiments/create", "experiment_id", name=name))

    def create_run(self, experiment_id: str, name: str, tags: Mapping[str, str], start_ms: int) -> str:
        facts = {"experiment_id": experiment_id, "run_name": name, "start_time": start_ms}
        return str(self._call("POST", "runs/create", "run", **facts, tags=_pairs(tags))["info"]["run_id"])

    def set_status(self, run_id: str, status: str, end_ms: int | None) -> None:
        self._call("POST", "runs/update", "run_info", run_id=run_id, status=status, end_time=end_ms)

    def delete_tag(self, run_id: str, key: str) -> None:
        self._call("POST", "runs/delete-tag", None, run_id=run_id, key=key)

    def log(self, run_id: str, metrics: Sequence[Row], params: Mapping[str, str], tags: Mapping[str, str]) -> None:
        rows = [{**row, "value": "NaN"} if math.isnan(row["value"]) else row for row in metrics]  # JSON has no NaN
        body = {"metrics": rows, "params": _pairs(params), "tags": _pairs(tags)}
        self._call("POST", "runs/log-batch", None, run_id=run_id, **body)


def _pairs(values: Mapping[str, str]) -> list[dict[str, str]]:
    return [{"key": key, "value": value} for key, value in values.items()]


def _request(credentials: Any, method: str, endpoint: str, **arguments: Any) -> Any:
    """One try, with a time-out."""
    from mlflow.utils.rest_utils import http_request

    if "retry_timeout_seconds" in inspect.signature(http_request).parameters:  # Databricks' SDK has retries of its own
        arguments["retry_timeout_seconds"] = 1
    return http_request(
        credentials, endpoint, method, max_retries=0, timeout=_TIMEOUT_S, raise_on_status=False, **arguments
    )


def _content(answer: Any, field: str | None) -> Any:
    """The answer's `field`, or `None` for a request that MLflow answers with an empty object.

    Raises unless MLflow itself has taken the request: a proxy's login page comes with status 200 too.
    """
    from mlflow.exceptions import RestException

    content: Any = None
    with contextlib.suppress(ValueError):
        content = answer.json() if answer.content or answer.request.method != "PUT" else {}  # as a file server's
    if not answer.ok:
        if isinstance(content, dict) and "error_code" in content:
            raise RestException(content)
        raise ConnectionError(f"MLflow answered {answer.status_code}: {answer.text[:200]}")
    lost_its_body = any(earlier.request.method != answer.request.method for earlier in answer.history)
    is_mlflows = isinstance(content, dict) and (field in content if field else not content)
    if lost_its_body or not is_mlflows:
        raise ConnectionError(f"the answer is not MLflow's; is it a login page? It begins: {answer.text[:80]}")
    return content.get(field)

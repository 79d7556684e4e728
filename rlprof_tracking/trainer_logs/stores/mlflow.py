"""An MLflow run's metrics, parameters and system metrics."""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from rlprof_tracking.records.keys import PREFIX
from rlprof_tracking.trainer_logs.log import LoggedScalar, TrainerLog, rows_of
from rlprof_tracking.trainer_logs.table import TrainerTable

# With MLFLOW_SYSTEM_METRICS_NODE_ID, each machine's keys carry its name.
GPU_KEY = re.compile(r"system/(?:(?P<node>.+)/)?gpu_(?P<index>\d{1,4})_utilization_percentage")
_STATUSES = {"FAILED": "failed", "KILLED": "interrupted"}


def read_mlflow_log(client: Any, run_id: str, tables: Sequence[TrainerTable]) -> TrainerLog:
    """`client` is an `MlflowClient`. Each key takes a request, so only those that a table reads are fetched."""
    run = client.get_run(run_id)
    log = TrainerLog(
        source=f"mlflow:{run_id}",
        name=run.info.run_name or run_id,
        status=_STATUSES.get(run.info.status, "finished"),
        started_unix_ms=run.info.start_time or 0,
        config={key.replace("/", "."): value for key, value in run.data.params.items() if not key.startswith(PREFIX)},
    )
    if run.info.status == "RUNNING":
        log.notes.append("MLflow has not been told of this run's end, so it may still be going")
    scalars = []
    for key in run.data.metrics:
        if GPU_KEY.fullmatch(key):
            for point in client.get_metric_history(run_id, key):
                log.add_reading(key, point.timestamp, point.value)
        elif any(table.own_key(key) for table in tables):
            history = client.get_metric_history(run_id, key)
            scalars += [LoggedScalar(point.timestamp, point.step, key, point.value) for point in history]
    scalars.sort()
    calls = groupby(scalars, key=lambda scalar: scalar.unix_ms)  # the numbers of one call share their time
    log.rows = [row for _, call in calls for row in rows_of(call)]
    return log

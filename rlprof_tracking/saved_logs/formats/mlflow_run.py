"""The GPU gauges among an MLflow run's system metrics."""

from __future__ import annotations

import numpy as np

from rlprof_tracking.saved_logs.dates import Timestamps
from rlprof_tracking.saved_logs.log_rows import LogRows
from rlprof_tracking.trackers.mlflow_fetch import fetch_metrics
from rlprof_tracking.trainer_logs.stores.mlflow import GPU_KEY


def read_mlflow_run(run_id: str, tracking_uri: str | None) -> LogRows:
    metrics = fetch_metrics(run_id, GPU_KEY, tracking_uri)
    if not metrics:
        raise ValueError(
            "the run has no system/gpu_N_utilization_percentage; MLflow logs it on a machine with a GPU, "
            "if MLFLOW_ENABLE_SYSTEM_METRICS_LOGGING=true and nvidia-ml-py is installed"
        )
    rows = LogRows("the run's system metrics")
    times_ms = []
    for key, points in metrics.items():
        time_ms, util_pct = np.array(points, np.float64).T
        wrong = (util_pct < 0) | (util_pct > 100)
        if wrong.any():
            raise ValueError(f"{key} = {util_pct[wrong][0]:g} is outside 0-100")
        gpu = GPU_KEY.sub(lambda match: f"{match['node'] or 'system'}/{match['index']}", key)
        rows.extend([0] * len(points), [gpu] * len(points), util_pct)
        times_ms.append(time_ms)
    rows.stamps = Timestamps(np.concatenate(times_ms), unix=True, tick_ms=0)
    return rows

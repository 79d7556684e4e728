"""TensorBoard's event files. Those of one folder are one run, which each restart gives another file."""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Sequence
from pathlib import Path

from rlprof_tracking.trainer_logs.log import LoggedScalar, TrainerLog, rows_of

EVENT_FILES = "*tfevents*"


def read_events(path: Path, files: Sequence[Path]) -> TrainerLog:
    folder = path if path.is_dir() else path.parent
    log = TrainerLog(str(path), folder.resolve().name)
    rows_by_file = [rows_of(_scalars(file, log)) for file in files if file.is_file()]
    log.rows = heapq.merge(*rows_by_file, key=lambda row: row.unix_ms)
    return log


def _scalars(file: Path, log: TrainerLog) -> Iterator[LoggedScalar]:
    try:
        from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
        from tensorboard.util.tensor_util import make_ndarray
    except ImportError:
        raise ImportError(f"reading {file} needs TensorBoard: pip install 'rlprof-tracking[tensorboard]'") from None

    for event in LegacyEventFileLoader(str(file)).Load():  # it ends at a record that is cut off
        unix_ms = round(event.wall_time * 1000)
        log.started_unix_ms = min(log.started_unix_ms or unix_ms, unix_ms)
        for value in event.summary.value:
            if value.HasField("simple_value"):
                yield LoggedScalar(unix_ms, event.step, value.tag, value.simple_value)
            elif value.HasField("tensor") and not value.tensor.tensor_shape.dim:
                yield LoggedScalar(unix_ms, event.step, value.tag, make_ndarray(value.tensor).item())

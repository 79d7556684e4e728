"""Makes a run folder of a run that has none here: one that lies in MLflow, or another trainer's log."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

from rlprof_tracking.live.defaults import default_log_dir
from rlprof_tracking.records import folder
from rlprof_tracking.records.interruptions import ignoring
from rlprof_tracking.records.meta import RunMeta
from rlprof_tracking.records.own_files import usual_name
from rlprof_tracking.records.window import Window
from rlprof_tracking.records.writer import RunWriter
from rlprof_tracking.trackers.mlflow_fetch import NotProfiledError, client_for_run, fetch_run
from rlprof_tracking.trainer_logs import stores
from rlprof_tracking.trainer_logs.gathering import NoTimersError
from rlprof_tracking.trainer_logs.run import read_log
from rlprof_tracking.trainer_logs.stores.mlflow import read_mlflow_log
from rlprof_tracking.trainer_logs.stores.wandb import read_service_run
from rlprof_tracking.trainer_logs.table import tables_for

MLFLOW = "mlflow:"
WANDB = "wandb:"
LATEST = "latest"
#: A writer holds only so many.
_WINDOWS_A_WRITE = 5000


def is_remote(source: str) -> bool:
    return source.startswith((MLFLOW, WANDB))


def resolve(source: str) -> str:
    """For "latest", unless a file has that name: the run in the default folder that was measured last."""
    if source != LATEST or os.path.lexists(source):
        return source
    log_dir = default_log_dir()
    if not (runs := runs_by_age(log_dir)):
        raise ValueError(f"there is no run in {log_dir}, so none is the latest; name its folder, or set RLPROF_LOG_DIR")
    return str(runs[-1])


def runs_by_age(log_dir: Path) -> list[Path]:
    """The run folders in `log_dir` and in its sweeps, by when they were last measured, the latest last."""
    metas = [*log_dir.glob(f"*/{folder.META}"), *log_dir.glob(f"*/*/{folder.META}")]
    found = {meta.parent for meta in metas if folder.is_our_meta(meta)}
    return sorted((path for path in found if path.parent not in found), key=lambda path: (_last_active_ms(path), path))


def _last_active_ms(run_dir: Path) -> int:
    """File times would change when a run is copied."""
    times = [0]
    with ignoring(OSError, ValueError):
        times.append(folder.read_meta(run_dir).started_unix_ms)
        times.append(folder.last_window(run_dir).unix_ms)
    return max(times)


def logs_in(path: Path) -> list[Path]:
    """What may be trainers' logs at `path`."""
    if not path.is_dir():
        return [path] if path.exists() else []
    if folder.source_path(path, folder.WINDOWS).exists() or folder.holds_run(path):
        return []
    return [log for log in stores.logs_under(path) if usual_name(log) != folder.WINDOWS]


def holds_runs(path: Path) -> bool:
    """Whether runs of ours lie under it. Their trackers' files may lie there too, and must not count again."""
    return any(path.rglob(folder.WINDOWS)) or any(map(folder.is_our_meta, path.rglob(folder.META)))


def fetch_into(scratch: Path, source: str, trainer: str | None, tracking_uri: str | None) -> Path:
    """Returns the run's folder, which lies in `scratch`."""
    if source.startswith(MLFLOW):
        return _fetch_from_mlflow(scratch, source.removeprefix(MLFLOW), trainer, tracking_uri)
    tables = tables_for(trainer)
    is_served = source.startswith(WANDB)
    log = read_service_run(source.removeprefix(WANDB)) if is_served else stores.open_path(Path(source))
    return write_run(scratch / "log", *read_log(log, tables))


def _fetch_from_mlflow(scratch: Path, run_id: str, trainer: str | None, tracking_uri: str | None) -> Path:
    try:
        stored = fetch_run(run_id, scratch, tracking_uri)
    except NotProfiledError as error:
        stored = None
        lack = str(error)
    # What `rlprof push` has made of the timers is read anew, since the run may have gone on.
    if stored is not None and not trainer and not folder.read_meta(stored).read_from:
        return stored
    tables = tables_for(trainer)
    with client_for_run(run_id, tracking_uri) as client:
        log = read_mlflow_log(client, run_id, tables)
    try:
        return write_run(scratch / "log", *read_log(log, tables))
    except NoTimersError as error:
        if stored is None:
            raise NoTimersError(f"{lack}. And {error}") from None
        return stored


def write_run(run_dir: Path, meta: RunMeta, windows: Iterable[Window]) -> Path:
    writer = RunWriter(run_dir)
    try:
        for count, window in enumerate(windows, 1):
            writer.add(window)
            if count % _WINDOWS_A_WRITE == 0:
                writer.write(meta, {})
        writer.write(meta, {})
    finally:
        writer.close()
    return run_dir

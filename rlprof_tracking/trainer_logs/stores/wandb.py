"""A W&B run: from its folder on disk, or from the service."""

from __future__ import annotations

import importlib.util
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from dateutil.parser import isoparse

from rlprof_tracking.records.redaction import redact
from rlprof_tracking.trainer_logs.log import LogRow, TrainerLog, flattened

RUN_FILES = "*.wandb"
_GPU_KEY = re.compile(r"(?:system[./])?gpu\.\d+\.gpu(?:/l:.+)?")
_STATUSES = {"failed": "failed", "crashed": "interrupted", "killed": "interrupted"}
#: The service gives only a sample of a run's system metrics.
_SYSTEM_SAMPLES = 10_000


def read_run_file(path: Path, files: Sequence[Path]) -> TrainerLog:
    _require_wandb(str(path))
    log = TrainerLog(str(path), files[0].stem.removeprefix("run-"))
    log.rows = (row for file in files for row in _stored_rows(file, log))
    return log


def read_service_run(run_path: str) -> TrainerLog:
    """`run_path` is ENTITY/PROJECT/ID."""
    source = f"wandb:{run_path}"
    if not re.fullmatch(r"[^/]+/[^/]+/(runs/)?[^/]+", run_path):
        raise ValueError(f"{source} names no W&B run; write wandb:ENTITY/PROJECT/ID")
    _require_wandb(source)
    log = TrainerLog(source, run_path.rpartition("/")[2])
    log.rows = _served_rows(run_path, log)
    return log


def _require_wandb(source: str) -> None:
    if importlib.util.find_spec("wandb") is None:
        raise ImportError(f"reading {source} needs W&B: pip install 'rlprof-tracking[wandb]'")


def _served_rows(run_path: str, log: TrainerLog) -> Iterator[LogRow]:
    import wandb

    try:
        run = wandb.Api().run(run_path)
        log.name = run.name or log.name
        log.status = _STATUSES.get(run.state, "finished")
        log.started_unix_ms = _unix_ms(run.created_at)
        log.config = flattened(run.config, ".")
        for sample in run.history(samples=_SYSTEM_SAMPLES, stream="system", pandas=False):
            _add_readings(log, sample, round(sample["_timestamp"] * 1000))
        yield from map(_row, run.scan_history())
    except (wandb.Error, ValueError) as error:
        raise ValueError(redact(f"cannot fetch {log.source}: {error}")) from None


def _stored_rows(file: Path, log: TrainerLog) -> Iterator[LogRow]:
    for record in _records(file):
        kind = record["type"]
        content = record.get(kind, {})
        if kind == "history":
            yield _row(content.get("item", {}))
        elif kind == "stats" and "timestamp" in content:
            _add_readings(log, content.get("item", {}), _unix_ms(content["timestamp"]))
        elif kind == "config":
            log.config.update(flattened(content.get("update", {}), "."))
        elif kind == "run":
            log.config.update(flattened(content.get("config", {}).get("update", {}), "."))
            log.name = content.get("display_name") or log.name
            log.started_unix_ms = log.started_unix_ms or _unix_ms(content.get("start_time"))
        elif kind == "exit" and content.get("exit_code"):
            log.status = "failed"


def _records(file: Path) -> Iterator[dict[str, Any]]:
    """W&B's package has no reader of its own file but this command."""
    command = [sys.executable, "-m", "wandb", "leet", "inspect", "--json", str(file.resolve())]
    has_records = False
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile("w+") as errors:
        # In a folder of its own, so that it neither writes beside the run nor takes ./wandb for its package.
        quiet = {**os.environ, "WANDB_ERROR_REPORTING": "false", "WANDB_DIR": scratch}
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, cwd=scratch, env=quiet) as reader:
            for line in reader.stdout or ():
                has_records = True
                yield json.loads(line)
        if reader.returncode and not has_records:
            errors.seek(0)
            reason = errors.read().strip().rpartition("\n")[2]
            raise ValueError(redact(f"W&B cannot read {file} ({reason}); it takes a release with `wandb leet inspect`"))


def _row(metrics: Mapping[str, Any]) -> LogRow:
    return LogRow(metrics.get("_step"), metrics, round((metrics.get("_timestamp") or 0) * 1000))


def _add_readings(log: TrainerLog, sample: Mapping[str, Any], unix_ms: int) -> None:
    for key, value in sample.items():
        if _GPU_KEY.fullmatch(key):
            log.add_reading(key, unix_ms, value)


def _unix_ms(utc_time: str | None) -> int:
    return round(isoparse(utc_time.removesuffix("Z") + "Z").timestamp() * 1000) if utc_time else 0

"""`rlprof push`: sends a stored run to trackers, or the part of it that they lack."""

from __future__ import annotations

import argparse
import hashlib
import shlex
import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from rlprof_tracking.cli.output import print_json, warn
from rlprof_tracking.cli.run_sources import RUN_HELP, add_source_flags, named_run
from rlprof_tracking.live.run import Run, load_run
from rlprof_tracking.live.sources import MLFLOW, is_remote, write_run
from rlprof_tracking.records import folder
from rlprof_tracking.records.keys import safe_name
from rlprof_tracking.records.writer import RunWriter
from rlprof_tracking.report.text import location_text, printable
from rlprof_tracking.trackers.choose import BY_NAME
from rlprof_tracking.trackers.mlflow import MlflowTracker
from rlprof_tracking.trackers.mlflow_fetch import existing_store
from rlprof_tracking.trackers.push import for_the_user, push


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help=RUN_HELP)
    parser.add_argument("--tracker", action="append", required=True, choices=list(BY_NAME), help="repeatable")
    log_dir_help = "where a run that has no folder gets one (default: rlprof_runs)"
    parser.add_argument("--log-dir", type=Path, default="rlprof_runs", metavar="DIR", help=log_dir_help)
    add_source_flags(parser)


def execute(args: argparse.Namespace) -> int:
    locations = push_run(named_run(args.run, args), args.run, args)
    if args.json:
        print_json({"trackers": locations})
    else:
        for name, location in locations.items():
            print(printable(_outcome(name, location)))
    return 0


def push_run(run: Run, source: str, args: argparse.Namespace) -> dict[str, dict[str, Any]]:
    """Send it to `args.tracker`. Returns where each has it."""
    if run.meta.status == "running":
        raise ValueError(f"{run.run_dir} is still running; push it when it has ended")
    if run.is_temporary:
        run = _with_lasting_folder(run, source, args.log_dir)
    run.assume_figures_shown()
    summary = run.summary()
    writer = None
    try:
        writer = RunWriter(run.run_dir)
        writer.write(run.meta, run.derived_files(summary))
    except BlockingIOError:
        raise
    except OSError as error:
        warn(f"cannot write to the run folder ({error}), so a second push would make a second copy")
    files = folder.run_files(run.run_dir)
    snapshot = run.snapshot(summary, {})
    try:
        for name in dict.fromkeys(args.tracker):
            tracker = _mlflow_tracker(source, args.tracking_uri) if name == "mlflow" else None
            run.meta.trackers[name] = push(name, run.info(), run.updates, run.meta.status, files, snapshot, tracker)
            if writer is not None:
                writer.write(run.meta, {})
    finally:
        if writer is not None:
            writer.close()
    return {name: for_the_user(run.meta.trackers[name]) for name in args.tracker}


def _mlflow_tracker(source: str, tracking_uri: str | None) -> MlflowTracker:
    """A run that was read from MLflow goes back into that same run."""
    if source.startswith(MLFLOW):
        return MlflowTracker(source.removeprefix(MLFLOW), existing_store(tracking_uri))
    return MlflowTracker(tracking_uri=tracking_uri)


def _with_lasting_folder(run: Run, source: str, log_dir: Path) -> Run:
    """One source always gets the same folder, so that a second push adds to the first and makes no copy."""
    whole_name = source if is_remote(source) else str(Path(source).expanduser().resolve())
    digest = hashlib.sha256(whole_name.encode(errors="replace")).hexdigest()[:8]
    run_dir = log_dir.expanduser().absolute() / f"{safe_name(run.meta.name)}-{digest}"
    meta = run.meta
    if folder.holds_run(run_dir):
        earlier = folder.read_meta(run_dir)
        meta.trackers = earlier.trackers
        meta.started_unix_ms = earlier.started_unix_ms
        folder.source_path(run_dir, folder.WINDOWS).unlink(missing_ok=True)
    # Trackers need times, and a console log has none. It is taken to have ended just now.
    length_ms = run.history.totals()[0].wall_ns // 10**6
    meta.started_unix_ms = meta.started_unix_ms or int(time.time() * 1000) - length_ms
    windows = []
    unix_ms = meta.started_unix_ms
    for window in folder.read_windows(run.run_dir):
        unix_ms = window.unix_ms or unix_ms + window.wall_ns // 10**6
        windows.append(replace(window, unix_ms=unix_ms))
    return load_run(write_run(run_dir, meta, windows))


def _outcome(name: str, location: Mapping[str, Any]) -> str:
    count = location["delivered"]
    if offline_folder := location.get("offline"):
        command = f"wandb sync {shlex.quote(offline_folder)}"
        return f"{name} is offline, so nothing was uploaded; {command} uploads the {count} windows"
    return f"{name} has every window, {count} in all ({location_text(location)})"

"""`rlprof push`: sends a stored run to trackers, or the part of it that they lack."""

from __future__ import annotations

import argparse
import shlex
from collections.abc import Mapping
from typing import Any

from rlprof_tracking.cli.output import print_json, warn
from rlprof_tracking.live.run import load_run
from rlprof_tracking.records import folder
from rlprof_tracking.records.writer import RunWriter
from rlprof_tracking.report.text import location_text, printable
from rlprof_tracking.trackers.choose import BY_NAME
from rlprof_tracking.trackers.push import for_the_user, push


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run folder")
    parser.add_argument("--tracker", action="append", required=True, choices=list(BY_NAME), help="repeatable")


def execute(args: argparse.Namespace) -> int:
    run = load_run(args.run)
    if run.meta.status == "running":
        raise ValueError(f"{run.run_dir} is still running; push it when it has ended")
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
            run.meta.trackers[name] = push(name, run.info(), run.updates, run.meta.status, files, snapshot)
            if writer is not None:
                writer.write(run.meta, {})
    finally:
        if writer is not None:
            writer.close()
    locations = {name: for_the_user(run.meta.trackers[name]) for name in args.tracker}
    if args.json:
        print_json({"trackers": locations})
    else:
        for name, location in locations.items():
            print(printable(_outcome(name, location)))
    return 0


def _outcome(name: str, location: Mapping[str, Any]) -> str:
    count = location["delivered"]
    if offline_folder := location.get("offline"):
        command = f"wandb sync {shlex.quote(offline_folder)}"
        return f"{name} is offline, so nothing was uploaded; {command} uploads the {count} windows"
    return f"{name} has every window, {count} in all ({location_text(location)})"

"""`rlprof analyze`: the profiler's figures from a saved log, trace or table, or from an MLflow run's GPU gauges."""

from __future__ import annotations

import argparse
import math
from importlib.resources import files
from pathlib import Path
from typing import Any

from rlprof_tracking.cli.output import print_json, warn
from rlprof_tracking.cli.push import push_run
from rlprof_tracking.cli.run_sources import add_source_flags, named_run
from rlprof_tracking.live.defaults import default_log_dir
from rlprof_tracking.live.run import Run
from rlprof_tracking.live.sources import MLFLOW, WANDB, logs_in
from rlprof_tracking.records.user_files import TooLargeError
from rlprof_tracking.report.terminal import print_summary
from rlprof_tracking.report.text import location_text, printable
from rlprof_tracking.saved_logs.analyze import Hints, analyze, analyze_mlflow_run
from rlprof_tracking.saved_logs.gpu_rows import MAX_GPUS
from rlprof_tracking.saved_logs.sending import send
from rlprof_tracking.saved_logs.terminal import print_result
from rlprof_tracking.trackers.choose import BY_NAME, check_choices
from rlprof_tracking.trainer_logs.gathering import NoTimersError

_YEAR_S = 365 * 86_400


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = files("rlprof_tracking.saved_logs").joinpath("how_files_are_read.txt").read_text("utf-8")
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    add = parser.add_argument
    add(
        "source",
        metavar="FILE",
        help="a log of nvidia-smi, gpustat or dcgmi dmon, a W&B chart's CSV, a torch.profiler trace, a table or JSON "
        "arguments; a trainer's log; or mlflow:RUN_ID, for that run's system metrics and its trainer's timers",
    )
    add("--columns", metavar="A,B,...", help="the names of all the columns, for a table with no header")
    add("--period-s", type=float, metavar="S", help="the time between readings, for a log with no timestamps")
    add("--gpu-count", type=int, metavar="N", help="how many GPUs take turns, for a log with no index column")
    add("--phases", type=Path, metavar="CSV", help="a table of intervals (start_ms,end_ms,phase) that go with a log")
    add("--phases-offset-s", type=float, metavar="S", help="the time from the log's first reading to the phases' 0")
    add("--phase", action="append", default=[], metavar="NAME", help="a trace annotation to use as a phase; repeatable")
    add_source_flags(parser)
    add("--tracker", action="append", default=[], choices=BY_NAME, help="send the result to a new run; repeatable")
    add("--log-dir", type=Path, metavar="DIR", help="where --tracker keeps its files")


def execute(args: argparse.Namespace) -> int:
    _check_values(args)
    check_choices(args.tracker)
    notes: list[str] = []
    columns = None if args.columns is None else [name.strip() for name in args.columns.split(",")]
    hints = Hints(columns, args.period_s, args.gpu_count, args.phases, args.phases_offset_s, args.phase)
    result, run = _read(args, hints, notes)
    locations = {}
    if args.tracker and result:
        locations = send(result, Path(args.source), args.tracker, args.log_dir or default_log_dir())
    elif args.tracker and run:
        locations = push_run(run, args.source, args)
    summary = run.summary() if run else {}
    for note in notes:
        warn(note)
    if args.json:
        print_json(summary | result)
    else:
        print_result(result)
        if summary:
            print_summary(summary, None)
        for name, location in locations.items():
            print(printable(f"Sent to {name}: {location_text(location)}"))
    return 0


def _read(args: argparse.Namespace, hints: Hints, notes: list[str]) -> tuple[dict[str, Any], Run | None]:
    """The figures of the GPU readings or the table, and the run that a trainer's timers make. One may be missing."""
    source = args.source
    path = Path(source)
    if source.startswith(WANDB) or (path.is_dir() and logs_in(path)) or (args.trainer and path.is_file()):
        return {}, named_run(source, args)
    try:
        if not source.startswith(MLFLOW):
            return analyze(path, hints, notes), None
        result = analyze_mlflow_run(source.removeprefix(MLFLOW), args.tracking_uri, hints, notes)
    except TooLargeError:
        raise
    except ValueError:
        run = _trainers_run(args) if source.startswith(MLFLOW) or path.is_file() else None
        if run is None:
            raise
        notes.clear()
        return {}, run
    return result, _trainers_run(args)


def _trainers_run(args: argparse.Namespace) -> Run | None:
    try:
        run = named_run(args.source, args)
    except NoTimersError:
        return None
    return run if run.meta.timed_by_trainer and run.is_temporary else None


def _check_values(args: argparse.Namespace) -> None:
    if args.tracking_uri and not args.source.startswith(MLFLOW):
        raise ValueError("--tracking-uri is for mlflow:RUN_ID; for --tracker mlflow, set MLFLOW_TRACKING_URI")
    if args.period_s is not None and not 1e-6 <= args.period_s <= _YEAR_S:
        raise ValueError(f"--period-s must be a positive number of seconds, at most a year; got {args.period_s:g}")
    if args.gpu_count is not None and not 1 <= args.gpu_count <= MAX_GPUS:
        raise ValueError(f"--gpu-count must be from 1 to {MAX_GPUS}, got {args.gpu_count}")
    if args.phases_offset_s is not None:
        if not args.phases:
            raise ValueError("--phases-offset-s needs --phases")
        if not math.isfinite(args.phases_offset_s):
            raise ValueError(f"--phases-offset-s must be a number of seconds, got {args.phases_offset_s:g}")

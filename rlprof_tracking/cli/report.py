"""`rlprof report`: prints a stored run's summary, and rebuilds the files that follow from its windows."""

from __future__ import annotations

import argparse
from pathlib import Path

from rlprof_tracking.cli.output import print_json, warn
from rlprof_tracking.cli.run_sources import RUN_HELP, add_source_flags, named_run
from rlprof_tracking.records.folder import REPORT
from rlprof_tracking.report.terminal import print_summary


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help=f"{RUN_HELP}; the run may still be going")
    parser.add_argument("--html", metavar="FILE", type=Path, help="also write the report to this file")
    add_source_flags(parser)


def execute(args: argparse.Namespace) -> int:
    run = named_run(args.run, args)
    summary = run.summary()
    report = None
    try:
        if not run.is_temporary:
            report = run.write_derived(summary)
    except OSError as error:
        warn(f"could not rebuild the report: {error}")
    if args.html is not None:
        report = args.html
        report.parent.mkdir(parents=True, exist_ok=True)
        report.write_text(run.live_files(summary)[REPORT], "utf-8")
    if args.json:
        print_json(summary)
    else:
        print_summary(summary, report)
    return 0

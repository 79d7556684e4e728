"""`rlprof report`: prints a stored run's summary, and rebuilds the files that follow from its windows."""

from __future__ import annotations

import argparse

from rlprof_tracking.cli.output import print_json, warn
from rlprof_tracking.live.run import load_run
from rlprof_tracking.report.terminal import print_summary


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run folder; the run may still be going")


def execute(args: argparse.Namespace) -> int:
    run = load_run(args.run)
    summary = run.summary()
    try:
        report = run.write_derived(summary)
    except OSError as error:
        report = None
        warn(f"could not rebuild the report: {error}")
    if args.json:
        print_json(summary)
    else:
        print_summary(summary, report)
    return 0

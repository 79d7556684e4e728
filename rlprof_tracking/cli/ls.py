"""`rlprof ls`: a line for each of the latest runs."""

from __future__ import annotations

import argparse
from pathlib import Path

from rlprof_tracking.accounting.inventory import read_usage
from rlprof_tracking.accounting.terminal import print_listing
from rlprof_tracking.accounting.usage import run_row
from rlprof_tracking.cli.output import print_json, warn
from rlprof_tracking.cli.quantities import positive_count
from rlprof_tracking.live.defaults import default_log_dir
from rlprof_tracking.live.sources import runs_by_age


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", nargs="?", type=Path, metavar="DIR", help="a folder of runs (default: your log_dir, or rlprof_runs)")
    add("-n", "--limit", type=positive_count, default=30, metavar="N", help="list the latest N runs (default: 30)")


def execute(args: argparse.Namespace) -> int:
    log_dir = args.folder.expanduser() if args.folder else default_log_dir()
    if args.folder and not log_dir.is_dir():
        raise ValueError(f"{log_dir} {'is not a folder' if log_dir.exists() else 'does not exist'}")
    paths = runs_by_age(log_dir)
    rows = []
    for path in paths[-args.limit :]:
        try:
            rows.append(run_row(read_usage(path)))
        except (ValueError, OSError) as error:
            warn(f"skipped {path}: {error}")
    earlier = max(len(paths) - args.limit, 0)
    if args.json:
        print_json({"runs": rows, "earlier_runs": earlier})
    else:
        print_listing(rows, earlier, log_dir)
    return 0

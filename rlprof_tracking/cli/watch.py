"""`rlprof watch`: follows a run from its folder until it ends."""

from __future__ import annotations

import argparse
import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rlprof_tracking.cli.quantities import positive_amount
from rlprof_tracking.live.run import load_run, read_run
from rlprof_tracking.live.sources import LATEST
from rlprof_tracking.records import folder
from rlprof_tracking.report.watch import View, show_views, view_of

#: Reading a long run takes a while, and may use only this share of a core beside the training.
_CPU_SHARE = 0.05


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "It only reads the run's folder. Ctrl-C ends the view and not the run. --json prints a line for each change."
    )
    add = parser.add_argument
    add("run", nargs="?", default=LATEST, metavar="RUN", help="a run folder (default: latest)")
    add("--interval-s", type=positive_amount, default=2.0, metavar="S", help="how often to look (default: 2)")
    add("--once", action="store_true", help="show the run as it is now, and exit")


def execute(args: argparse.Namespace) -> int:
    run = load_run(args.run)
    if run.is_temporary:
        raise ValueError(f"{args.run} is no run folder, so it cannot be watched; rlprof report reads it as it is now")
    views = _views(run.run_dir, args.interval_s, args.once)
    if args.json:
        for view in views:
            print(json.dumps(view.summary, allow_nan=False), flush=True)
    else:
        show_views(views)
    return 0


def _views(run_dir: Path, interval_s: float, once: bool) -> Iterator[View]:
    """One at first, and one after each change."""
    shown: Any = None
    while True:
        began_s = time.process_time()
        state = (folder.read_meta(run_dir).status, folder.windows_size(run_dir))
        if state != shown:
            shown = state
            run = read_run(run_dir)
            yield view_of(run.summary(), run.history, run_dir)
            if once or run.meta.status != "running":
                return
        time.sleep(max(interval_s, (time.process_time() - began_s) / _CPU_SHARE))

"""`rlprof compare`: which setting is faster, which reaches a return cheaper, and why."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from rlprof_tracking.analysis.compare import compare_runs, slower_runs
from rlprof_tracking.cli.output import print_json
from rlprof_tracking.cli.quantities import finite
from rlprof_tracking.cli.run_sources import RUN_HELP, RunSources, add_source_flags
from rlprof_tracking.report.comparison import print_comparison
from rlprof_tracking.report.comparison_html import render_comparison
from rlprof_tracking.report.comparison_verdict import verdict
from rlprof_tracking.report.text import pct, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "example: rlprof compare rlprof_runs/ppo-* --by n_epochs --target-return 100 --html page.html"
    add = parser.add_argument
    add("runs", metavar="RUN", nargs="*", help=f"{RUN_HELP}; or a folder of runs; the baseline first")
    add_source_flags(parser)
    by_help = "group by this tag or setting; repeatable (default: runs that differ only in their seed form a group)"
    add("--by", action="append", default=[], metavar="KEY", help=by_help)
    add("--target-return", type=finite, metavar="X", help="compare what it costs to reach X (default: the runs' own)")
    add("--html", metavar="FILE", type=Path, help="also write the comparison as a web page")
    fail_help = "exit with status 1 if a group makes over N %% fewer steps per second than the baseline"
    add("--fail-slower-pct", metavar="N", type=float, help=fail_help)
    add = parser.add_argument_group("runs from MLflow").add_argument
    add("--experiment", action="append", default=[], metavar="NAME", help="the runs of this experiment; repeatable")
    add("--search", metavar="FILTER", help="the runs that match this MLflow filter, such as \"tags.project = 'maze'\"")


def execute(args: argparse.Namespace) -> int:
    limit = args.fail_slower_pct
    if limit is not None and not 0 <= limit < 100:
        raise ValueError(f"--fail-slower-pct must be at least 0 and below 100, got {limit:g}")
    sources = RunSources(args.trainer, args.tracking_uri, args.by, args.target_return)
    for source in args.runs:
        sources.add(source)
    if args.experiment or args.search is not None:
        sources.add_search(args.experiment, args.search or "")
    runs, target = sources.finish()
    if len(runs) < 2:
        raise ValueError(f"two or more runs are required, got {len(runs)} (see rlprof compare --help)")
    comparison = compare_runs(runs, args.by, target)
    comparison = {"verdict": verdict(comparison), **comparison, "notes": [*sources.notes, *comparison["notes"]]}
    # Within one group a check of groups could never fail.
    checked = comparison["groups"] if len(comparison["groups"]) > 1 else comparison["runs"]
    slower = {} if limit is None else slower_runs(checked, limit)
    if args.html is not None:
        args.html.parent.mkdir(parents=True, exist_ok=True)
        args.html.write_text(render_comparison(comparison, runs), "utf-8")
    if args.json:
        print_json(comparison if limit is None else {**comparison, "passed": not slower})
    else:
        print_comparison(comparison)
    for name, loss in slower.items():
        failure = f"rlprof: {name} is {pct(loss)} slower than {checked[0]['name']} (limit: {limit:g} %)"
        print(printable(failure), file=sys.stderr)
    return int(bool(slower))

"""`rlprof compare`: which setting is faster, which reaches a return cheaper, and why."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rlprof_tracking.analysis.compare import compare_runs, slower_runs
from rlprof_tracking.analysis.compare.pace import BASES
from rlprof_tracking.cli.output import print_json
from rlprof_tracking.cli.quantities import finite
from rlprof_tracking.cli.run_sources import RUN_HELP, RunSources, add_search_flags, add_source_flags
from rlprof_tracking.records.meta import BROKEN_STATUSES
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
    fail_help = (
        "exit with status 1 if a group makes over N %% fewer steps per second than the baseline, "
        "whatever the noise, or a run failed or was interrupted"
    )
    add("--fail-slower-pct", metavar="N", type=float, help=fail_help)
    basis_help = "compare wall time a step (default), or CPU time, which other jobs on the machine hardly change"
    add("--basis", choices=BASES, default="wall", help=basis_help)
    add_search_flags(parser)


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
    comparison = compare_runs(runs, args.by, target, args.basis)
    comparison = {"verdict": verdict(comparison), **comparison, "notes": [*sources.notes, *comparison["notes"]]}
    failures = [] if limit is None else _failures(comparison, limit)
    if args.html is not None:
        args.html.parent.mkdir(parents=True, exist_ok=True)
        args.html.write_text(render_comparison(comparison, runs), "utf-8")
    if args.json:
        print_json(comparison if limit is None else {**comparison, "passed": not failures, "failures": failures})
    else:
        print_comparison(comparison)
    for failure in failures:
        print(printable(f"rlprof: {failure}"), file=sys.stderr)
    return int(bool(failures))


def _failures(comparison: Mapping[str, Any], limit_pct: float) -> list[str]:
    broken = [run for run in comparison["runs"] if run["status"] in BROKEN_STATUSES]
    if broken:  # its speed says nothing of the code, and it may have none
        return [f"{run['name']} did not finish (its status is {run['status']})" for run in broken]
    # Within one group a check of groups could never fail.
    checked = comparison["groups"] if len(comparison["groups"]) > 1 else comparison["runs"]
    basis = " by CPU time" if comparison["basis"] == "cpu" else ""
    doubt = "; the runs were starved unequally, so try --basis cpu" if comparison["starved_unequally"] else ""
    return [
        f"{name} is {pct(loss)} slower than {checked[0]['name']}{basis} (limit: {limit_pct:g} %){doubt}"
        for name, loss in slower_runs(checked, limit_pct).items()
    ]

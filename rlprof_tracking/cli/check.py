"""`rlprof check`: applies alert rules to a stored run, and exits with status 1 if one is breached or the run broke."""

from __future__ import annotations

import argparse

from rlprof_tracking.analysis.metrics import run_metrics
from rlprof_tracking.analysis.rules import check_run, parse_rule
from rlprof_tracking.cli.output import print_json
from rlprof_tracking.cli.run_sources import RUN_HELP, add_source_flags, named_run
from rlprof_tracking.records.meta import BROKEN_STATUSES
from rlprof_tracking.report.text import number, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "A run that failed or was interrupted fails the check, whatever its figures."
    parser.add_argument("run", metavar="RUN", help=RUN_HELP)
    add_source_flags(parser)
    rule_help = 'fail if this holds, such as "idle_fraction_pct > 60"; repeatable'
    parser.add_argument("--rule", action="append", required=True, help=rule_help)


def execute(args: argparse.Namespace) -> int:
    rules = [parse_rule(text) for text in args.rule]
    run = named_run(args.run, args)
    metrics, texts = run_metrics(run.meta, run.history)
    status = run.meta.status
    is_broken = status in BROKEN_STATUSES
    try:
        results = check_run(rules, metrics, texts)
    except ValueError:  # a rule's figure was not measured
        if not is_broken:
            raise
        results = []
    passed = not is_broken and not any(result["breached"] for result in results)
    if args.json:
        print_json({"passed": passed, "status": status, "rules": results})
    else:
        for result in results:
            mark = "BREACHED" if result["breached"] else "ok"
            print(printable(f"{mark:8}  {result['rule']}  (it is {number(result['value'])})"))
        if is_broken:
            print(f"FAILED    the run did not finish  (its status is {status})")
    return int(not passed)

"""`rlprof check`: applies alert rules to a stored run, and exits with status 1 if one is breached."""

from __future__ import annotations

import argparse

from rlprof_tracking.analysis.metrics import run_metrics
from rlprof_tracking.analysis.rules import check_run, parse_rule
from rlprof_tracking.cli.output import print_json
from rlprof_tracking.cli.run_sources import RUN_HELP, add_source_flags, named_run
from rlprof_tracking.report.text import number, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help=RUN_HELP)
    add_source_flags(parser)
    rule_help = 'fail if this holds, such as "idle_fraction_pct > 60"; repeatable'
    parser.add_argument("--rule", action="append", required=True, help=rule_help)


def execute(args: argparse.Namespace) -> int:
    rules = [parse_rule(text) for text in args.rule]
    run = named_run(args.run, args)
    metrics, texts = run_metrics(run.meta, run.history)
    results = check_run(rules, metrics, texts)
    breached = any(result["breached"] for result in results)
    if args.json:
        print_json({"passed": not breached, "rules": results})
    else:
        for result in results:
            mark = "BREACHED" if result["breached"] else "ok"
            print(printable(f"{mark:8}  {result['rule']}  (it is {number(result['value'])})"))
    return int(breached)

"""`rlprof usage`: the hours and cost of all the runs under some folders."""

from __future__ import annotations

import argparse

from rlprof_tracking.accounting.inventory import usage_under
from rlprof_tracking.accounting.terminal import compute_statement, print_usage
from rlprof_tracking.cli.output import print_json, warn
from rlprof_tracking.cli.quantities import finite
from rlprof_tracking.cli.run_sources import add_source_flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    sources_help = "searched for runs at any depth; or a trainer's log, mlflow:RUN_ID or wandb:ENTITY/PROJECT/ID"
    parser.add_argument("sources", nargs="+", metavar="DIR", help=sources_help)
    add_source_flags(parser)
    parser.add_argument("--by", metavar="TAG", help="a row for each value of this tag, such as project, user or grant")
    target_help = "also what each row spent to reach a return of X (default: the runs' own target)"
    parser.add_argument("--target-return", type=finite, metavar="X", help=target_help)
    parser.add_argument("--markdown", action="store_true", help="print a compute statement for a paper")


def execute(args: argparse.Namespace) -> int:
    if args.markdown and args.json:
        raise ValueError("give either --markdown or --json")
    usage = usage_under(args.sources, args.by, args.target_return, warn, args.trainer, args.tracking_uri)
    if args.json:
        print_json(usage)
    elif args.markdown:
        print(compute_statement(usage))
    else:
        print_usage(usage)
    return 0

"""`rlprof usage`: the hours and cost of all the runs under some folders."""

from __future__ import annotations

import argparse
from pathlib import Path

from rlprof_tracking.accounting.inventory import usage_under
from rlprof_tracking.accounting.terminal import compute_statement, print_usage
from rlprof_tracking.cli.output import print_json, warn
from rlprof_tracking.cli.quantities import finite


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folders", type=Path, nargs="+", metavar="DIR", help="searched for runs at any depth")
    parser.add_argument("--by", metavar="TAG", help="a row for each value of this tag, such as project, user or grant")
    target_help = "also what each row spent to reach a return of X (default: the runs' own target)"
    parser.add_argument("--target-return", type=finite, metavar="X", help=target_help)
    parser.add_argument("--markdown", action="store_true", help="print a compute statement for a paper")


def execute(args: argparse.Namespace) -> int:
    if args.markdown and args.json:
        raise ValueError("give either --markdown or --json")
    usage = usage_under([path.expanduser() for path in args.folders], args.by, args.target_return, warn)
    if args.json:
        print_json(usage)
    elif args.markdown:
        print(compute_statement(usage))
    else:
        print_usage(usage)
    return 0

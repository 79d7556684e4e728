"""`rlprof usage`: the hours and cost of many runs, and which of them wasted most."""

from __future__ import annotations

import argparse

from rlprof_tracking.accounting.inventory import Inventory
from rlprof_tracking.accounting.terminal import compute_statement, print_usage
from rlprof_tracking.cli.output import print_json, warn
from rlprof_tracking.cli.quantities import finite, positive_count
from rlprof_tracking.cli.run_sources import add_search_flags, add_source_flags
from rlprof_tracking.live.defaults import default_log_dir

_USUAL_TOP = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Without DIR or a search it reads your log_dir. example: rlprof usage --experiment lab --top 10"
    sources_help = "searched for runs at any depth; or a trainer's log, mlflow:RUN_ID or wandb:ENTITY/PROJECT/ID"
    parser.add_argument("sources", nargs="*", metavar="DIR", help=sources_help)
    add_source_flags(parser)
    add_search_flags(parser)
    top_help = (
        f"list the N runs whose best finding would have saved most (default: {_USUAL_TOP} with a search, else none)"
    )
    parser.add_argument("--top", type=positive_count, metavar="N", help=top_help)
    parser.add_argument("--by", metavar="TAG", help="a row for each value of this tag, such as project, user or grant")
    target_help = "also what each row spent to reach a return of X (default: the runs' own target)"
    parser.add_argument("--target-return", type=finite, metavar="X", help=target_help)
    parser.add_argument("--markdown", action="store_true", help="print a compute statement for a paper")


def execute(args: argparse.Namespace) -> int:
    if args.markdown and args.json:
        raise ValueError("give either --markdown or --json")
    is_search = bool(args.experiment) or args.search is not None
    inventory = Inventory(args.trainer, args.tracking_uri, warn)
    if is_search:
        inventory.add_search(args.experiment, args.search or "")
    for source in args.sources or ([] if is_search else [str(default_log_dir())]):
        inventory.add(source)
    usage = inventory.usage(args.by, args.target_return, args.top or (_USUAL_TOP if is_search else None))
    if args.json:
        print_json(usage)
    elif args.markdown:
        print(compute_statement(usage))
    else:
        print_usage(usage)
    return 0

"""`rlprof plan`: the hours and cost of an experiment, from pilot runs or from a rate."""

from __future__ import annotations

import argparse

from rlprof_tracking.accounting.plan import DEFAULT_MARGIN, Sizing, join_pilots, make_plan, read_pilot, size_by_target
from rlprof_tracking.accounting.terminal import print_plan
from rlprof_tracking.analysis.compare.learning import shared_target
from rlprof_tracking.cli.output import print_json, warn
from rlprof_tracking.cli.quantities import amount, count, finite, positive_amount, positive_count
from rlprof_tracking.cli.run_sources import add_source_flags, named_run


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("runs", nargs="*", metavar="RUN", help="the pilot's run folder or log, or those of several seeds")
    add_source_flags(parser)
    size = parser.add_mutually_exclusive_group().add_argument
    steps_help = "env steps of one run, such as 50e6 or 50M; for a language model, its trainer's steps"
    size("--steps", type=positive_count, metavar="N", help=steps_help)
    target_help = "in place of --steps: those that the pilots needed to reach X (default: their own target)"
    size("--target-return", type=finite, metavar="X", help=target_help)
    add("--seeds", type=positive_count, default=1, metavar="S", help="runs of each configuration (default: 1)")
    add("--configs", type=positive_count, default=1, metavar="C", help="configurations (default: 1)")
    add("--steps-per-s", type=positive_amount, metavar="N", help="in place of the pilot's steady rate")
    add("--gpus", type=count, metavar="N", help="held by one run (default: the pilot's; without a pilot, 1)")
    add("--price-per-hour", type=amount, metavar="N", help="of one whole run (default: the pilot's)")
    add("--currency", metavar="CODE", help="(default: the pilot's)")
    add(
        "--margin",
        type=positive_amount,
        nargs=2,
        default=DEFAULT_MARGIN,
        metavar=("LOW", "HIGH"),
        help="factors on the ideal time (default: {} {})".format(*DEFAULT_MARGIN),
    )


def execute(args: argparse.Namespace) -> int:
    low, high = args.margin
    if not 1 <= low <= high:
        raise ValueError(f"--margin takes factors with 1 <= LOW <= HIGH, such as 1.2 1.5; got {low:g} {high:g}")
    runs = (named_run(source, args) for source in args.runs)
    pilots = [(run.meta, run.history) for run in runs]
    target = shared_target(meta for meta, _ in pilots) if args.target_return is None else args.target_return
    if args.steps is not None:
        sizing = Sizing(args.steps)
    elif target is not None:
        sizing = size_by_target(pilots, target)
    else:
        raise ValueError("--steps or --target-return is required (see rlprof plan --help)")
    seeds = [read_pilot(meta, history) for meta, history in pilots]
    plan = make_plan(
        join_pilots(seeds) if seeds else None,
        sizing=sizing,
        seeds=args.seeds,
        configs=args.configs,
        margin=(low, high),
        rate=args.steps_per_s,
        gpus=args.gpus,
        price_per_hour=args.price_per_hour,
        currency=args.currency,
    )
    for warning in plan["warnings"]:
        warn(warning)
    if args.json:
        print_json(plan)
    else:
        print_plan(plan)
    return 0

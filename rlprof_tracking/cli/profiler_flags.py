"""The profiler's options as command-line flags, for `rlprof run` and `rlprof sweep`."""

from __future__ import annotations

import argparse
import os
from typing import Any

from rlprof_tracking.live.options import Budget
from rlprof_tracking.trackers.choose import BY_NAME

_BUDGETS = ("gpu_hours", "wall_hours", "cost")
_PLAIN = (
    "log_dir", "run_name", "interval_s", "gpu_trace", "hotspots", "children", "target_return", "alerts",
    "price_per_hour", "currency", "verbose",
)  # fmt: skip


def add_profiler_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("profiler options").add_argument
    add("--tracker", "--trackers", action="append", metavar="NAME", help=f"{', '.join(BY_NAME)}, auto or none")
    add("--log-dir", metavar="DIR", help="where run folders go (default: rlprof_runs)")
    add("--run-name", metavar="NAME", help="an existing name resumes that run")
    add("--interval-s", type=float, metavar="S", help="length of a window (default: 10)")
    add("--device", action="append", help='"cpu" or "cuda:N"; repeatable (default: the model\'s)')
    add("--gpu-trace", action="store_true", default=None, help="trace a few stretches for exact GPU time by phase")
    add("--no-hotspots", action="store_false", default=None, dest="hotspots", help="use only timers, and no sampler")
    add("--no-children", action="store_false", default=None, dest="children", help="leave child processes out")
    add("--target-return", type=float, metavar="X", help="report what it took to reach this mean return")
    add("--alert", action="append", dest="alerts", metavar="RULE", help='such as "max_speedup > 1.5"; repeatable')
    for name in _BUDGETS:
        add(f"--budget-{name.replace('_', '-')}", type=float, metavar="N", help="stop when this much is spent")
    add("--price-per-hour", type=float, metavar="N", help="of the whole job")
    add("--currency", metavar="CODE")
    add("--tag", action="append", metavar="KEY=VALUE", help="repeatable")
    add("--quiet", action="store_const", const=0, dest="verbose", help="print no verdict at the end")


def profiler_options(args: argparse.Namespace) -> dict[str, Any]:
    """The options that were given. The webhook comes from the environment, since others can read a command line."""
    options = {name: getattr(args, name) for name in _PLAIN}
    options["device"] = args.device
    options["alert_webhook"] = os.environ.get("RLPROF_ALERT_WEBHOOK") or None
    if args.tracker:
        options["trackers"] = [name for names in args.tracker for name in names.split(",") if name != "none"]
    limits = {name: getattr(args, f"budget_{name}") for name in _BUDGETS}
    if any(limit is not None for limit in limits.values()):
        options["budget"] = Budget(**limits)
    for tag in args.tag or ():
        key, found, value = tag.partition("=")
        if not key or not found:
            raise ValueError(f"--tag takes KEY=VALUE, got {tag!r}")
        options.setdefault("tags", {})[key] = value
    if options["log_dir"]:
        options["log_dir"] = os.path.abspath(os.path.expanduser(options["log_dir"]))
    return {name: value for name, value in options.items() if value is not None}

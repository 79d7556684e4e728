"""`rlprof doctor`: what can be measured here and which defaults apply; with `--gpu`, a check of the GPU's figures."""

from __future__ import annotations

import argparse
import re
from typing import Any

from rlprof_tracking.cli.output import print_json, warn
from rlprof_tracking.doctor.capabilities import capabilities
from rlprof_tracking.doctor.gpu_check import check_gpu
from rlprof_tracking.doctor.origins import option_origins
from rlprof_tracking.doctor.terminal import print_capabilities, print_check, print_origins
from rlprof_tracking.live.options import CARRIED_DEFAULTS, overrides


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The exit status is 1 if a default is wrong or the check of the GPU fails."
    parser.add_argument("--gpu", action="store_true", help="check our GPU figures against planted kernels (about 40 s)")
    parser.add_argument("--device", default="cuda:0", help="the GPU to check (default: cuda:0)")


def execute(args: argparse.Namespace) -> int:
    if not re.fullmatch(r"cuda:\d+", args.device):
        raise ValueError(f"--device must be like cuda:0, got {args.device!r}")
    result: dict[str, Any] = {"capabilities": capabilities(), **option_origins()}
    if not args.json:
        print_capabilities(result["capabilities"])
        print_origins(result["options"])
    for problem in (*result["errors"], *result["warnings"]):
        warn(problem)
    if args.gpu:
        overrides[CARRIED_DEFAULTS] = []  # or its planted runs would raise the lab's alerts
        try:
            result["gpu_check"] = check_gpu(args.device)
        finally:
            del overrides[CARRIED_DEFAULTS]
    if args.json:
        print_json(result)
    elif args.gpu:
        print_check(result["gpu_check"])
    return int(bool(result["errors"]) or (args.gpu and not result["gpu_check"]["passed"]))

"""`rlprof doctor`: says what can be measured on this machine, and with `--gpu` checks the GPU's figures."""

from __future__ import annotations

import argparse
import re
from typing import Any

from rlprof_tracking.cli.output import print_json
from rlprof_tracking.doctor.capabilities import capabilities
from rlprof_tracking.doctor.gpu_check import check_gpu
from rlprof_tracking.doctor.terminal import print_capabilities, print_check


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--gpu", action="store_true", help="check our GPU figures against planted kernels (about 40 s)")
    parser.add_argument("--device", default="cuda:0", help="the GPU to check (default: cuda:0)")


def execute(args: argparse.Namespace) -> int:
    if not re.fullmatch(r"cuda:\d+", args.device):
        raise ValueError(f"--device must be like cuda:0, got {args.device!r}")
    result: dict[str, Any] = {"capabilities": capabilities()}
    if not args.json:
        print_capabilities(result["capabilities"])
    if args.gpu:
        result["gpu_check"] = check_gpu(args.device)
    if args.json:
        print_json(result)
    elif args.gpu:
        print_check(result["gpu_check"])
    return int(args.gpu and not result["gpu_check"]["passed"])

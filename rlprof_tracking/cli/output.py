"""How every command prints JSON and warnings."""

from __future__ import annotations

import argparse
import json
import sys

from rlprof_tracking.records.redaction import redact
from rlprof_tracking.records.streams import write_safely
from rlprof_tracking.report.text import printable


def add_json_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def print_json(result: object) -> None:
    print(json.dumps(result, indent=2, allow_nan=False))


def warn(message: str) -> None:
    write_safely(sys.stderr, f"rlprof: warning: {printable(redact(message))}\n")

"""`rlprof try`: the script runs in a process of its own, which is killed with its children when the time is up."""

from __future__ import annotations

import argparse
import math
import sys
import tempfile
from pathlib import Path

from rlprof_tracking.cli.output import print_json, warn
from rlprof_tracking.cli.run import script_words
from rlprof_tracking.records.redaction import redact
from rlprof_tracking.records.streams import write_safely
from rlprof_tracking.report.text import printable
from rlprof_tracking.sweep.process_tree import run_tree
from rlprof_tracking.switches import log, trial
from rlprof_tracking.switches.estimate import estimate
from rlprof_tracking.switches.terminal import print_trial

#: The trial ends itself in time, unless the script never lets go of the GIL.
_SPARE_S = 10.0
_LAST_LINES = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [--seconds S] [--json] (SCRIPT | -m MODULE) [its arguments]"
    parser.epilog = (
        "This is a trial, not a training. The script's trackers (W&B, MLflow, TensorBoard) are off, the saves of torch "
        "and of the frameworks go to a scratch folder, and the script is ended before the code that follows its loop. "
        "Other files that the script writes are written as usual."
    )
    parser.add_argument("--seconds", type=float, default=120.0, metavar="S", help="run at most this long (default 120)")
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as python -m does")
    parser.add_argument("script", nargs=argparse.REMAINDER, help="a Python script and its arguments")


def execute(args: argparse.Namespace) -> int:
    if not 0 < args.seconds < math.inf:
        raise ValueError(f"--seconds must be above 0 and finite, got {args.seconds:g}")
    words, is_module = script_words(args)
    write_safely(sys.stderr, f"rlprof: trying switches for at most {args.seconds:g} s\n")
    with tempfile.TemporaryDirectory(prefix="rlprof-try-", ignore_cleanup_errors=True) as name:
        folder = Path(name)
        (folder / trial.LOG_NAME).touch()
        command = [sys.executable, "-m", trial.__name__, name, str(args.seconds), *["-m"] * is_module, *words]
        status = run_tree(command, folder / "stdout", folder / "stderr", args.seconds + _SPARE_S)
        events = log.read(folder / trial.LOG_NAME)
        errors = (folder / "stderr").read_text(errors="replace").splitlines()
    failure = _failure(events, status)
    result = estimate(events)
    if failure:
        write_safely(sys.stderr, "".join(f"{printable(redact(line))}\n" for line in errors[-_LAST_LINES:]))
        if not any(switch["speedup"] for switch in result["switches"]):
            raise ValueError(f"the script failed: {failure}")
        warn(f"the script failed after {result['turns']} turns: {failure}")
    if args.json:
        print_json(result)
    else:
        print_trial(result)
    return 0


def _failure(events: list[log.Event], status: int | None) -> str | None:
    for event in events:
        if isinstance(event, log.Ended):
            return event.error
    return f"it ended with status {status}" if status else None

"""`rlprof sweep`: runs a script with each combination of some settings, and says which was best."""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from pathlib import Path

from rlprof_tracking.cli.output import print_json, warn
from rlprof_tracking.cli.profiler_flags import add_profiler_flags, profiler_options
from rlprof_tracking.cli.quantities import positive_amount, positive_count
from rlprof_tracking.live.options import check_options
from rlprof_tracking.sweep.grid import combine
from rlprof_tracking.sweep.ranking import compare_sweep
from rlprof_tracking.sweep.terminal import print_sweep, run_with_progress
from rlprof_tracking.sweep.trials import Sweep, locked, sweep_name


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s --set NAME=A,B [options] -- (SCRIPT | -m MODULE) [its arguments, with {NAME}]"
    parser.epilog = "Profiler options apply to each run, but --run-name names the sweep. The same command resumes it."
    add = parser.add_argument
    add(
        "--set",
        action="append",
        required=True,
        metavar="NAME=A,B",
        help=r"a setting and its values; repeatable; \, is a comma in a value",
    )
    add("--repeats", type=positive_count, default=1, metavar="N", help="runs of each combination (default: 1)")
    add("--timeout-s", type=positive_amount, metavar="S", help="end a run after this long, start-up included")
    add_profiler_flags(parser)
    add("command", nargs=argparse.REMAINDER, help="a Python script and its arguments")


def execute(args: argparse.Namespace) -> int:
    template = args.command[1:] if args.command[:1] == ["--"] else args.command
    if template in ([], ["-m"]):
        raise ValueError("name a script or -m MODULE after --")
    combinations = combine(args.set, template, args.repeats)
    for script in dict.fromkeys(combination.words[0] for combination in combinations):
        if script != "-m" and not Path(script).is_file():
            raise ValueError(f"there is no script {script!r}; after -- comes the script itself, with no interpreter")
    options = profiler_options(args)
    limits = options["budget"].limits() if "budget" in options else None
    conditions = [args.device, args.gpu_trace, limits]
    options.setdefault("run_name", sweep_name(template, conditions))
    checked = check_options(options)
    sweep = Sweep(checked.run_dir, list(_flags_for_runs(args)), args.timeout_s)
    with locked(sweep.path):
        trials = run_with_progress(sweep, combinations, args.repeats, warn)
    result = {"sweep_dir": str(sweep.path), **compare_sweep(trials, checked.target_return)}
    if args.json:
        print_json(result)
    else:
        print_sweep(result)
    return 1 if result["best"] is None else 0


def _flags_for_runs(args: argparse.Namespace) -> Iterator[str]:
    """The profiler flags that were given, but for those that place the sweep's own folder."""
    parser = argparse.ArgumentParser(add_help=False)
    add_profiler_flags(parser)
    for action in parser._actions:
        flag = action.option_strings[0]
        given = getattr(args, action.dest)
        is_given = given is not None and (action.nargs != 0 or given == action.const)
        if is_given and action.dest not in ("log_dir", "run_name"):
            values = given if isinstance(given, list) else [given]
            for value in values:
                yield flag if action.nargs == 0 else f"{flag}={value}"

"""The `rlprof` command.

Each subcommand is a module with `add_arguments(parser)` and `execute(args) -> int`. It reports bad input by
raising `ValueError`, `OSError` or `ImportError`, which `main` turns into one line and exit status 2.
"""

from __future__ import annotations

import argparse
import importlib
import os
import sys
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import NoReturn

from rlprof_tracking import __version__
from rlprof_tracking.cli.output import add_json_flag
from rlprof_tracking.records.redaction import redact
from rlprof_tracking.report.text import printable

_COMMON = {
    "run": "profile an unmodified training script",
    "ls": "list the latest runs",
    "watch": "follow a run while it goes on",
    "try": "measure what torch's switches gain in a script",
    "report": "show a stored run and rebuild its report",
    "compare": "say which setting is faster, and which learns cheaper",
    "sweep": "run a script with each combination of settings",
}
_OTHERS = {
    "check": "apply alert rules to a stored run",
    "push": "send a stored run to a tracker",
    "plan": "estimate the GPU hours and cost of an experiment",
    "usage": "add up the hours and cost of many runs, and rank their waste",
    "analyze": "read other tools' files: nvidia-smi logs, traces, tables",
    "place": "choose a device and precision for each operation",
    "doctor": "say what can be measured here, and which defaults apply",
}
COMMANDS = {**_COMMON, **_OTHERS}

_HELP = """\
usage: rlprof COMMAND ...

See where a reinforcement-learning run wastes its hardware.

common commands:
{common}

example:
  rlprof run --run-name before train.py    # names the slow line; fix it
  rlprof run --run-name after train.py
  rlprof compare rlprof_runs/before rlprof_runs/after

more commands:
{others}

rlprof COMMAND --help lists a command's options, and rlprof --version
prints the release. Wherever a command takes a RUN, latest is your latest.
"""


def _listing(commands: Mapping[str, str]) -> str:
    return "\n".join(f"  {name:9}{purpose}" for name, purpose in commands.items())


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message} (see {self.prog} --help)")


class _MainParser(_Parser):
    def format_help(self) -> str:
        return _HELP.format(common=_listing(_COMMON), others=_listing(_OTHERS))


def module_of(command: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{command}")


def main(argv: Sequence[str] | None = None) -> int:
    """Exit status 0: fine; 1: a check failed; 2: bad input."""
    argv = sys.argv[1:] if argv is None else list(argv)
    parser = _MainParser(prog="rlprof")
    parser.add_argument("--version", action="version", version=f"rlprof {__version__}")
    subparsers = parser.add_subparsers(dest="subcommand", required=True, metavar="COMMAND", parser_class=_Parser)
    for name, purpose in COMMANDS.items():
        subparser = subparsers.add_parser(name, description=purpose, allow_abbrev=False)
        if argv and argv[0] == name:  # only the command in use is imported
            module = module_of(name)
            module.add_arguments(subparser)
            if name != "run":  # its output is the script's
                add_json_flag(subparser)
    try:
        args, unknown = parser.parse_known_args(argv)
        if unknown:
            subparsers.choices[args.subcommand].error(f"unrecognized arguments: {' '.join(unknown)}")
        return int(module.execute(args))
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (ValueError, OSError, ImportError) as error:
        one_line = " ".join(str(error).split())
        print("rlprof:", printable(redact(one_line)), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        if argv[:1] == ["run"]:  # it is the script's
            raise
        return 130

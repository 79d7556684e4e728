"""`rlprof run`: the script runs in this process, so its exit status and its signals are the command's."""

from __future__ import annotations

import argparse
import importlib.util
import os
import runpy
import sys
from pathlib import Path
from types import ModuleType

import rlprof_tracking.adapters  # noqa: F401  (which registers them)
from rlprof_tracking.cli.output import warn
from rlprof_tracking.cli.profiler_flags import add_profiler_flags, profiler_options
from rlprof_tracking.live.launch import Launch
from rlprof_tracking.measure.sampler.sources import keep_source


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] (SCRIPT | -m MODULE) [its arguments]"
    add_profiler_flags(parser)
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as python -m does")
    parser.add_argument("script", nargs=argparse.REMAINDER, help="a Python script and its arguments")


def script_words(args: argparse.Namespace) -> tuple[list[str], bool]:
    """The script or module with its arguments, and whether it is a module. Its folder is put on `sys.path`."""
    is_module = args.module is not None
    # argparse hands a "--" among the module's arguments, and all after it, to the positional.
    words = [*args.module, *args.script] if is_module else args.script[args.script[:1] == ["--"] :]
    if words[:1] == ["-m"]:
        is_module = True
        words = words[1:]
    if not words:
        raise ValueError("name a script or -m MODULE to run")
    target = words[0]
    sys.path.insert(0, os.getcwd() if is_module else str(Path(target).resolve().parent))
    if is_module and importlib.util.find_spec(target.partition(".")[0]) is None:
        raise ValueError(f"there is no module {target!r}")
    if not is_module and not Path(target).is_file():
        hint = "; give the script itself, without the interpreter" if Path(target).name.startswith("python") else ""
        raise ValueError(f"there is no script {target!r}{hint}")
    return words, is_module


def execute(args: argparse.Namespace) -> int:
    words, is_module = script_words(args)
    launch = Launch(profiler_options(args), [sys.executable, "-m", "rlprof_tracking", *sys.argv[1:]])
    launch.install()
    sys.argv = words
    failure: BaseException | None = None
    try:
        _run_as_main(words[0], is_module)
    except BaseException as error:
        failure = error
        if isinstance(error, SystemExit):
            raise
        _print_traceback(error)
        if not isinstance(error, KeyboardInterrupt):
            return 1
    finally:
        launch.end(failure)
        if not launch.has_profiled and failure is None:
            warn("found no framework or env, and under a second of other work: no run is stored")
    if failure is not None:
        # Python ends by SIGINT, after its exit handlers, only for a KeyboardInterrupt that nothing catches.
        sys.excepthook = lambda *_: None
        raise failure
    return 0


def _run_as_main(target: str, is_module: bool) -> None:
    """`runpy` would take `__main__` away at the script's end, and exit handlers could not pickle its classes."""
    sys.modules["__rlprof_main__"] = sys.modules["__main__"]
    main = sys.modules["__main__"] = ModuleType("__main__")
    if is_module:
        runpy._run_module_as_main(target)  # type: ignore[attr-defined]  # what `python -m` calls
    else:
        main.__file__ = os.path.abspath(target)
        keep_source(main.__file__)
        exec(compile(Path(target).read_bytes(), main.__file__, "exec", dont_inherit=True), vars(main))


def _print_traceback(error: BaseException) -> None:
    """As Python would, from the script's first frame on."""
    trace = error.__traceback__
    while trace is not None and trace.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
        trace = trace.tb_next
    sys.excepthook(type(error), error.with_traceback(trace), trace)

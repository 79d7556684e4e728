"""Keeps our code from the libraries that read other code: torch.compile, and picklers that copy functions."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from pathlib import Path
from types import CodeType, FrameType, ModuleType, NoneType
from typing import Any, TypeVar

from rlprof_tracking.measure.patch import patching, stubs
from rlprof_tracking.measure.patch.imports import when_imported
from rlprof_tracking.measure.stacks import outwards

F = TypeVar("F", bound=Callable[..., Any])

OUR_FILES = (str(Path(__file__).parents[2]) + os.sep, stubs.FILENAME)
_CLOUDPICKLES = ("cloudpickle", "ray.cloudpickle", "joblib.externals.cloudpickle", "pyspark.cloudpickle")
_own_work: set[CodeType] = set()


def hide_patches(patches: patching.PatchSet) -> None:
    """Until `patches`, which must not be liftable, is undone, those libraries see every function as it was."""

    def from_compiler(module: ModuleType) -> None:
        def convert(original: stubs.Original, converter: object, frame: Any, /, *args: Any, **kwargs: Any) -> Any:
            code = frame.f_code
            if code.co_filename.startswith(OUR_FILES):
                return _skip_frame(module, with_callees=code in _own_work)
            with patching.lifted():
                return original(converter, frame, *args, **kwargs)

        patches.everywhere(_find(module, "CatchErrorsWrapper.__call__"), convert)

    def from_pickler(path: str) -> Callable[[ModuleType], object]:
        return lambda module: patches.everywhere(_find(module, path), _pickle_unpatched)

    patches.on_import("torch._dynamo.convert_frame", from_compiler)
    patches.on_import("dill._dill", from_pickler("save_function"))
    for name in _CLOUDPICKLES:
        patches.on_import(name, from_pickler("CloudPickler._dynamic_function_reduce"))


def _find(owner: object, path: str) -> object:
    for name in path.split("."):
        owner = getattr(owner, name, None)
    return owner


def _pickle_unpatched(original: stubs.Original, pickler: object, function: object, /, **kwargs: Any) -> Any:
    return original(pickler, patching.unpatched(function), **kwargs)


def _skip_frame(convert_frame: ModuleType, with_callees: bool) -> object:
    """The compiler's answer for a frame that is to run as it is. Up to torch 2.6 that is `None`."""
    answer = getattr(convert_frame, "ConvertFrameReturn", NoneType)()
    if with_callees and (strategy := getattr(answer, "frame_exec_strategy", None)):
        strategy.recursive_action = strategy.cur_action
    return answer


def calling_frames() -> list[FrameType]:
    """The frames of this thread without ours, innermost first."""
    return [frame for frame in outwards(sys._getframe()) if not frame.f_code.co_filename.startswith(OUR_FILES)]


def own_work(function: F) -> F:
    """For a function that calls none of the user's code: the compiler also passes over all that it calls."""
    _own_work.add(function.__code__)
    return function


def is_own_work(code: CodeType) -> bool:
    return code in _own_work


def compiled_as(substitute: Callable[..., Any]) -> Callable[[F], F]:
    """Where compiled code calls the function, torch.compile traces `substitute`. Other calls pay nothing for this."""

    def mark(function: F) -> F:
        vars(function)["_torchdynamo_inline"] = substitute
        return function

    return mark


def never_compile(function: F) -> F:
    """Also while no profiler is running, torch.compile makes no graph of the function's own frame."""
    when_imported("torch._dynamo.eval_frame", lambda module: module.skip_code(function.__code__))
    return function

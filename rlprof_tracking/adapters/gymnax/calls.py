"""Lets Python see the calls of jitted functions, which go straight into native code that cannot be patched."""

from __future__ import annotations

import functools
import sys
from types import FrameType, MethodType, ModuleType
from typing import Any

from rlprof_tracking.live.for_adapters import Original, PatchSet, calling_frames, variables_of


def call(jitted: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The function to patch."""
    return jitted(*args, **kwargs)


class Jitted:
    """Stands in for a jitted function. It outlives the profiler, and then only passes calls on."""

    def __init__(self, jitted: Any) -> None:
        functools.update_wrapper(self, jitted)
        self._jitted = jitted

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return call(self._jitted, args, kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._jitted, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return next, (iter([self._jitted]),)

    def __repr__(self) -> str:
        return repr(self._jitted)


def is_jitted(value: object) -> bool:
    return type(value).__name__ == "PjitFunction"


def stand_in_for_new(patches: PatchSet, jax: ModuleType) -> None:
    """For all that the script itself jits from now on."""

    def jit(original: Original, /, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if not _is_script(calling_frames()[0]):
            return result
        if is_jitted(result):
            return Jitted(result)
        # Given only options, it returns a decorator.
        return result if isinstance(result, Jitted) else lambda function: Jitted(result(function))

    patches.function(jax.jit, jit)


def stand_in_for_earlier(patches: PatchSet) -> list[str]:
    """For those in the calling modules' variables, until `patches` is undone. Returns the names of local ones."""
    out_of_reach = []
    for frame in filter(_is_script, calling_frames()):
        for name, value in list(frame.f_globals.items()):
            if is_jitted(value):
                patches.variable(frame.f_globals, name, Jitted(value))
        out_of_reach += [name for name, value in variables_of(frame).items() if is_jitted(value)]
    return sorted(set(out_of_reach))


def batch_around_call() -> int | None:
    """How many calls one is, under `vmap`; `None` if it is only being traced."""
    trace = sys.modules["jax._src.core"].trace_ctx.trace
    size = 1
    while type(trace).__name__ == "BatchTrace":
        size *= trace.axis_data.size
        trace = trace.parent_trace
    return size if type(trace).__name__ == "EvalTrace" else None


def concrete(value: Any) -> Any:
    """The array under `vmap`'s tracers."""
    while hasattr(value, "batch_dim"):
        value = value.val
    return value


def _is_script(frame: FrameType) -> bool:
    return "-packages" not in frame.f_code.co_filename

"""Keeping a measurement away from the user's objects and random state."""

from __future__ import annotations

import copy
import inspect
import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from rlprof_tracking.placement.apply import HALF_DTYPES, map_tensors, tensors_in

_T = TypeVar("_T")
_DRAWS = {
    *("bernoulli", "exponential", "native_dropout", "normal", "uniform"),
    *("rand", "rand_like", "randn", "randn_like"),
}


@contextmanager
def random_state_kept(devices: Iterable[torch.device]) -> Iterator[None]:
    """Puts back the global generators of Python, NumPy, torch on the CPU and torch on `devices`."""
    python = random.getstate()
    numpy = np.random.get_state(legacy=False)
    cpu = torch.get_rng_state()
    others = {device: getattr(torch, device.type).get_rng_state(device) for device in devices if device.type != "cpu"}
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(cpu)
        for device, state in others.items():
            getattr(torch, device.type).set_rng_state(state, device)


@contextmanager
def buffers_kept(function: Callable[[Any], Any]) -> Iterator[Callable[[Any], Any]]:
    """Gives a stand-in for `function`, and puts back the buffers of the modules that its first call runs.

    A loss may run networks of the user's that we cannot see to copy, and batch norm writes to its buffers.
    """
    saved: dict[torch.Tensor, torch.Tensor] = {}
    is_first_call = True

    def save(module: torch.nn.Module, _inputs: object) -> None:
        for buffer in module.buffers():
            if buffer not in saved:
                saved[buffer] = buffer.detach().clone()

    def stand_in(argument: Any) -> Any:
        nonlocal is_first_call
        if not is_first_call:  # the hook would slow the calls that are timed
            return function(argument)
        is_first_call = False
        with torch.nn.modules.module.register_module_forward_pre_hook(save):
            return function(argument)

    try:
        yield stand_in
    finally:
        for buffer, value in saved.items():
            if not torch.equal(buffer, value):
                buffer.data.copy_(value)


class DrawsInFp32(TorchDispatchMode):  # type: ignore[misc]
    """One seed gives other numbers in half precision. Different noise would count as error, so draw it in FP32."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.overloadpacket.__name__
        dtype = kwargs.get("dtype") or next((tensor.dtype for tensor in tensors_in(args)), None)
        if name.rstrip("_") not in _DRAWS or dtype not in HALF_DTYPES or "out" in kwargs:
            return func(*args, **kwargs)
        wide = map_tensors(lambda tensor: tensor.float() if tensor.dtype in HALF_DTYPES else tensor, args)
        if "dtype" in kwargs:
            kwargs = {**kwargs, "dtype": torch.float32}
        drawn = func(*wide, **kwargs)
        if name.endswith("_"):
            return args[0].copy_(drawn)
        return map_tensors(lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor, drawn)


class _CopiesResults(TorchFunctionMode):  # type: ignore[misc]
    """Torch refuses to copy a result with a graph behind it, and SB3's policies keep their last distribution."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


def deep_copy(value: _T) -> _T:
    with _CopiesResults():
        return copy.deepcopy(value)


def drop_patches(*copies: object) -> None:
    """Removes functions that were put over the copies' methods, as by a profiler: they would call the originals."""
    for owner in copies:
        for name, value in list(vars(owner).items()):
            hides_a_method = inspect.isfunction(getattr(type(owner), name, None))
            is_bound_to_copy = getattr(value, "__self__", None) is owner
            if hides_a_method and not is_bound_to_copy:
                del vars(owner)[name]

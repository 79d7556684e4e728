"""Running torch modules on a unit and in a precision. Measuring a placement and applying it share this code."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
HALF_DTYPES = (torch.bfloat16, torch.float16)


def device_of(unit: object) -> torch.device:
    """The device as a tensor names it: "cuda" becomes "cuda:0"."""
    try:
        return torch.empty(0, device=unit).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:  # torch asserts that it was built with CUDA
        raise ValueError(f"{unit!r} is not a torch device of this machine: {first_line(error)}") from None


def parse_choice(choice: Mapping[str, str]) -> tuple[torch.device, str]:
    if not isinstance(choice, Mapping) or "unit" not in choice or choice.get("precision") not in DTYPES:
        raise ValueError(f"expected a unit and one of the precisions {', '.join(DTYPES)}, not {choice!r}")
    return device_of(choice["unit"]), choice["precision"]


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]


def map_tensors(function: Callable[[torch.Tensor], Any], value: Any) -> Any:
    """`value` with `function` applied to each tensor in its dicts, lists and tuples."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, dict):
        mapped = value.copy()
        for key, item in value.items():
            mapped[key] = map_tensors(function, item)
        return mapped
    if isinstance(value, (list, tuple)):
        items = [map_tensors(function, item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value


def tensors_in(value: object) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []
    map_tensors(found.append, value)
    return found


def move_tensors(tensors: Iterable[torch.Tensor], device: torch.device) -> None:
    """In place, so that optimizers and others who hold the tensors follow."""
    for tensor in tensors:
        tensor.data = tensor.data.to(device)
        if tensor.is_leaf and tensor.grad is not None:
            tensor.grad.data = tensor.grad.data.to(device)


def move_module(module: torch.nn.Module, device: torch.device) -> None:
    # Module.to would replace the buffers, and SB3 keeps its own list of the batch-norm ones.
    move_tensors([*module.parameters(), *module.buffers()], device)
    for part in module.modules():
        if isinstance(part, torch.nn.RNNBase):
            part.flatten_parameters()


def move_optimizer(optimizer: torch.optim.Optimizer) -> None:
    """Brings its state to where the parameters are. Torch knows which entries stay on the host."""
    if optimizer.state:
        optimizer.load_state_dict(optimizer.state_dict())


def call_in(precision: str, device: torch.device, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Calls under autocast and returns FP32, so that losses, sampling and NumPy never meet a half-precision tensor."""
    if precision == "fp32":
        return function(*args, **kwargs)
    with torch.autocast(device.type, dtype=DTYPES[precision]):
        outputs = function(*args, **kwargs)
    return map_tensors(lambda tensor: tensor.float() if tensor.dtype in HALF_DTYPES else tensor, outputs)


def run_module(device: torch.device, precision: str, module: torch.nn.Module, inputs: tuple[Any, ...]) -> Any:
    """`module(*inputs)` on `device`, where the module then stays. The outputs go to where the inputs came from."""
    if any(tensor.device != device for tensor in (*module.parameters(), *module.buffers())):
        move_module(module, device)
    home = next((tensor.device for tensor in tensors_in(inputs)), device)
    moved = map_tensors(lambda tensor: tensor.to(device), inputs)
    outputs = call_in(precision, device, module, *moved)
    return map_tensors(lambda tensor: tensor.to(home), outputs)

"""Measure what inference and update cost on each device and in each precision, and apply what `rlprof place` chose.

    measure_costs(model, "costs.json")      # then: rlprof place costs.json
    with placed(model, PLACEMENT):
        model.learn(1_000_000)

Torch is loaded on first use.
"""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from rlprof_tracking.placement.costs import Costs
from rlprof_tracking.placement.operation import Operation, checked_amount

__all__ = ["Operation", "measure_costs", "placed", "run_placed"]


def measure_costs(
    subject: Any,
    path: str | os.PathLike[str] | None = None,
    *,
    devices: Iterable[Any] | None = None,
    max_error: float = 0.01,
    seconds_per_option: float = 0.3,
) -> dict[str, Any]:
    """Times each operation on each device in FP32, BF16 and FP16, and compares its outputs and gradients with FP32's.

    The work is done on copies. The model, its optimizers, its buffers, its env and the random state stay as they were.

    Args:
        subject: a Stable-Baselines3 model, best after a short `learn()`, or a dict from names to `Operation`.
        path: where to write the cost file.
        devices: such as `["cpu", "cuda:1"]`; by default all that are present.
        max_error: the bound on the relative error that is written into the file.
        seconds_per_option: how long each precision of each operation is timed on each device.

    Returns:
        The content of the cost file.
    """
    max_error = checked_amount("max_error", max_error)
    seconds = checked_amount("seconds_per_option", seconds_per_option)
    is_modules = _is_operations(subject)
    if not is_modules and not hasattr(subject, "policy"):
        raise TypeError("measure_costs takes a Stable-Baselines3 model, or a dict from names to Operation")
    if path is not None:
        Path(path).parent.mkdir(parents=True, exist_ok=True)

    import torch

    from rlprof_tracking.placement.isolation import random_state_kept
    from rlprof_tracking.placement.op_costs import Bench, capacity_mib, find_units

    bench = Bench(find_units(devices), seconds, notes=[])
    units = {name: capacity_mib(device) for name, device in bench.units.items()}
    # A loss may draw on the device of the sample batch, which need not be one of those measured.
    may_draw = set(bench.units.values())
    if torch.cuda.is_initialized():
        may_draw |= {torch.device("cuda", index) for index in range(torch.cuda.device_count())}
    with random_state_kept(may_draw), torch.inference_mode(False), torch.enable_grad():
        if is_modules:
            from rlprof_tracking.placement.module_costs import measure_modules

            ops, edges = measure_modules(subject, bench)
        else:
            from rlprof_tracking.placement.sb3_costs import measure_sb3

            ops, edges = measure_sb3(subject, bench)
    framework = "torch" if is_modules else "sb3"
    content = Costs(units, tuple(ops), tuple(edges), max_error, framework, tuple(bench.notes)).to_json()
    if path is not None:
        Path(path).write_text(json.dumps(content, indent=2, allow_nan=False) + "\n", encoding="utf-8")
    return content


def placed(model: Any, placement: Mapping[str, Mapping[str, str]]) -> AbstractContextManager[None]:
    """Within this context a Stable-Baselines3 model acts and learns as `placement` says. Afterwards it is back home.

    `placement` is the `assignment` of `rlprof place`: a unit and a precision for "inference" and for "update".
    """
    from rlprof_tracking.placement.apply_sb3 import placed_model

    return placed_model(model, placement)


def run_placed(choice: Mapping[str, str], module: Any, *inputs: Any) -> Any:
    """`module(*inputs)` on `choice["unit"]` in `choice["precision"]`.

    The module moves there and stays. Its weights remain FP32. The outputs are FP32, on the device of the inputs.
    """
    from rlprof_tracking.placement.apply import parse_choice, run_module

    device, precision = parse_choice(choice)
    return run_module(device, precision, module, inputs)


def _is_operations(subject: object) -> bool:
    if not isinstance(subject, Mapping) or not subject:
        return False
    return all(name and isinstance(name, str) and isinstance(value, Operation) for name, value in subject.items())

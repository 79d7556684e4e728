"""Measures the costs of operations that are plain torch modules, each on a copy."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from rlprof_tracking.placement.apply import map_tensors, move_module, move_optimizer, run_module, tensors_in
from rlprof_tracking.placement.costs import Edge, Op
from rlprof_tracking.placement.isolation import buffers_kept, deep_copy, drop_patches
from rlprof_tracking.placement.op_costs import Bench, Readout, Specimen
from rlprof_tracking.placement.operation import Operation


def measure_modules(operations: Mapping[str, Operation], bench: Bench) -> tuple[list[Op], list[Edge]]:
    for name, operation in operations.items():
        _check(name, operation)
    ops = {name: bench.op(name, each.calls, functools.partial(_specimen, each)) for name, each in operations.items()}
    return list(ops.values()), _edges(operations, ops, bench)


def _check(name: str, operation: Operation) -> None:
    if not isinstance(operation.module, torch.nn.Module):
        raise TypeError(f"the module of {name!r} must be a torch.nn.Module, not {type(operation.module).__name__}")
    if not tensors_in(operation.inputs):
        raise TypeError(f"the inputs of {name!r} hold no tensor; convert an array with torch.as_tensor")
    if any(weight.is_floating_point() and weight.dtype != torch.float32 for weight in operation.module.parameters()):
        raise ValueError(f"the weights of {name!r} must be FP32, which is the reference for the errors")


@contextmanager
def _specimen(operation: Operation, device: torch.device, precision: str) -> Iterator[Specimen]:
    if operation.loss is None:
        yield _on_a_copy(operation, device, precision)
        return
    with buffers_kept(operation.loss) as loss:
        yield _on_a_copy(replace(operation, loss=loss), device, precision)


def _on_a_copy(operation: Operation, device: torch.device, precision: str) -> Specimen:
    module, optimizer = deep_copy((operation.module, operation.optimizer))
    drop_patches(*module.modules())
    move_module(module, device)
    if operation.loss is None:
        module.eval()
    if optimizer is not None:
        move_optimizer(optimizer)
        for group in optimizer.param_groups:
            group["lr"] = group["lr"] * 0  # the step takes its time, and the weights stay as they are
    given = operation.inputs if isinstance(operation.inputs, tuple) else (operation.inputs,)
    inputs = map_tensors(lambda tensor: tensor.detach().clone(), given)
    weights = [weight for weight in module.parameters() if weight.requires_grad]

    def run() -> Any:
        with torch.set_grad_enabled(operation.loss is not None):
            outputs = run_module(device, precision, module, inputs)
            if operation.loss is not None:
                module.zero_grad()
                # Only into the copy: the loss may use other networks of the user's.
                operation.loss(outputs).backward(inputs=weights)
                if optimizer is not None:
                    optimizer.step()
        return outputs

    def trace(into: Readout) -> None:
        hook = module.register_forward_hook(lambda _module, _inputs, outputs: into.add_outputs(0, outputs))
        try:
            with into.watching_gradients([module]):
                run()
        except ValueError:  # as from a distribution in the loss
            if all(tensor.isfinite().all() for tensor in into.outputs[0]):
                raise
            raise FloatingPointError from None
        hook.remove()

    return Specimen(run, trace)


def _edges(operations: Mapping[str, Operation], ops: Mapping[str, Op], bench: Bench) -> list[Edge]:
    """Weights travel from each operation that uses them to the next one that does, and from the last to the first."""
    users: dict[torch.Tensor, list[str]] = {}
    for name, operation in operations.items():
        for tensor in (*operation.module.parameters(), *operation.module.buffers()):
            users.setdefault(tensor, []).append(name)
    travelling: dict[tuple[str, str], list[torch.Tensor]] = {}
    for tensor, names in users.items():
        if len(names) > 1:
            for pair in itertools.pairwise([*names, names[0]]):
                travelling.setdefault(pair, []).append(tensor)
    edges = []
    for (source, target), tensors in travelling.items():
        copies = [torch.nn.Parameter(tensor.detach().clone(), tensor.requires_grad) for tensor in tensors]
        load = torch.nn.ParameterList(copies)
        if any(operation.loss for operation in operations.values()):
            for weight in load:  # gradients travel with their weights
                weight.grad = torch.zeros_like(weight) if weight.requires_grad else None
        ms = bench.transfers_ms(functools.partial(move_module, load), ops[source], ops[target])
        edges.append(Edge(source, target, 1, ms))
    return edges

"""Making a Stable-Baselines3 model act and learn each on its own unit and in its own precision."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from rlprof_tracking.placement.apply import call_in, move_module, move_optimizer, move_tensors, parse_choice

_SB3_PACKAGES = ("stable_baselines3", "sb3_contrib")


def check_model(model: Any) -> None:
    policy = getattr(model, "policy", None)
    if not isinstance(policy, torch.nn.Module) or not hasattr(model, "learn") or not list(policy.parameters()):
        raise TypeError(f"expected a Stable-Baselines3 model that runs on PyTorch, not {type(model).__name__}")
    if hasattr(policy, "lstm_actor"):
        raise ValueError("recurrent policies are not supported; measure their networks as plain modules")


def networks(module: torch.nn.Module) -> list[torch.nn.Module]:
    """The outermost parts with weights that are always run by a call. SB3 enters its own classes by many methods."""
    entered_otherwise = (
        type(module).__module__.startswith(_SB3_PACKAGES)
        or hasattr(module, "set_training_mode")
        or hasattr(module, "forward_actor")
        or type(module).forward is torch.nn.Module.forward
    )
    if entered_otherwise:
        return list(dict.fromkeys(network for child in module.children() for network in networks(child)))
    return [module] if list(module.parameters()) else []


def buffer_names(model: Any) -> list[str]:
    return [name for name in ("rollout_buffer", "replay_buffer") if getattr(model, name, None) is not None]


def move_model(model: Any, device: torch.device) -> None:
    """Moves the weights. The optimizers' state stays where the update runs."""
    if model.device == device:
        return
    model.policy.zero_grad()  # SB3 never reads a gradient again, so it need not travel
    move_module(model.policy, device)
    move_tensors([value for value in vars(model).values() if isinstance(value, torch.Tensor)], device)  # SAC's alpha
    for part in model.policy.modules():
        noise = vars(getattr(part, "action_dist", None) or part)  # gSDE keeps its noise outside the module
        for name in noise.keys() & {"exploration_mat", "exploration_matrices"}:
            noise[name] = noise[name].detach().to(device)
    model.device = device


def prepare_update(model: Any, device: torch.device) -> None:
    """Moves everything that the update uses."""
    move_model(model, device)
    for owner in (model, *model.policy.modules()):
        for value in vars(owner).values():
            if isinstance(value, torch.optim.Optimizer):
                move_optimizer(value)
    for name in buffer_names(model):
        getattr(model, name).device = device


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Gives `owner` an attribute of its own for a while."""
    before = {name: vars(owner)[name]} if name in vars(owner) else {}
    vars(owner)[name] = value
    try:
        yield
    finally:
        vars(owner).pop(name, None)
        vars(owner).update(before)


@contextmanager
def autocast_networks(model: Any, precision: Callable[[], str]) -> Iterator[None]:
    """Runs the forward pass of each network in the precision of the moment. All else stays in FP32."""

    def in_precision(forward: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **kwargs: call_in(precision(), model.device, forward, *args, **kwargs)

    with ExitStack() as stack:
        for network in networks(model.policy):
            stack.enter_context(replaced(network, "forward", in_precision(network.forward)))
        yield


@contextmanager
def placed_model(model: Any, placement: Mapping[str, Mapping[str, str]]) -> Iterator[None]:
    check_model(model)
    if not isinstance(placement, Mapping) or placement.keys() != {"inference", "update"}:
        raise ValueError("the placement of an SB3 model must have the two operations 'inference' and 'update'")
    inference_device, inference_precision = parse_choice(placement["inference"])
    update_device, update_precision = parse_choice(placement["update"])
    home = model.policy.device
    own_train = model.train
    own_excluded = model._excluded_save_params
    precision = inference_precision

    def train(*args: Any, **kwargs: Any) -> Any:
        nonlocal precision
        move_model(model, update_device)
        precision = update_precision
        try:
            return own_train(*args, **kwargs)
        finally:
            precision = inference_precision
            move_model(model, inference_device)

    def excluded_from_saving() -> list[str]:
        """model.save pickles the model's attributes, and a checkpoint must load without this package."""
        return [*own_excluded(), "train", "_excluded_save_params"]

    with ExitStack() as stack:
        stack.callback(prepare_update, model, home)
        prepare_update(model, update_device)
        move_model(model, inference_device)
        stack.enter_context(autocast_networks(model, lambda: precision))
        stack.enter_context(replaced(model, "train", train))
        stack.enter_context(replaced(model, "_excluded_save_params", excluded_from_saving))
        yield

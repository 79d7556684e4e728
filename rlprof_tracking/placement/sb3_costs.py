"""The costs of a Stable-Baselines3 model's inference and update, from its own `train` run on a copy."""

from __future__ import annotations

import copy
import functools
import itertools
import math
import statistics
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.utils import obs_as_tensor

from rlprof_tracking.placement.apply import map_tensors, tensors_in
from rlprof_tracking.placement.apply_sb3 import (
    autocast_networks,
    buffer_names,
    check_model,
    move_model,
    networks,
    prepare_update,
)
from rlprof_tracking.placement.costs import Edge, Op
from rlprof_tracking.placement.isolation import deep_copy, drop_patches
from rlprof_tracking.placement.op_costs import Bench, Readout, Specimen

_OBSERVATIONS = 256  # on which the error of inference is measured
_TIMED_STEPS = 4  # gradient steps in one timed `train`, over which its logging is spread
_CPU = torch.device("cpu")


def measure_sb3(model: Any, bench: Bench) -> tuple[list[Op], list[Edge]]:
    """The calls are those of one cycle: a rollout and the update after it."""
    check_model(model)
    if not buffer_names(model):
        raise TypeError(f"{type(model).__name__} has neither a rollout buffer nor a replay buffer")
    inference_calls, update_calls = _calls(model)
    source = _clone(model, _CPU)
    if not _has_data(source):
        _fill_buffer(source)
        bench.notes.append(
            "the model holds no experience, so the errors are those on random observations; "
            "measure after a short learn() for errors on real ones"
        )
    observations = _sample_observations(source)
    inference = bench.op("inference", inference_calls, functools.partial(_inference_specimen, source, observations))
    update = bench.op("update", update_calls, functools.partial(_update_specimen, source))
    ms = bench.transfers_ms(functools.partial(move_model, source), inference, update)
    return [inference, update], [Edge("inference", "update", 1, ms), Edge("update", "inference", 1, ms)]


def _on_policy(model: Any) -> bool:
    return "rollout_buffer" in buffer_names(model)


def _minibatches(model: Any) -> int:
    return math.ceil(float(model.n_steps * model.n_envs / model.batch_size))


def _calls(model: Any) -> tuple[float, float]:
    """How often the model acts in one cycle, and how many gradient steps it makes."""
    if _on_policy(model):
        updates = model.n_epochs * _minibatches(model) if hasattr(model, "n_epochs") else 1
        return model.n_steps, updates
    steps = model.train_freq.frequency
    if model.train_freq.unit.value == "episode":
        if not model.ep_info_buffer:
            raise ValueError("train_freq counts episodes and none has ended yet; measure after a short learn()")
        steps *= statistics.fmean(episode["l"] for episode in model.ep_info_buffer)
    updates = model.gradient_steps if model.gradient_steps >= 0 else steps * model.n_envs
    return steps, updates


def _clone(model: Any, device: torch.device) -> Any:
    """A model with its own networks and optimizers, that logs nothing and can only read the original's experience."""
    clone = copy.copy(model)
    drop_patches(clone)
    owned = {
        name: value
        for name, value in vars(clone).items()
        if isinstance(value, (torch.nn.Module, torch.optim.Optimizer)) or tensors_in(value)
    }
    vars(clone).update(deep_copy(owned))
    drop_patches(*clone.policy.modules())
    for name in buffer_names(clone):
        # A deep copy of a replay buffer can take gigabytes, and copy.copy would drop the env that HER asks for rewards.
        original = getattr(model, name)
        buffer = object.__new__(type(original))
        vars(buffer).update(_map_arrays(_protected, vars(original)))
        drop_patches(buffer)
        setattr(clone, name, buffer)
    clone.env = None
    clone.verbose = 0
    clone.set_logger(Logger(folder=None, output_formats=[]))
    clone.lr_schedule = lambda _progress: 0.0  # a step takes its time, and the weights stay as they are
    prepare_update(clone, device)
    return clone


def _map_arrays(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _map_arrays(function, item) for key, item in value.items()}
    return function(value) if isinstance(value, np.ndarray) else value


def _protected(array: Any) -> Any:
    if array.ndim <= 2:  # one number a step: cheap to copy, and an n-step buffer writes to these as it samples
        return array.copy()
    view = array.view()
    view.flags.writeable = False
    return view


def _has_data(model: Any) -> bool:
    return bool(model.rollout_buffer.full if _on_policy(model) else model.replay_buffer.size())


def _fill_buffer(clone: Any) -> None:
    """With random observations and rewards. Stepping the user's env would change its state."""
    rng = np.random.default_rng(0)
    space = copy.deepcopy(clone.observation_space)
    space.seed(0)
    observe = functools.partial(_random_observations, space, clone.n_envs, rng)
    never = np.zeros(clone.n_envs, dtype=bool)
    if _on_policy(clone):
        buffer = clone.rollout_buffer
        buffer.reset()
        clone.policy.set_training_mode(False)
        _reset_noise(clone)
        while not buffer.full:
            observations = observe()
            with torch.no_grad():
                actions, values, log_probs = clone.policy(obs_as_tensor(observations, _CPU))
            buffer.add(observations, actions.numpy(), rng.normal(size=clone.n_envs), never, values, log_probs)
        buffer.compute_returns_and_advantage(values, never)
        return
    buffer = clone.replay_buffer
    if hasattr(buffer, "goal_selection_strategy") or not isinstance(buffer, ReplayBuffer):
        raise ValueError(f"the {type(buffer).__name__} is empty; measure after a short learn()")
    size = min(buffer.buffer_size, math.ceil(_OBSERVATIONS / clone.n_envs))
    shortened = _map_arrays(lambda array: array[:size].copy(), vars(buffer))
    vars(buffer).update(shortened, buffer_size=size)
    clone._vec_normalize_env = None
    for _ in range(size):
        observations = observe()
        actions = clone.policy.predict(observations, deterministic=True)[0]
        if isinstance(clone.action_space, spaces.Box):
            actions = clone.policy.scale_action(actions)
        buffer.add(observations, observe(), actions, rng.normal(size=clone.n_envs), never, [{}] * clone.n_envs)


def _random_observations(space: Any, count: int, rng: np.random.Generator) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _random_observations(part, count, rng) for key, part in space.items()}
    if isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.floating):
        # Many envs give the largest float as their bound, and a uniform draw from that would overflow anything.
        return np.clip(rng.normal(size=(count, *space.shape)), space.low, space.high).astype(space.dtype)
    return np.stack([space.sample() for _ in range(count)])


def _sample_observations(clone: Any) -> Any:
    """As the networks get them, and at least one for each env."""
    count = max(_OBSERVATIONS, clone.n_envs)
    if _on_policy(clone):
        batch = next(clone.rollout_buffer.get(count))
    else:
        batch = clone.replay_buffer.sample(count, env=clone._vec_normalize_env)
    return map_tensors(torch.Tensor.numpy, batch.observations)


def _reset_noise(clone: Any) -> None:
    if clone.use_sde:
        actor = clone.policy if _on_policy(clone) else clone.actor
        actor.reset_noise(clone.n_envs)


def _trace(clone: Any, run: Callable[[], object], into: Readout) -> None:
    def record(index: int, _network: object, _inputs: object, outputs: object) -> None:
        # Further on, a distribution would refuse such values with an error of its own.
        if not all(tensor.isfinite().all() for tensor in tensors_in(outputs)):
            raise FloatingPointError
        into.add_outputs(index, outputs)

    watched = networks(clone.policy)
    with ExitStack() as stack:
        for index, network in enumerate(watched):
            hook = network.register_forward_hook(functools.partial(record, index))
            stack.callback(hook.remove)
        stack.enter_context(into.watching_gradients(watched))
        run()


@contextmanager
def _inference_specimen(source: Any, observations: Any, device: torch.device, precision: str) -> Iterator[Specimen]:
    clone = _clone(source, _CPU)
    move_model(clone, device)
    clone.policy.set_training_mode(False)
    _reset_noise(clone)

    def act(batch: Any) -> object:
        """From arrays to arrays, as in a rollout."""
        if not _on_policy(clone):
            return clone.policy.predict(batch)
        with torch.no_grad():
            return [tensor.cpu().numpy() for tensor in clone.policy(obs_as_tensor(batch, device))]

    one_step = _map_arrays(lambda array: array[: clone.n_envs], observations)
    with autocast_networks(clone, lambda: precision):
        yield Specimen(lambda: act(one_step), functools.partial(_trace, clone, lambda: act(observations)))


@contextmanager
def _update_specimen(source: Any, device: torch.device, precision: str) -> Iterator[Specimen]:
    clone = _clone(source, device)
    traced = 1
    timed = 1
    if not _on_policy(clone):
        traced = getattr(clone, "policy_delay", 1)  # so that the actor has its turn
        _, updates = _calls(clone)
        wanted = min(max(updates, 1), _TIMED_STEPS)
        timed = traced * math.ceil(wanted / traced)
    elif hasattr(clone, "n_epochs"):
        timed = min(_minibatches(clone), _TIMED_STEPS)
        clone.n_epochs = 1
        clone.target_kl = None

    def train(steps: int) -> None:
        if not _on_policy(clone):
            clone.train(gradient_steps=steps, batch_size=clone.batch_size)
            return
        if hasattr(clone, "n_epochs"):
            buffer = clone.rollout_buffer
            buffer.get = lambda size: itertools.islice(type(buffer).get(buffer, size), steps)
        clone.train()

    with autocast_networks(clone, lambda: precision):
        yield Specimen(lambda: train(timed), functools.partial(_trace, clone, lambda: train(traced)), calls=timed)

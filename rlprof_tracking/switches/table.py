"""The switches. To add one, add a row, with a function that offers it to the trainings which it fits."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from rlprof_tracking.analysis.findings.effects import CHANGES_LEARNING, ROUNDING, SAME_WEIGHTS
from rlprof_tracking.measure import host

_YOUNG_OBJECTS = 50_000
_BATCH_FACTOR = 4
#: With fewer weights more threads cannot gain, and on a busy machine their slow turns would blur all the others.
_WEIGHTS_FOR_THREADS = 100_000


@dataclass
class Found:
    """What the script was seen to use in its first iteration."""

    torch: Any
    optimizers: list[Any]
    model: Any = None  #: Stable-Baselines3's
    makes_distributions: bool = False
    uses_no_grad: bool = False

    @property
    def on_gpu(self) -> bool:
        return any(group["params"][0].is_cuda for group in self.groups_with("params"))

    def groups_with(self, option: str) -> list[dict[str, Any]]:
        groups = [group for optimizer in self.optimizers for group in optimizer.param_groups]
        return [group for group in groups if option in group and group["params"]]


class Offer(NamedTuple):
    code: str  #: the lines to paste
    turned_on: Callable[[], contextlib.AbstractContextManager[object]]
    #: An error would come from the script's own code and end it, so the switch waits until the others are measured.
    may_end_script: bool = False


class Switch(NamedTuple):
    name: str
    effect: str
    offer: Callable[[Found], Offer | None]
    replaces: str | None = None  #: a switch that cannot be on together with it


@contextlib.contextmanager
def _set(owner: object, **values: object) -> Iterator[None]:
    before = {name: getattr(owner, name) for name in values}
    for name, value in values.items():
        setattr(owner, name, value)
    try:
        yield
    finally:
        for name, value in before.items():
            setattr(owner, name, value)


def _threads(found: Found) -> Offer | None:
    before = found.torch.get_num_threads()
    size = sum(weights.numel() for group in found.groups_with("params") for weights in group["params"])
    can_use_more = size >= _WEIGHTS_FOR_THREADS and not found.on_gpu
    count = int(host.usable_cores()) if before == 1 and can_use_more else 1

    @contextlib.contextmanager
    def turned_on() -> Iterator[None]:
        found.torch.set_num_threads(count)
        yield
        found.torch.set_num_threads(before)

    return Offer(f"torch.set_num_threads({count})", turned_on) if count and count != before else None


def _validate_args(found: Found) -> Offer | None:
    base = found.torch.distributions.Distribution
    if not found.makes_distributions or not base._validate_args:
        return None
    code = "torch.distributions.Distribution.set_default_validate_args(False)"
    return Offer(code, lambda: _set(base, _validate_args=False))


def _optimizer_option(found: Found, option: str) -> Offer | None:
    groups = [group for group in found.groups_with(option) if not group[option] and not group.get("fused")]
    if not groups:
        return None

    @contextlib.contextmanager
    def turned_on() -> Iterator[None]:
        before: list[dict[str, Any]] = [
            {name: group[name] for name in ("foreach", "fused") if name in group} for group in groups
        ]
        for group, options in zip(groups, before, strict=True):
            group.update({name: name == option for name in options})
        _place_step_counts(found)
        yield
        for group, options in zip(groups, before, strict=True):
            group.update(options)
        _place_step_counts(found)

    name = type(found.optimizers[0]).__name__
    code = f"optimizer = torch.optim.{name}(..., {option}=True)"
    if found.model is not None:
        # SB3 passes these only while it is given no arguments for the optimizer.
        given = {**found.model.policy.optimizer_kwargs, option: True}
        code = f"model = {type(found.model).__name__}(..., policy_kwargs=dict(optimizer_kwargs={given!r}))"
    return Offer(code, turned_on)


def _place_step_counts(found: Found) -> None:
    """A fused optimizer counts its steps on the weights' device, and any other on the CPU."""
    for optimizer in found.optimizers:
        for group in optimizer.param_groups:
            for weights in group["params"]:
                state = optimizer.state.get(weights, {})
                if found.torch.is_tensor(state.get("step")):
                    is_with_weights = group.get("fused") or group.get("capturable")
                    state["step"] = state["step"].to(weights.device if is_with_weights else "cpu")


def _foreach(found: Found) -> Offer | None:
    return None if found.on_gpu else _optimizer_option(found, "foreach")  # on a GPU it is the default


def _fused(found: Found) -> Offer | None:
    return _optimizer_option(found, "fused")


def _inference_mode(found: Found) -> Offer | None:
    torch = found.torch
    if not found.uses_no_grad or torch.no_grad is torch.inference_mode:
        return None
    # Its tensors cannot be part of a loss. SB3's on-policy algorithms turn them all into NumPy arrays.
    is_safe = type(found.model).__name__ in ("PPO", "A2C")
    code = "torch.no_grad = torch.inference_mode  # just before training"
    return Offer(code, lambda: _set(torch, no_grad=torch.inference_mode), may_end_script=not is_safe)


def _garbage_collector(found: Found) -> Offer | None:
    thresholds = gc.get_threshold()
    if not gc.isenabled() or not 0 < thresholds[0] < _YOUNG_OBJECTS:
        return None
    was_frozen = gc.get_freeze_count() > 0

    @contextlib.contextmanager
    def turned_on() -> Iterator[None]:
        gc.freeze()
        gc.set_threshold(_YOUNG_OBJECTS)
        yield
        gc.collect(1)  # or the next turn would pay for this one's garbage
        gc.set_threshold(*thresholds)
        if not was_frozen:
            gc.unfreeze()

    return Offer(f"gc.freeze()  # just before training\ngc.set_threshold({_YOUNG_OBJECTS:_})", turned_on)


def _batch_size(found: Found) -> Offer | None:
    model = found.model
    size = getattr(model, "batch_size", None)
    if not isinstance(size, int):
        return None
    larger = size * _BATCH_FACTOR
    call = f"model = {type(model).__name__}(..., batch_size={larger}"
    if hasattr(model, "n_epochs"):
        fits = larger <= model.n_steps * model.n_envs
        return Offer(f"{call})", lambda: _set(model, batch_size=larger)) if fits else None
    every = getattr(model, "train_freq", None)
    if every is None or every.unit.value != "step" or model.gradient_steps < 1:
        return None
    rarer = every._replace(frequency=every.frequency * _BATCH_FACTOR)
    return Offer(f"{call}, train_freq={rarer.frequency})", lambda: _set(model, batch_size=larger, train_freq=rarer))


def _tf32(found: Found) -> Offer | None:
    matmul = found.torch.backends.cuda.matmul
    if not found.on_gpu or matmul.allow_tf32:
        return None
    return Offer("torch.backends.cuda.matmul.allow_tf32 = True", lambda: _set(matmul, allow_tf32=True))


def _cudnn_benchmark(found: Found) -> Offer | None:
    cudnn = found.torch.backends.cudnn
    has_convolutions = any(weights.ndim > 2 for group in found.groups_with("params") for weights in group["params"])
    if not found.on_gpu or not has_convolutions or cudnn.benchmark:
        return None
    return Offer("torch.backends.cudnn.benchmark = True", lambda: _set(cudnn, benchmark=True))


def _anomaly_mode(found: Found) -> Offer | None:
    autograd = found.torch.autograd
    if not found.torch.is_anomaly_enabled():
        return None
    return Offer("torch.autograd.set_detect_anomaly(False)", lambda: autograd.set_detect_anomaly(False))


SWITCHES = (
    Switch("threads", ROUNDING, _threads),
    Switch("validate_args", SAME_WEIGHTS, _validate_args),
    Switch("foreach", ROUNDING, _foreach),
    Switch("fused", ROUNDING, _fused, replaces="foreach"),
    Switch("inference_mode", SAME_WEIGHTS, _inference_mode),
    Switch("gc", SAME_WEIGHTS, _garbage_collector),
    Switch("anomaly_mode", SAME_WEIGHTS, _anomaly_mode),
    Switch("tf32", ROUNDING, _tf32),
    Switch("cudnn_benchmark", ROUNDING, _cudnn_benchmark),
    Switch("batch_size", CHANGES_LEARNING, _batch_size),
)
BY_NAME = {switch.name: switch for switch in SWITCHES}

"""TorchRL, where training is the script's own loop over a collector."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from rlprof_tracking.adapters.torchrl.returns import Trajectories
from rlprof_tracking.adapters.trainers import note_gpu
from rlprof_tracking.live.for_adapters import (
    Adapter,
    Hooks,
    Host,
    Library,
    Loop,
    Original,
    Span,
    calling_frames,
    register,
    subclasses,
    variables_of,
)

_LOOP = ("other",)
_UPDATE = Span("update", within=_LOOP, counted=False)
_BUFFER_ADD = Span("buffer_add", within=(*_LOOP, "collector"))
_EVAL = Span("eval", within=_LOOP)
#: The script's objects are not known to us, so these methods are timed in every subclass.
_CLASSES = (
    ("torchrl.objectives", "LossModule", "forward", _UPDATE),
    ("torchrl.objectives.utils", "TargetNetUpdater", "step", _UPDATE),
    ("torchrl.objectives.value", "ValueEstimatorBase", "forward", _BUFFER_ADD),
    ("torchrl.data", "ReplayBuffer", "add", _BUFFER_ADD),
    ("torchrl.data", "ReplayBuffer", "extend", _BUFFER_ADD),
    ("torchrl.data", "ReplayBuffer", "sample", Span("buffer_sample", within=_LOOP)),
    ("torchrl.envs", "EnvBase", "rollout", _EVAL),
    ("torchrl.collectors", "Evaluator", "evaluate", _EVAL),
    ("torchrl.collectors", "BaseCollector", "update_policy_weights_", Span("weight_sync")),
    ("torchrl.record.loggers", "Logger", "log_scalar", Span("logging")),
    ("torchrl.trainers", "Trainer", "save_trainer", Span("checkpoint")),
)
_COLLECTOR = {
    "_wrapped_policy.forward?": Span("inference", within=("collector",)),
    "env.step_and_maybe_reset": Span("env_step"),
    "env.transform._step?": Span("env_step", "transforms", within=("env_step",)),
    "env.reset": Span("env_reset"),
}


def _attach(host: Host, collectors: ModuleType) -> None:
    training: list[Hooks] = []  # while the loop over a collector is under way

    def iterate(original: Original, collector: Any) -> Any:
        batches = original(collector)
        with host.guard("attach to the collector"):
            if _is_in_worker():
                return _for_the_job(host, collector, batches)
            if training and training[0].is_running:
                hooks = training[0]
                if hooks.is_evaluating() or collector.exploration_type.name != "RANDOM":
                    return _timed(hooks, batches, _EVAL)
                _watch(hooks, collector)
                return _counted(hooks, collector, batches)
            if new := host.hooks_for(getattr(collector, "policy", None) or collector, not collector._frames):
                training[:] = [new]
                _begin(new, collector, training.clear)
                return _to_the_end(new, _counted(new, collector, batches), training.clear)
        return batches

    host.patches.class_method(collectors.BaseCollector, "__iter__", iterate)


def _is_in_worker() -> bool:
    return any(frame.f_code.co_name == "_main_async_collector" for frame in calling_frames())


def _for_the_job(host: Host, collector: Any, batches: Iterator[Any]) -> Iterator[Any]:
    """A worker of a collector has a collector of its own, which is no training."""
    if (hooks := host.hooks_for_env()) is None:
        return batches
    _watch(hooks, collector)
    return _counted(hooks, collector, batches)


def _begin(hooks: Hooks, collector: Any, on_end: Callable[[], None]) -> None:
    def end() -> None:
        on_end()
        hooks.end(sys.exc_info()[1])

    settings = {"collector": type(collector).__name__, "frames_per_batch": collector.requested_frames_per_batch}
    with hooks.start(Loop("torchrl", settings=settings, writers=_writers, is_hand_written=True)):
        hooks.progress(collector._frames, "env_steps", collector.total_frames - collector._frames)
        hooks.before(collector, "shutdown", end, "end the run")
        _watch(hooks, collector)
        for module, name, method, span in _CLASSES:
            if (base := getattr(sys.modules.get(module), name, None)) is not None and hasattr(base, method):
                for cls in (base, *subclasses(base)):
                    hooks.time_function(getattr(cls, method), span)
            elif base is not None:
                hooks.note(f"this version of TorchRL has no {name}.{method}, so that part of {span.phase} is not timed")
        hooks.time_function(sys.modules["torch"].nn.utils.clip_grad_norm_, _UPDATE)


def _is_local(collector: Any) -> bool:
    return hasattr(type(collector), "rollout")


def _watch(hooks: Hooks, collector: Any) -> None:
    hooks.add("env_steps", 0)
    if _is_local(collector):
        hooks.time(collector, _COLLECTOR)
        note_gpu(hooks, collector.policy_device or collector.env_device or "cpu")


def _timed(hooks: Hooks, batches: Iterator[Any], span: Span) -> Iterator[Any]:
    end = object()
    while True:
        with hooks.phase(span):
            batch = next(batches, end)
        if batch is end:
            return
        yield batch


def _counted(hooks: Hooks, collector: Any, batches: Iterator[Any]) -> Iterator[Any]:
    """Ends early when a stop is wanted."""
    trajectories = Trajectories(hooks, collector)
    # What `rollout` returns is there also if it goes straight into a buffer, and is not yet changed by `postproc`.
    is_read = _is_local(collector) and hooks.after(collector, "rollout", trajectories.read, "read the returns")

    def counted(frames: int) -> Iterator[Any]:
        for batch in _timed(hooks, batches, Span("collector" if _is_local(collector) else "wait")):
            if hooks.is_running:
                with hooks.guard("count steps and returns", note=True):
                    hooks.add("env_steps", collector._frames - frames)
                    frames = collector._frames
                    if not is_read:
                        trajectories.read(batch)
            yield batch
            if hooks.should_stop():
                return

    return counted(collector._frames)


def _to_the_end(hooks: Hooks, batches: Iterator[Any], on_end: Callable[[], None]) -> Iterator[Any]:
    """A loop that is left early may be taken up again, so its run ends only with `shutdown`, or with the script."""
    yield from batches
    on_end()
    hooks.end()


def _writers() -> Iterator[Any]:
    """Those of TorchRL's loggers and trainers that the script holds in its variables."""
    for frame in calling_frames():
        for value in [*variables_of(frame).values(), *frame.f_globals.values()]:
            is_trainer = type(value).__module__.startswith("torchrl.trainers")
            logger: Any = getattr(value, "logger", None) if is_trainer else value
            if type(logger).__module__ == "torchrl.record.loggers.tensorboard":
                yield logger.experiment


register(Adapter(Library(("torchrl",), has_training_loop=True), ("torchrl.collectors",), _attach, in_profiler=True))

"""RSL-RL's runners: PPO, SAC and distillation. Up to version 3.1 the runner is its own logger."""

from __future__ import annotations

import itertools
import os
import sys
from collections import deque
from types import ModuleType
from typing import Any

from rlprof_tracking.adapters.trainers import ReturnsQueue, follow_returns, note_gpu, settings_of
from rlprof_tracking.live.for_adapters import (
    Adapter,
    Hooks,
    Host,
    Library,
    Loop,
    Original,
    PatchSet,
    Span,
    Training,
    register,
)

_RUNNER_MODULE = "rsl_rl.runners.on_policy_runner"
_SETTINGS = ("learning_rate", "gamma", "num_learning_epochs", "num_mini_batches", "batch_size")
_RUNNER = {
    "alg.act": Span("inference"),
    "env.unwrapped._reset_idx?": Span("env_reset"),  # Isaac Lab's envs reset inside their step
    "alg.process_env_step": Span("buffer_add"),
    "alg.compute_returns": Span("buffer_add"),
    "alg.storage.sample?": Span("buffer_sample"),
    "alg.update": Span("update", updates=1),
    "save": Span("checkpoint"),
}
_LOGGER = {
    "init_logging_writer?": Span("logging"),
    "process_env_step?": Span("logging", counted=False),
    "log": Span("logging"),
}
_ADVICE = {
    "few_envs": "Set num_envs=$more instead of $n_envs, and num_steps_per_env=$fewer_steps instead of $n_steps.",
    "small_batches": "Divide num_mini_batches by $factor, for minibatches of $larger instead of $rows.",
}


def _attach(host: Host, module: ModuleType) -> None:
    host.follow_calls(module.OnPolicyRunner.learn, _begin, lambda runner: not runner.current_learning_iteration)


def _begin(hooks: Hooks, runner: Any, iterations: int, *_: object, **__: object) -> Training:
    logger = getattr(runner, "logger", runner)
    others = {"seed": runner.cfg.get("seed"), "n_steps": runner.cfg.get("num_steps_per_env")}
    loop = Loop(
        "rsl_rl",
        advice=_ADVICE,
        device=runner.device,
        settings=settings_of(runner.alg, runner.alg, _SETTINGS, **others),
        writers=lambda: [getattr(logger, "writer", None)],
    )
    training = Training(hooks, lambda: _wind_up(runner, logger))
    is_kept = False

    def before_acting() -> None:
        """Every version has opened its writer by its first action."""
        nonlocal is_kept
        if not is_kept:
            is_kept = True
            hooks.keep()

    def abort_writer(original: Original, /, *args: Any, **kwargs: Any) -> None:
        """It marks the W&B run as failed."""
        if not training.is_broken_off:
            hooks.end(sys.exc_info()[1])
            original(*args, **kwargs)

    with hooks.start(loop, provisional=True):
        hooks.progress(None, "updates", iterations)
        hooks.watch_env(runner.env, only_step=True)
        hooks.time(runner, _RUNNER)
        hooks.time(logger, _LOGGER)
        for part, function in _work_between_env_and_algorithm().items():
            hooks.time_function(function, Span("collector", part, within=("other",)))
        hooks.before(runner, "alg.act", before_acting, "join the trackers")
        _follow_returns(hooks, runner, logger)
        logs_always = logger is not runner
        hooks.after(runner, "logger.log" if logs_always else "alg.update", training.break_off_if_asked, "stop training")
        hooks.before(logger, "stop_logging_writer?", hooks.end, "end the run")
        hooks.around(logger, "abort_logging_writer?", abort_writer, "end the run")
        note_gpu(hooks, runner.device)
    return training


def _work_between_env_and_algorithm() -> dict[str, object]:
    """In the versions that do it."""
    module = sys.modules[_RUNNER_MODULE]
    observations = getattr(sys.modules.get("tensordict"), "TensorDict", None)
    nan_check = getattr(module, "find_nonfinite", None) or getattr(module, "check_nan", None)
    return {"nan_check": nan_check, "transfer": getattr(observations, "to", None)}


def _follow_returns(hooks: Hooks, runner: Any, logger: Any) -> None:
    """With a bonus for exploration, the queue of extrinsic returns is the one that leaves it out."""
    if hasattr(logger, "step_buffers"):  # from 6.0, which fills that dict at the first step

        def follow_buffers(*_: object, **__: object) -> None:
            if not follow_returns(hooks, logger.step_buffers, "Rnd/mean_extrinsic_reward"):
                follow_returns(hooks, logger.step_buffers, "Training/mean_reward")

        hooks.after(logger, "process_env_step", follow_buffers, "read the returns")
    elif logger is runner:
        _follow_local_queue(hooks, wanted=2 if getattr(runner.alg, "rnd", None) else 0)
    elif not follow_returns(hooks, logger, "erewbuffer") and not follow_returns(hooks, logger, "rewbuffer"):
        hooks.note("this version of RSL-RL keeps its returns elsewhere, so those of envs on a GPU are not read")


def _follow_local_queue(hooks: Hooks, wanted: int) -> None:
    """`learn` makes its queues itself: of returns, of lengths, and then of extrinsic and of intrinsic returns."""
    made = itertools.count()

    def make_queue(*args: Any, **kwargs: Any) -> deque[Any]:
        if next(made) != wanted:
            return deque(*args, **kwargs)
        queue = ReturnsQueue(*args, **kwargs)
        queue.hooks = hooks
        return queue

    patches = PatchSet()
    patches.variable(vars(sys.modules[_RUNNER_MODULE]), "deque", make_queue)
    hooks.on_end(patches.undo)


def _wind_up(runner: Any, logger: Any) -> None:
    """As `learn` ends."""
    if getattr(logger, "writer", None) is not None:
        runner.save(os.path.join(logger.log_dir, f"model_{runner.current_learning_iteration}.pt"))
        if hasattr(logger, "stop_logging_writer"):
            logger.stop_logging_writer()


register(Adapter(Library(("rsl_rl",), has_training_loop=True), (_RUNNER_MODULE,), _attach, in_profiler=True))

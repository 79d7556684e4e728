"""What TRL's online trainers add to the `Trainer` of Transformers: generation and reward."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from rlprof_tracking.live.for_adapters import Hooks, Span

ADVICE = {
    "slow_weight_sync": "Sync less often, with a larger steps_per_generation or num_iterations.",
    "long_completions": "Lower max_completion_length, or penalise length in the reward. Or refill the places of "
    "finished completions: use vLLM or continuous batching, with a larger generation_batch_size.",
}

# An evaluation generates and scores through the same methods.
_TRAINING = ("other", "update")
_GENERATION = Span("generation", within=_TRAINING)
_WEIGHT_SYNC = Span("weight_sync")
#: No trainer has them all.
_PHASES = {
    # Besides generation and reward, this is the log-probabilities of the old and the reference model.
    "_generate_and_score_completions?": Span("update", "log_probs", within=_TRAINING, counted=False),
    "_generate_vllm?": _GENERATION,
    "model.generate?": _GENERATION,
    "vllm_generation.generate?": _GENERATION,
    "_tool_call_loop?": Span("generation", "tools", within=("generation",)),
    "_generate_single_turn?": Span("generation", within=(*_TRAINING, "generation")),
    "vllm_generation.sync_weights?": _WEIGHT_SYNC,
    "_move_model_to_vllm?": _WEIGHT_SYNC,
    "_sync_weight?": _WEIGHT_SYNC,
}


def is_online(trainer: Any) -> bool:
    """Whether it learns from what its model generates."""
    is_trl = any(cls.__module__.startswith("trl.") for cls in type(trainer).__mro__)
    return is_trl and hasattr(trainer.args, "temperature")


def follow(hooks: Hooks, trainer: Any) -> bool:
    """Returns whether steps are counted, as completions."""
    hooks.time(trainer, _PHASES)
    # TRL sends its own timings straight to the trackers, from the middle of generation and reward.
    timings = getattr(sys.modules.get("trl.extras.profiling"), "ProfilingContext", None)
    if trainer.args.report_to:
        hooks.time_function(getattr(timings, "_log_metrics", None), Span("logging", counted=False))
    if hasattr(trainer, "_calculate_rewards_from_functions"):
        _follow_online_dpo(hooks, trainer)
    elif hasattr(trainer, "_generate"):
        _follow_grpo(hooks, trainer)
    else:
        hooks.note(f"{type(trainer).__name__} has no _generate, so steps are batches, and tokens are not counted")
        if hasattr(trainer, "reward_funcs"):
            _time_rewards(hooks, trainer, "_calculate_rewards")
        return False
    hooks.time(trainer, {"_generate?": _GENERATION})
    hooks.add("env_steps", 0)
    return True


def _follow_grpo(hooks: Hooks, trainer: Any) -> None:
    """Also RLOO and the distillation trainers. All that is read here is on the host already."""
    completions = 0

    def count(result: Any, *_: object) -> None:
        nonlocal completions
        if not hooks.is_evaluating():
            # With tools, a mask tells the model's tokens from the tools' answers.
            lengths = list(map(sum, result[2]) if getattr(trainer, "tools", None) else map(len, result[1]))
            completions = _count(hooks, lengths)

    def record(*_: object) -> None:
        if not hooks.is_evaluating():
            _record(hooks, trainer._metrics["train"]["reward"][-1], completions)

    hooks.after(trainer, "_generate", count, "count the completions")
    if getattr(trainer, "reward_funcs", None):
        _time_rewards(hooks, trainer, "_calculate_rewards")
        hooks.after(trainer, "_generate_and_score_completions", record, "record the rewards")


def _follow_online_dpo(hooks: Hooks, trainer: Any) -> None:
    end = trainer.processing_class.eos_token_id
    completions = 0

    def count(_: object, prompts: object, texts: object, padded: list[list[int]], **columns: object) -> None:
        nonlocal completions
        completions = _count(hooks, [ids.index(end) + 1 if end in ids else len(ids) for ids in padded])

    def record(*_: object) -> None:
        _record(hooks, trainer.stats["objective/scores"][-1], completions)

    _time_rewards(hooks, trainer, "_calculate_rewards_from_functions")
    hooks.after(trainer, "_calculate_rewards_from_functions", count, "count the completions")
    hooks.after(trainer, "training_step", record, "record the rewards")


def _count(hooks: Hooks, lengths: Sequence[int]) -> int:
    hooks.add("env_steps", len(lengths))
    hooks.add("tokens", sum(lengths))
    hooks.add("token_slots", len(lengths) * max(lengths, default=0))
    return len(lengths)


def _record(hooks: Hooks, mean_reward: float, completions: int) -> None:
    """Only the batch's mean is on the host."""
    hooks.episodes(np.full(completions, mean_reward))


def _time_rewards(hooks: Hooks, trainer: Any, method: str) -> None:
    awaited = []
    names = iter(getattr(trainer, "reward_func_names", ()))
    for function in trainer.reward_funcs:
        while isinstance(function, functools.partial):
            function = function.func
        name = next(names, getattr(function, "__name__", type(function).__name__))
        call = "forward" if hasattr(function, "forward") else "__call__"
        span = Span("reward", name.strip("<>"), within=("reward",))
        if inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(getattr(function, call)):
            awaited.append(name)
        elif inspect.ismethod(function):
            hooks.time(function.__self__, {f"{function.__name__}?": span})
        elif not hooks.time_function(function, span):
            hooks.time(function, {f"{call}?": span})
    # Coroutines run together on a thread of TRL's, so they share one part: the wait for them all.
    part = " and ".join(awaited) or None
    hooks.time(trainer, {method: Span("reward", part, within=_TRAINING)})

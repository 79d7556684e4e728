"""What the functions of one `learn()` mean."""

from __future__ import annotations

import sys
import weakref
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback, CheckpointCallback, EvalCallback
from stable_baselines3.common.logger import TensorBoardOutputFormat

from rlprof_tracking.adapters.trainers import settings_of
from rlprof_tracking.live.for_adapters import Hooks, Loop, Original, Span

_SETTINGS = (
    "seed", "learning_rate", "gamma", "batch_size", "n_steps", "n_epochs", "buffer_size", "learning_starts",
    "gradient_steps",
)  # fmt: skip
_ADVICE = {
    "eval_heavy": "Evaluate less often or for fewer episodes (eval_freq, n_eval_episodes), or evaluate saved "
    "checkpoints in another process.",
    "checkpoint_heavy": "Save less often (save_freq), leave the replay buffer out, and write to a local disk.",
    "logging_heavy": "Log less often (log_interval), and keep videos and histograms out of routine logs.",
    "serial_envs": "Run the envs in subprocesses: make_vec_env(..., vec_env_cls=SubprocVecEnv).",
}
_ADVICE_ON_POLICY = {
    "few_envs": "Use make_vec_env(..., n_envs=$more) instead of $n_envs, with n_steps=$fewer_steps instead of $n_steps "
    "so that a rollout keeps its size.",
    "small_batches": "Set batch_size=$larger instead of $rows, for $factor times fewer gradient steps. A lower "
    "n_epochs than $n_epochs saves more.",
}
_ADVICE_A2C = {
    "few_envs": "Use make_vec_env(..., n_envs=$more) instead of $n_envs. That also makes each batch $factor times as "
    "large.",
    "small_batches": "Use $factor times as many envs, or n_steps=$n_steps_scaled instead of $n_steps, for batches of "
    "$larger instead of $rows.",
}
_ADVICE_OFF_POLICY = {
    "few_envs": "Use make_vec_env(..., n_envs=$more) instead of $n_envs, with gradient_steps=$gradient_steps_scaled so "
    "that each sample is used as often as now.",
    "small_batches": "Set batch_size=$larger instead of $rows, with train_freq=$train_freq_scaled instead of "
    "$train_freq, for $factor times fewer gradient steps.",
}
_EVALUATIONS = ("stable_baselines3.common.evaluation", "sb3_contrib.common.maskable.evaluation")
_CALLBACK_HOOKS = ("on_step", "on_rollout_start", "on_rollout_end", "on_training_start", "on_training_end")
_BUFFER_ARRAYS = ("observations", "next_observations", "actions", "rewards", "dones", "timeouts")

_LOOP = ("other",)  # what a callback or an evaluation does with the policy or the buffer stays with it
_INFERENCE = Span("inference", within=_LOOP)
_BUFFER_ADD = Span("buffer_add", within=_LOOP)
_BUFFER_SAMPLE = Span("buffer_sample", within=("update",))
_UPDATE = Span("update", updates=1)
_FIRST_JAX_UPDATE = Span("warmup", updates=1)
_CHECKPOINT = Span("checkpoint")
_LOGGING = Span("logging")

_has_trained: weakref.WeakSet[Any] = weakref.WeakSet()


def start(hooks: Hooks, model: Any, callbacks: list[Any]) -> None:
    """From within `learn()`. `callbacks` are the user's own."""
    is_jax = any(cls.__module__.startswith("sbx.") for cls in type(model).__mro__)
    is_ars = hasattr(model, "evaluate_candidates")
    # On policy there is no wait for learning to start, so unless something compiles, the first step is all the warm-up.
    starts_at_once = _is_on_policy(model) and not (is_ars or is_jax or _is_compiled(model.policy))
    loop = Loop(
        "sb3",
        device=None if is_jax else model.device,
        settings=_settings(model, callbacks, is_jax),
        advice=_advice(model),
        writers=lambda: [out.writer for out in model.logger.output_formats if isinstance(out, TensorBoardOutputFormat)],
        warmup_needs_update=not starts_at_once,
        within_call="learn",  # the timers see most errors; this catches the rest
    )
    with hooks.start(loop):
        hooks.progress(int(model.num_timesteps), "env_steps", model._total_timesteps - model.num_timesteps)
        hooks.count("env_steps", lambda: model.num_timesteps)
        hooks.count("updates", lambda: model._n_updates)
        hooks.watch_env(model.env, only_step=True)
        if is_ars:
            _time_ars(hooks, model)
        else:
            _time_rollouts(hooks, model, is_jax)
            _time_updates(hooks, model, is_jax)
        hooks.time(
            model, {"dump_logs?" if hasattr(model, "dump_logs") else "_dump_logs?": _LOGGING}, ends_on_error=True
        )
        hooks.time(model, {"logger.dump": _LOGGING, "save": _CHECKPOINT, "save_replay_buffer?": _CHECKPOINT})
        hooks.time(model.get_vec_normalize_env(), {"save": _CHECKPOINT})
        for callback in callbacks:
            _time_callback(hooks, callback)


def _is_on_policy(model: Any) -> bool:
    return getattr(model, "replay_buffer", None) is None


def _advice(model: Any) -> dict[str, str]:
    if not _is_on_policy(model):
        has_fixed_ratio = model.gradient_steps > 0 and model.train_freq.unit.value == "step"
        return _ADVICE | (_ADVICE_OFF_POLICY if has_fixed_ratio else {})
    return _ADVICE | (_ADVICE_ON_POLICY if hasattr(model, "n_epochs") else _ADVICE_A2C)


def _time_rollouts(hooks: Hooks, model: Any, is_jax: bool) -> None:
    is_on_policy = _is_on_policy(model)
    env = model.env
    policy_entries = None

    def follow_swaps() -> None:
        """A callback may give the model another env, or compile its policy."""
        nonlocal env, policy_entries
        if model.env is not env:
            hooks.forget_env(env)
            env = model.env
            hooks.watch_env(env, only_step=True)
            hooks.time(model.get_vec_normalize_env(), {"save": _CHECKPOINT})
        if is_on_policy and (entries := _policy_entries(model.policy, is_jax)) != policy_entries:
            policy_entries = entries
            hooks.time(model.policy, {f"{name}?": _INFERENCE for name in entries})

    def rollout(original: Original, /, *args: Any, **kwargs: Any) -> Any:
        if is_on_policy or model.env is not env:
            with hooks.guard("follow the model", note=True):
                follow_swaps()
        try:
            return original(*args, **kwargs)
        except BaseException as error:
            hooks.end(error)
            raise

    hooks.around(model, "collect_rollouts?", rollout, "follow the rollouts")
    _time_evaluations(hooks, within=None)
    if is_on_policy:
        spans = {"add": _BUFFER_ADD, "compute_returns_and_advantage": _BUFFER_ADD, "_get_samples?": _BUFFER_SAMPLE}
        hooks.time(getattr(model, "rollout_buffer", None), spans)
    else:
        spans = {"_sample_action": _INFERENCE, "_store_transition": _BUFFER_ADD, "replay_buffer.sample": _BUFFER_SAMPLE}
        hooks.time(model, spans)
        hooks.count("buffer_bytes", lambda: _filled_bytes(model.replay_buffer))


def _policy_entries(policy: Any, is_jax: bool) -> dict[str, object]:
    """The methods by which a rollout enters the policy. Compiling it puts another function under one of them."""
    names = ("predict_all",) if is_jax else ("forward", "_compiled_call_impl")
    return {name: getattr(policy, name, None) for name in (*names, "predict_values")}


def _is_compiled(policy: Any) -> bool:
    return any(hasattr(entry, "_torchdynamo_orig_callable") for entry in _policy_entries(policy, False).values())


def _time_updates(hooks: Hooks, model: Any, is_jax: bool) -> None:
    def after_first_update(*_: object, **__: object) -> None:
        if model not in _has_trained:
            _has_trained.add(model)
            hooks.time(model, {"train": _UPDATE}, ends_on_error=True)

    is_mostly_compiling = is_jax and model not in _has_trained
    hooks.time(model, {"train": _FIRST_JAX_UPDATE if is_mostly_compiling else _UPDATE}, ends_on_error=True)
    if is_mostly_compiling:
        hooks.after(model, "train", after_first_update, "time the updates")


def _time_ars(hooks: Hooks, model: Any) -> None:
    """ARS collects its data inside its update, with `evaluate_policy` and a copy of the policy."""
    hooks.time(model, {"_do_one_update": _UPDATE}, ends_on_error=True)
    hooks.time(model, {"evaluate_candidates": Span("other", counted=False)})
    hooks.time_function(type(model.policy).predict, _INFERENCE)
    _time_evaluations(hooks, within=("callbacks",))


def _time_evaluations(hooks: Hooks, within: tuple[str, ...] | None) -> None:
    for name in _EVALUATIONS:
        hooks.time_function(getattr(sys.modules.get(name), "evaluate_policy", None), Span("eval", within=within))


def _time_callback(hooks: Hooks, callback: Any) -> None:
    """Only the hooks that it defines. A rollout sees the errors of those within it."""
    span = Span("callbacks", type(callback).__name__)
    for hook in _CALLBACK_HOOKS:
        defined = [
            name for name in (hook, f"_{hook}") if getattr(type(callback), name) is not getattr(BaseCallback, name)
        ]
        hooks.time(callback, {f"{name}?": span for name in defined[:1]}, ends_on_error="training" in hook)


def _settings(model: Any, callbacks: list[Any], is_jax: bool) -> dict[str, Any]:
    settings = {"train_freq": getattr(getattr(model, "train_freq", None), "frequency", None)}
    if not is_jax and (parameter := next(model.policy.parameters(), None)) is not None:
        settings["precision"] = str(parameter.dtype).removeprefix("torch.")
    for callback in callbacks:
        if isinstance(callback, EvalCallback):
            settings.update(eval_freq=callback.eval_freq, eval_episodes=callback.n_eval_episodes)
        elif isinstance(callback, CheckpointCallback):
            settings["checkpoint_freq"] = callback.save_freq
    return settings_of(model, model, _SETTINGS, **settings)


def _filled_bytes(buffer: Any) -> int:
    if buffer is None:
        return 0
    fields = [getattr(buffer, name, None) for name in _BUFFER_ARRAYS]
    arrays = [array for field in fields for array in (field.values() if isinstance(field, dict) else [field])]
    total = sum(getattr(array, "nbytes", 0) for array in arrays)
    return int(total * buffer.size() / buffer.buffer_size)

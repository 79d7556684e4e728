"""skrl's sequential and step trainers, on torch and on JAX. Before version 2, a configuration is a dict."""

from __future__ import annotations

from types import ModuleType
from typing import Any

from rlprof_tracking.adapters.trainers import follow_returns, note_gpu, setting, settings_of
from rlprof_tracking.live.for_adapters import Adapter, Hooks, Host, Library, Loop, Span, Training, register

_SETTINGS = ("rollouts", "learning_epochs", "mini_batches", "batch_size", "learning_starts", "discount_factor")
_ENV_RESET = {"env._unwrapped._reset_idx?": Span("env_reset")}  # Isaac Lab's envs reset inside their step
_AGENT = {
    "act": Span("inference"),
    "record_transition": Span("buffer_add", within=("other",)),
    "write_checkpoint": Span("checkpoint"),
    "write_tracking_data": Span("logging"),
}
_UPDATE = Span("update", updates=1)
_SAMPLE = Span("buffer_sample", within=("update",))
_MANY_ENVS = 100
_WRONG_RETURNS = "returns on a GPU are left out, since skrl 1 logs too small a one for its first env; use skrl 2"
_ADVICE = {
    "few_envs": "Wrap a vector env with num_envs=$more instead of $n_envs, and divide rollouts by $factor.",
    "small_batches": "Divide mini_batches by $factor, or off policy multiply batch_size by it and update as many times "
    "less often, for batches of $larger instead of $rows.",
}


def _attach(host: Host, trainers: ModuleType) -> None:
    for cls in (trainers.SequentialTrainer, trainers.Trainer):
        host.follow_calls(cls.train, _begin, lambda trainer: True)
    host.follow_steps(trainers.StepTrainer.train, _begin)


def _begin(hooks: Hooks, trainer: Any) -> Training:
    agents = list(trainer.agents) if isinstance(trainer.agents, (list, tuple)) else [trainer.agents]
    first = agents[0]
    memories = [memory for agent in agents for memory in _memories(agent) if memory is not None]
    buffer_size = sum(memory.memory_size * memory.num_envs for memory in memories) or None
    is_jax = hasattr(first.device, "platform")
    loop = Loop(
        "skrl",
        advice=_ADVICE,
        device=None if is_jax else first.device,
        settings=settings_of(first, first.cfg, _SETTINGS, buffer_size=buffer_size),
        writers=lambda: [getattr(agent, "writer", None) for agent in agents],
    )
    training = Training(hooks)
    with hooks.start(loop):
        hooks.after(agents[-1], "post_interaction", training.break_off_if_asked, "stop training")
        hooks.watch_env(trainer.env, only_step=True)
        hooks.progress(None, "env_steps", (setting(trainer.cfg, "timesteps") or 0) * trainer.env.num_envs)
        hooks.time(trainer, {**_ENV_RESET, "eval": Span("eval")})
        for memory in memories:
            hooks.time(memory, {"sample": _SAMPLE})
        for agent in agents:
            hooks.time(agent, {**_AGENT, "update" if hasattr(agent, "update") else "_update": _UPDATE})
            if is_jax or _logs_right_returns(trainer):
                follow_returns(hooks, agent, "_track_rewards")
            elif not str(agent.device).startswith("cpu"):
                hooks.note(_WRONG_RETURNS, quietly=True)
        note_gpu(hooks, first.device.platform if is_jax else first.device)
    return training


def _logs_right_returns(trainer: Any) -> bool:
    """On torch, version 1 sets the first env's sum back whenever any episode ends. Among many that is under 1 %."""
    return not isinstance(trainer.cfg, dict) or not 1 < trainer.env.num_envs < _MANY_ENVS


def _memories(agent: Any) -> list[Any]:
    """A multi-agent has one for each of its agents."""
    return [getattr(agent, "memory", None), *(getattr(agent, "memories", None) or {}).values()]


_TRAINERS = ("skrl.trainers.torch", "skrl.trainers.jax")
register(Adapter(Library(("skrl",), has_training_loop=True), _TRAINERS, _attach, in_profiler=True))

"""Tianshou's trainers, from version 2."""

from __future__ import annotations

from types import ModuleType
from typing import Any

import numpy as np

from rlprof_tracking.adapters.trainers import note_gpu, settings_of
from rlprof_tracking.live.for_adapters import Adapter, Hooks, Host, Library, Loop, Span, Training, register

_SETTINGS = ("batch_size", "epoch_num_steps", "collection_step_num_env_steps", "test_step_num_episodes")
_LOGGING = Span("logging")
_CHECKPOINT = Span("checkpoint")
_TRAINER = {
    "algorithm._update": Span("update", updates=1),
    "_collect_test_episodes": Span("eval"),
    "_update_moving_avg_stats_and_log_update_data": _LOGGING,
    "_logger.log_training_data": _LOGGING,
    "_logger.log_info_data": _LOGGING,
    "_logger.save_data": _LOGGING,
    "params.save_best_fn?": _CHECKPOINT,
    "params.save_checkpoint_fn?": _CHECKPOINT,
    "params.training_fn?": Span("callbacks", "training_fn"),
    "_collect_training_data?": Span("collector"),
}
# A test may use the same collector, and fills a buffer too.
_COLLECTOR = {
    "_compute_action_policy_hidden": Span("inference"),
    "buffer.add": Span("buffer_add", within=("collector",)),
    "buffer.hasnull?": Span("collector", "nan_check", within=("collector",)),
    "buffer.sample": Span("buffer_sample", within=("update",)),
}
_ADVICE = {
    "few_envs": "Give the training Collector a vector env of $more envs instead of $n_envs.",
    "small_batches": "Set batch_size=$larger instead of $rows, and off policy divide the gradient steps for each "
    "sample by $factor.",
}


def _attach(host: Host, module: ModuleType) -> None:
    host.follow_calls(module.Trainer.run, _begin, lambda trainer: not trainer.params.resume_from_log)
    host.follow_steps(module.Trainer.execute_epoch, _begin)


def _begin(hooks: Hooks, trainer: Any, *_: object, **__: object) -> Training:
    params = trainer.params
    algorithm = trainer.algorithm
    collector = getattr(params, "training_collector", None)  # offline training has none
    device = next((parameter.device for parameter in algorithm.parameters()), "cpu")
    training = Training(hooks)
    loop = Loop(
        "tianshou",
        advice=_ADVICE,
        device=device,
        settings=settings_of(algorithm, params, _SETTINGS, buffer_size=collector and collector.buffer.maxsize),
        writers=lambda: [getattr(params.logger, "writer", None)],
    )

    def count(stats: Any) -> None:
        hooks.add("env_steps", stats.n_collected_steps)
        hooks.episodes([float(np.sum(value)) for value in stats.returns])

    def stop_if_asked(result: Any) -> None:
        """The trainer's flag is overwritten from this result."""
        if training.should_stop():
            hooks.around(result, "is_training_done", lambda *_: True, "stop training")

    with hooks.start(loop):
        hooks.time(trainer, _TRAINER)
        hooks.after(trainer, "_training_step", stop_if_asked, "stop training")
        hooks.progress(None, "env_steps" if collector else "updates", params.max_epochs * params.epoch_num_steps)
        note_gpu(hooks, device)
        if collector is None:
            hooks.time(trainer, {"_buffer.sample": _COLLECTOR["buffer.sample"]})
        else:
            hooks.watch_env(collector.env, only_step=True, is_read=False)
            hooks.time(collector, _COLLECTOR)
            if hooks.after(trainer, "_collect_training_data", count, "count steps and returns"):
                hooks.add("env_steps", 0)
    return training


# Each of a vector env's workers holds an env, if it is in this process.
_LIBRARY = Library(("tianshou",), has_training_loop=True, env_list_attributes=("workers.env",))
register(Adapter(_LIBRARY, ("tianshou.trainer",), _attach, in_profiler=True))

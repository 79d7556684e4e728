"""What the functions and actions of one `Trainer.fit` mean."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any

from rlprof_tracking.live.for_adapters import Hooks, Loop, Original, PatchSet, Span, can_watch, compiled_as, find_envs

PACKAGES = ("lightning.pytorch", "pytorch_lightning")

_ADVICE = {
    "eval_heavy": "Validate less often or on less data (val_check_interval, limit_val_batches), or evaluate saved "
    "checkpoints in another process.",
    "checkpoint_heavy": "Save less often (every_n_train_steps), leave out the replay buffer, or write to a local disk.",
    "logging_heavy": "Log less often (log_every_n_steps), and keep videos and histograms out of routine logs.",
}
# By the last word of the action's name. In automatic optimisation, `training_step` runs inside the optimizer's step.
_ACTIONS = {
    "train_dataloader_next": Span("data_wait"),
    "batch_to_device": Span("data_wait", within=("other",), counted=False),
    "run_training_batch": Span("update", updates=1),
    "training_step": Span("update"),
    "save_checkpoint": Span("checkpoint"),
}


class Fit:
    """One call of `Trainer.fit`. `env` is the callback's argument."""

    def __init__(self, trainer: Any, module: Any, env: Any) -> None:
        self._trainer = trainer
        self._module = module
        self._env = env
        self._batches = 0
        self._searched_loader: object = None

    def find_envs(self) -> list[Any]:
        trainer = self._trainer
        env = self._env
        if env is None:
            return find_envs([self._module, trainer.datamodule, trainer.train_dataloader], skip=[trainer])
        if isinstance(env, str):
            env = self._module
            for name in self._env.split("."):
                env = getattr(env, name, None)
        return [env] if can_watch(env) else []

    def start(self, hooks: Hooks, callbacks: list[Any]) -> None:
        """`callbacks` are the user's own."""
        self._hooks = hooks
        trainer = self._trainer
        theirs = trainer.profiler
        loop = Loop(
            "lightning",
            device=trainer.strategy.root_device,
            settings=_settings(trainer, self._module),
            advice=_ADVICE,
            writers=lambda: trainer.loggers,
            local_ranks=trainer.num_devices,
        )
        with hooks.start(loop):
            hooks.time(trainer, {"fit_loop.epoch_loop.val_loop.run": Span("eval")})
            for logger in trainer.loggers:
                hooks.time(logger, dict.fromkeys(("log_metrics?", "log_hyperparams?", "save?"), Span("logging")))
            trainer.profiler = _Actions(hooks, theirs, callbacks)
            hooks.on_end(lambda: setattr(trainer, "profiler", theirs))
            self._watch_envs()
            self._time_loader_starts()

    def _watch_envs(self) -> bool:
        """Returns whether there are any. A curriculum may give the module another env at any time."""
        watched = [self._hooks.watch_env(env) for env in self.find_envs()]
        return any(watched)

    def _time_loader_starts(self) -> None:
        """Starting a loader starts its workers, and may step a dataset's env before any hook has seen the loader."""
        hooks = self._hooks
        trainer = self._trainer

        def start_loader(original: Original, /, *args: Any, **kwargs: Any) -> Any:
            if trainer.train_dataloader is not self._searched_loader:
                self._searched_loader = trainer.train_dataloader
                with hooks.guard("watch the dataset's env", note=True):
                    self._watch_envs()
            with hooks.phase(_ACTIONS["batch_to_device"]):
                return original(*args, **kwargs)

        fetchers = sys.modules.get(type(trainer.fit_loop).__module__.replace("fit_loop", "fetchers"))
        fetcher = getattr(fetchers, "_PrefetchDataFetcher", None)
        patches = PatchSet()
        patches.function(getattr(fetcher, "__iter__", None), start_loader)
        hooks.on_end(patches.undo)

    def on_train_start(self) -> None:
        """Only now are the data loaders there, and a checkpoint's progress restored."""
        hooks = self._hooks
        trainer = self._trainer
        step = None
        with hooks.guard("attach to the training loop", note=True):
            has_envs = self._watch_envs()
            hooks.count("updates", lambda: trainer.global_step)
            has_workers = getattr(trainer.train_dataloader, "num_workers", 0)
            if has_envs and not has_workers:
                hooks.now_and_then(self._watch_envs)
            else:
                if self._env is not None and not has_envs:
                    hooks.note(f"env={self._env!r} names no env of the module, so steps are batches")
                hooks.count("batches", lambda: self._batches)
                step = trainer.fit_loop.epoch_loop.total_batch_idx if trainer.global_step else 0
            batches = trainer.num_training_batches * max(trainer.max_epochs or -1, 0) or float("inf")
            steps = trainer.max_steps if trainer.max_steps > 0 else float("inf")
            target = min(steps, batches / trainer.accumulate_grad_batches)
            hooks.progress(step, "updates", target - trainer.global_step)

    def on_batch_end(self) -> None:
        self._batches += 1
        if self._hooks.should_stop():
            trainer = self._trainer
            trainer.should_stop = True
            # Lightning ignores the request until these are reached.
            trainer.fit_loop.min_epochs = 0
            trainer.fit_loop.epoch_loop.min_steps = None

    def on_exception(self, error: BaseException) -> None:
        def end() -> None:
            self._hooks.end(error if isinstance(error, Exception) else KeyboardInterrupt())

        # The strategy hears after every callback, so an emergency checkpoint does not wait for our trackers.
        if not self._hooks.before(self._trainer.strategy, "on_exception?", end, "end the run"):
            end()


def _settings(trainer: Any, module: Any) -> dict[str, Any]:
    seed = os.environ.get("PL_GLOBAL_SEED", "")
    settings = {
        "algorithm": type(module).__name__,
        "seed": int(seed) if seed.isdecimal() else None,
        "precision": str(trainer.precision),
        "strategy": type(trainer.strategy).__name__,
        "accumulate_grad_batches": trainer.accumulate_grad_batches,
        "log_every_n_steps": trainer.log_every_n_steps,
    }
    if trainer.enable_validation:
        settings.update(eval_interval=trainer.val_check_interval, eval_every_n_epochs=trainer.check_val_every_n_epoch)
    for name in ("every_n_train_steps", "every_n_epochs"):
        settings[f"checkpoint_{name}"] = getattr(trainer.checkpoint_callback, f"_{name}", None) or None
    return settings


class _Untimed:
    """Most actions are of no interest. `with` on this runs no Python code: "".format takes anything, and is false."""

    __enter__ = __exit__ = staticmethod("".format)


_UNTIMED = _Untimed()


class _Actions:
    """Stands in for the trainer's profiler, which hears of every action, and passes each on to the user's own."""

    def __init__(self, hooks: Hooks, theirs: Any, callbacks: list[Any]) -> None:
        self._hooks = hooks
        self._theirs = theirs
        self._callbacks = callbacks
        self._passes_on = type(theirs).__name__ != "PassThroughProfiler"
        self._phases: dict[str, Any] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._theirs, name)

    def __reduce__(self) -> tuple[Any, ...]:
        """A trainer that is copied or pickled mid-run gets the user's profiler."""
        return next, (iter([self._theirs]),)

    def _span_of(self, action: str) -> Span | None:
        owner, _, hook = action.rpartition(".")
        for callback in self._callbacks:
            if owner == f"[Callback]{callback.state_key}" and _defines(callback, hook):
                return Span("callbacks", type(callback).__name__)
        return None if owner.startswith("[LightningModule]") else _ACTIONS.get(hook)

    def _phase(self, action: str) -> Any:
        if action not in self._phases:
            span = self._span_of(action)
            self._phases[action] = _UNTIMED if span is None else self._hooks.phase(span)
        return self._phases[action]

    @compiled_as(lambda self, action: self._theirs.profile(action))
    def profile(self, action: str) -> Any:
        if self._passes_on:
            return self._profile_both(action)
        return self._phases.get(action) or self._phase(action)

    @contextlib.contextmanager
    def _profile_both(self, action: str) -> Iterator[Any]:
        with self._theirs.profile(action) as value, self._phase(action):
            yield value

    @compiled_as(lambda self, action: self._theirs.start(action))
    def start(self, action: str) -> None:
        if self._passes_on:
            self._theirs.start(action)
        self._phase(action).__enter__()

    @compiled_as(lambda self, action: self._theirs.stop(action))
    def stop(self, action: str) -> None:
        self._phase(action).__exit__(None, None, None)
        if self._passes_on:
            self._theirs.stop(action)


def _defines(callback: Any, hook: str) -> bool:
    """Whether it has a hook of its own, not the empty one of Lightning's base class."""
    module = getattr(getattr(callback, hook, None), "__module__", None)
    return module not in [f"{package}.callbacks.callback" for package in PACKAGES]

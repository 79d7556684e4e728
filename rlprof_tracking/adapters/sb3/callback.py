"""The callback for Stable-Baselines3, sb3-contrib and SBX."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

try:
    from stable_baselines3.common.callbacks import BaseCallback, CallbackList
except ModuleNotFoundError as error:
    raise ImportError(
        "rlprof_tracking.sb3 needs Stable-Baselines3: pip install stable-baselines3 (or install the extra [sb3])"
    ) from error

from rlprof_tracking.adapters.sb3 import learn
from rlprof_tracking.live.for_adapters import Hooks, Launch, OptionArguments, RunHandle

if TYPE_CHECKING:
    from typing_extensions import Unpack


class ProfilerCallback(RunHandle, BaseCallback):
    """Profiles `learn()`. It takes the options of `Profiler`, and may stand anywhere among the callbacks.

    ```python
    model.learn(1_000_000, callback=ProfilerCallback(alerts=["max_speedup > 1.5"]))
    ```
    """

    def __init__(self, **options: Unpack[OptionArguments]) -> None:
        super().__init__()
        self._hooks = Hooks(options)

    def _on_training_start(self) -> None:
        with self._hooks.guard("attach to the model"):
            hooks = self._hooks_for(self.model, [self.model.env])
            others = [item for item in _walk(self.locals.get("callback")) if not isinstance(item, ProfilerCallback)]
            learn.start(hooks, self.model, others)

    def update_locals(self, locals_: dict[str, Any]) -> None:
        """Not needed, and copying them at every step would cost more than the timers do."""

    def on_rollout_start(self) -> None:
        pass

    on_rollout_end = on_rollout_start

    def _on_step(self) -> bool:
        return not self._hooks.should_stop()

    on_step = _on_step

    def __init_subclass__(cls) -> None:
        """A subclass may rely on the work that this class saves itself at each step."""
        for name in ("on_step", "update_locals", "on_rollout_start", "on_rollout_end"):
            if getattr(cls, name) is getattr(ProfilerCallback, name):
                setattr(cls, name, getattr(BaseCallback, name))

    def _on_training_end(self) -> None:
        self._hooks.end()


def with_profiler(theirs: Any, model: Any, launch: Launch) -> Any:
    """For `rlprof run`: the model's callbacks, which are initialised already, with ours among them."""
    if any(isinstance(item, ProfilerCallback) for item in _walk(theirs)):
        return theirs
    if (hooks := launch.hooks_for(model, is_fresh=not model.num_timesteps)) is None:
        return theirs
    ours = ProfilerCallback()
    ours._hooks = hooks
    ours.init_callback(model)
    both = CallbackList([ours, theirs])
    both.model = model
    return both


def _walk(callback: Any) -> Iterator[Any]:
    """The callbacks in a tree of them, without the lists."""
    if isinstance(callback, CallbackList):
        for child in callback.callbacks:
            yield from _walk(child)
    elif isinstance(callback, BaseCallback):
        yield callback
        for name in ("callback", "callback_on_new_best"):
            yield from _walk(getattr(callback, name, None))

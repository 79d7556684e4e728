"""The callback for Lightning, under the names `lightning.pytorch` and `pytorch_lightning` alike."""

from __future__ import annotations

import functools
import importlib
import importlib.util
from typing import TYPE_CHECKING, Any

from rlprof_tracking.adapters.lightning.fit import PACKAGES, Fit
from rlprof_tracking.live.for_adapters import Hooks, Launch, OptionArguments, RunHandle, can_watch

if TYPE_CHECKING:
    from typing_extensions import Unpack

# A trainer accepts a lone callback only if it descends from its own package's class.
_BASES = tuple(
    dict.fromkeys(
        importlib.import_module(name).Callback for name in PACKAGES if importlib.util.find_spec(name.partition(".")[0])
    )
)
if not _BASES:
    raise ImportError("rlprof_tracking.lightning needs Lightning: pip install lightning (or the extra [lightning])")


class ProfilerCallback(RunHandle, *_BASES):  # type: ignore[misc]
    """Profiles `fit()`. It takes the options of `Profiler`.

    Args:
        env: The env to watch, or the path of attributes from the module to it, such as `"agent.env"`. By default,
            every env that the module, its data module or its dataset holds.
    """

    def __init__(self, env: Any = None, **options: Unpack[OptionArguments]) -> None:
        if env is not None and not isinstance(env, str) and not can_watch(env):
            raise TypeError(f"env must be an env or an attribute's name, got {type(env).__name__}")
        self._hooks = Hooks(options)
        self._env = env
        self._fit: Fit | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_fit": None, "_hooks_by_kind": None}

    @functools.cached_property
    def state_key(self) -> str:
        """Lightning asks for it at every hook."""
        return type(self).__qualname__

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        with self._hooks.guard("attach to the trainer"):
            fit = Fit(trainer, pl_module, self._env)
            hooks = self._hooks_for(pl_module, fit.find_envs())
            fit.start(hooks, [item for item in trainer.callbacks if not isinstance(item, ProfilerCallback)])
            self._fit = fit
            hooks.on_end(lambda: setattr(self, "_fit", None))

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if self._fit is not None:
            self._fit.on_train_start()

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if self._fit is not None:
            self._fit.on_batch_end()

    def _ignore(self, *arguments: object, **named: object) -> None:
        """A compiled step would compile the base class's empty hooks, and passes over ours."""

    on_before_backward = on_after_backward = on_before_optimizer_step = on_before_zero_grad = _ignore

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        if self._fit is not None:
            self._fit.on_exception(exception)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit":
            self._hooks.end()


def add_profiler(trainer: Any, module: Any, launch: Launch, is_fresh: bool) -> None:
    """For `rlprof run`."""
    has_ours = any(isinstance(item, ProfilerCallback) for item in trainer.callbacks)
    if not has_ours and (hooks := launch.hooks_for(module, is_fresh)):
        ours = ProfilerCallback()
        ours._hooks = hooks
        trainer.callbacks.insert(0, ours)

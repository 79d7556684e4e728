"""The callback for RLlib's new API stack, also under Ray Tune."""

from __future__ import annotations

import copyreg
from typing import TYPE_CHECKING, Any

try:
    import ray
    from ray.rllib.callbacks.callbacks import RLlibCallback
except ModuleNotFoundError as error:
    raise ImportError('rlprof_tracking.rllib needs RLlib: pip install "ray[rllib]"') from error

from rlprof_tracking.adapters.rllib.iterations import follow
from rlprof_tracking.live.for_adapters import Hooks, OptionArguments, RunHandle

if TYPE_CHECKING:
    from typing_extensions import Unpack

#: A config is pickled into checkpoints and to other nodes. Where this package is missing, a callback does nothing.
_IF_INSTALLED = """(
    ({ours}) if __import__("importlib.util").util.find_spec("rlprof_tracking")
    else lambda **options: __import__("ray.rllib.callbacks.callbacks", fromlist=["*"]).RLlibCallback()
)"""
_CLASS = '__import__("rlprof_tracking.rllib").rllib.ProfilerCallback'


class _PicklesSoftly(type(RLlibCallback)):  # type: ignore[misc]
    pass


class ProfilerCallback(RunHandle, RLlibCallback, metaclass=_PicklesSoftly):  # type: ignore[misc]
    """Profiles the whole job. It takes the options of `Profiler`, and may stand in a list with other callbacks.

    ```python
    config = PPOConfig().environment("CartPole-v1").callbacks(ProfilerCallback(trackers="mlflow"))
    ```
    """

    def __init__(self, **options: Unpack[OptionArguments]) -> None:
        super().__init__()
        self._options = options
        self._has_run = False
        # RLlib makes its callbacks in every runner too, where the options mean nothing.
        is_worker = ray._private.worker.global_worker.mode == ray.WORKER_MODE
        self._made = None if is_worker else Hooks(options)

    @property
    def _hooks(self) -> Hooks:  # type: ignore[override]
        self._made = self._made or Hooks(self._options)
        return self._made

    def __call__(self) -> ProfilerCallback:
        """RLlib wants a callable that makes the callback."""
        return self

    def __deepcopy__(self, memo: object) -> ProfilerCallback:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """Without the webhook, which is a secret, and without objects that belong to this process."""
        options = {name: value for name, value in self._options.items() if name not in ("alert_webhook", "on_alert")}
        if not isinstance(trackers := options.get("trackers", "auto"), str):
            choices = trackers if isinstance(trackers, (list, tuple)) else []
            options["trackers"] = [name for name in choices if isinstance(name, str)]
        source = _IF_INSTALLED.format(ours=f'{_CLASS}(**__import__("pickle").loads(options))')
        return eval, (source, {"options": ray.cloudpickle.dumps(options)})

    def on_algorithm_init(self, *, algorithm: Any, **others: Any) -> None:
        if self._has_run:  # another algorithm from the same config
            self._made = Hooks(self._options)
        self._has_run = True
        with self._hooks.guard("attach to the algorithm"):
            follow(self._hooks, algorithm)


def _reduce_class(cls: type) -> Any:
    return (eval, (_IF_INSTALLED.format(ours=_CLASS),)) if cls is ProfilerCallback else cls.__qualname__


copyreg.pickle(_PicklesSoftly, _reduce_class)

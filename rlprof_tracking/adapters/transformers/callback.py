"""The callback for the `Trainer` of Transformers, and for TRL's trainers."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

try:
    from transformers import TrainerCallback
except ModuleNotFoundError as error:
    raise ImportError("rlprof_tracking.transformers needs Transformers: pip install transformers") from error

from rlprof_tracking.adapters.transformers.trainer import calling_trainer, start
from rlprof_tracking.live.for_adapters import Hooks, OptionArguments, RunHandle

if TYPE_CHECKING:
    from typing_extensions import Unpack


class ProfilerCallback(RunHandle, TrainerCallback):  # type: ignore[misc]
    """Profiles `train()`. It takes the options of `Profiler`.

    ```python
    GRPOTrainer(model, reward_funcs, args, train_dataset=prompts, callbacks=[ProfilerCallback()]).train()
    ```
    """

    def __init__(self, **options: Unpack[OptionArguments]) -> None:
        self._hooks = Hooks(options)

    def on_train_begin(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        with self._hooks.guard("attach to the trainer"):
            trainer = calling_trainer()
            start(self._hooks_for(trainer, []), trainer)

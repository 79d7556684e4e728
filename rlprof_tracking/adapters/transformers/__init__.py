"""The `Trainer` of Transformers, on which TRL's trainers are built. `trainer` and `trl` have the timers."""

from __future__ import annotations

from types import ModuleType
from typing import Any

from rlprof_tracking.adapters.transformers.trainer import calling_trainer, start
from rlprof_tracking.live.for_adapters import Adapter, Host, Library, Original, RunHandle, register


def _attach(host: Host, module: ModuleType) -> None:
    def on_train_begin(original: Original, handler: Any, /, *args: Any, **kwargs: Any) -> Any:
        control = original(handler, *args, **kwargs)  # which opens what `report_to` names
        with host.guard("attach to the trainer"):
            trainer = calling_trainer()
            has_ours = any(isinstance(callback, RunHandle) for callback in handler.callbacks)
            if not has_ours and (hooks := host.hooks_for(trainer, is_fresh=not trainer.state.global_step)):
                start(hooks, trainer)
        return control

    host.patches.everywhere(module.CallbackHandler.on_train_begin, on_train_begin)


_LIBRARY = Library(("transformers", "trl", "vllm"), has_training_loop=True)
register(Adapter(_LIBRARY, ("transformers.trainer_callback",), _attach, in_profiler=True))

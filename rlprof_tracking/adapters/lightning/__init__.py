"""Lightning, under both of its names. `fit` has the timers, and `callback` starts them."""

from __future__ import annotations

import os
import sys
from types import ModuleType
from typing import Any

from rlprof_tracking.adapters.lightning.fit import PACKAGES
from rlprof_tracking.live.for_adapters import Adapter, Launch, Library, Original, register


def _attach(launch: Launch, lightning: ModuleType) -> None:
    def add_callback(original: Original, trainer: Any, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        with launch.guard("add the callback"):
            from rlprof_tracking.adapters.lightning.callback import add_profiler

            has_checkpoint = any(isinstance(value, (str, os.PathLike)) for value in args)
            add_profiler(trainer, module, launch, is_fresh=not has_checkpoint)
        return original(trainer, module, *args, **kwargs)

    launch.patches.everywhere(lightning.Trainer.fit, add_callback)
    launcher = sys.modules[f"{lightning.__name__}.strategies.launchers.subprocess_script"]
    if launch.command:  # otherwise the ranks are followed as any children are
        launch.patches.everywhere(launcher._basic_subprocess_cmd, lambda original: launch.command)


register(Adapter(Library(("lightning", "pytorch_lightning"), has_training_loop=True), PACKAGES, _attach))

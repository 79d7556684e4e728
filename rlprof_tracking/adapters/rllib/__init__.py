"""RLlib's new API stack. `iterations` has the driver's timers, and `actors` those of runners and learners."""

from __future__ import annotations

from types import ModuleType
from typing import Any

from rlprof_tracking.adapters.rllib.iterations import ALGORITHM_MODULE, follow_unless_followed
from rlprof_tracking.live.for_adapters import Adapter, Launch, Library, Original, register


def _attach(launch: Launch, module: ModuleType) -> None:
    def setup(original: Original, algorithm: Any, /, *args: Any, **kwargs: Any) -> Any:
        launch.hand_over()  # the envs that it makes and resets are no loop of the script's
        original(algorithm, *args, **kwargs)
        follow_unless_followed(launch, algorithm)

    launch.patches.everywhere(module.Algorithm.setup, setup)


register(Adapter(Library(("ray",), has_training_loop=True), (ALGORITHM_MODULE,), _attach))

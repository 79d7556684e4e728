"""Ray Tune under `rlprof run`: each trial's process is profiled as the script's own would be."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from rlprof_tracking.adapters.rllib.iterations import follow_unless_followed
from rlprof_tracking.adapters.tune.trial import with_trial_defaults
from rlprof_tracking.live.for_adapters import Adapter, Launch, Library, Original, register

_in_trial: list[Launch] = []


def _attach(launch: Launch, module: ModuleType) -> None:
    options = launch.options_for_elsewhere()
    requests: dict[str, Any] = {}

    def setup(original: Original, /, *args: Any, **kwargs: Any) -> Any:
        launch.hand_over()
        return original(*args, **kwargs)

    def on_trial_start(original: Original, /, *args: Any, **kwargs: Any) -> Any:
        """An actor takes one caller's tasks in order, so ours comes before the trial's first."""
        with launch.guard("attach to the trial"):
            trial = kwargs["trial"]
            parameters = {name: str(value) for name, value in trial.evaluated_params.items()}
            tags = {**parameters, **options.get("tags", {})}
            call = trial.temporary_state.ray_actor.__ray_call__
            requests[trial.trial_id] = call.remote(profile_trial, {**options, "tags": tags})
        return original(*args, **kwargs)

    def on_trial_result(original: Original, /, *args: Any, **kwargs: Any) -> Any:
        ray = sys.modules["ray"]
        if (request := requests.pop(kwargs["trial"].trial_id, None)) is not None:
            try:
                ray.get(request, timeout=1)
            except ray.exceptions.RayError as error:
                launch.warn(f"a trial is not profiled ({type(error).__name__}); is rlprof_tracking on every node?")
        return original(*args, **kwargs)

    for around in (setup, on_trial_start, on_trial_result):
        launch.patches.everywhere(getattr(module.CallbackList, around.__name__), around)


def profile_trial(trainable: Any, options: Mapping[str, Any]) -> None:
    """Ray calls this in the trial's actor, which may have served another trial before."""
    while _in_trial:
        _in_trial.pop().end(None)
    launch = Launch(options)
    _in_trial.append(launch)

    def install_first(original: Original, /, *args: Any, **kwargs: Any) -> Any:
        with launch.guard("attach to the trial"):
            launch.install(any_script=False)
        return original(*args, **kwargs)

    # A function trains on a thread of its own, and some adapters see only the thread on which they are installed.
    if not launch.patches.method(trainable, "_trainable_func", install_first):
        launch.install(any_script=False)
    if hasattr(trainable, "learner_group"):  # it has been built already
        follow_unless_followed(launch, trainable)


register(
    Adapter(
        Library(worker_functions=("ray._private.worker.main_loop",)),
        ("ray.tune.callback",),
        _attach,
        with_defaults=with_trial_defaults,
    )
)

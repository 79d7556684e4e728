"""Stable-Baselines3, sb3-contrib and SBX. `learn` has the timers, and `callback` starts them."""

from __future__ import annotations

from types import ModuleType
from typing import Any

from rlprof_tracking.live.for_adapters import Adapter, Launch, Library, Original, PoolClass, register


def _attach(launch: Launch, sb3: ModuleType) -> None:
    def add_callback(original: Original, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        theirs = original(model, *args, **kwargs)
        with launch.guard("add the callback"):
            from rlprof_tracking.adapters.sb3.callback import with_profiler

            return with_profiler(theirs, model, launch)
        return theirs

    launch.patches.everywhere(sb3.common.base_class.BaseAlgorithm._init_callback, add_callback)


_SUBPROC_VEC_ENV = PoolClass(
    "stable_baselines3.SubprocVecEnv",
    pipes="remotes",
    state="waiting",
    idle_state=False,
    stepping_methods=("step_async", "step_wait", "reset"),
    other_methods=("set_attr", "get_attr", "has_attr", "env_method", "env_is_wrapped", "get_images"),
)
_LIBRARY = Library(
    packages=("stable_baselines3", "sb3_contrib", "sbx", "rl_zoo3"),
    has_training_loop=True,
    inner_env_attributes=("venv",),
    reward_changers=tuple(f"stable_baselines3.{name}" for name in ("VecNormalize", "EpisodicLifeEnv", "AtariWrapper")),
    return_recorders=("stable_baselines3.Monitor",),
    pools=(_SUBPROC_VEC_ENV,),
    worker_functions=("stable_baselines3.common.vec_env.subproc_vec_env._worker",),
)
register(Adapter(_LIBRARY, wakes_on=("stable_baselines3",), attach=_attach))

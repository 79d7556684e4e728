"""Gymnasium's envs, and under `rlprof run`, a hand-written loop around them."""

from __future__ import annotations

from types import ModuleType
from typing import Any

from rlprof_tracking.live.for_adapters import Adapter, Launch, Library, Original, PoolClass, register


def _attach(launch: Launch, gymnasium: ModuleType) -> None:
    def notice_env(original: Original, env: object, /, *args: Any, **kwargs: Any) -> Any:
        """Nearly every env calls Gymnasium's own `reset` from its own, which shows us the outermost layer."""
        with launch.guard("watch the env", note=True):
            if hooks := launch.hooks_for_env():
                hooks.watch_env(env, is_called=True)
        return original(env, *args, **kwargs)

    for cls in (gymnasium.Env, gymnasium.vector.VectorEnv, gymnasium.vector.AsyncVectorEnv):
        launch.patches.everywhere(cls.reset, notice_env)


_WORKERS = ("_async_worker", "_worker", "_worker_shared_memory")  # the last two before version 1
_ASYNC_VECTOR_ENV = PoolClass(
    "gymnasium.AsyncVectorEnv",
    pipes="parent_pipes",
    state="_state.value",
    idle_state="default",
    stepping_methods=("step_async", "step_wait", "reset_async", "reset_wait"),
    other_methods=("call_async", "set_attr"),
)
# With PettingZoo, SuperSuit and Shimmy, which are built on it.
_LIBRARY = Library(
    packages=("gymnasium", "pettingzoo"),
    inner_env_attributes=("aec_env", "par_env", "gym_env"),
    env_list_attributes=("vec_envs",),
    return_recorders=("gymnasium.RecordEpisodeStatistics",),
    pools=(_ASYNC_VECTOR_ENV,),
    worker_functions=tuple(f"gymnasium.vector.async_vector_env.{name}" for name in _WORKERS),
)
register(Adapter(_LIBRARY, wakes_on=("gymnasium",), attach=_attach))

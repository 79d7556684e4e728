"""EnvPool in a loop of the script's own, by `step` or by `send` and `recv`."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from rlprof_tracking.live.for_adapters import Adapter, Hooks, Host, Library, Original, Span, register

_FIRST = 0
_LAST = 2  # of dm_env's step types


def _attach(host: Host, module: ModuleType) -> None:
    noticed: weakref.WeakSet[Any] = weakref.WeakSet()

    def notice(method: Callable[..., Any], original: Original, env: Any, /, *args: Any, **kwargs: Any) -> Any:
        if env in noticed or (hooks := host.hooks_for_env()) is None:
            return original(env, *args, **kwargs)
        noticed.add(env)
        with hooks.guard("watch the env", note=True):
            _Pool(hooks, env)
        return method(env, *args, **kwargs)  # anew, so that this call is measured too

    for name in ("reset", "async_reset", "step", "send", "recv"):
        method = getattr(module.EnvPoolMixin, name)
        host.patches.function(method, functools.partial(notice, method))


class _Pool:
    """Any call may be for only some of the envs, so all goes by their ids."""

    def __init__(self, hooks: Hooks, env: Any) -> None:
        self._hooks = hooks
        self._sums = np.zeros(len(env))
        self._has_begun = np.zeros(len(env), bool)
        hooks.forget_env(env)  # the script may have had it watched like any other env
        watched = hooks.watch_env(env, is_read=False, is_called=True)
        if watched is None:
            return
        self._watched = watched
        watched.time_halves(env, "send", "recv")
        watched.add_steps(0)
        hooks.time(env, {"async_reset": Span("env_reset")})
        hooks.after(env, "send", self._count, "count the steps")
        hooks.after(env, "recv", self._sum_rewards, "sum the rewards")
        for name in ("reset", "async_reset"):
            hooks.around(env, name, self._cut_off, "sum the rewards")

    def _count(self, _: None, action: Any, ids: Any) -> None:
        if ids is None and isinstance(action, dict):
            ids = action.get("env_id")
        self._watched.add_steps(len(self._sums if ids is None else ids))

    def _cut_off(self, original: Original, env: object, /, *args: Any, **kwargs: Any) -> Any:
        ids = args[0] if args and args[0] is not None else np.arange(len(self._sums))
        self._end_episodes(np.asarray(ids)[self._has_begun[ids]])
        return original(env, *args, **kwargs)

    def _sum_rewards(self, result: Any, is_reset: bool, *_: object) -> None:
        if is_reset:
            return
        if hasattr(result, "step_type"):
            rewards = result.reward
            ended = result.step_type == _LAST
            is_truncated = ended & (result.discount > 0)
            info = result.observation._asdict()
            players = info["players"].env_id
            has_begun = result.step_type != _FIRST
        else:
            rewards = result[1]
            is_truncated = result[-2]
            ended = result[2] | is_truncated
            info = result[-1]
            players = info["players"]["env_id"]
            has_begun = info["elapsed_step"] > 0
        if "lives" in info:  # Atari may clip its rewards, and end an episode with each life
            rewards = info["reward"]
            ended = (info["terminated"] > 0) | is_truncated
        np.add.at(self._sums, players, rewards)
        self._has_begun[info["env_id"]] |= has_begun
        self._end_episodes(info["env_id"][ended])

    def _end_episodes(self, ids: Any) -> None:
        if len(ids):
            if not self._hooks.is_evaluating(by_names=True):  # an evaluation may take the pool over without a reset
                self._watched.add_returns(self._sums[ids].tolist())
            self._sums[ids] = 0.0
            self._has_begun[ids] = False


register(Adapter(Library(packages=("envpool",)), ("envpool.python.envpool",), _attach, in_profiler=True))

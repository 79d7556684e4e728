"""Finds the envs that some objects hold, and the wrappers around an env that is being called."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Iterable
from types import FunctionType, GeneratorType, MethodType, ModuleType
from typing import Any

from rlprof_tracking.measure.envs.layers import is_env
from rlprof_tracking.measure.patch.attributes import held_values, is_plain_object, own
from rlprof_tracking.measure.stacks import outwards, variables_of

_MAX_DEPTH = 4
_MAX_OBJECTS = 5000
_MAX_ITEMS = 64  # larger containers hold data
_MAX_WORKERS = 512
_WORKER_DEPTH = 3  # a list, a worker in it, and the worker's process
_WORKERS = (
    ("multiprocessing.process", "BaseProcess"),
    ("multiprocessing.connection", "_ConnectionBase"),
    ("multiprocessing.pool", "Pool"),
    ("concurrent.futures", "Executor"),
    ("subprocess", "Popen"),
)


def find_envs(holders: Iterable[object], skip: Iterable[object] = ()) -> list[Any]:
    """Envs in attributes and small containers, nearest first. What an env holds is its own layers."""
    tensor = getattr(sys.modules.get("torch"), "Tensor", type)
    holds_no_env = (str, bytes, int, float, type, ModuleType, FunctionType, GeneratorType, tensor)
    queue = deque((holder, 0) for holder in holders)
    seen = set(map(id, skip))
    envs = []
    while queue and len(seen) < _MAX_OBJECTS:
        item, depth = queue.popleft()
        if id(item) in seen or isinstance(item, holds_no_env):
            continue
        seen.add(id(item))
        if is_env(item) and has_action_space(item):
            envs.append(item)
        elif depth < _MAX_DEPTH:
            queue.extend((child, depth + 1) for child in _children(item))
    return envs


def workers_of(layers: Iterable[object]) -> set[int | None]:
    """The ids of the processes that an env's layers hold, as a hand-made vector env does. `None` stands for any."""
    classes = (getattr(sys.modules.get(module), name, None) for module, name in _WORKERS)
    kinds = tuple(filter(None, classes))
    level = list(layers)
    for _ in range(_WORKER_DEPTH):
        containers: list[Any] = [item for item in level if type(item) in (list, tuple)]
        level = [child for item in level if is_plain_object(item) for child in held_values(item)]
        level += [item for container in containers for item in container[:_MAX_WORKERS]]
        if workers := [item for item in level if issubclass(type(item), kinds)]:
            return set(filter(None, map(_pid_of, workers))) or {None}
        del level[_MAX_OBJECTS:]
    return set()


def _pid_of(worker: object) -> Any:
    """The `pid` of a process of multiprocessing raises once that is closed."""
    is_of_multiprocessing = hasattr(type(worker), "pid")
    return own(own(worker, "_popen") if is_of_multiprocessing else worker, "pid")


def has_action_space(env: object) -> bool:
    """Tells an env from an agent or a trainer that also has `step` and `reset`."""
    return hasattr(env, "action_space") or hasattr(env, "possible_agents")


def outermost_layer(env: object) -> Any:
    """Of the layers whose step or reset has led to the call of `env` that is under way."""
    for frame in outwards(sys._getframe(1)):
        if frame.f_code.co_name in ("reset", "step", "step_wait"):
            caller = variables_of(frame).get("self")
            if is_env(caller) and has_action_space(caller):
                env = caller
    return env


def _children(item: object) -> list[Any]:
    if isinstance(item, (dict, list, tuple)):
        if len(item) > _MAX_ITEMS:
            return []
        return list(item.values() if isinstance(item, dict) else item)
    return [item.__self__] if isinstance(item, MethodType) else held_values(item)

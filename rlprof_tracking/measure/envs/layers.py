"""Finds the layers of an env: its wrappers, its vector env, and the envs inside that."""

from __future__ import annotations

import numbers
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from rlprof_tracking.measure import libraries
from rlprof_tracking.measure.patch.attributes import has_method, own
from rlprof_tracking.records.keys import safe_name

# Where hand-written wrappers and vector envs keep what they step. Libraries add their own names.
_INNER_ENV = ("env", "_env")
_ENV_LIST = ("envs",)

Stack = tuple[Any, ...]  #: one way from an env down to a base env, outermost first


def is_env(candidate: object) -> bool:
    """A batched env may reset itself, and have no `reset`."""
    if isinstance(candidate, type) or not has_method(candidate, "step"):
        return False
    return has_method(candidate, "reset") or batch_size(candidate) is not None


def can_watch(candidate: object) -> bool:
    """Also true of a wrapper that has only `step`, or only forwards attributes."""
    layer = stepping_layer(candidate)
    return has_method(layer, "step") and any(map(is_env, first_stack(layer)))


def stepping_layer(env: Any) -> Any:
    """`env`, or if it has `step` only through `__getattr__`, the layer whose `step` that is."""
    if has_method(env, "step"):
        return env
    return getattr(getattr(env, "step", None), "__self__", env)


def batch_size(layer: object) -> int | None:
    size = own(layer, "num_envs")
    if size is None:
        size = own(layer, "env_num")
    return int(size) if isinstance(size, numbers.Integral) and int(size) > 0 else None


def count_envs(stack: Stack) -> int:
    """Wrappers often leave `num_envs` to the layer below them."""
    if size := next(filter(None, map(batch_size, stack)), None):
        return size
    forwarded = getattr(stack[-1], "num_envs", None)  # by a wrapper whose inner layer we did not find
    return forwarded if isinstance(forwarded, int) and forwarded > 0 else 1


def _wrapped_env(layer: object) -> Any:
    for name in (*libraries.known("inner_env_attributes"), *_INNER_ENV):
        if has_method(inner := own(layer, name), "step"):
            return inner
    return None


def _listed_envs(layer: object) -> list[Any]:
    """An attribute such as "workers.env" stands for the `env` of each of the `workers`."""
    for path in (*libraries.known("env_list_attributes"), *_ENV_LIST):
        name, _, inner_name = path.partition(".")
        items = own(layer, name)
        if isinstance(items, (list, tuple)) and items:
            envs = [own(item, inner_name) for item in items] if inner_name else list(items)
            if all(map(is_env, envs)):
                return envs
    return []


def inner_envs(layer: object) -> list[Any]:
    """What `layer` steps."""
    wrapped = _wrapped_env(layer)
    return _listed_envs(layer) if wrapped is None else [wrapped]


def is_serial(layer: object) -> bool:
    """Whether it is a vector env that steps its envs one after another, in this process."""
    return _wrapped_env(layer) is None and bool(_listed_envs(layer))


def pool_class(layer: object) -> libraries.PoolClass | None:
    names = libraries.class_names(layer)
    return next((pool for pool in libraries.known("pools") if pool.name in names), None)


def pool_of(env: object) -> Any:
    """The vector env at the bottom of `env` whose workers hold the remaining layers, if there is one."""
    stack = first_stack(env)
    has_workers = pool_class(stack[-1]) is not None and not any(map(is_serial, stack))
    return stack[-1] if has_workers else None


def walk_stacks(env: object, outer: Stack = ()) -> Iterator[Stack]:
    stack = (*outer, env)
    inner = [item for item in inner_envs(env) if not any(item is layer for layer in stack)]
    if not inner:
        yield stack
    for item in inner:
        yield from walk_stacks(item, stack)


def first_stack(env: object) -> Stack:
    return next(walk_stacks(env))


def class_names(stack: Stack) -> tuple[str, ...]:
    return tuple(safe_name(type(layer).__name__) for layer in stack)


def layer_names(classes: Iterable[str]) -> list[str]:
    """A repeated class is `Name`, `Name_2`."""
    seen: Counter[str] = Counter()
    names = []
    for name in classes:
        seen[name] += 1
        names.append(name if seen[name] == 1 else f"{name}_{seen[name]}")
    return names

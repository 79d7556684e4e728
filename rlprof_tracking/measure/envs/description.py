"""What an env is, for the run's record. Nothing here bears on its timing."""

from __future__ import annotations

import inspect
import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlprof_tracking.measure.envs.layers import class_names, first_stack, is_serial, layer_names, pool_of, walk_stacks
from rlprof_tracking.measure.patch.attributes import own
from rlprof_tracking.records.faults import Faults


@dataclass
class Description:
    n_envs: int
    stacks: list[tuple[str, ...]]  #: the distinct ones, as class names, outermost first
    kind: str = "single"
    vector_layer: str | None = None
    observation_bytes: int | None = None
    env_id: str | None = None


def describe(env: object, n_envs: int, stacks: Sequence[tuple[str, ...]], faults: Faults) -> Description:
    description = Description(n_envs, list(stacks))
    with faults.guard(f"describe {stacks[0][0]}", ours=False, note=True):
        examples = {class_names(stack): stack for stack in walk_stacks(env)}
        for classes, stack in examples.items():
            _add_stack(description, stack, layer_names(classes))
    return description


def env_id_of(base_env: object) -> str | None:
    env_id = getattr(own(base_env, "spec"), "id", None)
    return env_id if isinstance(env_id, str) else None


def kind_of_env(env: object) -> Hashable:
    """Tells envs of different tasks apart, as far as that is possible without asking their workers."""
    base = first_stack(env)[-1]
    shapes = (getattr(own(env, name), "shape", None) for name in ("observation_space", "action_space"))
    return type(base).__name__, env_id_of(base), *map(str, shapes)


def _add_stack(description: Description, stack: Sequence[Any], names: Sequence[str]) -> None:
    base = stack[-1]
    single = stack[0]  # the layer that has the spaces of one env
    serial = next((index for index, layer in enumerate(stack) if is_serial(layer)), None)
    if serial is not None:
        description.kind = "serial"
        description.vector_layer = names[serial]
        single = stack[serial + 1]
    elif pool_of(base) is not None:
        description.kind = "subprocess"
        description.vector_layer = names[-1]
        single = base
    elif description.n_envs > 1:
        description.kind = "native"
        single = base
    description.env_id = description.env_id or env_id_of(base)
    description.observation_bytes = description.observation_bytes or _observation_bytes(single) or None


def _observation_bytes(env: object) -> int:
    spaces = (own(env, "single_observation_space"), own(env, "observation_space"))
    space = next((space for space in spaces if space is not None), None)
    if inspect.ismethod(space):  # a multi-agent env has one for each agent
        space = [space(agent) for agent in getattr(env, "possible_agents", ())]
    return _space_bytes(space)


def _space_bytes(space: Any) -> int:
    spaces = getattr(space, "spaces", space)
    if isinstance(spaces, (Mapping, list, tuple)):
        return sum(map(_space_bytes, spaces.values() if isinstance(spaces, Mapping) else spaces))
    shape = getattr(space, "shape", None)
    dtype = getattr(space, "dtype", None)
    if shape is None or dtype is None:
        return 0
    # Scripts set it to a class such as `np.float32`, or to a name. Torch's own types know their size.
    dtype = np.dtype(dtype) if isinstance(dtype, (type, str)) else dtype
    return int(math.prod(shape) * getattr(dtype, "itemsize", 0))


def merge(descriptions: Sequence[Description]) -> dict[str, Any]:
    """For `RunMeta.env`. The largest env speaks for all."""
    if not descriptions:
        return {}
    first = max(descriptions, key=lambda item: (item.n_envs, len(item.stacks[0])))
    stacks = [layer_names(stack) for item in descriptions for stack in item.stacks]
    return {
        "n_envs": first.n_envs,
        "kind": first.kind,
        "id": first.env_id,
        "layers": _merge_stacks(sorted(stacks, key=len, reverse=True)),
        "vector_layer": first.vector_layer,
        "base_layers": list(dict.fromkeys(stack[-1] for stack in stacks if stack[-1] != first.vector_layer)),
        "observation_bytes": first.observation_bytes,
    }


def _merge_stacks(stacks: Iterable[Sequence[str]]) -> list[str]:
    """All the names, each stack's in its own order as far as the stacks agree."""
    merged: list[str] = []
    for stack in stacks:
        position = len(merged)
        for name in reversed(stack):
            if name in merged:
                position = merged.index(name)
            else:
                merged.insert(position, name)
    return merged

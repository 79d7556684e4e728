"""Finds how much the replay buffer of a hand-written loop can hold, so that its filling is not taken for a leak."""

from __future__ import annotations

import numbers
import re
from collections import deque
from collections.abc import Iterable

from rlprof_tracking.measure.patch.attributes import held_values, is_plain_object, own

_BUFFER_CLASS = re.compile(r"buffer|replay|memory|storage", re.IGNORECASE)
_CAPACITIES = ("capacity", "buffer_size", "memory_size", "max_size", "maxsize", "max_len", "maxlen")
#: A smaller one holds recent scores or frames.
_LEAST = 2000
_MAX_OBJECTS = 2000


def find_capacity(variables: Iterable[object]) -> int | None:
    """That of the largest buffer among `variables`, or two attributes deep in them."""
    capacities = []
    level = list(variables)
    for _ in range(3):
        objects = {id(value): value for value in level if type(value) is deque or _is_the_scripts(value)}
        level = []
        for value in list(objects.values())[:_MAX_OBJECTS]:
            capacities += _capacities(value)
            level += [] if isinstance(value, deque) else held_values(value)
    return max((capacity for capacity in capacities if capacity >= _LEAST), default=None)


def _is_the_scripts(value: object) -> bool:
    """We have bounded queues of our own."""
    return is_plain_object(value) and not type(value).__module__.startswith("rlprof_tracking.")


def _capacities(value: object) -> list[int]:
    if not isinstance(value, deque) and not _BUFFER_CLASS.search(type(value).__name__):
        return []
    sizes = [own(value, name) for name in _CAPACITIES]
    return [int(size) for size in sizes if isinstance(size, numbers.Integral)]

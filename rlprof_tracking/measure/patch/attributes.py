"""Looking into the user's objects without slowing them down.

`vars(obj)`, `obj.__dict__` and `inspect.getattr_static` make Python move the object's attributes into a real dict, for
good. Doing that to a CartPole's layers alone slowed DQN by 1.5 %.
"""

from __future__ import annotations

import gc
from collections.abc import Iterator
from types import ModuleType
from typing import Any

_MAX_ATTRIBUTES = 512  # a larger dict holds data
_HEAP_TYPE = 1 << 9


def own(target: object, name: str) -> Any:
    """The attribute, or `None`. Not through `__getattr__`: wrappers forward that inward, and some warn or raise."""
    try:
        return object.__getattribute__(target, name)
    except (AttributeError, NotImplementedError):
        return None


def has_method(target: object, name: str) -> bool:
    """Runs no property."""
    found = getattr(type(target), name, None)
    return callable(own(target, name) if found is None else found)


def held_values(target: object) -> list[Any]:
    """The values of the attributes, and those of the dicts among them."""
    values = [value for value in gc.get_referents(target) if value is not type(target)]
    # The attributes may be in a dict already, which looks no different from an attribute that is a dict.
    for _ in range(2):
        values = [item for value in values for item in (_values(value) if isinstance(value, dict) else [value])]
    return values


def _values(mapping: dict[Any, Any]) -> list[Any]:
    return list(mapping.values()) if len(mapping) <= _MAX_ATTRIBUTES else []


def is_plain_object(value: object) -> bool:
    """Whether it is an instance of a Python class, and no container, class or module. Runs none of its code."""
    kind = type(value)
    return bool(kind.__flags__ & _HEAP_TYPE) and not issubclass(kind, (type, ModuleType, list, tuple, set, dict, str))


def subclasses(cls: Any) -> Iterator[Any]:
    for child in cls.__subclasses__():
        yield child
        yield from subclasses(child)

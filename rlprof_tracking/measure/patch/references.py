"""Referring to the user's objects without keeping them alive."""

from __future__ import annotations

import sys
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any

#: Gives the object, or `None` once the script has dropped it.
Reference = Callable[[], Any]
OnDrop = Callable[[Any], object]


def refer_to(value: object, on_drop: OnDrop | None = None) -> Reference:
    """As `weakref.ref`, also for objects that allow no weak reference."""
    try:
        return weakref.ref(value, on_drop)
    except TypeError:
        release_dropped()
        return _StrongReference(value, on_drop)


class _StrongReference:
    """For an object with slots. It lets go when `release_dropped` finds that nothing else holds the object."""

    def __init__(self, value: object, on_drop: OnDrop | None) -> None:
        self.value = value
        self._on_drop = on_drop
        _strong_references.add(self)

    def __call__(self) -> Any:
        return self.value

    def release(self) -> None:
        _strong_references.discard(self)
        if self._on_drop is not None:
            self._on_drop(self)
        self.value = None


_strong_references: weakref.WeakSet[_StrongReference] = weakref.WeakSet()


def release_dropped() -> None:
    """Let go of the objects with slots that only we still hold."""
    by_object: defaultdict[int, list[_StrongReference]] = defaultdict(list)
    for reference in _strong_references.copy():
        by_object[id(reference.value)].append(reference)
    for ours in by_object.values():
        holders = sys.getrefcount(ours[0].value) - 1  # less the argument of this call
        if holders <= len(ours):
            for reference in ours:
                reference.release()

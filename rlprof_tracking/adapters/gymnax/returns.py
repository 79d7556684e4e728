"""Episode returns from what a jitted function that steps an env gives back."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

_LOGGED = ("returned_episode_returns", "returned_episode")
_MOST_HELD = 128

#: Takes from a function's result its rewards and flags, or `LogWrapper`'s returns and flag.
Pick = Callable[[Any], tuple[Any, ...]]


def find_rewards(result: Any, env_steps: float) -> tuple[Pick, bool] | None:
    """With whether they are whole returns. The result of one step has its reward third, and then its flags."""
    if (path := next(_paths_to_info(result), None)) is not None:

        def pick_logged(value: Any) -> tuple[Any, ...]:
            for key in path:
                value = value[key]
            return value[_LOGGED[0]], value[_LOGGED[1]]

        return pick_logged, True
    if not isinstance(result, tuple) or len(result) < 4 or getattr(result[2], "size", None) != env_steps:
        return None
    flags = [getattr(item, "dtype", None) == np.bool_ and item.shape == result[2].shape for item in result[3:5]]
    return (lambda value: value[2 : 3 + sum(flags)], False) if flags[0] else None


def _paths_to_info(value: object, path: tuple[Any, ...] = ()) -> Iterator[tuple[Any, ...]]:
    if isinstance(value, Mapping) and all(key in value for key in _LOGGED):
        yield path
    elif len(path) < 3 and isinstance(value, (tuple, list, dict)):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _paths_to_info(item, (*path, key))


class HeldRewards:
    """Reading an array waits for it, so arrays are held, and read many at a time."""

    def __init__(self, record: Callable[[Any], None]) -> None:
        self._record = record
        self._held: list[tuple[Any, ...]] = []
        self._kind = (0.0, False)
        self._sums: defaultdict[float, Any] = defaultdict(float)  # by the size of the batch
        self._has_begun: dict[float, Any] = {}

    def add(self, arrays: tuple[Any, ...], env_steps: float, are_returns: bool) -> None:
        if len(self._held) >= _MOST_HELD or self._kind != (env_steps, are_returns):
            self.read()
            self._kind = (env_steps, are_returns)
        self._held.append(arrays)

    def start_anew(self, size: int) -> None:
        """The loop has reset a batch of this size, and so has cut its episodes off."""
        self.read()
        if size in self._sums:
            self._record(self._sums.pop(size)[self._has_begun.pop(size)])

    def read(self) -> None:
        held = self._held
        self._held = []
        if not held:
            return
        size, are_returns = self._kind
        values, *flags = (np.array(list(map(np.asarray, column))) for column in zip(*held, strict=True))
        values = values.reshape(len(held), -1)
        ended = np.logical_or.reduce(flags).reshape(len(held), -1)
        if not are_returns:
            values = values.astype(float)
            sums = self._sums[size]
            for row, is_last in zip(values, ended, strict=True):
                row += sums
                sums = np.where(is_last, 0.0, row)
            self._sums[size] = sums
            self._has_begun[size] = ~ended[-1]
        self._record(values[ended])

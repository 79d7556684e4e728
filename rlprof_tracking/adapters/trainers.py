"""What the adapters of several trainers have in common."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Iterable, Mapping, MutableMapping
from typing import Any

import numpy as np

from rlprof_tracking.live.for_adapters import Hooks


def setting(source: object, name: str) -> Any:
    """From a configuration that is a dict or an object; `None` if it has no such setting."""
    return source.get(name) if isinstance(source, Mapping) else getattr(source, name, None)


def settings_of(algorithm: object, source: object, names: Iterable[str], **others: object) -> dict[str, object]:
    """For `Loop.settings`: the algorithm's class, and the named settings of `source`."""
    return {"algorithm": type(algorithm).__name__, **{name: setting(source, name) for name in names}, **others}


def note_gpu(hooks: Hooks, device: object) -> None:
    if not str(device).startswith("cpu"):
        hooks.note(
            "times are the host's: the GPU is never synchronised, so its work counts for the phase that first waits "
            "for a result; gpu_trace=True gives the device's own time by phase",
            quietly=True,
        )


class ReturnsQueue(deque[Any]):
    """Stands in for a trainer's queue of its last returns, and tells `hooks` of all that it is given.

    That is how returns are read from envs on a GPU, since the trainer brings them to the host anyway. The queue itself
    would keep only the last 100.
    """

    hooks: Hooks | None = None

    def extend(self, returns: Iterable[Any]) -> None:
        returns = list(returns)
        super().extend(returns)
        if returns and self.hooks is not None:
            with self.hooks.guard("read the returns", note=True):
                by_episode = np.reshape(returns, (len(returns), -1)).sum(axis=1)
                self.hooks.episodes(by_episode, unless_envs_tell=True)

    def as_plain(self) -> deque[Any]:
        return deque(self, self.maxlen)

    def __reduce__(self) -> tuple[Any, ...]:
        return deque, (list(self), self.maxlen)


def follow_returns(hooks: Hooks, owner: Any, name: str) -> bool:
    """Until the end, a `ReturnsQueue` is this attribute, or this item of a dict. Returns whether there is a queue."""
    theirs = setting(owner, name)
    if type(theirs) is deque:
        put = owner.__setitem__ if isinstance(owner, MutableMapping) else functools.partial(setattr, owner)
        ours = ReturnsQueue(theirs, theirs.maxlen)
        ours.hooks = hooks
        put(name, ours)
        hooks.on_end(lambda: put(name, ours.as_plain()))
    return isinstance(theirs, deque)

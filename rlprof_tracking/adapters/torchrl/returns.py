"""Episode returns from the batches of a TorchRL collector."""

from __future__ import annotations

from typing import Any

import numpy as np

from rlprof_tracking.live.for_adapters import Hooks

_IDS = ("collector", "traj_ids")
_NOT_READ = "returns are not read from batches on a GPU, or without traj_ids; use Profiler.episode"
_ENDS_UNKNOWN = "returns are not read from an asynchronous collector with set_truncated; use Profiler.episode"


class Trajectories:
    """An episode may lie in several batches, and in any rows of them. Its id ties them together."""

    def __init__(self, hooks: Hooks, collector: Any) -> None:
        self._hooks = hooks
        self._collector = collector
        self._reward_keys = getattr(getattr(collector, "env", None), "reward_keys", ["reward"])
        self._sums: dict[int, float] = {}

    def read(self, batch: Any) -> None:
        if batch is None or self._hooks.is_evaluating():
            return
        ids = batch.get(_IDS, None)
        rewards = [batch.get(("next", key), None) for key in self._reward_keys]
        done = batch.get(("next", "done"), None)
        if not all(tensor is not None and tensor.is_cpu for tensor in (ids, done, *rewards)):
            self._hooks.note(_NOT_READ)
            return
        ids = ids.flatten().numpy()
        names, places = np.unique(ids, return_inverse=True)
        sums = np.bincount(places, sum(_rows(reward, ids).sum(axis=1) for reward in rewards))
        for name, value in zip(names.tolist(), sums.tolist(), strict=True):
            self._sums[name] = self._sums.get(name, 0.0) + value
        # `RewardSum` may stand before a transform that scales or clips the rewards.
        if (own := batch.get(("next", "episode_reward"), None)) is not None:
            self._sums.update(zip(ids.tolist(), _rows(own, ids).sum(axis=1).tolist(), strict=True))
        self._sums.pop(-1, None)  # the padding of split trajectories
        ended = self._ended(names.tolist(), marked_done=ids[_rows(done, ids).all(axis=1)].tolist())
        self._hooks.episodes([self._sums.pop(name) for name in ended if name in self._sums])

    def _ended(self, in_batch: list[int], marked_done: list[int]) -> list[int]:
        collector = self._collector
        if getattr(collector, "reset_at_each_iter", False):
            return [*marked_done, *in_batch]
        if not getattr(collector, "set_truncated", False):
            return marked_done
        # The last frames of each batch are marked as done, though their episodes go on.
        if (carrier := getattr(collector, "_carrier", None)) is not None:
            going_on = set(carrier.get(_IDS).flatten().tolist())
        elif "Async" not in type(collector).__name__:
            going_on = set(in_batch)  # whether they do, only the next batch shows
        else:
            self._hooks.note(_ENDS_UNKNOWN)
            self._sums.clear()
            return []
        return [name for name in self._sums if name not in going_on]


def _rows(tensor: Any, ids: Any) -> Any:
    """One for each frame."""
    return tensor.detach().double().reshape(np.prod(ids.shape), -1).numpy()

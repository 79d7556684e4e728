"""Sums an env's rewards into the returns of its episodes, before any layer has normalised or clipped them."""

from __future__ import annotations

from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np

from rlprof_tracking.measure import libraries
from rlprof_tracking.measure.envs.layers import Stack, batch_size, is_serial


def layer_with_raw_rewards(stack: Stack) -> Any:
    """The outermost layer of a single env, or of a batched one, whose rewards are still the env's own."""
    raw = list(stack)
    for index, layer in enumerate(stack[:-1]):
        if is_serial(layer) or _changes_rewards(layer):
            raw = list(stack[index + 1 :])
    recorders = [layer for layer in raw if _is_one_of(layer, "return_recorders")]
    return recorders[-1] if recorders else raw[0]


def _changes_rewards(layer: object) -> bool:
    return _is_one_of(layer, "reward_changers") or any("Reward" in cls.__name__ for cls in type(layer).__mro__)


def _is_one_of(layer: object, kind: str) -> bool:
    return not set(libraries.known(kind)).isdisjoint(libraries.class_names(layer))


class RewardSums:
    """Of one env, or of a batch. Several agents' rewards add up, and their episode ends when it has for all.

    Args:
        ended: Gets the returns of the episodes that the env has ended.
        cut: Gets those of the episodes that a reset has cut off.
    """

    def __init__(self, layer: object, ended: list[float], cut: list[float]) -> None:
        self._is_batch = batch_size(layer) is not None
        self._ended = ended
        self._cut = cut
        self._sum: float | None = None  # of a single env; `None` before an episode's first step
        self._sums = np.zeros(0)  # of a batch
        self._has_begun = np.zeros(0, bool)

    def add_step(self, result: Any) -> None:
        """`result` is what `step` has returned, with one flag for the episode's end or with two."""
        try:
            _, reward, terminated, truncated, _ = result
        except (TypeError, ValueError):
            if isinstance(result, tuple) and len(result) == 4:
                self._add(result[1], result[2], result[2])
            return
        if terminated is False and truncated is False and isinstance(reward, float):
            self._sum = reward if self._sum is None else self._sum + reward
        else:
            self._add(reward, terminated, truncated)

    def _add(self, reward: object, terminated: object, truncated: object) -> None:
        if isinstance(reward, _NUMBERS) and isinstance(terminated, _NUMBERS) and isinstance(truncated, _NUMBERS):
            self._add_single(float(reward), bool(terminated or truncated))
            return
        rewards = _as_array(reward)
        if rewards is None:
            return
        first = _as_array(terminated)
        second = first if truncated is terminated else _as_array(truncated)
        if first is None or second is None or first.shape != second.shape or not first.size:
            return
        rows = len(first) if self._is_batch and first.ndim else 1
        if rewards.size % rows:
            return
        rewards = rewards.reshape(rows, -1).sum(axis=1, dtype=float)
        ended = np.logical_or(first, second).reshape(rows, -1).all(axis=1)
        if rows == 1:
            self._add_single(float(rewards[0]), bool(ended[0]))
        else:
            self._add_batch(rewards, ended)

    def _add_single(self, reward: float, has_ended: bool) -> None:
        self._sum = (self._sum or 0.0) + reward
        if has_ended:
            self._ended.append(self._sum)
            self._sum = None

    def _add_batch(self, rewards: Any, ended: Any) -> None:
        if not len(self._sums):
            self._sums = np.zeros(len(rewards))
        if len(self._sums) != len(rewards):
            return
        self._sums += rewards
        self._has_begun = ~ended
        if ended.any():
            self._ended += self._sums[ended].tolist()
            self._sums[ended] = 0.0

    def cut_off(self, options: object = None) -> None:
        """The env is being reset. Among the `options` of a batch may be a mask of the envs that are."""
        if self._sum is not None:
            self._cut.append(float(self._sum))
            self._sum = None
        if len(self._sums):
            mask = _as_array(options.get("reset_mask")) if isinstance(options, Mapping) else None
            is_reset = np.ones(len(self._sums), bool) if mask is None else mask.astype(bool)
            self._cut += self._sums[is_reset & self._has_begun].tolist()
            self._sums[is_reset] = 0.0
            self._has_begun &= ~is_reset


_NUMBERS = (float, int, np.floating, np.integer, np.bool_)


def _as_array(value: Any) -> Any:
    """`None` for what is no number, and for what is on a GPU: reading that would wait for the device."""
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, (list, tuple)):
        return np.array(value) if all(isinstance(item, (Real, np.bool_)) for item in value) else None
    if type(value).__name__ == "Tensor" and getattr(value, "is_cpu", False):
        value = value.detach().double().numpy()
    is_number = isinstance(value, (Real, np.bool_, np.ndarray)) and np.asarray(value).dtype.kind in "biuf"
    return np.asarray(value) if is_number else None

"""Divides the cores and GPUs that several ranks use among them, so that each is counted once."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import replace
from typing import Any

from rlprof_tracking.job.member import Hardware
from rlprof_tracking.records.window import Window


class RankShares:
    def __init__(self, world_size: int) -> None:
        self.hardware: dict[int, Hardware] = {}  #: by rank, of those that have been heard from
        self._world_size = world_size

    @property
    def knows_all(self) -> bool:
        return len({0, *self.hardware}) >= self._world_size

    def gpus(self) -> dict[str, dict[str, Any]]:
        """Ranks that share a card list it once."""
        return {key: gpu for rank in sorted(self.hardware) for key, gpu in self.hardware[rank].gpus.items()}

    def mean_cores(self) -> float:
        return sum(map(self._cores_of, list(self.hardware))) / len(self.hardware)

    def _cores_of(self, rank: int) -> float:
        own = self.hardware[rank]
        if self._world_size == 1:
            return own.cores
        neighbours = [other for other in list(self.hardware.values()) if other.machine == own.machine]
        users = Counter(core for other in neighbours for core in other.allowed_cores)
        by_affinity = sum(1 / users[core] for core in own.allowed_cores)
        in_cgroup = sum(other.cgroup == own.cgroup for other in neighbours)
        share = min(by_affinity, (own.quota or math.inf) / in_cgroup)
        return share if self.knows_all else min(share, own.cores)

    def with_hardware(self, window: Window) -> Window:
        """With what its rank held. A GPU is held also while the process is suspended."""
        if window.core_ns:  # that of a job with roles
            return window
        users = Counter(key for hardware in list(self.hardware.values()) for key in hardware.gpus)
        shares = {gpu["device"]: 1 / users[key] for key, gpu in self.hardware[window.rank].gpus.items()}
        return replace(
            window,
            core_ns=round(window.wall_ns * self._cores_of(window.rank)),
            gpu_held_ns=round((window.wall_ns + window.suspended_ns) * sum(shares.values())),
            gpu_energy_mj={name: round(energy * shares[name]) for name, energy in window.gpu_energy_mj.items()},
        )

"""Divides the CPU time of the process among the intervals of a lap, from few readings of the CPU clock.

An interval with a reading at both ends shows how many cores its phase keeps busy. Between other readings, each
interval is taken to be like its phase, and all are scaled to the CPU time that was really used.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]

#: What earlier laps have shown of a phase counts this much once a later one shows more.
_MEMORY = 0.5


class CpuUse:
    """An interval of `long_ns` or more always ends at a reading."""

    def __init__(self, long_ns: float) -> None:
        self._long_ns = long_ns
        # By phase, of the intervals that were read at both ends.
        self._wall_ns = np.zeros(0)
        self._cpu_ns = np.zeros(0)

    def divide(self, phases: Ints, edges_ns: Ints, read_ns: Ints, used_ns: Ints) -> Floats:
        """The CPU time of each interval, in ns.

        Args:
            phases: Of each interval, as numbers that stay the same from lap to lap.
            read_ns: When the CPU clock was read. The last reading is at the last edge.
            used_ns: The CPU time between each reading and the one before it.
        """
        lengths_ns = np.diff(edges_ns).astype(np.float64)
        reading = np.searchsorted(read_ns, edges_ns[1:])  # the first that is not before each interval's end

        def sum_by_reading(amounts: Floats) -> Floats:
            return np.bincount(reading, amounts, len(used_ns)).astype(np.float64)

        wall_ns = sum_by_reading(lengths_ns)
        mean_cores = (used_ns / np.maximum(wall_ns, 1))[reading]
        is_alone = lengths_ns == wall_ns[reading]
        cores = self._cores_by_phase(phases, lengths_ns * is_alone, mean_cores)[phases]
        # A phase that was found to use nothing must still take what no other can.
        expected_ns = np.where(np.isnan(cores), mean_cores, cores + 1e-6) * lengths_ns

        # A long interval may be unlike the rest of its phase. It gets what the short ones before it leave.
        long_ns = lengths_ns * (lengths_ns >= self._long_ns)
        short_ns = np.where(long_ns > 0, 0.0, expected_ns)
        all_long_ns = sum_by_reading(long_ns)
        all_short_ns = sum_by_reading(short_ns)
        for_short_ns = np.where(all_long_ns > 0, np.minimum(all_short_ns, used_ns), used_ns)
        short_scale = for_short_ns / np.maximum(all_short_ns, 1e-9)
        long_scale = (used_ns - for_short_ns) / np.maximum(all_long_ns, 1)
        return short_ns * short_scale[reading] + long_ns * long_scale[reading]

    def _cores_by_phase(self, phases: Ints, known_ns: Floats, cores: Floats) -> Floats:
        """Learn from the intervals with a length in `known_ns`. NaN for a phase of which nothing is known."""
        earlier = len(self._wall_ns)
        wall_ns = np.bincount(phases, known_ns, earlier).astype(np.float64)
        cpu_ns = np.bincount(phases, known_ns * cores, earlier).astype(np.float64)
        kept = np.where(wall_ns[:earlier] > 0, _MEMORY, 1.0)
        wall_ns[:earlier] += kept * self._wall_ns
        cpu_ns[:earlier] += kept * self._cpu_ns
        self._wall_ns = wall_ns
        self._cpu_ns = cpu_ns
        return np.where(wall_ns > 0, cpu_ns / np.maximum(wall_ns, 1), np.nan)

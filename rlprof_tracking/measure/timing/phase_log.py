"""The order in which a thread's phases came, and now and then the CPU clock beside it.

Totals say how long each phase took. Stalls, the timeline and a device's use by phase also need to know when.
"""

from __future__ import annotations

from array import array
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlprof_tracking.measure.clock import Clock
from rlprof_tracking.measure.timing.cpu_use import CpuUse, Floats, Ints

#: The CPU clock is a system call, so it is read at a change of phase only if the last reading is this old.
_CPU_GAP_S = 0.004
#: To learn what short phases use, it is also read at the first few changes in each round of this length.
_CPU_ROUND_S = 0.1
_READINGS_IN_ROUND = 8
#: This many changes take a few MB.
_FULL = 60_000


@dataclass(frozen=True)
class Intervals:
    """Touching stretches of time, each in one phase. The first and the last are cut off by the ends of the lap."""

    names: list[str]  #: of all phases so far; a name keeps its index from lap to lap
    phases: Ints  #: indexes of `names`
    edges_ns: Ints  #: one more than there are intervals
    lengths_ns: Ints  #: without the time in which the process was suspended
    cpu_ns: Floats  #: of the whole process

    def of_phase(self, name: str) -> tuple[Ints, Ints]:
        """When those of one phase ended, and their lengths."""
        chosen = self.phases == (self.names.index(name) if name in self.names else -1)
        return self.edges_ns[1:][chosen], self.lengths_ns[chosen]


class PhaseLog:
    """The timed thread adds to it, and any thread may take from it."""

    def __init__(self, clock: Clock, on_full: Callable[[], object]) -> None:
        #: The index of a phase, then the time at which it ended, and so on. A list would keep an object for each.
        self.changes = array("d")
        self._cpu_ns = clock.cpu_ns
        self._now = clock.now
        self._on_full = on_full
        self._cpu_readings: list[tuple[float, int]] = []
        self._round_began_s = 0.0
        self._readings_left = _READINGS_IN_ROUND
        self._cpu_use = CpuUse(long_ns=_CPU_GAP_S * 1e9)
        self._indexes: dict[str, int] = {}
        self._taken_s = 0.0
        self._taken_cpu_ns = 0

    def start(self, now_s: float) -> None:
        self._taken_s = now_s
        self._taken_cpu_ns = self._cpu_ns()

    @property
    def is_full(self) -> bool:
        return len(self.changes) > 2 * _FULL

    def index_of(self, phase: str) -> int:
        return self._indexes.setdefault(phase, len(self._indexes))

    def read_cpu(self) -> tuple[float, float]:
        """At a change of phase. Returns the time afterwards, and when the next reading is due."""
        cpu_ns = self._cpu_ns()
        now_s = self._now()
        self._cpu_readings.append((now_s, cpu_ns))
        if now_s >= self._round_began_s + _CPU_ROUND_S:
            self._round_began_s = now_s
            self._readings_left = _READINGS_IN_ROUND
            if self.is_full:
                self._on_full()
        self._readings_left -= 1
        return now_s, now_s if self._readings_left > 0 else now_s + _CPU_GAP_S

    def take(self, open_phase: str, now_s: float) -> Intervals:
        """Remove and return the log so far, with the phase that is open up to `now_s`."""
        readings = [*take_all(self._cpu_readings), (now_s, self._cpu_ns())]
        entries = np.append(take_all(self.changes), [self.index_of(open_phase), now_s])
        phases = entries[::2].astype(np.int64)
        # The timed thread may have read a time just before the last lap or just after this one.
        edges_s = np.clip(np.append(self._taken_s, entries[1::2]), self._taken_s, now_s)
        edges_ns = _to_ns(np.maximum.accumulate(edges_s))  # a finaliser may have switched in the middle of a switch
        read_s, cpu_ns = zip(*readings, strict=True)
        cpu_read_ns = _to_ns(np.clip(read_s, self._taken_s, now_s))
        cpu_used_ns = np.diff([self._taken_cpu_ns, *cpu_ns]).clip(0)
        self._taken_s, self._taken_cpu_ns = readings[-1]
        divided_ns = self._cpu_use.divide(phases, edges_ns, cpu_read_ns, cpu_used_ns)
        return Intervals(list(self._indexes), phases, edges_ns, np.diff(edges_ns), divided_ns)


def take_all(items: Any) -> Any:
    """Empties a list or an array, to which another thread may add meanwhile."""
    taken = items[:]
    del items[: len(taken)]
    return taken


def _to_ns(seconds: Floats) -> Ints:
    return np.rint(seconds * 1e9).astype(np.int64)

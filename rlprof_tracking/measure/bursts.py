"""When the frequent calls are timed: in irregular bursts that keep within a cost budget."""

from __future__ import annotations

import random

#: The share of the run's time that bursts may cost.
BUDGET = 0.0015
#: The budget at the start, from which it falls as 1 / (1 + seconds), so that short runs get enough samples.
_EARLY_BUDGET = 0.02
#: Timers cost this much more between real work, which evicts them from the caches, than in a calibration loop.
COLD_FACTOR = 2.0
_FIRST_BURST = 256


class BurstSchedule:
    """Lengths are counted in entries of spans, not in time: a timer would mostly end right after a slow call."""

    def __init__(self, now_ns: int) -> None:
        self.on = True
        self.left = _FIRST_BURST
        self.eager = False  #: set while much time goes to slow calls of a kind that no burst has met
        self._random = random.Random(0)
        self._began_ns = self._cycle_began_ns = now_ns
        self._burst = self._cycle = self.left
        self._time_ns = self._entries = 0.0

    def advance(self, now_ns: int, cost_ns: float) -> None:
        """Go on to the next burst or gap. `cost_ns` is what the burst that ends here cost."""
        if self.on:
            self._time_ns = 0.9 * self._time_ns + now_ns - self._cycle_began_ns
            self._entries = 0.9 * self._entries + self._cycle
            self._cycle_began_ns = now_ns
            budget = max(BUDGET * (8 if self.eager else 1), _EARLY_BUDGET / (1 + (now_ns - self._began_ns) / 1e9))
            gap = cost_ns / (budget * max(self._time_ns / self._entries, 1.0)) - self._burst
            if self._burst == _FIRST_BURST:  # it is free, or short runs would be blind right after it
                gap /= 8
            self._cycle = 0
            if gap >= 4:
                self.on = False
                self.left = self._cycle = round(gap * self._random.uniform(0.5, 1.5))
                return
        self.on = True
        self.left = self._burst = self._random.randint(16, 48)
        self._cycle += self.left

"""When the outermost layer of an env was called. Step times come from this, and workers' times are set beside it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from rlprof_tracking.measure.timing.cpu_use import Floats, Ints
from rlprof_tracking.measure.timing.laps import Suspension, lengths_without

# The kinds of calls.
STEP = 0.0  #: of training
FIRST_HALF = 1.0  #: of such a step
CUTTING_RESET = 2.0  #: one that cuts off episodes of training
IGNORED = 3.0  #: a call in an evaluation, or any other reset


@dataclass(frozen=True)
class Calls:
    starts_ns: Ints
    ends_ns: Ints
    kinds: Floats

    def lengths_ns(self, suspensions: Iterable[Suspension]) -> Ints:
        return lengths_without(suspensions, self.starts_ns, self.ends_ns)

    def during(self, times_ns: Ints) -> Ints:
        """For each time, the index of the first call that had not ended by then. It is past the last if all had."""
        return np.searchsorted(self.ends_ns, times_ns)

    def work_in_each(self, ends_ns: Ints, lengths_ns: Ints) -> tuple[Floats, Floats]:
        """How much of some work belongs to each call, and how much of that was done while the call was under way."""
        count = len(self.ends_ns)
        call = self.during(ends_ns)
        since_call_began_ns = ends_ns - np.append(self.starts_ns, 0)[call]
        within_ns = np.minimum(lengths_ns, since_call_began_ns).clip(0)
        whole_ns, awaited_ns = (np.bincount(call, amounts, count + 1)[:count] for amounts in (lengths_ns, within_ns))
        return whole_ns.astype(np.float64), awaited_ns.astype(np.float64)


class CallLog(list[float]):
    """The start, the end and the kind of each call in turn. The training thread adds to it."""

    def take(self) -> Calls:
        """Remove and return the calls so far. Any thread may do that."""
        taken = self[:]
        del self[: len(taken)]
        starts_s, ends_s, kinds = np.array(taken).reshape(-1, 3).T
        return Calls(np.rint(starts_s * 1e9).astype(np.int64), np.rint(ends_s * 1e9).astype(np.int64), kinds)

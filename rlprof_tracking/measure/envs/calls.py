"""When the outermost layer of an env was called. Step times come from this, and workers' times are set beside it."""

from __future__ import annotations

from array import array
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from rlprof_tracking.measure.open_window import OpenWindow
from rlprof_tracking.measure.probe import Probe
from rlprof_tracking.measure.timing.cpu_use import Floats, Ints
from rlprof_tracking.measure.timing.laps import Lap, Suspension, lengths_without
from rlprof_tracking.measure.timing.phase_log import take_all
from rlprof_tracking.measure.timing.stopwatch import Stopwatch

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


def take_calls(log: array[float]) -> Calls:
    """Remove and return those in a log, which has the start, the end and the kind of each. Any thread may do that."""
    starts_s, ends_s, kinds = np.array(take_all(log)).reshape(-1, 3).T
    return Calls(np.rint(starts_s * 1e9).astype(np.int64), np.rint(ends_s * 1e9).astype(np.int64), kinds)


def add_calls(
    window: OpenWindow, made: Calls, suspensions: Iterable[Suspension], lap: Lap, with_step_times: bool
) -> None:
    is_step = made.kinds == STEP
    window.env_calls += int(is_step.sum())
    if is_step.any() and with_step_times:
        _, reset_ns = made.work_in_each(*lap.intervals.of_phase("env_reset"))
        window.add_step_times((made.lengths_ns(suspensions) - reset_ns)[is_step].clip(0))


class EnvCalls(Probe):
    """For a side thread. `Envs` does this, and more, for the thread that has the run."""

    name = "a thread's env steps"

    def __init__(self, stopwatch: Stopwatch) -> None:
        self._stopwatch = stopwatch
        self._booked_steps = 0
        self._suspensions: deque[Suspension] = deque(maxlen=16)  # a call may end a lap after its suspension

    def add_lap(self, window: OpenWindow, lap: Lap) -> None:
        self._suspensions += lap.suspensions
        add_calls(window, take_calls(self._stopwatch.env_calls), self._suspensions, lap, with_step_times=True)

    def close_window(self, window: OpenWindow) -> None:
        window.env_steps = self._stopwatch.env_steps - self._booked_steps
        self._booked_steps += window.env_steps

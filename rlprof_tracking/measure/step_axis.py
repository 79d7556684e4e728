"""At which env step something happened, from when it happened."""

from __future__ import annotations

import numpy as np

from rlprof_tracking.measure.open_window import OpenWindow
from rlprof_tracking.measure.probe import Probe
from rlprof_tracking.measure.timing.cpu_use import Floats, Ints

_KNOTS_IN_LAP = 2048
#: Env workers report late, so the axis reaches this far back before the window.
_KEPT_NS = 30_000_000_000


class StepAxis(Probe):
    """A line through some known points, the knots. Probes that come after it may ask it about the closing window."""

    name = "when steps were made"

    def __init__(self) -> None:
        self.calls = 0  #: of envs, since the start
        self._window_calls = 0
        self._new_times: list[Ints] = []
        self._new_calls: list[Ints] = []  # how many the open window had by each of those times
        self._times = np.zeros(0)
        self._steps = np.zeros(0)  # counted from the end of the last window, so 0 or less

    def add_calls(self, starts_ns: Ints) -> None:
        """When envs were stepped."""
        count = len(starts_ns)
        chosen = np.arange(count - 1, -1, -(count // _KNOTS_IN_LAP + 1))[::-1]
        self._new_times.append(starts_ns[chosen])
        self._new_calls.append(self._window_calls + chosen + 1)
        self._window_calls += count
        self.calls += count

    def close_window(self, window: OpenWindow) -> None:
        """The window's steps, whoever counted them, are spread over its calls."""
        steps_in_call = window.env_steps / max(self._window_calls, 1)
        recent = self._times > window.start_ns - _KEPT_NS
        new_steps = [calls * steps_in_call for calls in self._new_calls]
        times = np.concatenate([self._times[recent], [window.start_ns], *self._new_times, [window.end_ns]])
        steps = np.concatenate([self._steps[recent], [0], *new_steps, [window.env_steps]])
        self._times = np.maximum.accumulate(times)
        self._steps = steps - window.env_steps
        self._new_times = []
        self._new_calls = []
        self._window_calls = 0

    def since(self, times_ns: Floats) -> Ints:
        """The steps from each time to the end of the window. One that was under way had been made."""
        steps = -np.interp(times_ns, self._times, self._steps)
        return np.asarray(np.ceil(steps - 1e-6), np.int64)

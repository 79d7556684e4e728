"""Counts of env steps, updates and tokens, from whoever knows them best.

Env steps that the script counts itself prevail over all others. While a framework counts them, those of watched envs
are left out. A framework's count of updates replaces that of the timers.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable

from rlprof_tracking.measure.open_window import OpenWindow
from rlprof_tracking.measure.probe import Probe
from rlprof_tracking.measure.timing.stopwatch import Stopwatch


class Counts(Probe):
    """All are running totals."""

    name = "the counts of steps and updates"
    ours = False

    def __init__(self, stopwatch: Stopwatch) -> None:
        self.script_steps: int | None = None
        self.other_steps = 0  #: of watched envs, beyond those on the stopwatch; the job's members have made most
        self.envs_count = True
        self.has_runners = False  #: whether a thread or a child has stepped an env
        self.levels: dict[str, Callable[[], float]] = {}  #: kept among the window's peaks, such as "buffer_bytes"
        self._stopwatch = stopwatch
        self._added: Counter[str] = Counter()
        self._followed: dict[str, Callable[[], float]] = {}
        self._booked: Counter[str] = Counter()

    def add(self, what: str, amount: int) -> None:
        """A framework has made more "env_steps", "updates", "tokens" or "token_slots"."""
        self._added[what] += amount
        if what == "env_steps":
            self.envs_count = False

    def follow(self, what: str, total: Callable[[], float]) -> None:
        """The same for a framework that keeps a running total of its own. "buffer_bytes" is a level, and no total."""
        if what == "buffer_bytes":
            self.levels[what] = total
            return
        self.add(what, -int(total()))
        self._followed[what] = total

    def end_framework(self) -> None:
        """Let go of its objects, and count the steps of watched envs again."""
        for what in list(self._followed):
            self._added[what] += int(self._followed.pop(what)())
        self.levels.pop("buffer_bytes", None)
        self.envs_count = True

    @property
    def has_steps(self) -> bool:
        """Whether steps are counted even without a watched env."""
        return self.script_steps is not None or "env_steps" in self._added or "batches" in self._added

    @property
    def own_steps(self) -> int:
        """Those that this thread has made in watched envs."""
        return self._stopwatch.env_steps

    def steps(self) -> int:
        if self.script_steps is not None:
            return self.script_steps
        if "batches" in self._added and not self.has_runners:
            return self._total("batches")
        return self._stopwatch.env_steps + self.other_steps + self._total("env_steps")

    @property
    def booked_steps(self) -> int:
        """`steps` as the last window closed."""
        return self._booked["script_steps" if self.script_steps is not None else "env_steps"]

    def open_steps(self) -> int:
        """Those that are in no closed window yet."""
        return max(self.steps() - self.booked_steps, 0)

    def _total(self, what: str) -> int:
        follow = self._followed.get(what, int)
        return self._added[what] + int(follow())

    def _book(self, name: str, total: int) -> int:
        """What the total has gained in this window. A framework may set its own back."""
        gain = total - self._booked[name]
        self._booked[name] = total
        return max(gain, 0)

    def close_window(self, window: OpenWindow) -> None:
        window.env_steps = self._book("script_steps" if self.script_steps is not None else "env_steps", self.steps())
        for what in ("updates", "tokens", "token_slots"):
            if what in self._added:
                setattr(window, what, self._book(what, self._total(what)))
        for name, level in self.levels.copy().items():
            window.peak(name, level())

"""The window: the raw amounts of one stretch of a run."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Annotated, Any

import msgspec

from rlprof_tracking.records.returns import EPISODES_IN_MEAN, MAX_WINDOW_POINTS, ReturnPoint, thin
from rlprof_tracking.records.trails import Stall, Trail, longest

#: Bins of `Window.step_hist` per doubling of the step time, which keeps a percentile within 2.2 %.
HIST_BINS_PER_OCTAVE = 16
_MAX_TRAILS = 1024

# What a stored window may hold. The bounds keep every sum and ratio finite.
Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
Amount = Annotated[float, msgspec.Meta(ge=0, lt=2.0**80)]
Bin = Annotated[str, msgspec.Meta(pattern=r"^\d{1,3}$")]


@dataclass(frozen=True)
class Window:
    """One stretch of one rank's run.

    The amounts are additive, so a run, a resumed run and a set of ranks are all sums of windows.
    A key that is missing from a table was not measured.
    """

    rank: Count = 0
    step: Count = 0  #: this rank's env step when the window closed
    unix_ms: Count = 0  #: when it closed
    warmup: bool = False
    partial: bool = False  #: closed early because warm-up ended; trackers get it joined to the next window

    wall_ns: Count = 0
    core_ns: Count = 0  #: wall time × usable cores
    overhead_ns: Count = 0  #: what the profiler itself cost
    restart_ns: Count = 0  #: what it cost between two calls of the training, which is not in `wall_ns`
    suspended_ns: Count = 0  #: time in which the process was stopped, which is not in `wall_ns`
    env_steps: Count = 0
    env_calls: Count = 0  #: steps of the outermost env; one call of a vector env is several env steps
    updates: Count = 0
    episodes: Count = 0  #: of training, that ended
    tokens: Count = 0  #: that a language model generated for training
    token_slots: Count = 0  #: the same if every completion were as long as the longest of its batch
    gpu_held_ns: Count = 0  #: wall time × GPUs in use, measurable or not

    phase_ns: Mapping[str, Count] = field(default_factory=dict)  #: in the order first seen; adds up to `wall_ns`
    phase_calls: Mapping[str, Count] = field(default_factory=dict)
    phase_cpu_ns: Mapping[str, Count] = field(default_factory=dict)
    estimated_ns: Mapping[str, Count] = field(default_factory=dict)  #: by phase: what the sampler gave it
    #: The training thread was "running", "ready" without a core or "blocked"; nobody used "free_cores".
    thread_ns: Mapping[str, Count] = field(default_factory=dict)
    part_ns: Mapping[str, Count] = field(default_factory=dict)  #: by "phase/part"
    layer_ns: Mapping[str, Count] = field(default_factory=dict)  #: each layer's own time, inner layers left out
    step_hist: Mapping[Bin, Count] = field(default_factory=dict)  #: env calls by bin of their duration
    worker_ns: Mapping[str, Count] = field(default_factory=dict)  #: by worker index
    worker_steps: Mapping[str, Count] = field(default_factory=dict)
    gpu_seen_ns: Mapping[str, Count] = field(default_factory=dict)  #: by GPU: time that readings cover
    gpu_busy_ns: Mapping[str, Count] = field(default_factory=dict)
    gpu_energy_mj: Mapping[str, Count] = field(default_factory=dict)
    gpu_fit: Mapping[str, Amount] = field(default_factory=dict)  #: see `analysis.gpu_fit`
    gpu_trace: Mapping[str, Count] = field(default_factory=dict)  #: see `analysis.gpu_phases`
    cost: Mapping[str, Amount] = field(default_factory=dict)  #: by currency

    peaks: Mapping[str, Count] = field(default_factory=dict)  #: maxima, not sums
    #: Some of the episodes' ends, and always the last. One from an env worker may lie before the window.
    returns: tuple[ReturnPoint, ...] = ()
    #: The returns of the last episodes, at most `EPISODES_IN_MEAN`. `None` stands for one that was no number.
    last_returns: tuple[float | None, ...] = ()
    #: With their times in ns. Small ones are stored late, so only a sum of many windows is complete.
    trails: tuple[tuple[Trail, Count], ...] = ()
    stalls: tuple[Stall, ...] = ()
    alerts: tuple[Mapping[str, Any], ...] = ()
    #: For a job's driver, the sums of its other processes. A part of its phase `wait` names the role that it waits for.
    roles: Mapping[str, Window] = field(default_factory=dict)
    held_ns: Mapping[str, Count] = field(default_factory=dict)  #: by role; never stored, see `analysis.roles`

    def to_json(self) -> dict[str, Any]:
        """The fields that differ from their defaults, and always `wall_ns`."""
        stored = {**vars(self), "roles": {role: window.to_json() for role, window in self.roles.items()}}
        return {name: value for name, value in stored.items() if value or name == "wall_ns"}

    @classmethod
    def from_json(cls, data: object) -> Window:
        """The inverse of `to_json`. Raises `ValueError` for anything that is not a window."""
        if not isinstance(data, dict) or "wall_ns" not in data:
            raise ValueError("not a window")
        # Unknown fields are ignored: later releases may add some without changing the format.
        window = msgspec.convert(data, cls)
        if not all(isinstance(alert.get("rule"), str) for alert in window.alerts):
            raise ValueError("an alert has no rule")
        if not all(point.episodes >= 0 and max(map(abs, point)) < 2.0**200 for point in window.returns):
            raise ValueError("a return is out of range")
        # msgspec leaves the defaults on the class, where `vars` misses them.
        return replace(window, roles={role: replace(inner, roles={}) for role, inner in window.roles.items()})


_COUNTS = tuple(f.name for f in fields(Window) if f.type == "Count" and f.name not in ("rank", "step", "unix_ms"))
_TABLES = tuple(f.name for f in fields(Window) if f.default_factory is dict and f.name not in ("peaks", "roles"))


class WindowSum:
    """A running sum of windows. Rank, step and time are those of the last one added."""

    def __init__(self) -> None:
        self._counts = dict.fromkeys(_COUNTS, 0)
        self._tables: dict[str, dict[str, Any]] = {name: {} for name in _TABLES}
        self._peaks: dict[str, int] = {}
        self._returns: list[ReturnPoint] = []
        self._last_returns: deque[float | None] = deque(maxlen=EPISODES_IN_MEAN)
        self._trails: Counter[Trail] = Counter()
        self._stalls: list[Stall] = []
        self._roles: defaultdict[str, WindowSum] = defaultdict(WindowSum)
        self._last = Window()

    def add(self, window: Window) -> None:
        self._add_returns(window.returns)
        self._last_returns.extend(window.last_returns)
        self._add_sampled(window)
        amounts = vars(window)
        for name in _COUNTS:
            self._counts[name] += amounts[name]
        for name, total in self._tables.items():
            for key, value in amounts[name].items():
                total[key] = total.get(key, 0) + value
        for key, value in window.peaks.items():
            self._peaks[key] = max(value, self._peaks.get(key, 0))
        for role, inner in window.roles.items():
            self._roles[role].add(inner)
        self._last = window

    def _add_returns(self, points: Iterable[ReturnPoint]) -> None:
        wall_ns, steps = self._counts["wall_ns"], self._counts["env_steps"]
        for point in points:
            self._returns.append(point._replace(wall_ns=wall_ns + point.wall_ns, env_steps=steps + point.env_steps))
        if len(self._returns) > 4 * MAX_WINDOW_POINTS:
            self._returns = thin(self._returns, 2 * MAX_WINDOW_POINTS)

    def _add_sampled(self, window: Window) -> None:
        for trail, time in window.trails:
            self._trails[trail] += time
        if len(self._trails) > _MAX_TRAILS:
            self._trails = Counter(dict(self._trails.most_common(_MAX_TRAILS * 3 // 4)))
        earlier = [stall._replace(steps_ago=stall.steps_ago + window.env_steps) for stall in self._stalls]
        self._stalls = longest([*earlier, *window.stalls])

    def total(self) -> Window:
        """The sum so far, without alerts."""
        last = self._last
        amounts: dict[str, Any] = {**self._counts, **{name: dict(table) for name, table in self._tables.items()}}
        amounts.update(peaks=dict(self._peaks), returns=tuple(self._returns), last_returns=tuple(self._last_returns))
        amounts.update(trails=tuple(self._trails.items()), stalls=tuple(self._stalls))
        amounts.update(roles={role: total.total() for role, total in self._roles.items()})
        return Window(last.rank, last.step, last.unix_ms, last.warmup, **amounts)


def add_windows(windows: Iterable[Window]) -> Window:
    total = WindowSum()
    for window in windows:
        total.add(window)
    return total.total()

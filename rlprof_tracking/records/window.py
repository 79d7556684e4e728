"""The window: the raw amounts of one stretch of a run.

Everything that measures makes windows, and everything that reports reads sums of them.
"""

from __future__ import annotations

import json
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from operator import add, attrgetter
from typing import Annotated, Any

import msgspec

from rlprof_tracking.records.returns import EPISODES_IN_MEAN, MAX_WINDOW_POINTS, ReturnPoint, thin
from rlprof_tracking.records.trails import Stall, Trail, longest

#: Bins of `Window.step_hist` per doubling of the step time, which keeps a percentile within 2.2 %.
HIST_BINS_PER_OCTAVE = 16
#: A sum that holds more points of the return than this thins them out.
MAX_SUM_POINTS = 4 * MAX_WINDOW_POINTS
_MAX_TRAILS = 1024

# What a stored window may hold. The bounds keep every sum and ratio finite.
Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
Amount = Annotated[float, msgspec.Meta(ge=0, lt=2.0**80)]
_BINS = frozenset(map(str, range(1000)))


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
    tail_ns: Count = 0  #: of generation: the wait for a batch's longest completion after one of mean length
    gpu_held_ns: Count = 0  #: wall time × GPUs in use, measurable or not

    phase_ns: Mapping[str, Count] = field(default_factory=dict)  #: in the order first seen; adds up to `wall_ns`
    phase_calls: Mapping[str, Count] = field(default_factory=dict)
    phase_cpu_ns: Mapping[str, Count] = field(default_factory=dict)
    children_cpu_ns: Mapping[str, Count] = field(default_factory=dict)  #: the part of that which other processes used
    #: By phase, the time in which it waited for another member of the job. The phase `wait` has nothing else.
    waited_ns: Mapping[str, Count] = field(default_factory=dict)
    estimated_ns: Mapping[str, Count] = field(default_factory=dict)  #: by phase: what the sampler gave it
    #: The training thread was "running", "ready" without a core or "blocked"; nobody used "free_cores".
    thread_ns: Mapping[str, Count] = field(default_factory=dict)
    part_ns: Mapping[str, Count] = field(default_factory=dict)  #: by "phase/part"
    layer_ns: Mapping[str, Count] = field(default_factory=dict)  #: each layer's own time, inner layers left out
    step_hist: Mapping[str, Count] = field(default_factory=dict)  #: env calls by bin of their duration
    worker_ns: Mapping[str, Count] = field(default_factory=dict)  #: by worker index
    worker_steps: Mapping[str, Count] = field(default_factory=dict)
    gpu_seen_ns: Mapping[str, Count] = field(default_factory=dict)  #: by GPU: time that readings cover
    gpu_busy_ns: Mapping[str, Count] = field(default_factory=dict)
    #: By phase: the time that readings of the GPUs' SMs cover, and how much of it they were active. "" is any phase.
    gpu_sm_seen_ns: Mapping[str, Count] = field(default_factory=dict)
    gpu_sm_active_ns: Mapping[str, Count] = field(default_factory=dict)
    gpu_energy_mj: Mapping[str, Count] = field(default_factory=dict)
    gpu_fit: Mapping[str, Amount] = field(default_factory=dict)  #: see `analysis.gpu_fit`
    gpu_trace: Mapping[str, Count] = field(default_factory=dict)  #: see `analysis.gpu_phases`
    shape: Mapping[str, Count] = field(default_factory=dict)  #: see `records.shape`
    #: Of the readings of memory, about one a second: how many were "higher" than the last and how many "others",
    #: and the "gained_bytes", "lost_bytes" and "reserved_bytes" (of new addresses) between them.
    memory_changes: Mapping[str, Count] = field(default_factory=dict)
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
    #: The sums of the job's other members. If "driver" is among them, a part of `wait` names the role waited for.
    roles: Mapping[str, Window] = field(default_factory=dict)
    held_ns: Mapping[str, Count] = field(default_factory=dict)  #: by role; never stored, see `analysis.roles`

    def to_json(self) -> dict[str, Any]:
        """The fields that differ from their defaults, and always `wall_ns`."""
        stored = {name: getattr(self, name) for name in _FIELDS}
        stored["roles"] = {role: window.to_json() for role, window in self.roles.items()}
        return {name: value for name, value in stored.items() if value or name == "wall_ns"}

    @classmethod
    def from_json(cls, data: object) -> Window:
        """The inverse of `to_json`. Raises `ValueError` for anything that is not a window."""
        if not isinstance(data, dict) or "wall_ns" not in data:
            raise ValueError("not a window")
        # Unknown fields are ignored: later releases may add some without changing the format.
        return _checked(msgspec.convert(data, cls))

    @classmethod
    def from_line(cls, line: bytes) -> Window:
        """As `from_json`, from a line of a stored run, and several times as fast."""
        try:
            window = _DECODER.decode(line)
        except msgspec.DecodeError:
            window = None
        if window and window.wall_ns:
            return _checked(window)
        # msgspec refuses a byte-order mark, and the half surrogate pair that stands for a stray byte in a file's name.
        # Nor does it tell a `wall_ns` of 0 from none.
        return cls.from_json(json.loads(line.decode("utf-8-sig"), parse_constant=_refuse_constant))


_DECODER = msgspec.json.Decoder(Window)
_FIELDS = tuple(f.name for f in fields(Window))
_COUNTS = tuple(f.name for f in fields(Window) if f.type == "Count" and f.name not in ("rank", "step", "unix_ms"))
_TABLES = tuple(f.name for f in fields(Window) if f.default_factory is dict and f.name not in ("peaks", "roles"))
_counts_of = attrgetter(*_COUNTS)
_tables_of = attrgetter(*_TABLES)
_WALL_NS = _COUNTS.index("wall_ns")
_ENV_STEPS = _COUNTS.index("env_steps")


def _refuse_constant(name: str) -> None:
    raise ValueError(f"it holds {name}")


def _checked(window: Window) -> Window:
    """Checks what the types of the fields cannot say, and drops any roles of a role."""
    for alert in window.alerts:
        if not isinstance(alert.get("rule"), str):
            raise ValueError("an alert has no rule")
    if not _BINS.issuperset(window.step_hist):
        raise ValueError("step_hist has a key that is no bin")
    if not window.roles:
        return window
    roles = {name: _checked(replace(role, roles={})) for name, role in window.roles.items()}
    return replace(window, roles=roles)


class WindowSum:
    """A running sum of windows. Rank, step and time are those of the last one added."""

    def __init__(self) -> None:
        self._counts = [0] * len(_COUNTS)
        self._tables: list[dict[str, Any]] = [{} for _ in _TABLES]
        self._peaks: dict[str, int] = {}
        self._returns: list[ReturnPoint] = []
        self._last_returns: deque[float | None] = deque(maxlen=EPISODES_IN_MEAN)
        self._trails: dict[Trail, int] = {}
        self._stalls: list[Stall] = []  # their `steps_ago` count back from the start of the sum, so they never change
        self._roles: defaultdict[str, WindowSum] = defaultdict(WindowSum)
        self._last = _EMPTY

    def add(self, window: Window, returns: Iterable[ReturnPoint] | None = None) -> None:
        """`returns` are those of the window's points that are to be kept; by default all."""
        self._add_returns(window.returns if returns is None else returns)
        self._last_returns.extend(window.last_returns)
        self._counts = list(map(add, self._counts, _counts_of(window)))
        for total, table in zip(self._tables, _tables_of(window), strict=True):
            if table:
                _add_up(total, table.items())
        for key, value in window.peaks.items():
            self._peaks[key] = max(value, self._peaks.get(key, 0))
        self._add_trails(window.trails)
        if window.stalls:
            stalls = _earlier_by(window.stalls, -self._counts[_ENV_STEPS])
            self._stalls = longest([*self._stalls, *stalls])
        for name, role in window.roles.items():
            self._roles[name].add(role)
        self._last = window

    def _add_returns(self, points: Iterable[ReturnPoint]) -> None:
        start_ns = self._counts[_WALL_NS]
        start_steps = self._counts[_ENV_STEPS]
        for wall_ns, env_steps, episodes, mean in points:
            self._returns.append(ReturnPoint(start_ns + wall_ns, start_steps + env_steps, episodes, mean))
        if len(self._returns) > MAX_SUM_POINTS:
            self._returns = thin(self._returns, MAX_SUM_POINTS // 2)

    def _add_trails(self, trails: Iterable[tuple[Trail, int]]) -> None:
        _add_up(self._trails, trails)
        if len(self._trails) > _MAX_TRAILS:
            largest = Counter(self._trails).most_common(_MAX_TRAILS * 3 // 4)
            self._trails = dict(largest)

    def total(self) -> Window:
        """The sum so far, without alerts."""
        amounts: dict[str, Any] = dict(zip(_COUNTS, self._counts, strict=True))
        for name, table in zip(_TABLES, self._tables, strict=True):
            amounts[name] = dict(table)
        return Window(
            rank=self._last.rank,
            step=self._last.step,
            unix_ms=self._last.unix_ms,
            warmup=self._last.warmup,
            peaks=dict(self._peaks),
            returns=tuple(self._returns),
            last_returns=tuple(self._last_returns),
            trails=tuple(self._trails.items()),
            stalls=tuple(_earlier_by(self._stalls, amounts["env_steps"])),
            roles={name: role.total() for name, role in self._roles.items()},
            **amounts,
        )


_EMPTY = Window()


def _add_up(total: dict[Any, Any], items: Iterable[tuple[Any, Any]]) -> None:
    for key, amount in items:
        total[key] = total.get(key, 0) + amount


def _earlier_by(stalls: Iterable[Stall], env_steps: int) -> list[Stall]:
    return [stall._replace(steps_ago=stall.steps_ago + env_steps) for stall in stalls]


def add_windows(windows: Iterable[Window]) -> Window:
    total = WindowSum()
    for window in windows:
        total.add(window)
    return total.total()

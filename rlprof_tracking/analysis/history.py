"""A run's windows, summed in bounded memory."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from rlprof_tracking.analysis.returns import LearningCurve
from rlprof_tracking.analysis.roles import as_job
from rlprof_tracking.records.window import Window, WindowSum, add_windows

_MAX_POINTS = 128
_MAX_ALERTS = 1000


class Series:
    """Consecutive windows, joined in pairs whenever there are too many."""

    def __init__(self) -> None:
        self._points: list[Window] = []
        self._open = WindowSum()
        self._count, self._stride = 0, 1

    def add(self, window: Window) -> None:
        self._open.add(_without_samples(window))
        self._count += 1
        if self._count == self._stride:
            self._points.append(self._open.total())
            self._open, self._count = WindowSum(), 0
            if len(self._points) == _MAX_POINTS:
                self._points = [add_windows(self._points[index : index + 2]) for index in range(0, _MAX_POINTS, 2)]
                self._stride *= 2

    def points(self) -> list[Window]:
        return list(map(as_job, [*self._points, self._open.total()] if self._count else self._points))


def _without_samples(window: Window) -> Window:
    roles = {name: _without_samples(role) for name, role in window.roles.items()}
    return replace(window, trails=(), stalls=(), last_returns=(), roles=roles)


class History:
    def __init__(self, windows: Iterable[Window] = ()) -> None:
        self._totals: defaultdict[int, WindowSum] = defaultdict(WindowSum, {0: WindowSum()})
        self._steady: defaultdict[int, WindowSum] = defaultdict(WindowSum)
        self._series, self._steady_series = Series(), Series()
        self.alerts: deque[Mapping[str, Any]] = deque(maxlen=_MAX_ALERTS)  #: the latest
        self.alert_count = 0
        self.curve = LearningCurve()  #: of rank 0
        self.highest_step = 0
        self._steps: dict[int, int] = {}
        self.update_count = 0  #: how many windows trackers have been told of
        for window in windows:
            self.add(window)

    def add(self, window: Window) -> None:
        self._totals[window.rank].add(window)
        self._steps[window.rank] = window.step
        self.highest_step = max(self.highest_step, sum(self._steps.values()))
        if not window.warmup:
            self._steady[window.rank].add(window)
        if window.rank == 0:
            self._series.add(window)
            self.curve.add(window)
            if not window.warmup:
                self._steady_series.add(replace(window, returns=()))
            self.update_count += not window.partial
        self.add_alerts(window.alerts)

    def add_alerts(self, alerts: Iterable[Mapping[str, Any]]) -> None:
        for alert in alerts:
            self.alerts.append(alert)
            self.alert_count += 1

    def totals(self) -> list[Window]:
        """One sum for each rank, rank 0 first."""
        return [as_job(self._totals[rank].total()) for rank in sorted(self._totals)]

    def series(self) -> list[Window]:
        """Rank 0's run in at most 128 pieces."""
        return self._series.points()

    def steady_totals(self, framework: str) -> list[Window]:
        """Like `totals`, without warm-up; empty while the run is still warming up."""
        if self._has_no_warmup(framework):
            return self.totals()
        return [as_job(self._steady[rank].total()) for rank in sorted(self._steady)] if 0 in self._steady else []

    def steady_series(self, framework: str) -> list[Window]:
        return self.series() if self._has_no_warmup(framework) else self._steady_series.points()

    def is_steady(self, window: Window, framework: str) -> bool:
        return not window.warmup or self._has_no_warmup(framework)

    def _has_no_warmup(self, framework: str) -> bool:
        # Warm-up ends with the first update. A hand-written loop that never marks one is steady throughout.
        return framework == "loop" and not self._steady and not self._totals[0].total().updates

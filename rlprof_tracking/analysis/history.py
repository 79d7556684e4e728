"""A run's windows, summed in bounded memory: in all, without warm-up, and as a series over time."""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from rlprof_tracking.analysis.returns import LearningCurve
from rlprof_tracking.analysis.roles import as_job
from rlprof_tracking.records.returns import MAX_WINDOW_POINTS, new_highs
from rlprof_tracking.records.window import MAX_SUM_POINTS, Window, WindowSum, add_windows

_MAX_PIECES = 128
_MAX_ALERTS = 1000


class Series:
    """Consecutive windows as pieces of equally many, which are joined in pairs whenever there are too many."""

    def __init__(self) -> None:
        self._pieces: list[Window] = []
        self._windows_per_piece = 1
        self._open = WindowSum()
        self._windows_in_open = 0

    @property
    def room(self) -> int:
        """How many more windows the open piece takes."""
        return self._windows_per_piece - self._windows_in_open

    def add(self, window: Window, count: int = 1) -> None:
        """`window` is the sum of `count` windows, for which there must be room."""
        self._open.add(window)
        self._windows_in_open += count
        if self.room:
            return
        self._pieces.append(self._open.total())
        self._open = WindowSum()
        self._windows_in_open = 0
        if len(self._pieces) == _MAX_PIECES:
            self._pieces = [add_windows(self._pieces[index : index + 2]) for index in range(0, _MAX_PIECES, 2)]
            self._windows_per_piece *= 2

    def pieces(self) -> list[Window]:
        unfinished = [self._open.total()] if self._windows_in_open else []
        return [as_job(piece) for piece in (*self._pieces, *unfinished)]


def _amounts_only(window: Window) -> Window:
    roles = {name: _amounts_only(role) for name, role in window.roles.items()}
    return replace(window, returns=(), last_returns=(), trails=(), stalls=(), roles=roles)


class _Block:
    """Consecutive windows of one rank that a history takes as one.

    A window goes into five sums. A long run loads several times as fast if its windows are first added to each other.
    Of the return, a block keeps each window's last point and the new highs, at which a target is first reached.
    """

    def __init__(self, first: Window, room: int, best_return: float) -> None:
        self.kind = _kind_of(first)
        self.sum = WindowSum()
        self.count = 0
        self._room = room
        self._best_return = best_return
        self._points = 0

    def add(self, window: Window) -> None:
        points = [window.returns[index] for index in new_highs(window.returns, self._best_return)]
        if points:
            self._best_return = points[-1].mean
        if window.returns and window.returns[-1] not in points[-1:]:
            points.append(window.returns[-1])
        self.sum.add(window, points)
        self.count += 1
        self._points += len(points)

    @property
    def is_full(self) -> bool:
        return self.count == self._room or self._points + MAX_WINDOW_POINTS > MAX_SUM_POINTS


def _kind_of(window: Window) -> Hashable:
    """What a block's windows share. At one price and on as many GPUs, spending keeps pace with time."""
    wall_ns = window.wall_ns or 1
    prices = [f"{cost / wall_ns:.6g}" for cost in window.cost.values()]
    gpus = round(window.gpu_held_ns / wall_ns, 6)
    return window.warmup, gpus, *window.cost, *prices


class History:
    """All that is kept of a run's windows. Give it those of a stored run at once, and later ones with `add`."""

    def __init__(self, windows: Iterable[Window] = ()) -> None:
        self.alerts: deque[Mapping[str, Any]] = deque(maxlen=_MAX_ALERTS)  #: the latest
        self.alert_count = 0
        self.curve = LearningCurve()  #: of rank 0
        self.highest_step = 0
        self.update_count = 0  #: how many windows trackers have been told of
        self._totals: defaultdict[int, WindowSum] = defaultdict(WindowSum, {0: WindowSum()})
        self._steady: defaultdict[int, WindowSum] = defaultdict(WindowSum)
        self._series = Series()
        self._steady_series = Series()
        self._steps: dict[int, int] = {}
        self._load(windows)

    def add(self, window: Window) -> None:
        self._note(window)
        self._add_to_sums(window)

    def _load(self, windows: Iterable[Window]) -> None:
        blocks: dict[int, _Block] = {}

        def close_block(rank: int) -> None:
            block = blocks.pop(rank)
            self._add_to_sums(block.sum.total(), block.count)

        for window in windows:
            self._note(window)
            rank = window.rank
            if rank in blocks and blocks[rank].kind != _kind_of(window):
                close_block(rank)
            if rank not in blocks:
                room = self._room_for(window)
                if room == 1:
                    self._add_to_sums(window)
                    continue
                blocks[rank] = _Block(window, room, self._best_return())
            blocks[rank].add(window)
            if blocks[rank].is_full:
                close_block(rank)
        for rank in list(blocks):
            close_block(rank)

    def _room_for(self, window: Window) -> int:
        """How many windows like this one fit into the open piece of each series."""
        return self._series.room if window.warmup else min(self._series.room, self._steady_series.room)

    def _best_return(self) -> float:
        return self.curve.highs[-1].mean if self.curve.highs else -math.inf

    def _note(self, window: Window) -> None:
        """Keeps what a sum of windows would lose."""
        self._steps[window.rank] = window.step
        self.highest_step = max(self.highest_step, sum(self._steps.values()))
        if window.rank == 0 and not window.partial:
            self.update_count += 1
        self.add_alerts(window.alerts)

    def _add_to_sums(self, window: Window, count: int = 1) -> None:
        self._totals[window.rank].add(window)
        if not window.warmup:
            self._steady[window.rank].add(window)
        if window.rank == 0:
            self.curve.add(window)
            amounts = _amounts_only(window)
            self._series.add(amounts, count)
            if not window.warmup:
                self._steady_series.add(amounts, count)

    def add_alerts(self, alerts: Iterable[Mapping[str, Any]]) -> None:
        for alert in alerts:
            self.alerts.append(alert)
            self.alert_count += 1

    def totals(self) -> list[Window]:
        """One sum for each rank, rank 0 first."""
        return [as_job(self._totals[rank].total()) for rank in sorted(self._totals)]

    def series(self) -> list[Window]:
        """Rank 0's run in at most 128 pieces, without returns and samples."""
        return self._series.pieces()

    def steady_totals(self, framework: str) -> list[Window]:
        """Like `totals`, without warm-up; empty while the run is still warming up."""
        if self._has_no_warmup(framework):
            return self.totals()
        if 0 not in self._steady:
            return []
        return [as_job(self._steady[rank].total()) for rank in sorted(self._steady)]

    def steady_series(self, framework: str) -> list[Window]:
        return self.series() if self._has_no_warmup(framework) else self._steady_series.pieces()

    def is_steady(self, window: Window, framework: str) -> bool:
        return not window.warmup or self._has_no_warmup(framework)

    def _has_no_warmup(self, framework: str) -> bool:
        # Warm-up ends with the first update. A hand-written loop that never marks one is steady throughout.
        return framework == "loop" and not self._steady and not self._totals[0].total().updates

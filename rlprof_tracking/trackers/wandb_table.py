"""The windows as a table with line charts, for a W&B run in whose history they cannot each have a row."""

from __future__ import annotations

import math
from array import array
from collections.abc import Mapping
from typing import Any

#: W&B charts no more rows, and takes about 10 µs for a cell.
MAX_ROWS = 10_000
MAX_CELLS = 120_000
_MAX_CHARTS = 11
_STEP = "step"
_MAIN_KEYS = (_STEP, "idle_fraction_pct", "steps_per_s", "updates_per_s")
_SHARES = "time_fraction_pct/"


class WindowTable:
    def __init__(self) -> None:
        self.rows = 0
        self.has_news = False  #: since it was last shown
        self._last_index = -1
        self._columns: dict[str, array[float]] = {}  # NaN where a window lacks the key
        self._seen = 0
        self._stride = 1  # it keeps one of so many windows

    def add(self, index: int, values: Mapping[str, float]) -> None:
        """`values` are by key without a prefix. Whenever the table is full, it keeps every second window."""
        if index <= self._last_index:
            return
        self._last_index = index
        position = self._seen
        self._seen += 1
        if self.rows == MAX_ROWS and position % self._stride == 0:
            self._columns = {key: column[::2] for key, column in self._columns.items()}
            self.rows = math.ceil(self.rows / 2)
            self._stride *= 2
        if position % self._stride:
            return
        for key in values:
            if key not in self._columns:
                self._columns[key] = array("d", [math.nan]) * self.rows
        for key, column in self._columns.items():
            column.append(values.get(key, math.nan))
        self.rows += 1
        self.has_news = True

    def _keys(self) -> tuple[list[str], list[str]]:
        """Those that get a chart, and all that there is room for, the most useful first."""
        shares = [key for key in self._columns if key.startswith(_SHARES)]
        shares.sort(key=lambda key: -sum(share for share in self._columns[key] if not math.isnan(share)))
        main = [key for key in _MAIN_KEYS if key in self._columns] + shares
        keys = list(dict.fromkeys([*main, *sorted(self._columns)]))[: MAX_CELLS // self.rows]
        return [key for key in main if key in keys and key != _STEP][:_MAX_CHARTS], keys

    def for_wandb(self, prefix: str) -> tuple[Any, dict[str, Any]]:
        """The table, and its charts by key."""
        import wandb

        charted, keys = self._keys()
        table = wandb.Table(columns=[prefix + key for key in keys], dtype=float)
        # Adding them one by one would check the type of every cell, at four times the cost of all the rest.
        rows = zip(*(self._columns[key] for key in keys), strict=True)
        table.data = [[None if math.isnan(value) else value for value in row] for row in rows]
        charts = {
            f"{prefix}charts/{key.replace('/', '_')}": wandb.plot.line(table, prefix + _STEP, prefix + key, title=key)
            for key in charted
        }
        return table, charts

"""A table's time column as milliseconds, whether it holds dates, times of day or numbers."""

from __future__ import annotations

from array import array

import numpy as np

from rlprof_tracking.saved_logs.columns import MS_PER_UNIT, Sheet
from rlprof_tracking.saved_logs.dates import HOW_TO_WRITE, UNIX_FROM_MS, DateColumn, Timestamps, is_time_of_day
from rlprof_tracking.saved_logs.numbers import numbers


class TimeColumn:
    """Is given each sheet of a table, beginning with `first`. Its first fault is raised only by `timestamps`."""

    def __init__(self, first: Sheet) -> None:
        self._role = "time" if "time" in first.cells else "date"
        cells = first.cells.get(self._role, [])
        self._has_dates = any(cells) and ":" in cells[0]
        self._has_numbers = any(cells) and self._role == "time" and not self._has_dates
        has_both_columns = self._role == "time" and "date" in first.cells
        self._date_is_apart = has_both_columns and is_time_of_day(cells[0])
        self._dates = DateColumn()
        self._places: list[str] = []  # where each hour begins, for messages
        self._numbers_ms = array("d")
        self._unit = ""
        self._fault: ValueError | None = None

    def add(self, sheet: Sheet) -> None:
        if self._fault:
            return
        try:
            if self._has_dates:
                self._add_dates(sheet)
            elif self._has_numbers:
                self._add_numbers(sheet)
        except ValueError as fault:
            self._fault = fault

    def timestamps(self) -> Timestamps | None:
        if self._fault:
            raise self._fault
        if self._has_dates:
            return self._dates.timestamps(self._places)
        if not self._has_numbers:
            return None
        ms = np.asarray(self._numbers_ms)
        in_whole_seconds = MS_PER_UNIT[self._unit] == 1000 and not (ms % 1000).any()
        return Timestamps(ms, unix=bool(ms[0] > UNIX_FROM_MS), tick_ms=1000 if in_whole_seconds else 0)

    def _add_dates(self, sheet: Sheet) -> None:
        cells = sheet.cells[self._role]
        role_of_date = self._role
        if self._date_is_apart:
            cells = [f"{date} {time}" for date, time in zip(sheet.cells["date"], cells, strict=True)]
            role_of_date = "date"
        for row, cell in enumerate(cells):
            try:
                if self._dates.add(cell, needs_seconds=True):
                    self._places.append(sheet.place(role_of_date, row))
            except ValueError as fault:
                raise sheet.error(self._role, row, str(fault)) from None

    def _add_numbers(self, sheet: Sheet) -> None:
        given_unit = sheet.columns["time"].unit
        values = numbers(sheet, "time", given_unit)
        sheet.refuse("time", np.isnan(values), f"is not a time; {HOW_TO_WRITE}")
        self._unit = self._unit or given_unit or _unit_of_unix_time(values[0])
        if not self._unit:
            raise sheet.error("time", 0, "has no unit; call the column time_s or time_ms, or give --period-s")
        ms = values * MS_PER_UNIT[self._unit]
        self._numbers_ms.frombytes(ms.tobytes())


def _unit_of_unix_time(value: float) -> str:
    """Its size gives it away. Empty for a number that is no Unix time."""
    return next((unit for unit, ms in MS_PER_UNIT.items() if 5e11 < value * ms < 5e12), "")

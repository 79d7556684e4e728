"""The base of the readers for what a tool prints for people, which may stand among any other text."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections import deque

from rlprof_tracking.saved_logs.dates import date_among
from rlprof_tracking.saved_logs.lines import FileLine, LeftOut
from rlprof_tracking.saved_logs.log_rows import LogRows


class Screen(ABC):
    """Is shown every line of the file, and takes those that it knows by their shape."""

    what: str  #: the format, for messages

    def __init__(self, recent: deque[str]) -> None:
        self.recent = recent  #: the lines since the last reading that no reader took
        self.rows = LogRows(self.what)
        self._cut = LeftOut()

    @abstractmethod
    def take(self, line: FileLine, text: str) -> bool:
        """Says whether the line was this tool's. `text` is the line without its colours."""

    def notes(self) -> list[str]:
        return self._cut.notes()

    def add(self, line: FileLine, gpu: str, util: str, before: str, scale: float = 1) -> None:
        """`util` is a number, or the tool's way to say that it has none. `before` is where people put a line's time."""
        if before:
            self.recent.append(before)
        if self.recent:
            if date := date_among(self.recent):
                self.rows.begin_round(date)
            self.recent.clear()
        util_pct = float(util) * scale if util[0].isdigit() else math.nan
        self.rows.add(line.number, gpu, util_pct)

    def cut_off(self, line: FileLine) -> None:
        self._cut.add(f"line {line.number} is cut off")

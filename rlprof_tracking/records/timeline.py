"""A bounded sample of the phases' raw intervals, spread over the run: the content of `intervals.csv`."""

from __future__ import annotations

import csv
import io
import math
from collections.abc import Iterable
from typing import NamedTuple

MAX_STRETCHES = 32
MAX_STRETCH_INTERVALS = 250


class Interval(NamedTuple):
    start_ms: float  #: since the run began
    end_ms: float
    phase: str
    util_pct: float | None = None


class Timeline:
    """Stretches of touching intervals. When there are too many, the one closest to its neighbours goes."""

    def __init__(self, intervals: Iterable[Interval] = ()) -> None:
        self.stretches: list[list[Interval]] = []
        for interval in intervals:
            last = self.stretches[-1] if self.stretches else []
            if last and last[-1].end_ms == interval.start_ms and len(last) < MAX_STRETCH_INTERVALS:
                last.append(interval)
            else:
                self.add([interval])

    def add(self, stretch: list[Interval]) -> None:
        stretches = [*self.stretches, stretch]
        if len(stretches) > MAX_STRETCHES:
            starts = [item[0].start_ms for item in stretches]
            inner = range(1, len(starts) - 1)
            most_crowded = min(inner, key=lambda index: starts[index + 1] - starts[index - 1])
            del stretches[most_crowded]
        self.stretches = stretches

    def to_csv(self) -> str:
        out = io.StringIO()
        writer = csv.writer(out, lineterminator="\n")
        writer.writerow(Interval._fields)
        for stretch in self.stretches:
            for start, end, phase, util in stretch:
                # Safe names hold no = + or @, which leaves "-" to be mistaken for a formula.
                name = f"'{phase}" if phase.startswith("-") else phase
                util_text = "" if util is None else f"{util:.1f}"
                writer.writerow((f"{start:.4f}", f"{end:.4f}", name, util_text))
        return out.getvalue()

    @classmethod
    def from_csv(cls, text: str) -> Timeline:
        """Rows that cannot be read are left out: the sample only illustrates the run."""
        intervals = []
        for line in text.splitlines()[1:]:
            try:
                start, end, phase, util = line.split(",")
                util_pct = float(util) if util else None
                interval = Interval(float(start), float(end), phase.removeprefix("'"), util_pct)
            except ValueError:
                continue
            is_in_order = 0 <= interval.start_ms <= interval.end_ms < math.inf
            if is_in_order and (util_pct is None or 0 <= util_pct <= 100):
                intervals.append(interval)
        return cls(intervals)

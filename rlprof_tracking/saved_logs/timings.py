"""Tables of phase intervals and of wrapper times, and their figures."""

from __future__ import annotations

import math
import re
import unicodedata
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rlprof_tracking.analysis.arrays import Floats, profile_env_wrappers, rounded, track_gpu_utilization
from rlprof_tracking.analysis.gpu_busy import phase_codes
from rlprof_tracking.analysis.phases import percent
from rlprof_tracking.records.folder import INTERVALS, read_meta
from rlprof_tracking.records.meta import RunMeta
from rlprof_tracking.saved_logs.columns import Sheet
from rlprof_tracking.saved_logs.figures import overall_figures, phase_figures
from rlprof_tracking.saved_logs.gpu_rows import GpuColumn
from rlprof_tracking.saved_logs.numbers import times_ms, utilization_pct

# Times written with three decimals can overlap by this much through rounding alone.
_ROUNDING_MS = 0.0015
# An average that leaves out more of the time than this would not be the table's.
_MOST_UNMEASURED_PCT = 5.0


class PhaseIntervals(NamedTuple):
    """Sorted intervals that do not overlap. There may be gaps between them."""

    start_ms: Floats
    end_ms: Floats
    phases: list[str]
    util_pct: Floats  #: NaN where it was not measured

    def moved(self, by_ms: float | Floats) -> PhaseIntervals:
        return self._replace(start_ms=self.start_ms + by_ms, end_ms=self.end_ms + by_ms)


def read_intervals(table: Sheet, notes: list[str]) -> dict[str, PhaseIntervals]:
    """By GPU."""
    if "phase" not in table.cells:
        raise ValueError("a table of intervals needs a phase column: start_ms,end_ms,phase,util_pct")
    starts = times_ms(table, "start")
    ends = times_ms(table, "end")
    table.refuse("end", ends < starts, "is before the interval's start")
    utils = utilization_pct(table) if "util" in table.cells else np.full(len(starts), np.nan)
    phases = _names(table, "phase", notes)
    gpus = {}
    column = GpuColumn(table)
    indices = np.array([int(index or 0) for index in column.indices(table)])
    notes += column.notes()
    for gpu in np.unique(indices).tolist():
        rows = np.flatnonzero(indices == gpu)
        rows = rows[np.lexsort((ends[rows], starts[rows]))]
        own_starts = starts[rows]
        latest_ends = np.maximum.accumulate(ends[rows])
        overlaps = own_starts[1:] < latest_ends[:-1] - _ROUNDING_MS
        if overlaps.any():
            at = int(overlaps.argmax())
            why = f"lies within the interval of line {table.lines[rows[at]]}; each instant must have one phase"
            raise table.error("start", rows[at + 1], why)
        next_starts = np.r_[own_starts[1:], np.inf]
        own_ends = np.minimum(ends[rows], next_starts)
        if not (own_ends > own_starts).any():
            raise table.error("end", rows[0], "is the interval's start, and no other interval takes any time")
        own_phases = [phases[row] for row in rows.tolist()]
        gpus[str(gpu)] = PhaseIntervals(own_starts, own_ends, own_phases, utils[rows])
    return gpus


def run_of(path: Path) -> RunMeta | None:
    """The run whose folder holds this table of intervals."""
    try:
        return read_meta(path.parent) if path.name == INTERVALS else None
    except (ValueError, OSError):  # the folder is not a run's
        return None


def interval_figures(intervals: PhaseIntervals, notes: list[str]) -> dict[str, Any]:
    """Gaps between the intervals count for nothing."""
    start_ms, end_ms, phases, util_pct = intervals
    durations = end_ms - start_ms
    known = ~np.isnan(util_pct)
    if known.all():
        gaps_so_far = np.r_[0, np.cumsum(start_ms[1:] - end_ms[:-1])]
        boundaries = np.r_[start_ms[0], end_ms - gaps_so_far]
        return track_gpu_utilization(np.maximum.accumulate(boundaries), util_pct, phases)

    names, codes = phase_codes(phases)
    times = np.bincount(codes, durations)
    measured = np.bincount(codes, durations * known)
    busy = np.bincount(codes, durations * np.nan_to_num(util_pct))
    seen = np.flatnonzero(measured)
    utils = busy[seen] / measured[seen]
    total = float(times.sum())
    average = None
    if percent(float(times[seen].sum()), total) >= 100 - _MOST_UNMEASURED_PCT:
        average = float(np.average(utils, weights=times[seen]))
    missing_pct = percent(float(durations[~known].sum()), total)
    notes.append(f"util_pct is missing for {missing_pct:.3g} % of the time")
    by_phase = {names[code]: util for code, util in zip(seen.tolist(), utils.tolist(), strict=True)}
    # The phases with no figure are then so short that the average can stand in when they are ranked.
    figures = phase_figures(dict(zip(names, times.tolist(), strict=True)), by_phase, average)
    return rounded(overall_figures(total, average) | figures)


def wrapper_figures(table: Sheet, notes: list[str]) -> dict[str, Any]:
    times = times_ms(table, "cumulative", may_be_missing=True)
    table.refuse("cumulative", times < 0, "is negative")
    by_layer: dict[str, list[float]] = {}
    for name, time in zip(_names(table, "wrapper", notes), times.tolist(), strict=True):
        layer_times = by_layer.setdefault(name, [])
        if not math.isnan(time):
            layer_times.append(time)
    names = [name for name, own in by_layer.items() if own]
    if not names:
        raise table.error("cumulative", 0, "is not a number, and no other row has one")
    missing = np.flatnonzero(np.isnan(times))
    if len(missing):
        notes.append(f"line {table.lines[missing[0]]}: rows with no time were left out ({len(missing):,} in all)")
    if untimed := [name for name, own in by_layer.items() if not own]:
        listed = ", ".join(f"{name!r:.50}" for name in untimed[:5])
        notes.append(f"layers with no time at all are left out, and count towards any layer around them: {listed}")
    samples = [by_layer[name] for name in names]
    if min(samples[-1]) > max(samples[0]):
        outer = f"{names[0]!r:.50}"
        inner = f"{names[-1]!r:.50}"
        notes.append(f"{inner} takes longer than {outer}, which should hold it; is the outermost first?")
    return profile_env_wrappers(names, samples)


def _names(table: Sheet, role: str, notes: list[str]) -> list[str]:
    # An apostrophe keeps a spreadsheet from taking "-name" for a formula.
    composed = {name: re.sub("^'-", "-", unicodedata.normalize("NFC", name)) for name in set(table.cells[role])}
    names = [composed[name] for name in table.cells[role]]
    if "" in names:
        raise table.error(role, names.index(""), "is empty")
    spellings: dict[str, str] = {}
    for name in dict.fromkeys(names):
        loose_form = unicodedata.normalize("NFKC", name).casefold().rstrip(".")
        first = spellings.setdefault(loose_form, name)
        if first != name:
            notes.append(f"line {table.lines[names.index(name)]}: {name!r:.50} was counted apart from {first!r:.50}")
            break
    return names

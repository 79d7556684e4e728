"""One GPU's figures from a log of utilisation readings, by phase if the phases were logged too.

A slow phase is read directly from the readings that lie deep within it. Faster ones go through `analysis.gpu_fit`.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlprof_tracking.analysis.arrays import Floats, rounded
from rlprof_tracking.analysis.gpu_busy import phase_codes
from rlprof_tracking.analysis.gpu_fit import (
    LOOKBACK_S,
    MAX_ERROR_PCT,
    PhaseUtil,
    ReadingSums,
    UtilEstimate,
    fit_phases,
    with_joint,
)
from rlprof_tracking.analysis.phases import percent
from rlprof_tracking.saved_logs.figures import overall_figures, phase_figures
from rlprof_tracking.saved_logs.timings import PhaseIntervals

Estimates = dict[str, UtilEstimate]  #: by phase

_LOOKBACK_MS = LOOKBACK_S * 1000
_LONGEST_PERIOD_MS = 1000.0  # of NVML's counter
_CLOCK_MARGIN_MS = 20.0  # a reading this close to a phase's end may have been taken after it
_LEAST_ERROR_PCT = 1.5
# A step this many times the usual one, and this long, is a break in the log.
_BREAK_STEPS = 10
_BREAK_MS = 10_000.0
# The fit gains nothing from more readings, phases or detail than this.
_FIT_CHUNKS = 60
_CHUNK_READINGS = 200
_FIT_PHASES = 24
_GRID_MS = 5.0
_CLOSEST_MS = 80.0
# A loop repeats, so readings that are out of step with it can fit well and wrongly. That happens when the two clocks
# differ, or when polling keeps pace with the counter and every reading has the same age. These shifts look for it.
_SHIFTS_MS = (-600.0, -300.0, 300.0)
_REST = "rest"  # in the fit, where phases go by number: short gaps and the smallest phases


def reading_figures(time_ms: Floats | None, util_pct: Floats, notes: list[str]) -> dict[str, Any]:
    """Each reading stands for the time since the one before it. `util_pct` is NaN where there was none."""
    known = ~np.isnan(util_pct)
    if not known.any():
        notes.append("no row has a utilisation, as under MIG or WSL, so it is unknown")
    elif not known.all():
        notes.append(f"{np.count_nonzero(~known):,} of {len(known):,} rows have no utilisation and were left out")
    if time_ms is None:
        mean_pct = float(util_pct.mean(where=known)) if known.any() else None
        return rounded(overall_figures(None, mean_pct))
    weights, breaks = _weights(time_ms)
    takes_time = ~breaks & (time_ms[1:] != time_ms[:-1])
    total_ms = float(weights[1:].sum(where=takes_time))
    if breaks.any():
        notes.append(f"time across breaks in the log was left out ({np.count_nonzero(breaks):,} in all)")
    known_ms = float(weights.sum(where=known))
    weights *= util_pct  # in place, as a long log's columns are large
    mean_pct = float(weights.sum(where=known)) / known_ms if known_ms else None
    return rounded(overall_figures(total_ms, mean_pct))


def _weights(time_ms: Floats) -> tuple[Floats, NDArray[np.bool_]]:
    """The time that each reading stands for, and which steps between them are breaks."""
    weights = np.zeros(len(time_ms))
    steps = np.subtract(time_ms[1:], time_ms[:-1], out=weights[1:])
    forward = steps[steps > 0]
    usual = float(np.quantile(forward, 0.5, method="lower", overwrite_input=True)) if len(forward) else 1.0
    breaks = (steps < 0) | (steps > max(_BREAK_STEPS * usual, _BREAK_MS))
    weights[np.r_[True, breaks | (steps == 0)]] = usual
    return weights, breaks


def reading_phase_figures(
    time_ms: Floats, util_pct: Floats, intervals: PhaseIntervals, notes: list[str]
) -> dict[str, Any]:
    """The figures by phase, for readings and sorted intervals on one clock. Empty if they do not overlap."""
    start_ms, end_ms, phases, _ = intervals
    starts = start_ms.clip(time_ms[0], time_ms[-1])
    ends = end_ms.clip(time_ms[0], time_ms[-1])
    inside = ends > starts
    if not inside.any():
        return {}
    timeline = _Timeline(starts[inside], ends[inside], list(compress(phases, inside)))
    covered = float(timeline.time_ms.sum())
    span_ms = float(time_ms[-1] - time_ms[0])
    wholes = {"log's": span_ms, "phases'": float((end_ms - start_ms).sum())}
    for what, whole in wholes.items():
        share = percent(covered, whole)
        if share < 80:
            notes.append(f"the figures by phase rest on {share:.3g} % of the {what} time, where the two files overlap")

    known = ~np.isnan(util_pct)
    found: Estimates = {}
    joint = None
    if known.any():
        found, joint = _estimate(timeline, time_ms[known], util_pct[known], span_ms)
    unresolved = [name for name in timeline.names if name not in found]
    sure_joint = joint if joint and joint.error_pct <= MAX_ERROR_PCT else None
    if sure_joint and len(unresolved) == 1:
        found[unresolved.pop()] = sure_joint
    utils = {name: estimate.util_pct for name, estimate in found.items()}
    figures = phase_figures(timeline.time_by_name(), utils, joint.util_pct if joint else None)
    for name, estimate in found.items():
        figures["phase_stats"][name]["util_error_pct"] = estimate.error_pct
    if unresolved and sure_joint:
        figures["joint_util"] = {
            "phases": sorted(unresolved),
            "avg_util_pct": sure_joint.util_pct,
            "util_error_pct": sure_joint.error_pct,
        }
    if unresolved and known.any():
        notes.append("phases with no utilisation are too short for the readings to tell apart; a trace can")
    return rounded(figures)


class _Timeline:
    """Sorted phase intervals, and the stretches that they form where no gap outlasts a reading's reach."""

    def __init__(self, starts: Floats, ends: Floats, phases: Sequence[str]) -> None:
        self.names, self.codes = phase_codes(phases)
        self.starts = starts
        self.ends = ends
        self.time_ms = np.bincount(self.codes, ends - starts)
        self.stretches = self.joined(starts[1:] - ends[:-1] <= _LONGEST_PERIOD_MS)

    def time_by_name(self) -> dict[str, float]:
        return dict(zip(self.names, self.time_ms.tolist(), strict=True))

    def joined(self, joins: NDArray[np.bool_]) -> tuple[Floats, Floats]:
        """The starts and ends that remain when each interval is joined to the next where `joins` says so."""
        return self.starts[np.r_[True, ~joins]], self.ends[np.r_[~joins, True]]


def _estimate(
    timeline: _Timeline, time_ms: Floats, util_pct: Floats, span_ms: float
) -> tuple[Estimates, UtilEstimate | None]:
    """The phases that can be told apart, and the others together."""
    starts, ends = timeline.stretches
    weights, _ = _weights(time_ms)
    step_ms = float(weights[0])

    def within_stretches(amounts: Floats) -> float:
        """Each reading's amount is spread over the time since the one before."""
        so_far = np.r_[0, np.cumsum(amounts[1:])]
        return float((np.interp(ends, time_ms, so_far) - np.interp(starts, time_ms, so_far)).sum())

    found = _read_directly(timeline, time_ms, util_pct, step_ms)
    seen_ms = within_stretches(weights)
    if seen_ms <= 0:
        return found, None
    average = within_stretches(weights * util_pct) / seen_ms

    # Time that weighs on the average and has no phase.
    stretch_ms = float((ends - starts).sum())
    short_gaps_ms = stretch_ms - float(timeline.time_ms.sum())
    beyond_ends_ms = min(span_ms - stretch_ms, len(starts) * (_LOOKBACK_MS + step_ms))
    unseen_ms = stretch_ms - seen_ms
    stray_ms = max(0.0, short_gaps_ms) + max(0.0, beyond_ends_ms) + max(0.0, unseen_ms)

    for name, fitted in _fit(timeline, time_ms, util_pct, average, stray_ms).items():
        if name not in found or fitted.error_pct < found[name].error_pct:
            found[name] = fitted

    times = timeline.time_by_name()
    rest = with_joint(found, times, average)
    if rest.joint_util_pct is None or rest.joint_error_pct is None:
        return found, None
    rest_ms = sum(time for name, time in times.items() if name not in found)
    # The counter also lags: what ran in the log's last moments is in no reading.
    stray_pct = percent(stray_ms + _LONGEST_PERIOD_MS, rest_ms)
    return found, UtilEstimate(rest.joint_util_pct, rest.joint_error_pct + stray_pct)


def _fit(timeline: _Timeline, time_ms: Floats, util_pct: Floats, average: float, stray_ms: float) -> Estimates:
    """Those of the longest phases whose figure stands when the clock is shifted."""
    longest = np.argsort(-timeline.time_ms, kind="stable")[:_FIT_PHASES].tolist()
    times = {str(code): float(timeline.time_ms[code]) for code in longest}
    shorter_ms = float(timeline.time_ms.sum()) - sum(times.values())
    times[_REST] = max(0.0, shorter_ms) + stray_ms

    def fit_shifted(shift_ms: float) -> PhaseUtil:
        return fit_phases(_sums(timeline, longest, time_ms + shift_ms, util_pct), times, average)

    fit = fit_shifted(0)
    rivals = [fit_shifted(shift_ms) for shift_ms in _SHIFTS_MS]
    found = {}
    for code in longest:
        key = str(code)
        if key in fit.util_pct and not any(_refutes(rival, fit, key) for rival in rivals):
            found[timeline.names[code]] = UtilEstimate(fit.util_pct[key], fit.error_pct[key])
    return found


def _refutes(rival: PhaseUtil, fit: PhaseUtil, phase: str) -> bool:
    """Whether the rival is at least as sure of a figure that lies outside the fit's error."""
    error = fit.error_pct[phase]
    is_as_sure = rival.error_pct.get(phase, math.inf) <= error
    return is_as_sure and abs(rival.util_pct[phase] - fit.util_pct[phase]) > error


def _read_directly(timeline: _Timeline, time_ms: Floats, util_pct: Floats, step_ms: float) -> Estimates:
    """Slow phases, from the readings taken so far into them that no other phase can have weighed on them.

    The fit needs a long log to learn the counter's period. This assumes the worst period and needs two readings.
    """
    is_same_phase = timeline.codes[1:] == timeline.codes[:-1]
    touches = timeline.starts[1:] - timeline.ends[:-1] <= _CLOCK_MARGIN_MS
    joins = is_same_phase & touches
    starts, ends = timeline.joined(joins)
    interval_codes = timeline.codes[np.r_[True, ~joins]]

    interval = np.searchsorted(starts, time_ms, side="right") - 1
    within = (interval >= 0) & (time_ms < ends[interval] - _CLOCK_MARGIN_MS)
    codes = interval_codes[interval][within]
    ages_ms = (time_ms - starts[interval])[within]
    utils = util_pct[within]

    by_phase = np.argsort(codes, kind="stable")
    present, firsts = np.unique(codes[by_phase], return_index=True)
    found = {}
    for code, rows in zip(present.tolist(), np.split(by_phase, firsts[1:]), strict=False):
        if estimate := _deep_readings(ages_ms[rows], utils[rows], step_ms):
            found[timeline.names[code]] = estimate
    return found


def _deep_readings(ages_ms: Floats, utils: Floats, step_ms: float) -> UtilEstimate | None:
    """From one phase's readings, and how long after its start each was taken."""
    enough = max(2, len(utils) / 2)
    clean = utils[ages_ms >= _LOOKBACK_MS]
    if len(clean) >= enough:
        independent = max(1.0, len(clean) * min(1.0, step_ms / _LONGEST_PERIOD_MS))
        error = 3 * float(clean.std(ddof=1)) / math.sqrt(independent) + _LEAST_ERROR_PCT
        return UtilEstimate(float(clean.mean()), min(error, 100.0))
    likely_clean = utils[ages_ms >= _LONGEST_PERIOD_MS]
    if len(likely_clean) >= enough:
        # A counter that holds a reading for a whole second reaches further back; then these disagree.
        error = float(np.ptp(likely_clean)) + _LEAST_ERROR_PCT
        if error <= MAX_ERROR_PCT:
            return UtilEstimate(float(likely_clean.mean()), error)
    return None


def _chunks(timeline: _Timeline, time_ms: Floats) -> list[NDArray[np.intp]]:
    """Runs of consecutive readings that reach into no long gap, spread over the log."""
    _, apart = np.unique(time_ms // _CLOSEST_MS, return_index=True)
    starts, ends = timeline.stretches
    stretch = np.searchsorted(starts, time_ms[apart] - _LONGEST_PERIOD_MS, side="right") - 1
    usable = (stretch >= 0) & (time_ms[apart] <= ends[stretch])
    new_stretch_at = np.flatnonzero(np.diff(stretch[usable])) + 1
    chunks = []
    for rows in np.split(apart[usable], new_stretch_at):
        if len(rows) > 1:
            chunks += np.array_split(rows, math.ceil(len(rows) / _CHUNK_READINGS))
    stride = math.ceil(len(chunks) / _FIT_CHUNKS) or 1
    return chunks[::stride]


def _time_spent(timeline: _Timeline, code: int) -> tuple[Floats, Floats]:
    """Each start and end of the phase, and how long it had lasted in all by then."""
    own = timeline.codes == code
    edges = np.column_stack([timeline.starts[own], timeline.ends[own]]).ravel()
    at_ends = np.cumsum(timeline.ends[own] - timeline.starts[own])
    return edges, np.r_[0, at_ends.repeat(2)[:-1]]


def _sums(timeline: _Timeline, codes: list[int], time_ms: Floats, util_pct: Floats) -> dict[str, float]:
    """The sums that `fit_phases` takes."""
    chunks = _chunks(timeline, time_ms)
    curves = [_time_spent(timeline, code) for code in codes]
    collector = ReadingSums()
    names = [*map(str, codes), _REST]
    reach = np.arange(-1, _LOOKBACK_MS / _GRID_MS + 2)
    sums: Counter[str] = Counter()
    # The first pass only settles the model of the counter, so that early readings are not summed under a poor one.
    for _ in range(2):
        sums.clear()
        for rows in chunks:
            cells = time_ms[rows] // _GRID_MS
            grid = np.unique(cells[:, None] - reach) * _GRID_MS
            spent = np.array([np.interp(grid, edges, amounts) for edges, amounts in curves])
            spent = np.vstack([spent, grid - spent.sum(axis=0)])
            sums.update(collector.add(names, grid / 1e3, spent / 1e3, time_ms[rows] / 1e3, util_pct[rows]))
    return dict(sums)

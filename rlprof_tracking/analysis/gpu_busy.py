"""Exact busy time of one device, from the start and end of each operation that ran on it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]


@dataclass(frozen=True)
class PhaseBusy:
    wall_ns: int
    during_ns: int  #: time within the phase when at least one operation ran
    launched_ns: int  #: the union of the operations whose launch began in the phase, whenever they ran


def phase_codes(phases: Sequence[str]) -> tuple[list[str], Ints]:
    """The names in the order first seen, and each interval's position among them."""
    codes = {name: code for code, name in enumerate(dict.fromkeys(phases))}
    return list(codes), np.fromiter(map(codes.__getitem__, phases), np.int64, len(phases))


def union_ns(start_ns: Ints, end_ns: Ints) -> int:
    """The time that at least one of the intervals covers. They may come in any order."""
    starts, ends = _merged(start_ns, end_ns)
    return int((ends - starts).sum())


def busy_by_phase(
    op_start_ns: Ints,
    op_end_ns: Ints,
    launch_ns: Ints,
    phase_start_ns: Ints,
    phase_end_ns: Ints,
    phase_names: Sequence[str],
) -> dict[str, PhaseBusy]:
    """Each phase's wall time and busy time, in the order first seen.

    Args:
        op_start_ns, op_end_ns: The operations of one device, in any order.
        launch_ns: When each one's launch call began, or -1 where it has none.
        phase_start_ns, phase_end_ns: Sorted intervals that do not overlap. Each includes its start and not its end.
        phase_names: The phase of each interval.
    """
    names, codes = phase_codes(phase_names)
    if not names:
        return {}
    starts, ends = _merged(op_start_ns, op_end_ns)
    during = _busy_before(phase_end_ns, starts, ends) - _busy_before(phase_start_ns, starts, ends)

    interval = np.searchsorted(phase_start_ns, launch_ns, side="right") - 1
    claimed = (launch_ns != -1) & (interval >= 0) & (launch_ns < phase_end_ns[interval])
    wall_ns = _sum_by(codes, phase_end_ns - phase_start_ns, len(names))
    during_ns = _sum_by(codes, during, len(names))
    launched_ns = _union_by(codes[interval[claimed]], op_start_ns[claimed], op_end_ns[claimed], len(names))
    return {
        name: PhaseBusy(int(wall_ns[code]), int(during_ns[code]), int(launched_ns[code]))
        for code, name in enumerate(names)
    }


def _merged(start_ns: Ints, end_ns: Ints) -> tuple[Ints, Ints]:
    """The same time as sorted intervals that do not overlap."""
    if not len(start_ns):
        return start_ns, end_ns
    order = np.argsort(start_ns, kind="stable")
    starts = start_ns[order]
    ends = np.maximum(end_ns, start_ns)[order]
    latest_ends = np.maximum.accumulate(ends)
    gap = starts[1:] > latest_ends[:-1]
    return starts[np.r_[True, gap]], latest_ends[np.r_[gap, True]]


def _busy_before(times_ns: Ints, starts: Ints, ends: Ints) -> Ints:
    if not len(starts):
        return np.zeros_like(times_ns)
    begun = np.searchsorted(starts, times_ns, side="right")
    still_to_run = np.where(begun > 0, np.maximum(ends[begun - 1] - times_ns, 0), 0)
    busy_so_far = np.r_[0, np.cumsum(ends - starts)]
    return np.asarray(busy_so_far[begun] - still_to_run)


def _union_by(codes: Ints, start_ns: Ints, end_ns: Ints, count: int) -> Ints:
    times = np.r_[start_ns, np.maximum(end_ns, start_ns)]
    owners = np.r_[codes, codes]
    order = np.lexsort((times, owners))
    # Every operation that starts also ends, so the depth is back at 0 between one phase's edges and the next's.
    depth_changes = np.repeat([1, -1], len(codes))[order]
    is_running = np.cumsum(depth_changes)[:-1] > 0
    step_owners = owners[order][:-1]
    step_lengths = np.diff(times[order])
    return _sum_by(step_owners[is_running], step_lengths[is_running], count)


def _sum_by(codes: Ints, values: Ints, count: int) -> Ints:
    sums = np.zeros(count, np.int64)
    np.add.at(sums, codes, values)  # `bincount` would add in floats
    return sums

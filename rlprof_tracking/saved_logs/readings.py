"""A log's rows, of whatever format, as each GPU's readings and their times."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rlprof_tracking.analysis.arrays import Floats
from rlprof_tracking.saved_logs.dates import Timestamps
from rlprof_tracking.saved_logs.log_rows import LogRows

_MOST_GPUS_IN_TURN = 16
_FIX = "log the index column too, or give --gpu-count"

#: Some of a log's rows. All of them are a slice, which copies nothing.
_Rows = NDArray[np.intp] | slice


@dataclass(frozen=True)
class Readings:
    """One GPU's rows, in the order taken."""

    util_pct: Floats  #: NaN where the driver gave none
    time_ms: Floats | None


@dataclass(frozen=True)
class GpuLog:
    gpus: dict[str, Readings]
    unix: bool  #: whether the times count from the Unix epoch
    backward_line: int | None = None  #: the first line whose time is before that of the same GPU's last row

    @property
    def first_ms(self) -> float | None:
        """The time of the first reading."""
        starts = [float(gpu.time_ms.min()) for gpu in self.gpus.values() if gpu.time_ms is not None]
        return min(starts, default=None)


def read_gpu_log(found: list[LogRows], period_s: float | None, gpu_count: int | None, notes: list[str]) -> GpuLog:
    """Of several formats in one file, that with most readings counts. Others join it if no time is at stake."""
    main, *others = sorted(found, key=len, reverse=True)
    log = _of_one_format(main, period_s, gpu_count, notes)
    for other in others:
        gpus = dict(_named_gpus(other, []))
        if log.first_ms is None and gpus.keys() == log.gpus.keys():
            for gpu, rows in gpus.items():
                more_pct = np.asarray(other.util_pct)[rows]
                log.gpus[gpu] = Readings(np.r_[log.gpus[gpu].util_pct, more_pct], None)
        else:
            which = f"line {other.lines[0]}: the readings in {other.what} ({len(other):,} in all)"
            notes.append(f"{which} were left out, since more are in {main.what}; split the file to read both")
    return log


def _of_one_format(log: LogRows, period_s: float | None, gpu_count: int | None, notes: list[str]) -> GpuLog:
    stamps = log.stamps
    if stamps is None and len(log.dated_rows) > 1:  # a single date, at the top, says nothing of how long the log took
        stamps = log.dates.timestamps()
    oldest_first = slice(None, None, -1 if stamps and _is_newest_first(stamps.ms) else 1)
    gpus = {}
    backward_lines = []
    used_stamps = None
    for gpu, rows in _split_gpus(log, gpu_count, notes):
        utils = np.asarray(log.util_pct)[rows][oldest_first]
        times = _times_ms(log, rows, stamps) if stamps else None
        if stamps and times is not None:
            used_stamps = stamps
            times = times[oldest_first]
            lines = np.asarray(log.lines)[rows][oldest_first]
            goes_back = times[1:] < times[:-1]
            backward_lines += lines[1:][goes_back][:1].tolist()
            times = _spread(times, stamps.tick_ms)
        elif period_s is not None:
            times = np.arange(len(utils)) * period_s * 1e3
        gpus[gpu] = Readings(utils, times)
    if used_stamps and period_s is not None:
        notes.append("--period-s was not used, since the log has timestamps")
    is_unix = used_stamps is not None and used_stamps.unix
    return GpuLog(gpus, is_unix, min(backward_lines, default=None))


def _is_newest_first(ms: Floats) -> bool:
    return bool(ms[0] > ms[-1] and (ms[1:] <= ms[:-1]).all())


def _times_ms(log: LogRows, rows: _Rows, stamps: Timestamps) -> Floats | None:
    """A date line gives the time of a GPU's next reading only. Times must be known for most of its readings."""
    if log.stamps:
        return stamps.ms[rows]
    row_numbers = np.arange(len(log))[rows]
    date_above = np.searchsorted(np.asarray(log.dated_rows), row_numbers, side="right") - 1
    first_below_date = np.flatnonzero(np.diff(date_above, prepend=-1))
    if len(first_below_date) <= len(row_numbers) / 2:
        return None
    known_ms = stamps.ms[date_above[first_below_date]]
    return np.asarray(np.interp(np.arange(len(row_numbers)), first_below_date, known_ms))


def _spread(times_ms: Floats, tick_ms: int) -> Floats:
    """Spaces out the readings that carry the same second or minute."""
    if not tick_ms or (times_ms[1:] != times_ms[:-1]).all():
        return times_ms
    firsts = np.flatnonzero(np.r_[True, np.diff(times_ms) != 0])
    sizes = np.diff(np.r_[firsts, len(times_ms)])
    place_in_tick = np.arange(len(times_ms)) - firsts.repeat(sizes)
    return np.asarray(times_ms + place_in_tick * tick_ms / sizes.repeat(sizes))


def _split_gpus(log: LogRows, count: int | None, notes: list[str]) -> Iterator[tuple[str, _Rows]]:
    if any(log.gpus):
        named = len(set(_names(log).values()))
        if count not in (None, named):
            raise ValueError(f"--gpu-count is {count}, but the log names {named}")
        yield from _named_gpus(log, notes)
        return
    in_bursts = count is None and log.stamps is not None
    if count is None:
        count = _count_by_time(log, log.stamps) if log.stamps else _count_by_layout(log)
        if count > 1:
            notes.append(f"no column names the GPU, and the rows were taken as {count} GPUs in turn; see --gpu-count")
    if count > len(log):
        raise ValueError(f"--gpu-count is {count}, but the log has only {len(log)} rows")
    # Each round begins with the first GPU, even if the one before it was cut short.
    sizes = np.diff(np.r_[0, np.asarray(log.round_starts), len(log)])
    if in_bursts or sizes.max() < count or not (sizes[:-1] % count).any():
        yield from ((str(gpu), slice(gpu, None, count)) for gpu in range(count))
    else:
        round_starts = sizes.cumsum() - sizes
        turns = (np.arange(len(log)) - round_starts.repeat(sizes)) % count
        yield from ((str(gpu), np.flatnonzero(turns == gpu)) for gpu in range(count))


def _names(log: LogRows) -> dict[int, str]:
    """What the result calls each code's GPU, in its order. A source is named only if there are several."""
    named = [gpu for gpu in log.gpus if gpu]
    sources = {gpu.rpartition("/")[0] for gpu in named}
    has_several = len(sources - {""}) > 1

    def source_and_index(gpu: str) -> tuple[str, int]:
        source, _, index = gpu.rpartition("/")
        return source if has_several else "", int(index)

    named.sort(key=source_and_index)
    return {log.gpus[gpu]: gpu if has_several else gpu.rpartition("/")[2] for gpu in named}


def _named_gpus(log: LogRows, notes: list[str]) -> Iterator[tuple[str, _Rows]]:
    codes = np.asarray(log.gpu_codes)
    names = _names(log)
    if "" in log.gpus:
        lines = np.asarray(log.lines)[codes == log.gpus[""]]
        notes.append(f"line {lines[0]}: readings of no known GPU were left out ({len(lines):,} in all)")
    for name in dict.fromkeys(names.values()):
        own = np.zeros(len(log.gpus), bool)
        own[[code for code in names if names[code] == name]] = True
        yield name, slice(None) if own.all() else np.flatnonzero(own[codes])


def _count_by_time(log: LogRows, stamps: Timestamps) -> int:
    """nvidia-smi reads every GPU within moments and then sleeps, so the rows of several GPUs come in bursts."""
    steps = np.abs(np.diff(stamps.ms))
    if not len(steps):
        return 1
    sleep = float(np.quantile(steps, 0.96, method="higher"))
    close = steps <= sleep / 4
    if close.mean() < 0.3:
        return 1
    sizes = np.diff(np.flatnonzero(np.r_[True, ~close, True]))
    step_in_burst_ms = float(np.median(steps[close]))
    may_be_rounding = stamps.tick_ms and sleep <= stamps.tick_ms
    longest_step_ms = 500 if len(sizes) > 2 else 50
    if _same_size(sizes) and not may_be_rounding and step_in_burst_ms < longest_step_ms:
        return int(sizes[0])
    if step_in_burst_ms < 5:
        line = log.lines[int(close.argmax()) + 1]
        raise ValueError(f"line {line} has about the same time as the row before: it may be another GPU; {_FIX}")
    return 1


def _count_by_layout(log: LogRows) -> int:
    """Models that differ show several GPUs, and so does the header or date that a loop prints before each round."""
    if len(set(log.models)) > 1:
        for count in range(2, _MOST_GPUS_IN_TURN + 1):
            if log.models[count:] == log.models[:-count]:
                return count
        raise ValueError(f"line {log.lines[0]}: the rows name several models of GPU in no fixed order; {_FIX}")
    sizes = np.diff(np.r_[np.asarray(log.round_starts), len(log)])
    # Two headers may be a restart, but two dates are a loop.
    least_rounds = 2 if len(log.dated_rows) > 1 else 3
    if len(sizes) < least_rounds:
        return 1
    # A crash can cut a round short, anywhere in the log.
    count = int(sizes.max())
    most_are_whole = (sizes == count).sum() >= max(2, len(sizes) * 0.6)
    return count if count <= _MOST_GPUS_IN_TURN and most_are_whole else 1


def _same_size(sizes: NDArray[np.int64]) -> bool:
    """Whether these could be rounds over the same GPUs, the last of which may be cut off."""
    return bool(0 < sizes[0] <= _MOST_GPUS_IN_TURN and (sizes[:-1] == sizes[0]).all() and sizes[-1] <= sizes[0])

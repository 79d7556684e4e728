"""W&B's system metrics as CSV, from a chart or from its API: a row for each time, a column for each run and GPU."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from rlprof_tracking.saved_logs.columns import Sheet, SheetColumn
from rlprof_tracking.saved_logs.layout import SEPARATORS, split, trimmed
from rlprof_tracking.saved_logs.lines import FileLine, LeftOut
from rlprof_tracking.saved_logs.log_rows import LogRows
from rlprof_tracking.saved_logs.numbers import utilization_pct
from rlprof_tracking.saved_logs.table import BATCH_ROWS
from rlprof_tracking.saved_logs.timestamps import TimeColumn

_ANY_SERIES = re.compile(r"(?:.* - )?system[/.][\w./:-]+|.* - .*__MIN", re.IGNORECASE)
# The band that a chart draws around a line has the same title with __MIN and __MAX.
_UTIL = re.compile(
    r"(?:(?P<run>.*) - )?(?:system[/.])?gpu[. ](?P<process>process\.)?(?P<index>\d{1,4})(?:\.gpu| utilization \(%\))"
    r"(?P<node>/l:.*(?<!__MIN)(?<!__MAX))?",
    re.IGNORECASE,
)
#: The x axes that are times, the best first, and their units. That of a Unix time shows in its size.
_AXES = {
    "_timestamp": "",
    "wall time": "",
    "relative time (wall)": "s",
    "relative time (process)": "s",
    "_runtime": "s",
}


class ExportHeader(NamedTuple):
    line: int
    separator: str
    titles: list[str]


class _Reading(NamedTuple):
    line: int
    gpu: str
    util: str
    time: str  #: empty if the chart has no time axis


def find_export(head: Sequence[FileLine], of_any_chart: bool) -> ExportHeader | None:
    """The header of an export of the utilisation, or with `of_any_chart` of whatever else."""
    for line in head:
        for separator in SEPARATORS[:-1]:
            titles = split(unicodedata.normalize("NFKC", line.text), separator)
            has_axis = any(title.lower() in (*_AXES, "step") for title in titles)
            is_other_chart = has_axis and of_any_chart and any(map(_ANY_SERIES.fullmatch, titles))
            if len(titles) > 1 and (is_other_chart or any(map(_UTIL.fullmatch, titles))):
                return ExportHeader(line.number, separator, titles)
    return None


def read_export(header: ExportHeader, lines: Iterable[FileLine], notes: list[str]) -> LogRows:
    gpus = _gpu_columns(header, notes)
    columns = {"util": SheetColumn(0, "the utilisation", "%")}
    axis = _time_axis(header)
    if axis:
        columns["time"] = axis
    else:
        notes.append("the chart's x axis is not a time, so its points weigh the same; export it over Relative Time")
    rows = LogRows("the W&B export")
    times = None
    readings = _readings(header, lines, axis, gpus, notes)
    while batch := list(islice(readings, BATCH_ROWS)):
        sheet = Sheet("readings", header.separator, columns, [reading.line for reading in batch])
        sheet.cells["util"] = [reading.util for reading in batch]
        if axis:
            sheet.cells["time"] = [reading.time for reading in batch]
        rows.extend(sheet.lines, [reading.gpu for reading in batch], utilization_pct(sheet))
        times = times or TimeColumn(sheet)
        times.add(sheet)
    if not times:
        raise ValueError("the W&B export has no rows with a GPU's utilisation")
    rows.stamps = times.timestamps()
    return rows


def _time_axis(header: ExportHeader) -> SheetColumn | None:
    titles = [title.lower() for title in header.titles]
    for axis, unit in _AXES.items():
        if axis in titles:
            position = titles.index(axis)
            return SheetColumn(position, header.titles[position], unit)
    return None


def _gpu_columns(header: ExportHeader, notes: list[str]) -> dict[int, str]:
    """The GPUs, by the position of their column."""
    found = {position: match for position, title in enumerate(header.titles) if (match := _UTIL.fullmatch(title))}
    if not found:
        other = next(filter(_ANY_SERIES.fullmatch, header.titles)).removesuffix("__MIN")
        raise ValueError(
            f"line {header.line}: this W&B export has {other!r:.80} and no system/gpu.N.gpu; "
            "export the chart 'GPU Utilization (%)'"
        )
    whole_gpus = {match.group("run", "index") for match in found.values() if not match["process"]}
    for position, match in list(found.items()):
        if match["process"] and match.group("run", "index") in whole_gpus:
            del found[position]
    if any(match["process"] for match in found.values()):
        notes.append("gpu.process.N.gpu stands in for gpu.N.gpu; W&B logs it only while the run's process uses the GPU")
    gpus: dict[int, str] = {}
    for position, match in found.items():
        parts = match.groupdict("")
        gpu = f"{parts['run']}{parts['node']}/{parts['index']}"
        if gpu in gpus.values():  # runs may share a name
            gpu = f"{parts['run']} (column {position + 1})/{parts['index']}"
        gpus[position] = gpu
    return gpus


def _readings(
    header: ExportHeader, lines: Iterable[FileLine], axis: SheetColumn | None, gpus: dict[int, str], notes: list[str]
) -> Iterator[_Reading]:
    width = len(header.titles)
    damaged = LeftOut()
    for line in lines:
        cells = trimmed(split(line.text, header.separator), width)
        is_heading = line.number <= header.line or cells == header.titles or line.text.startswith("# ")
        if is_heading or not any(cells):
            continue
        if line.text.count('"') % 2 or len(cells) != width:
            damaged.add(f"line {line.number} is cut off or damaged")
            continue
        time = cells[axis.position] if axis else ""
        if axis and not time[:1].isdigit():
            damaged.add(f"line {line.number} has no time")
            continue
        for position, gpu in gpus.items():
            if cells[position]:  # it is empty where only another run has a point at that time
                yield _Reading(line.number, gpu, cells[position], time)
    notes += damaged.notes()

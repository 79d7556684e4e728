"""Finds a table's separator and header: in its first lines, in `--columns`, or from what its cells look like."""

from __future__ import annotations

import csv
import re
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from rlprof_tracking.saved_logs.columns import Header, parse_header, roles_of
from rlprof_tracking.saved_logs.dates import is_date_line, is_time_of_day
from rlprof_tracking.saved_logs.lines import FileLine

#: dmon repeats its header only every few dozen rows, so in an excerpt it can come late.
HEAD_LINES = 500
SEPARATORS = (";", "\t", "|", ",", " ")  #: " " stands for any white space
NUMBER = re.compile(r"[-+−]?\.?\d[\d.,]{0,30}\s?[%\uff05a-zA-Z]{0,3}")

_HEADER_HINT = re.compile(r"util|sm|gract|gputl|engine|start|cumulative|[^\x00-\x7f]", re.IGNORECASE)
_PERCENT = re.compile(r"[\d.,]+\s?%")
# What `nvidia-smi --query-gpu` writes in a cell. A line that holds anything else is some other text.
_QUERY_CELL = re.compile(
    r"|-|N/A|\[[^\d\]]*\]|\d[\d.,:/ TZ+-]*\s?(%|MiB|W|MHz)?|P\d+|0x\w+|[\dA-F]+:[\dA-F:.]+|(GPU|MIG)-[\w-]+"
    r"|(En|Dis)abled|(Not )?Active|Default|(NVIDIA|Tesla|GeForce|Quadro|TITAN|GRID|[AHLTV]\d+)\b[\w ().-]*"
)
_NEEDED = "utilization.gpu or sm; start_ms and end_ms; or wrapper and cumulative_ms"


class NoTableError(ValueError):
    """The lines make no table that can be read."""


class TableLayout(NamedTuple):
    separator: str
    header: Header
    header_line: int  #: 0 if the header is not the file's


def split(text: str, separator: str) -> list[str]:
    if separator == " ":
        return text.replace(" %", "%").split()
    if '"' not in text:
        return [cell.strip() for cell in text.split(separator)]
    try:
        cells = next(csv.reader([text], delimiter=separator, skipinitialspace=True))
    except csv.Error:
        return [text]
    return [cell.strip() for cell in cells]


def trimmed(cells: list[str], width: int) -> list[str]:
    return cells[:width] if len(cells) > width and not any(cells[width:]) else cells


def header_in(text: str, separator: str) -> Header | None:
    return parse_header(_titles(text, separator)) if _HEADER_HINT.search(text) else None


def _titles(text: str, separator: str) -> list[str]:
    return split(text.strip(" ").lstrip("#"), separator)


def find_layout(head: Sequence[FileLine]) -> TableLayout | None:
    """By the file's own header."""
    found = []
    for line in head:
        for separator in SEPARATORS:
            header = header_in(line.text, separator)
            # A title can hold a column's name as one of its words; a real header split at spaces holds several.
            if header and (separator != " " or len(header.columns) > 1):
                found.append(TableLayout(separator, header, line.number))
    if not found:
        return None
    best = max(found, key=lambda layout: (layout.separator != " ", len(layout.header.columns), layout.header.width))
    if best.header.width > 1:
        return best
    spaced = [layout for layout in found if layout.separator == " " and layout.header_line != best.header_line]
    # With one column there is nothing to separate, and a comma is a decimal mark.
    return spaced[0] if spaced else best._replace(separator="\t")


def data_rows(head: Sequence[FileLine]) -> tuple[str, list[tuple[int, list[str]]]]:
    """The separator, and the numbers and cells of the lines that hold a number and have the usual width."""
    lines = [line for line in head if not is_date_line(line.text)]
    for separator in SEPARATORS:
        rows = [(line.number, split(line.text, separator)) for line in lines]
        rows = [(number, cells) for number, cells in rows if any(map(NUMBER.fullmatch, cells))]
        if rows:
            width = statistics.mode(len(cells) for _, cells in rows)
            if width > 1 or separator == " ":
                return separator, [(number, cells) for number, cells in rows if len(cells) == width]
    return ",", []


def given_layout(head: Sequence[FileLine], names: Sequence[str]) -> TableLayout:
    header = parse_header(names)
    if not header:
        raise ValueError(f"--columns must name {_NEEDED}")
    separator, rows = data_rows(head)
    if rows:
        number, cells = rows[0]
        if len(trimmed(cells, len(names))) != len(names):
            raise NoTableError(f"line {number} has {len(cells)} columns, but --columns names {len(names)}")
    return TableLayout(separator, header, 0)


def guess_layout(head: Sequence[FileLine], notes: list[str]) -> TableLayout:
    """Names the columns of an nvidia-smi log with no header, if only one of them can be the utilisation."""
    if not head:
        raise NoTableError("the file is empty, or holds nothing but commands")
    separator, rows = data_rows(head)
    if rows and (line := _other_header(head, separator, *rows[0])):
        raise NoTableError(f"line {line.number}: the header needs {_NEEDED}; --columns can give it those names")
    rows = [(number, cells) for number, cells in rows if all(map(_QUERY_CELL.fullmatch, cells))]
    lines_without_date = sum(not is_date_line(line.text) for line in head)
    if not rows or len(rows) < lines_without_date / 2:
        raise NoTableError(
            f"line {head[0].number}: {head[0].text.strip()[:50]!r} does not begin a log of nvidia-smi, gpustat or "
            "dcgmi, a W&B export, a torch.profiler trace, a table of intervals or wrapper times, or JSON arguments; "
            "for a table with no header, give --columns"
        )
    columns = zip(*(cells for _, cells in rows), strict=True)
    names = [_guess_name(column) for column in columns]
    candidates = [at for at, name in enumerate(names) if name == "%"]
    if not candidates and set(names) <= {"timestamp", "index", "uuid", "number"}:
        candidates = [at for at, name in enumerate(names) if name == "number"]
    if len(candidates) != 1:
        raise NoTableError(
            f"line {rows[0][0]}: there is no header, and nothing says which of the {len(names)} columns is the GPU's "
            "utilisation; name them in order, as in --columns timestamp,utilization.gpu,memory.used"
        )
    names[candidates[0]] = "utilization.gpu"
    taken = f"column {candidates[0] + 1} was taken as utilization.gpu"
    notes.append(f"there is no header, so {taken}; --columns names them")
    return given_layout(head, names)


def _other_header(head: Sequence[FileLine], separator: str, first_row: int, cells: list[str]) -> FileLine | None:
    """A header with no column that can be read: it has the rows' width, and a known name or its place above them."""
    above = [line for line in head if line.number < first_row and not is_date_line(line.text)][-1:]
    for line in head[:20]:
        titles = _titles(line.text.replace(" [", "["), separator)
        could_be_header = len(titles) == len(cells) and not any(map(NUMBER.fullmatch, titles))
        if could_be_header and (roles_of(titles) or line in above):
            return line
    return None


def _guess_name(cells: Sequence[str]) -> str:
    if cells[0].count(":") >= 2 and is_date_line(cells[0]) and not is_time_of_day(cells[0]):
        return "timestamp"
    if cells[0].startswith("GPU-"):
        return "uuid"
    if any(map(_PERCENT.fullmatch, cells)):
        return "%"
    count = len(set(cells))
    if 1 < count < len(cells) and all(cell == str(row % count) for row, cell in enumerate(cells)):
        return "index"
    return "number" if any(cell.isdecimal() for cell in cells) else ""

"""Reads the rows of a table into named columns, a batch at a time, and sets aside the lines that are not data."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice

from rlprof_tracking.saved_logs.columns import MS_PER_UNIT, Header, Sheet
from rlprof_tracking.saved_logs.dates import RECENT_LINES, date_among, is_date_line
from rlprof_tracking.saved_logs.layout import NUMBER, NoTableError, TableLayout, header_in, split, trimmed
from rlprof_tracking.saved_logs.lines import FileLine, LeftOut, plain

#: Of intervals and wrapper times, which are held whole.
MAX_LINES = 5_000_000
#: Of a log, whose text is dropped as soon as it has been turned into numbers.
BATCH_ROWS = 10_000

_LINES_IN_A_CELL = 20
_UNITS = {"", "-", "%", "pct", "percent", "w", "c", "mib", "mb", "mhz", "idx", "utc", "date", "time", *MS_PER_UNIT}
_SPREADSHEET_ERROR = re.compile(r"#N/A|#[A-Z/0]+[!?]|#{3,}")
_NO_VALUE = re.compile(r"-|#?N/?A|NaN|ERR!|Not Supported|\[[^\d\]]*\]", re.IGNORECASE)
_TOTALS = {"total", "totals", "sum", "average", "mean"}


class TableReader:
    """Gives a log in batches, and any other table as one sheet.

    Args:
        named: Whether the header is the user's, and holds against any in the file.
    """

    def __init__(self, layout: TableLayout, named: bool, notes: list[str]) -> None:
        self._layout = layout
        self._header = layout.header  # a later one may order the columns anew
        self._is_log = layout.header.kind == "readings"
        self._named = named
        self._notes = notes
        self._sheet = self._new_sheet()
        self._rows = 0
        self._row_above: list[str] = []
        self._date_lines: deque[str] = deque(maxlen=RECENT_LINES)
        self._begins_round = False
        self._damaged = LeftOut()
        self._cut = LeftOut()
        self._messages = LeftOut()

    def sheets(self, lines: Iterable[FileLine]) -> Iterator[Sheet]:
        for line, cells, is_last in self._split(lines):
            cells = trimmed(cells, self._header.width)
            is_plainly_a_row = not is_last and self._is_plainly_a_row(line, cells)
            if is_plainly_a_row or not self._set_aside(line, cells, is_last):
                self._add_row(line, cells)
            if self._is_log and len(self._sheet.lines) == BATCH_ROWS:
                yield self._sheet
                self._sheet = self._new_sheet()
        self._finish()
        if self._sheet.lines:
            yield self._sheet

    def _new_sheet(self) -> Sheet:
        return Sheet(self._header.kind, self._layout.separator, self._layout.header.columns)

    def _split(self, lines: Iterable[FileLine]) -> Iterator[tuple[FileLine, list[str], bool]]:
        """Each line that has any cell, its cells, and whether it is the last such."""
        separator = self._layout.separator
        previous = None
        for line in _joined_at_quotes(iter(lines), separator, self._header.width):
            cells = split(plain(line.text) if self._is_log else line.text, separator)
            if any(cells):
                if previous:
                    yield *previous, False
                previous = line, cells
        if previous:
            yield *previous, True

    def _is_plainly_a_row(self, line: FileLine, cells: list[str]) -> bool:
        """A quick test, which nearly all lines of a long table pass."""
        if len(cells) != self._header.width or line.end != "\n" or line.after_gap:
            return False
        number = cells[self._header.number_position]
        if not number[:1].isdigit() or ":" in number:
            return False
        if self._layout.separator == " ":  # split at spaces, a date has numbers for cells too
            return cells[0][0].isdigit()
        return not line.text.startswith("#")

    def _add_row(self, line: FileLine, cells: list[str]) -> None:
        if line.number < self._layout.header_line and not self._is_log:
            return
        width = self._header.width
        if len(cells) != width:
            complaint = f"line {line.number} should have {width} columns and has {len(cells)}"
            if self._is_log:
                self._damaged.add(complaint)
                return
            if len(cells) > width:
                raise ValueError(f"{complaint}; a value that holds the separator needs quotes")
            cells += [""] * (width - len(cells))
        sheet = self._sheet
        if self._begins_round:
            sheet.rounds[len(sheet.lines)] = date_among(self._date_lines)
            self._date_lines.clear()
            self._begins_round = False
        sheet.lines.append(line.number)
        for role, column in sheet.cells.items():
            column.append(cells[self._header.columns[role].position])
        self._row_above = cells
        self._rows += 1
        if self._rows > MAX_LINES and not self._is_log:
            raise ValueError(f"the table is over the limit of {MAX_LINES:,} lines; cut out a shorter stretch")

    def _finish(self) -> None:
        # A log that was restarted has a broken row, but one of mostly such rows has been misunderstood.
        if self._damaged.count > self._rows / 2:
            raise NoTableError(self._damaged.first)
        if not self._rows:
            hint = f"; {self._messages.first}" if self._messages.count else ""
            raise NoTableError(f"the table has no rows of data{hint}")
        self._notes += [*self._damaged.notes(), *self._cut.notes(), *self._messages.notes()]

    def _set_aside(self, line: FileLine, cells: list[str], is_last: bool) -> bool:
        """Deals with a line that is no row of data, and says whether it was one such."""
        text = plain(line.text)
        header = header_in(text, self._layout.separator)
        has_number = len(cells) == self._header.width and _is_value(cells[self._header.number_position])
        may_be_date = self._is_log and line.end == "\n" and (self._layout.separator == " " or not has_number)
        if header and header.kind == self._header.kind and line.number >= self._layout.header_line:
            self._begins_round = True
            if not self._named and line.end == "\n":
                self._change_header(header, line.number)
        elif may_be_date and is_date_line(text):
            self._begins_round = True
            self._date_lines.append(text)
        elif (self._is_above_table(line) and not has_number) or _is_remark(cells, self._header):
            pass
        elif is_last and self._rows and self._is_total(cells):
            self._notes.append(f"line {line.number} is a total and was left out")
        elif self._is_cut(line, cells, is_last):
            self._cut.add(f"line {line.number} is cut off")
        elif self._is_log and not any(map(_is_value, cells)):
            self._messages.add(f"line {line.number}: {text.strip()[:50]!r} is no reading")
        else:
            return False
        return True

    def _is_above_table(self, line: FileLine) -> bool:
        header_line = self._layout.header_line
        return line.number < header_line if header_line else not self._rows

    def _change_header(self, new: Header, line_number: int) -> None:
        for role, column in self._layout.header.columns.items():
            if role not in new.columns or new.columns[role].unit.strip("%") != column.unit.strip("%"):
                why = f"this header has no {column.title} column, unlike the other"
                raise ValueError(f"line {line_number}: {why}; split the file")
        if new != self._header:
            self._header = new
            self._row_above = []

    def _is_total(self, cells: list[str]) -> bool:
        first = next(cell for cell in cells if cell)
        is_a_name = any(first in column for column in self._sheet.cells.values())
        return first.lower().rstrip(":") in _TOTALS and not is_a_name

    def _is_cut(self, line: FileLine, cells: list[str], is_last: bool) -> bool:
        """Whether the line lost its beginning or its end."""
        if len(cells) < self._header.width:
            ends_a_log = is_last and self._is_log and any(map(_is_value, cells))
            return line.end != "\n" or line.after_gap or ends_a_log
        if len(cells) > self._header.width or not self._row_above:
            return False
        if line.after_gap and len(cells[0]) < len(self._row_above[0]):
            is_stump = self._is_log and not _is_value(cells[0])
            return is_stump or self._header.role_at(0) in ("time", "date", "id")
        if line.after_gap and not cells[0]:
            return True
        return line.end != "\n" and self._lost_its_end(line, cells[-1])

    def _lost_its_end(self, line: FileLine, cell: str) -> bool:
        """For the last cell of a line with no line end, judging by the cell above it."""
        role = self._header.role_at(self._header.width - 1)
        above = self._row_above[-1]
        if not role:
            return False
        if line.end == "\0" and cell[-1:].isdigit():  # a crash came before the line's end, and so maybe before a digit
            return True
        if not self._is_log:
            return False
        if role in ("time", "id"):
            return len(cell) < len(above)
        if role == "util" and cell.isdecimal() and above.isdecimal() and len(cell) < len(above):
            doubt = f"its reading of {cell} may be cut short"
            self._notes.append(f"line {line.number} has no line end, so {doubt}; it was kept")
        lost_unit = above.endswith("%") and cell.isdecimal()
        lost_bracket = cell.startswith("[") and not cell.endswith("]")
        return lost_unit or lost_bracket or cell in ("", "N", "N/")


def _joined_at_quotes(lines: Iterator[FileLine], separator: str, width: int) -> Iterator[FileLine]:
    """The lines, joined where a quoted cell holds line breaks. Unlike in `csv`, a stray quote swallows nothing."""
    ahead: deque[FileLine] = deque()
    while line := (ahead.popleft() if ahead else next(lines, None)):
        if _has_odd_quotes(line):
            ahead.extend(islice(lines, _LINES_IN_A_CELL - len(ahead)))
            count = next((count for count, other in enumerate(ahead, 1) if _has_odd_quotes(other)), 0)
            joined = " ".join(part.text for part in (line, *islice(ahead, count)))
            if count and len(split(joined, separator)) == width:
                parts = [ahead.popleft() for _ in range(count)]
                line = line._replace(text=joined, end=parts[-1].end)
        yield line


def _has_odd_quotes(line: FileLine) -> bool:
    return line.text.count('"') % 2 == 1


def _is_value(cell: str) -> bool:
    return bool(NUMBER.fullmatch(cell) or _NO_VALUE.fullmatch(cell))


def _is_remark(cells: list[str], header: Header) -> bool:
    """Whether this is a comment or a row of units."""
    begins_with_name = len(cells) == header.width and header.role_at(0) in ("phase", "wrapper")
    if cells[0].startswith("#") and not begins_with_name:
        return not _SPREADSHEET_ERROR.fullmatch(cells[0])
    return all(cell.strip("[]()").lower() in _UNITS for cell in cells)

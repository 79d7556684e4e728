"""Tells from a file's content what it is, and reads it in one pass."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

from rlprof_tracking.records.user_files import read_chunks, whole_text
from rlprof_tracking.saved_logs.columns import Sheet
from rlprof_tracking.saved_logs.dates import RECENT_LINES
from rlprof_tracking.saved_logs.formats.dcgmi import Dcgmi
from rlprof_tracking.saved_logs.formats.gpustat import Gpustat, GpustatJson, is_gpustat_json
from rlprof_tracking.saved_logs.formats.query_table import read_query_table
from rlprof_tracking.saved_logs.formats.smi_screen import SmiScreen
from rlprof_tracking.saved_logs.formats.wandb_export import find_export, read_export
from rlprof_tracking.saved_logs.layout import (
    HEAD_LINES,
    NoTableError,
    TableLayout,
    data_rows,
    find_layout,
    given_layout,
    guess_layout,
)
from rlprof_tracking.saved_logs.lines import FileLine, plain, read_lines
from rlprof_tracking.saved_logs.log_rows import LogRows
from rlprof_tracking.saved_logs.table import TableReader

#: JSON text; a table of intervals or wrapper times; or a log's readings, for each format in it.
Content = str | Sheet | list[LogRows]

# A log can begin with "[N/A]", and a title with any bracket.
_JSON = re.compile(r'\s*(?:\{\s*(?:["\'}]|$)|\[\s*[\[{\]])')
# Every screen begins with a line that has one of these, and the millions of rows of a CSV seldom do.
_SCREEN_SIGNS = re.compile(r'[|#]|GPU[ -]|":')
_NAMES_UNUSED = "--columns was not used, since the file says what its columns are"


def read_content(path: Path, names: Sequence[str] | None, has_period: bool, notes: list[str]) -> Content:
    """`names` stands in for a table's header."""
    chunks = read_chunks(path, notes)
    start = ""
    for chunk in chunks:
        start += chunk
        if start.strip():
            break
    chunks = chain([start], chunks)
    is_json = _JSON.match(start) or (path.suffix.lower() == ".json" and start.rstrip().endswith("}"))
    if is_json and not is_gpustat_json(start):
        return whole_text(chunks)

    screens = _Screens(names)
    lines = screens.sift(read_lines(chunks))
    head = list(islice(lines, HEAD_LINES))
    if export := find_export(head, of_any_chart=names is None):
        if names is not None:
            notes.append(_NAMES_UNUSED)
        return [read_export(export, chain(head, lines), notes)]
    try:
        layout = _layout(head, names, screens.have_readings, notes)
        sheets = TableReader(layout, names is not None, notes).sheets(chain(head, lines))
        if layout.header.kind != "readings":
            (sheet,) = sheets
            return sheet
        return [read_query_table(sheets, has_period, notes), *screens.finish(notes)]
    except NoTableError:
        # This reads to the end, since the first screen may come after any amount of other text.
        late_header = min((line.number for line in lines if "utilization.gpu" in line.text), default=None)
        if not screens.met_one:
            raise
    if not screens.have_readings:
        raise ValueError("the log ends before its first whole reading")
    if late_header:
        notes.append(f"line {late_header}: the table that begins here was left out; split the file to read it")
    separator, rows = data_rows(head)
    if names is not None and not screens.used_names:
        notes.append(_NAMES_UNUSED)
    elif separator == "," and len(rows) > 1:
        first_line, _ = rows[0]
        notes.append(f"line {first_line}: rows with no header were left out; --columns names their columns")
    return screens.finish(notes)


def _layout(head: list[FileLine], names: Sequence[str] | None, among_screens: bool, notes: list[str]) -> TableLayout:
    layout = find_layout(head) if names is None else given_layout(head, names)
    if among_screens and not (layout and _is_nvidia_smis(layout)):
        raise NoTableError  # the text between screens is mostly a job's own output
    layout = layout or guess_layout(head, notes)
    if layout.header.doubled:
        raise ValueError(
            f"line {layout.header_line or head[0].number}: column {layout.header.doubled[0]!r} means the same as an "
            "earlier one; remove one, or name the columns with --columns"
        )
    return layout


def _is_nvidia_smis(layout: TableLayout) -> bool:
    util = layout.header.columns.get("util")
    return util is not None and (layout.separator == "," or util.title.startswith(("utilization.gpu", "sm")))


class _Screens:
    """The readers that pick their tool's lines out of any text."""

    def __init__(self, names: Sequence[str] | None) -> None:
        self._recent: deque[str] = deque(maxlen=RECENT_LINES)
        self.met_one = False  #: whether any of them has taken a line
        self._dcgmi = Dcgmi(self._recent, names)
        self._all = (Gpustat(self._recent), SmiScreen(self._recent), GpustatJson(self._recent), self._dcgmi)

    @property
    def have_readings(self) -> bool:
        return any(screen.rows for screen in self._all)

    @property
    def used_names(self) -> bool:
        return self._dcgmi.used_names

    def sift(self, lines: Iterator[FileLine]) -> Iterator[FileLine]:
        """Gives the lines that none of them takes."""
        for line in lines:
            text = plain(line.text)
            is_worth_asking = self.met_one or _SCREEN_SIGNS.search(text)
            if is_worth_asking and any(screen.take(line, text) for screen in self._all):
                self.met_one = True
            else:
                self._recent.append(text)
                yield line

    def finish(self, notes: list[str]) -> list[LogRows]:
        notes += [note for screen in self._all for note in screen.notes()]
        return [screen.rows for screen in self._all if screen.rows]

"""Tables with a row for each reading: `nvidia-smi --query-gpu`, `nvidia-smi dmon`, and people's own."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain

import numpy as np

from rlprof_tracking.saved_logs.columns import Sheet
from rlprof_tracking.saved_logs.gpu_rows import GpuColumn
from rlprof_tracking.saved_logs.log_rows import LogRows
from rlprof_tracking.saved_logs.numbers import utilization_pct
from rlprof_tracking.saved_logs.timestamps import TimeColumn


def read_query_table(sheets: Iterator[Sheet], has_period: bool, notes: list[str]) -> LogRows:
    """With a period to go by, a time column that cannot be read does no harm."""
    first = next(sheets)
    if "pid" in first.cells:
        raise ValueError("this log has a row for each process, as pmon writes; log whole GPUs with dmon or --query-gpu")
    if "phase" in first.cells:
        notes.append(
            "the phase column was not used, since a reading can span many phases; give intervals with --phases"
        )
    rows = LogRows("the table's rows")
    gpus = GpuColumn(first)
    times = TimeColumn(first)
    rows.models = first.cells.get("name", [])
    for sheet in chain([first], sheets):
        for row, date in sheet.rounds.items():
            rows.begin_round(date, row)
        rows.extend(sheet.lines, gpus.indices(sheet), utilization_pct(sheet))
        times.add(sheet)
    _refuse_ratios(first, rows)
    notes += gpus.notes()
    try:
        rows.stamps = times.timestamps()
    except ValueError:
        if not has_period:
            raise
    return rows


def _refuse_ratios(first: Sheet, rows: LogRows) -> None:
    """nvidia-smi writes whole percents, so fractions that never pass 1 may as well be ratios."""
    column = first.columns["util"]
    utils = np.asarray(rows.util_pct)
    if column.unit or any("%" in cell for cell in first.cells["util"]) or (utils > 1).any():
        return
    fractions = (utils > 0) & (utils < 1)
    if fractions.any():
        at = int(fractions.argmax())
        raise ValueError(
            f"line {rows.lines[at]}: {column.title} = {utils[at]:g} may be a ratio or a percentage, as none is over 1; "
            "call the column util_ratio or util_pct, here or with --columns"
        )

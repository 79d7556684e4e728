"""A column's cells as numbers, in the ways that tools and spreadsheets write them."""

from __future__ import annotations

import math
import re
import unicodedata

import numpy as np

from rlprof_tracking.analysis.arrays import Floats
from rlprof_tracking.saved_logs.columns import MS_PER_UNIT, Sheet

_LARGEST = 1e19
# nvidia-smi puts each of its excuses in brackets: [N/A], [Not Supported], [GPU is lost], ...
_MISSING = re.compile(r"|-+|#?n/?a|nan|null|none|err!|not supported|unknown error|\[[^\d\]]*\]", re.IGNORECASE)
_SPACED = re.compile(r"(?<=\d)[ '\u2019](?=\d{3}(?!\d))")
_EITHER_WAY = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}([.,])\d{3}(?:\1\d{3})*(?:(?!\1)[.,]\d*)?")
_NUMBER_ROLES = ("start", "end", "cumulative", "util", "time")


def numbers(table: Sheet, role: str, unit: str) -> Floats:
    """The column's values, NaN where one is missing. A cell may end with `unit`."""
    cells = table.cells[role]
    try:
        values = np.array(cells, np.float64)
        is_plain = table.separator != ";" and not any("_" in cell for cell in cells)
    except ValueError:
        is_plain = False
    if not is_plain:
        values = _parse_each(table, role, unit)
    table.refuse(role, np.abs(values) > _LARGEST, "is too large")
    return values


def times_ms(table: Sheet, role: str, may_be_missing: bool = False) -> Floats:
    """A column of times or durations."""
    column = table.columns[role]
    if not column.unit:
        raise ValueError(f"column {column.title!r} has no unit; call it {role}_ms or {role}_s, here or with --columns")
    values = numbers(table, role, column.unit)
    if not may_be_missing:
        table.refuse(role, np.isnan(values), "is not a number")
    return values * MS_PER_UNIT[column.unit]


def utilization_pct(table: Sheet) -> Floats:
    values = numbers(table, "util", "%")
    full = 1 if table.columns["util"].unit == "ratio" else 100
    table.refuse("util", (values < 0) | (values > full), f"is outside 0-{full}")
    return values * (100 / full)


def _parse_each(table: Sheet, role: str, unit: str) -> Floats:
    cells = table.cells[role]
    texts = {cell: _bare(cell, unit) for cell in dict.fromkeys(cells)}
    mark = "."
    if any(map(_EITHER_WAY.fullmatch, texts.values())):
        mark = _decimal_mark(table, list(texts.values()))
    values = {}
    for cell, text in texts.items():
        if not mark and _EITHER_WAY.fullmatch(text):
            why = "may have a decimal mark or a thousands mark; save the numbers without thousands marks"
            raise table.error(role, cells.index(cell), why)
        try:
            values[cell] = _value(text, mark)
        except ValueError:
            raise table.error(role, cells.index(cell), "is not a number") from None
    return np.array([values[cell] for cell in cells])


def _bare(cell: str, unit: str) -> str:
    text = unicodedata.normalize("NFKC", cell).replace("−", "-").removesuffix(unit).strip()
    return _SPACED.sub("", text)


def _value(text: str, mark: str) -> float:
    if _MISSING.fullmatch(text):
        return math.nan
    if "_" in text:  # Python reads 1_0 as 10
        raise ValueError(text)
    grouped = _GROUPED.fullmatch(text)
    if grouped:
        has_three_decimals = grouped[1] == mark and _EITHER_WAY.fullmatch(text)
        if not has_three_decimals:
            text = text.replace(grouped[1], "")
    return float(text.replace(",", "."))


def _decimal_mark(table: Sheet, texts: list[str]) -> str:
    """Which mark is the decimal one in a number such as 1,234; "" if the table does not show it."""
    shown = set()
    for role in _NUMBER_ROLES:
        for cell in set(table.cells.get(role, ())):
            unit = "%" if role == "util" else table.columns[role].unit
            shown |= _decimal_marks_in(_bare(cell, unit))
    if shown:
        return shown.pop() if len(shown) == 1 else ""
    usual = "," if table.separator == ";" else "."
    other = "." if usual == "," else ","
    if not any(other in text for text in texts):
        return usual
    # A mark that every value has, the small ones too, is a fixed number of decimals.
    is_in_all = all(other in text for text in texts if text)
    return other if is_in_all and other != table.separator else ""


def _decimal_marks_in(text: str) -> set[str]:
    """The marks that this number proves to be decimal ones."""
    if _EITHER_WAY.fullmatch(text) or ":" in text:
        return set()
    grouped = _GROUPED.fullmatch(text)
    return {".", ","} - {grouped[1]} if grouped else {".", ","} & set(text)

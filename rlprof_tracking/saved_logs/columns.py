"""A table's columns: what their names mean, and their cells.

A column's *role* is what it holds, such as "util" or "time". The roles that a table has decide its kind.
"""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

#: Milliseconds in each unit that the name of a time column may end with.
MS_PER_UNIT = {"ms": 1.0, "us": 1e-3, "μs": 1e-3, "ns": 1e-6, "s": 1e3, "sec": 1e3, "seconds": 1e3}

#: The roles that make a table of each kind. The last one always holds numbers.
KINDS = {"intervals": ("start", "end"), "wrappers": ("wrapper", "cumulative"), "readings": ("util",)}

# Names are compared in lower case, without spaces and punctuation.
_PATTERNS = {
    "util": r"(gpu)?util(i[sz]ation)?(gpu)?(pct|percent|ratio)?|sm|gputl|gract|dcgmfi(devgpuutil|profgrengineactive)",
    "time": r"(timestamps?|time|datetime|epoch|unix|elapsed)",
    "date": r"date",
    "index": r"index|gpu(index|idx|id)?",
    "id": r"(gpu)?(uuid|serial|(pci)?busid)",
    "name": r"(gpu)?name",
    "pid": r"pid",
    "start": r"start(time)?",
    "end": r"end(time)?",
    "phase": r"phase(name|labels?)?",
    "wrapper": r"wrapper(names?)?|layer",
    "cumulative": r"cumulative(step)?(times?)?",
}
_TIMED = ("time", "start", "end", "cumulative")
_UNIQUE = ("util", "start", "end", "phase", "wrapper", "cumulative")
_ANY_ROLE = "|".join(f"(?P<{role}>{pattern})" for role, pattern in _PATTERNS.items())
_ROLE_AND_UNIT = re.compile(f"(?:{_ANY_ROLE})(?P<unit>{'|'.join(MS_PER_UNIT)})?")
_LONGEST_NAME = 60


@dataclass(frozen=True)
class SheetColumn:
    position: int
    title: str  #: as the file spells it
    unit: str  #: a key of `MS_PER_UNIT`; for a utilisation "%" or "ratio"; or "" if the name gives none


@dataclass(frozen=True)
class Header:
    kind: str  #: a key of `KINDS`
    width: int
    columns: dict[str, SheetColumn]  #: by role
    doubled: tuple[str, ...]  #: titles of columns whose role an earlier column has

    @property
    def number_position(self) -> int:
        """Of a column that holds a number in every row."""
        return self.columns[KINDS[self.kind][-1]].position

    def role_at(self, position: int) -> str | None:
        return next((role for role, column in self.columns.items() if column.position == position), None)


@dataclass
class Sheet:
    """Some rows of a table: the columns that have a role, as text."""

    kind: str
    separator: str
    columns: dict[str, SheetColumn]  #: by role
    cells: dict[str, list[str]] = field(init=False)  #: by role
    lines: list[int] = field(default_factory=list)  #: each row's line number
    rounds: dict[int, str] = field(default_factory=dict)  #: the rows after a header or a date line, with that date

    def __post_init__(self) -> None:
        self.cells = {role: [] for role in self.columns}

    def place(self, role: str, row: int) -> str:
        return f"line {self.lines[row]}: {self.columns[role].title} = {self.cells[role][row]!r:.50}"

    def error(self, role: str, row: int, why: str) -> ValueError:
        return ValueError(f"{self.place(role, row)} {why}")

    def refuse(self, role: str, wrong: NDArray[np.bool_], why: str) -> None:
        """Raises for the first row that is `wrong`."""
        if wrong.any():
            raise self.error(role, int(wrong.argmax()), why)


def parse_header(titles: Sequence[str]) -> Header | None:
    """What these column names describe, or None if they are not the header of a table that can be read."""
    columns: dict[str, SheetColumn] = {}
    doubled = []
    for position, title in enumerate(titles):
        role, unit = _role_and_unit(title)
        if not role:
            continue
        # Boards with two GPUs share a serial number, and many have none, so any other identifier is better.
        if role not in columns or (role == "id" and "serial" in columns[role].title.lower()):
            columns[role] = SheetColumn(position, title, unit)
        elif role in _UNIQUE:
            doubled.append(title)
    kind = next((kind for kind, roles in KINDS.items() if all(role in columns for role in roles)), None)
    return Header(kind, len(titles), columns, tuple(doubled)) if kind else None


def roles_of(titles: Sequence[str]) -> set[str]:
    return {role for role, _ in map(_role_and_unit, titles) if role}


@lru_cache(maxsize=256)
def _role_and_unit(title: str) -> tuple[str, str]:
    """Both are empty for a title that means nothing to us."""
    if len(title) > _LONGEST_NAME:
        return "", ""
    name = re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", title).lower())
    match = _ROLE_AND_UNIT.fullmatch(name)
    if not match:
        return "", ""
    role = next(role for role in _PATTERNS if match[role])
    if match["unit"] and role not in _TIMED:
        return "", ""
    if role == "util" and match[role].endswith(("ratio", "gract", "active")):
        return role, "ratio"
    if role == "util" and ("%" in title or match[role].endswith(("pct", "percent"))):
        return role, "%"
    return role, match["unit"] or ""

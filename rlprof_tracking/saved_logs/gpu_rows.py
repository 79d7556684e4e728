"""Which GPU each row of a table is about, by its index or by an identifier such as a UUID."""

from __future__ import annotations

import re

from rlprof_tracking.saved_logs.columns import Sheet

MAX_GPUS = 256

_INDEX = re.compile(r"(?:gpu|cuda)?[ :]?(\d{1,4})(?:[.,]0+)?", re.IGNORECASE)


class GpuColumn:
    """The column that tells GPUs apart, if the table's first rows show one."""

    def __init__(self, first: Sheet) -> None:
        self._role = next((role for role in ("index", "id") if _names_gpus(first, role)), "")
        self._has_indices = self._role == "index" and any(map(_INDEX.fullmatch, set(first.cells["index"])))
        self._indices: dict[str, str] = {}

    def indices(self, sheet: Sheet) -> list[str]:
        """Of each row's GPU; "" if there is no such column."""
        if not self._role:
            return [""] * len(sheet.lines)
        cells = sheet.cells[self._role]
        for label in dict.fromkeys(cells):
            if label not in self._indices:
                self._indices[label] = self._new_index(sheet, cells.index(label))
        return [self._indices[cell] for cell in cells]

    def notes(self) -> list[str]:
        if self._has_indices or len(self._indices) < 2:
            return []
        order = ", ".join(f"{index} is {label:.40}" for label, index in self._indices.items())
        return [f"GPUs are numbered as they first appear: {order}"]

    def _new_index(self, sheet: Sheet, row: int) -> str:
        label = sheet.cells[self._role][row]
        if len(self._indices) == MAX_GPUS:
            raise sheet.error(self._role, row, f"is over the limit of {MAX_GPUS} GPUs")
        if not label:
            raise sheet.error(self._role, row, "does not name a GPU")
        if not self._has_indices:
            return str(len(self._indices))
        if match := _INDEX.fullmatch(label):
            return str(int(match[1]))
        raise sheet.error(self._role, row, "is not a GPU's index")


def _names_gpus(table: Sheet, role: str) -> bool:
    cells = table.cells.get(role, [])
    if not any(cell.strip("[]") not in ("", "N/A") for cell in cells):
        return False
    # pandas calls its row numbers "index". One round over a few GPUs looks the same.
    counts_rows = len(cells) > 1 and all(cell == str(row) for row, cell in enumerate(cells))
    if counts_rows and table.columns[role].title.lower() == "index":
        return table.kind == "readings" and len(cells) <= 16
    return True

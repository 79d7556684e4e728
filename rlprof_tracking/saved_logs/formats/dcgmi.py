"""The output of `dcgmi dmon`, with any set of fields:

#Entity   GRACT        DRAMA
ID
GPU 0     0.742        0.223
"""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Sequence

from rlprof_tracking.saved_logs.columns import roles_of
from rlprof_tracking.saved_logs.formats.screen import Screen
from rlprof_tracking.saved_logs.layout import HEAD_LINES
from rlprof_tracking.saved_logs.lines import FileLine

#: The fields that tell how busy a GPU is, the closest to nvidia-smi's figure first, and the factor to percent.
_FIELDS = {"GPUTL": 1, "GRACT": 100, "SMACT": 100}
_HEADER = re.compile(
    r"#\s*(?:(?P<entity>Entity)(?: ?Id)?|GPU(?=.*(?:GPUTL|GRACT|SMACT)))(?:\s+ID)?(?P<fields>(?:\s+[A-Z]\w+)+)\s*$",
    re.I,
)
# Early versions name no entity.
_ROW = re.compile(r"(?:(?P<before>.*?)\b(?P<entity>GPU(?:-C?I)?)\s*|\s*)(?P<id>\d{1,4})(?P<values>\s.*|)")
_VALUE = re.compile(r"\d+(?:\.\d+)?|N/A")
_RATIO = re.compile(r"[01]\.\d{3}")


class Dcgmi(Screen):
    what = "dcgmi dmon's rows"

    def __init__(self, recent: deque[str], names: Sequence[str] | None) -> None:
        """`names` are those of `--columns`, for a log that lost its header."""
        super().__init__(recent)
        self._names = names
        self.used_names = False
        self._fields: list[str] = []
        self._names_entities = True
        # In an excerpt the header can come late.
        self._before_header: deque[tuple[FileLine, str]] = deque(maxlen=HEAD_LINES)
        self._notes: dict[str, None] = {}

    def notes(self) -> list[str]:
        return [*self._notes, *super().notes()]

    def take(self, line: FileLine, text: str) -> bool:
        if "#" in text and line.end == "\n" and (header := _HEADER.search(text)):
            self._names_entities = bool(header["entity"])
            self._set_fields(line, header["fields"].upper().split())
            return True
        row = _ROW.fullmatch(text) if self._fields or "GPU" in text else None
        if not row:
            return False
        is_bare_row = not self._names_entities and _VALUE.match(row["values"].lstrip())
        if not row["entity"] and not is_bare_row:
            return False
        values = row["values"].split()
        fields = self._fields or self._given_fields(values)
        if not fields:
            self._before_header.append((line, text))
            return False
        self.used_names |= not self._fields
        if len(values) > len(fields):  # a device's name has spaces
            values = re.split(r"\s{2,}", row["values"].strip())
        cells = dict(zip(fields, values, strict=False))
        # SMACT measures something else, so it does not stand in for a missing reading.
        used = [name for name in _FIELDS if name in fields and name != "SMACT"] or ["SMACT"]
        name = next((name for name in used if cells.get(name) != "N/A"), used[0])
        ends_whole = line.end == "\n" or text[-1] == " " or _RATIO.match(text[-5:])
        may_be_short = name == fields[-1] and not ends_whole
        if len(values) != len(fields) or may_be_short or not _VALUE.fullmatch(cells[name]):
            self.cut_off(line)
            return True
        entity = row["entity"] or "GPU"
        if entity != "GPU":
            self._notes[f"the {entity} rows are MIG instances, each numbered as dcgmi does"] = None
        self.add(line, f"{entity}/{row['id']}", cells[name], row["before"] or "", _FIELDS[name])
        return True

    def _set_fields(self, line: FileLine, fields: list[str]) -> None:
        known = _FIELDS.keys() & fields
        if not known:
            raise ValueError(
                f"line {line.number}: this dcgmi log has {', '.join(fields):.100} and no utilisation; "
                "record GPUTL or GRACT, with dcgmi dmon -e 203,1001"
            )
        if known == {"SMACT"}:
            self._notes["the log has no GPUTL or GRACT, so SMACT was used, which is lower where SMs stand idle"] = None
        self._fields = fields
        while self._before_header:
            self.take(*self._before_header.popleft())

    def _given_fields(self, values: list[str]) -> list[str]:
        """Users give "GPU 0" one name or two. dcgmi writes a ratio with three decimals, and a percentage with none."""
        if not self._names or not any(map(_RATIO.fullmatch, values)):
            return []
        if len(self._names) - len(values) not in (0, 1, 2):
            return []
        fields = []
        for name, value in zip(self._names[-len(values) :], values, strict=True):
            if roles_of([name]) == {"util"}:
                fields.append("GRACT" if _RATIO.fullmatch(value) else "GPUTL")
            else:
                fields.append(name.upper())
        return fields if _FIELDS.keys() & fields else []

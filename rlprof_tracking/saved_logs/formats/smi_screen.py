"""The boxed tables of plain `nvidia-smi`. In every driver's layout a GPU has two lines of three cells:

|   0  Tesla T4            On   | 00000000:3B:00.0 Off |                    0 |
| 30%   48C    P0    41W /  70W |   2210MiB / 15109MiB |     55%      Default |
"""

from __future__ import annotations

import re

from rlprof_tracking.saved_logs.formats.screen import Screen
from rlprof_tracking.saved_logs.lines import FileLine

_TITLE = re.compile(r"\|\s*NVIDIA-SMI\s")
# A MIG device's line has four cells, and a process's has one.
_FIRST = re.compile(r"\|\s*(\d{1,4})\.?\s+[^\d\s|][^|]*\|[^|]*\|[^|]*\|?\s*$")
_FAN_AND_TEMPERATURE = r"\|\s*(?:\d+%|N/A|ERR!)\s*(?:-?\d+\s?C|N/A|ERR!)\s"
_SECOND = re.compile(rf"{_FAN_AND_TEMPERATURE}[^|]*/[^|]*\|[^|]*\|\s*(\d+(?=\s?%)|N/A|ERR!|\[[^\d\]]*\])")
_CUT_SECOND = re.compile(_FAN_AND_TEMPERATURE)
_BOX = re.compile(r"\+[-=+]{20}|\|[-=\s]|\|$")


class SmiScreen(Screen):
    what = "nvidia-smi's boxed tables"
    _gpu = ""  # of the line before; unknown in a log that went through grep
    _in_box = False

    def take(self, line: FileLine, text: str) -> bool:
        if "|" not in text and "+--" not in text:
            self._in_box = False
            return False
        if second := _SECOND.search(text):
            self.add(line, self._gpu, second[1], text[: second.start()])
        elif first := _FIRST.search(text):
            self._gpu = first[1]
            return self._is_box(text)
        elif (self._gpu and line.end != "\n") or (self._in_box and _CUT_SECOND.search(text)):
            self.cut_off(line)
        elif not _TITLE.search(text):
            return self._is_box(text)
        self._gpu = ""
        self._in_box = True
        return True

    def _is_box(self, text: str) -> bool:
        return self._in_box and bool(_BOX.search(text))

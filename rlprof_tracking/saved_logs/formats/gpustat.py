"""The output of `gpustat`, with any of its options:

node01             Tue Mar  4 09:15:00 2025  535.104.05
[0] Tesla T4 | 60°C,  78 %,  44 % (E:   0 %  D:   0 %),  54 /  70 W |  3312 / 15360 MB | ann(3309M)
"""

from __future__ import annotations

import re

from rlprof_tracking.saved_logs.dates import date_among
from rlprof_tracking.saved_logs.formats.screen import Screen
from rlprof_tracking.saved_logs.lines import FileLine

# The degree sign is ' in old versions, and comes in many manglings.
_GPU = re.compile(r"\[(\d{1,4})\][^|]*\|\s*(?:\d+|\?\?)[^|,%]{0,8}C,")
# The fan's percentage, if shown, comes first. What follows proves that the last one is there.
_UTIL = re.compile(r"(?:\s*(?:\d+|\?\?)\s?%,)?\s*(\d+|\?\?)\s?%(?=\s*[(|]|,\s*(?:\d+|\?\?)\s?[/W])")
# The host is padded to the width of a GPU's name, unlike the first word of a date.
_HEADER = re.compile(r"(?![\d/-]+\s)(?P<host>\S+)\s{2,}(?<=.{6})(?P<date>\S.*?)(?:\s+(?:\d+(?:\.\d+){1,2}|None))?\s*")
_JSON_FIELD = re.compile(r'"(hostname|query_time|index|utilization\.gpu)": ?("[^"]*"|[\d.]+(?=\s*[,}])|null)')


class Gpustat(Screen):
    what = "gpustat's lines"
    _host = ""

    def take(self, line: FileLine, text: str) -> bool:
        gpu = _GPU.search(text) if "|" in text else None
        if not gpu:
            return False
        header = _HEADER.fullmatch(self.recent[-1]) if self.recent else None
        if header and date_among([header["date"]]):
            self._host = header["host"]
            self.recent[-1] = header["date"]
        if util := _UTIL.match(text, gpu.end()):
            self.add(line, f"{self._host}/{gpu[1]}", util[1], text[: gpu.start()])
        else:
            self.cut_off(line)
        return True


class GpustatJson(Screen):
    """`--json` in a loop gives one document after another, the last of them often cut off. No parser takes that."""

    what = "gpustat's JSON"
    _host = ""
    _index = ""
    _began = False

    def take(self, line: FileLine, text: str) -> bool:
        fields = _JSON_FIELD.findall(text) if '":' in text else []
        for key, value in fields:
            if key == "hostname":
                self._host = value.strip('"')
            elif key == "query_time":
                self._began = True
                self.recent.append(value)
            elif key == "index" and value.isdecimal():
                self._index = value
            elif key == "utilization.gpu" and self._began and self._index:
                self.add(line, f"{self._host}/{self._index}", value, "")
        return self._began and text.lstrip()[0] in '{}[]"'


def is_gpustat_json(start: str) -> bool:
    return '"query_time"' in start and '"utilization.gpu"' in start

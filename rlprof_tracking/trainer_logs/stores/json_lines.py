"""JSON lines: an object for each call of the logger, with the metrics in it or under `data` or `metrics`."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator

from rlprof_tracking.trainer_logs.log import LogRow, flattened
from rlprof_tracking.trainer_logs.stores.console import EntryForm
from rlprof_tracking.trainer_logs.table import as_number

_STEP_KEYS = ("step", "global_step", "_step", "iteration")
_DAMAGED = "a line that is cut off or is no valid JSON is left out"


class JsonLine(EntryForm):
    sign = "{"
    start = re.compile(r'\{(?<![^\n]\{)(?= *")')

    def rows(self, start: re.Match[str], body: str) -> Iterator[LogRow]:
        try:
            entry = json.loads(start[0] + body)  # which takes the NaN that trainers write
        except (ValueError, RecursionError):
            is_row = any(f'"{key}"' in body for key in _STEP_KEYS)  # and not just something that the job printed
            if is_row and _DAMAGED not in self.log.notes:
                self.log.notes.append(_DAMAGED)
            return
        for wrapper in ("data", "metrics"):
            if isinstance(entry.get(wrapper), dict):
                entry.update(entry.pop(wrapper))
        numbers = (as_number(entry[key]) for key in _STEP_KEYS if key in entry)
        step = next(numbers, None)
        yield LogRow(None if step is None else int(step), flattened(entry, "/"))

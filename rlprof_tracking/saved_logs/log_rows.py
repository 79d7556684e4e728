"""A log's readings as compact columns. The reader of every format fills these, and keeps no text."""

from __future__ import annotations

from array import array
from collections.abc import Sequence

from rlprof_tracking.analysis.arrays import Floats
from rlprof_tracking.saved_logs.dates import DateColumn, Timestamps
from rlprof_tracking.saved_logs.gpu_rows import MAX_GPUS


class LogRows:
    """A GPU is named by its index, by "source/index" where a log can hold several runs or hosts, or else by ""."""

    def __init__(self, what: str) -> None:
        self.what = what  #: the format, for messages
        self.lines = array("I")
        self.util_pct = array("d")  #: NaN where the tool gave none
        self.gpus: dict[str, int] = {}
        self.gpu_codes = array("B")  #: values of `gpus`
        self.stamps: Timestamps | None = None  #: of each row, if the format has them
        self.models: Sequence[str] = ()  #: of the first rows
        self.round_starts = array("I")  #: the rows that follow a header or a date line
        self.dated_rows = array("I")  #: those that follow a date line
        self.dates = DateColumn()  #: of those lines

    def __len__(self) -> int:
        return len(self.lines)

    def begin_round(self, date: str = "", rows_ahead: int = 0) -> None:
        """A round is one reading of each GPU. It begins with the next row, or with so many rows after that."""
        row = len(self) + rows_ahead
        self.round_starts.append(row)
        if date:
            self.dated_rows.append(row)
            self.dates.add(date)

    def add(self, line: int, gpu: str, util_pct: float) -> None:
        if util_pct < 0 or util_pct > 100:
            raise ValueError(f"line {line}: a utilisation of {util_pct:g} % is outside 0-100")
        self.gpu_codes.append(self._code(gpu))
        self.lines.append(line)
        self.util_pct.append(util_pct)

    def extend(self, lines: Sequence[int], gpus: Sequence[str], util_pct: Floats) -> None:
        """With readings that have been checked."""
        codes = {gpu: self._code(gpu) for gpu in dict.fromkeys(gpus)}
        self.gpu_codes.extend(codes[gpu] for gpu in gpus)
        self.lines.extend(lines)
        self.util_pct.frombytes(util_pct.tobytes())

    def _code(self, gpu: str) -> int:
        code = self.gpus.setdefault(gpu, len(self.gpus))
        if code == MAX_GPUS:
            raise ValueError(f"the log is over the limit of {MAX_GPUS} GPUs")
        return code

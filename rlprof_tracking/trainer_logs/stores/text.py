"""A console log or JSON lines, read as a stream. The entries of every known form are sought among all else."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path

from rlprof_tracking.records.user_files import read_chunks
from rlprof_tracking.trainer_logs.log import LogRow, TrainerLog
from rlprof_tracking.trainer_logs.stores.console import EntryForm, console_forms
from rlprof_tracking.trainer_logs.stores.json_lines import JsonLine

_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
#: An entry that has not ended after so many characters never will.
_MAX_ENTRY = 2**19
#: Names that say nothing of the run, so that the folder's is added.
_COMMON_NAMES = ("output", "stdout", "log", "train", "metrics")


def read_text_log(path: Path) -> TrainerLog:
    name = re.sub(r"\.(log|txt|out|jsonl?)$", "", path.name.removesuffix(".gz"))
    if name in _COMMON_NAMES:
        name = f"{path.resolve().parent.name}-{name}"
    log = TrainerLog(str(path), name)
    log.rows = _rows(path, log)
    return log


def _rows(path: Path, log: TrainerLog) -> Iterator[LogRow]:
    finders = [_EntryFinder(form) for form in (*console_forms(log), JsonLine(log))]
    for text in _whole_lines(path):
        for finder in finders:
            yield from finder.rows_in(text)


def _whole_lines(path: Path) -> Iterator[str]:
    """Many at a time, without colours. Only the file's last line may lack its end."""
    rest = ""
    try:
        for chunk in read_chunks(path, notes=[], is_bounded=False):
            lines, newline, rest = (rest[-_MAX_ENTRY:] + chunk).rpartition("\n")
            yield _COLOUR.sub("", lines + newline)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    yield _COLOUR.sub("", rest)


class _EntryFinder:
    """Finds the entries of one form, also those that begin in one piece of the text and end in a later one."""

    def __init__(self, form: EntryForm) -> None:
        self._form = form
        self._unfinished = ""

    def rows_in(self, text: str) -> Iterator[LogRow]:
        text = self._unfinished + text
        self._unfinished = ""
        if self._form.sign not in text:
            return
        starts = list(self._form.start.finditer(text))
        for start, following in zip_longest(starts, starts[1:]):
            limit = following.start() if following else len(text)
            if end := self._form.end.search(text, start.end(), limit):
                yield from self._form.rows(start, text[start.end() : end.end()])
            elif following is None and limit - start.start() < _MAX_ENTRY:
                line_start = text.rfind("\n", 0, start.start()) + 1
                self._unfinished = text[line_start:]

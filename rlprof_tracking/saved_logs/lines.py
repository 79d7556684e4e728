"""A file's text as a stream of lines, without what a crash or a shell left among them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from rlprof_tracking.records.user_files import nul_error

MAX_LINE_LENGTH = 100_000

_NULS = re.compile(r"\0{2,}")
_PADDING = re.compile(r'(?<=[^\0])\0(?=[,;\t|"]|$)')  # a C string's end, left after a cell
_WIDE_CHARACTERS = re.compile(r"\0[^\0\n]\0[^\0\n]\0")
_ESCAPES = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*\x07|[()].|[78=>])|[\x0e\x0f]")
_PROMPT = re.compile(
    r"""(?:\(\S+\)\ )?  # a virtual environment
    (?: (?:PS\ )?[A-Za-z]:\\[^>,;]*> | PS(?:\ [^>,;]*)?>
      | \[?[\w.-]+@[\w.-]+[:\ ][^$#,;]*[$#](?:\ |$) | (?:ba)?sh-[\d.]+[$#][ ]
      | (?:[$%>]|\++|>>)\ (?=nvidia-smi|gpustat|dcgmi|date\b|sleep\ |echo\ |while\ |true$) )""",
    re.VERBOSE,
)
_QUERY = re.compile(r"--query-gpu[= ]([\w.,\"']+)")


class FileLine(NamedTuple):
    number: int
    text: str
    end: str = "\n"  #: or "\0" before a crash's NULs, or "" at the end of the file; either may have cut it short
    after_gap: bool = False  #: whether it follows NULs, and so may have lost its beginning


class LeftOut:
    """Counts lines of one kind that were left out, for a single note."""

    def __init__(self) -> None:
        self.first = ""
        self.count = 0

    def add(self, what: str) -> None:
        self.first = self.first or what
        self.count += 1

    def notes(self) -> list[str]:
        if self.count > 1:
            return [f"{self.first}; lines like it were left out ({self.count:,} in all)"]
        return [f"{self.first} and was left out"] if self.count else []


def read_lines(chunks: Iterable[str]) -> Iterator[FileLine]:
    """The lines that are neither blank nor an echoed command."""
    for line in _split(chunks):
        text = plain(line.text)
        if not text or text.isspace():
            continue
        query = "--query" in text and _QUERY.search(text)
        if not (query or _PROMPT.match(text)):
            yield line
        elif query and "noheader" in text:
            yield line._replace(text=re.sub("[\"']", "", query[1]))  # the header that the command left out


def plain(text: str) -> str:
    """Without a terminal's colours and cursor moves."""
    return _ESCAPES.sub("", text) if "\x1b" in text else text


def _split(chunks: Iterable[str]) -> Iterator[FileLine]:
    number = 1
    rest = ""
    for chunk in chunks:
        joined = rest + chunk
        if "\0" in chunk:
            joined = _NULS.sub("\0\0", joined)
        *texts, rest = joined.split("\n")
        for text in texts:
            if "\0" in text or len(text) > MAX_LINE_LENGTH:
                yield from _pieces(number, text, "\n")
            else:
                yield FileLine(number, text)
            number += 1
        _check_length(number, rest)
    yield from _pieces(number, rest, "")


def _pieces(number: int, text: str, end: str) -> Iterator[FileLine]:
    """What stands between runs of NULs."""
    _check_length(number, text)
    if _WIDE_CHARACTERS.search(text):
        raise nul_error(number)
    pieces = re.split("\0+", _PADDING.sub("", text))
    for count, piece in enumerate(pieces, 1):
        is_last = count == len(pieces)
        yield FileLine(number, piece, end if is_last else "\0", after_gap=count > 1)


def _check_length(number: int, text: str) -> None:
    if len(text) > MAX_LINE_LENGTH:
        raise ValueError(f"line {number} is over the limit of {MAX_LINE_LENGTH:,} characters")

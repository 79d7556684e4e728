"""Text and JSON from a file that a user or another tool saved. A long file is read a piece at a time."""

from __future__ import annotations

import codecs
import gzip
import io
import json
import locale
import os
import re
import zlib
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

MIB = 2**20
#: The most that is read from a file, or from gzip's output.
MAX_BYTES = 512 * MIB
_BLOCK_BYTES = MIB // 4

_NOT_TEXT = (
    (b"PK\x03\x04", "a zip archive or a workbook; unpack it, or save the sheet as CSV"),
    (b"\xd0\xcf\x11\xe0", "a workbook; save the sheet as CSV"),
    (b"\xfd7zXZ\x00", "compressed with xz; unpack it first"),
    (b"\x28\xb5\x2f\xfd", "compressed with zstd; unpack it first"),
    (b"BZh9", "compressed with bzip2; unpack it first"),
)


class TooLargeError(ValueError):
    """No other reader should try the file either."""


def read_text(path: Path, notes: list[str]) -> str:
    """The text, with plain newlines and no byte-order mark."""
    return whole_text(read_chunks(path, notes))


def whole_text(chunks: Iterable[str]) -> str:
    """Joins those of `read_chunks`, for a format such as JSON that cannot do without a damaged part."""
    text = "".join(chunks).rstrip("\0")  # a crash leaves them
    if not text or text.isspace():
        raise ValueError("the file is empty")
    if "\0" in text:
        lines_before = text.count("\n", 0, text.index("\0"))
        raise nul_error(lines_before + 1)
    return text


def nul_error(line: int) -> ValueError:
    why = "the file is not text, mixes encodings or is UTF-16 with no mark; save it as UTF-8"
    return ValueError(f"line {line} holds a NUL byte: {why}")


def read_chunks(path: Path, notes: list[str], is_bounded: bool = True) -> Iterator[str]:
    """The text a piece at a time, with plain newlines and no byte-order mark. `MAX_BYTES` holds if `is_bounded`."""
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    is_fenced = False
    for count, decoded in enumerate(_decode(_read_blocks(path, is_bounded), notes)):
        # Joined files have marks in the middle, and DOS tools leave a Ctrl-Z.
        text = newlines.decode(decoded).replace("\ufeff", "").replace("\x1a", "")
        if count == 0:
            is_fenced = text.startswith("```")  # pasted from a chat
        yield re.sub(r"(?m)^```.*", "", text) if is_fenced else text  # the lines keep their numbers
    yield newlines.decode("", final=True)


def _read_blocks(path: Path, is_bounded: bool) -> Iterator[bytes]:
    if path.is_dir():
        raise ValueError("this is a folder; name a file in it, or use `rlprof report` for a run folder")
    with path.open("rb") as file:
        if is_bounded:
            _check_size(os.fstat(file.fileno()).st_size)
        stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
        size = 0
        try:
            while block := _read_whole_characters(stream):
                if not size:
                    _check_is_text(block)
                size += len(block)
                if is_bounded:
                    _check_size(size)
                yield block
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise ValueError(f"the gzip data is damaged or cut off ({error})") from None


def _read_whole_characters(stream: io.BufferedIOBase) -> bytes:
    """About a block. In every form of Unicode, a character ends with any four aligned bytes that are below 128."""
    block = bytearray(stream.read(_BLOCK_BYTES))
    while not block[-4:].isascii() and len(block) < 2 * _BLOCK_BYTES and (more := stream.read(4)):
        block += more
    return bytes(block)


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        limit = f"the limit of {MAX_BYTES // MIB} MiB"
        raise TooLargeError(f"the content is over {limit}; record or cut out a shorter stretch")


def _check_is_text(block: bytes) -> None:
    for start, what in _NOT_TEXT:
        if block.startswith(start):
            raise ValueError(f"the file is {what}")


def _decode(blocks: Iterator[bytes], notes: list[str]) -> Iterator[str]:
    for block in blocks:
        if block.isascii():  # which says nothing of the encoding
            yield block.decode()
        else:
            yield from codecs.iterdecode(chain([block], blocks), _encoding(block, notes), "backslashreplace")


def _encoding(block: bytes, notes: list[str]) -> str:
    """That of the byte-order mark, or else the first that fits. A table has too few words for any better guess."""
    from bs4 import UnicodeDammit

    in_order = ["utf-8", locale.getpreferredencoding(), "windows-1252", "latin-1"]
    encoding = str(UnicodeDammit(block, user_encodings=in_order).original_encoding)
    if not encoding.startswith("utf"):
        notes.append(f"the file was read as {encoding.title()}; if names look wrong, save it as UTF-8")
    return encoding


class ContentError(ValueError):
    """What a hook of `parse_json` raises."""


def parse_json(text: str, **hooks: Any) -> Any:
    try:
        return json.loads(text, strict=False, **hooks)  # Kineto leaves control characters in names
    except json.JSONDecodeError as error:
        is_cut = error.pos >= len(text.rstrip()) or error.msg.startswith("Unterminated")
        why = "the JSON is cut off" if is_cut else f"not valid JSON ({error.msg})"
        raise ValueError(f"line {error.lineno}, column {error.colno}: {why}") from None
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None
    except ContentError:
        raise
    except (ArithmeticError, ValueError):  # the limits of `Decimal` and of `int`
        raise ValueError("the JSON holds a number that is too large") from None

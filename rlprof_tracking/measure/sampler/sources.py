"""The source of the code that is running, also if its file has been edited since it was loaded."""

from __future__ import annotations

import functools
import linecache
import os
import tokenize
from collections.abc import Iterator, Sequence
from types import CodeType

import psutil

from rlprof_tracking.records.interruptions import ignoring

Lines = Sequence[str]

# Code is loaded for the whole process.
_kept: dict[str, Lines] = {}


def keep_source(path: str) -> None:
    """Read a file now, in case it is edited before one of its lines is quoted."""
    if path not in _kept and os.path.isfile(path):
        _kept[path] = _read(path, _modified(path))


def source_of(code: CodeType, path: str) -> Lines:
    """The lines of the file from which `code` was compiled; none if they cannot be had any more."""
    if not os.path.isfile(path):  # a notebook's cell
        return tuple(linecache.getlines(path))
    modified = _modified(path)
    current = _read(path, modified)
    if modified < _process_start():
        return current
    candidates = (_kept.get(path, ()), current)
    return next((lines for lines in candidates if _outline(code) in _outlines_in(lines)), ())


def _modified(path: str) -> float:
    with ignoring(OSError):
        return os.path.getmtime(path)
    return 0.0


@functools.cache
def _process_start() -> float:
    return psutil.Process().create_time() - 1  # the system's record is rough


@functools.lru_cache(maxsize=256)
def _read(path: str, modified: float) -> Lines:
    with ignoring(OSError, SyntaxError, UnicodeDecodeError), tokenize.open(path) as file:
        return tuple(file)
    return ()


def _outline(code: CodeType) -> tuple[object, ...]:
    """What tells a function from an edited one."""
    lines = {line for _, _, line in code.co_lines() if line}
    constants = frozenset(value for value in code.co_consts if type(value) in (int, float))
    return code.co_name, code.co_firstlineno, frozenset(lines), code.co_names, constants


@functools.lru_cache(maxsize=64)
def _outlines_in(lines: Lines) -> frozenset[tuple[object, ...]]:
    try:
        module = compile("".join(lines), "<source>", "exec", dont_inherit=True)
    except (SyntaxError, ValueError):
        return frozenset()
    return frozenset(map(_outline, _code_objects(module)))


def _code_objects(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _code_objects(constant)

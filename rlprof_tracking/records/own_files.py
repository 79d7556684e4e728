"""Writes our files into a folder that may hold the user's too, and never replaces one that we did not write.

A hidden list in the folder has the checksum of each file that we wrote, so one that the user has overwritten or edited
is theirs from then on. Where `summary.json` is theirs, ours is `rlprof.summary.json`.
"""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import os
import re
import shutil
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec

from rlprof_tracking.records.interruptions import ignoring

LIST = ".rlprof-files.json"

_OUR_MARK = re.compile(r"^rlprof(-\d+)?\.")
#: How our files begin and end. Releases up to 0.2.0 kept no list, so this is all that tells theirs.
_SHAPES = {
    "summary.json": (rb'\{\s+"format_version": 1,\s+"name": ', rb'\n  "notes": (\[\]|\[(\s+".*)+\s+\])\s+\}\s*\Z'),
    "report.html": (rb"(?s)<!doctype html>.* \xc2\xb7 rlprof</title>", rb"</(main|script)>\s+</body>\s+</html>\s*\Z"),
    "intervals.csv": (rb"start_ms,end_ms,phase,util_pct\s", b""),
    "trace.json.gz": (rb"\x1f\x8b\x08\0\0\0\0\0", b""),
    "run.json": (rb'\{\s+"format_version": 1,\s+"name": ', b""),
    "windows.jsonl": (rb'\{.*"wall_ns":', b""),
}
_END_BYTES = 100_000
_CHUNK_BYTES = 2**20


def names_for(name: str) -> Iterator[str]:
    """The names that a file of ours may have, in the order in which they are tried."""
    yield name
    yield f"rlprof.{name}"
    for number in itertools.count(2):
        yield f"rlprof-{number}.{name}"


def usual_name(path: Path) -> str:
    """The name that a file of ours has where no file of the user's is in the way."""
    return _OUR_MARK.sub("", path.name)


def write_file(path: Path, content: str | bytes) -> None:
    """Readers see the old file or the new one, never a part."""
    with _scratch_for(path) as scratch:
        scratch.write_bytes(_as_bytes(content))
        scratch.replace(path)


class OwnFiles:
    """Our files in `folder`, by their usual names. It keeps nothing in memory, since other processes may write too."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def begin(self) -> None:
        """For a folder that holds no run of ours yet, so that nothing in it is taken for an old release's."""
        if not (self.folder / LIST).exists():
            self._save_list({})

    def find(self, name: str) -> Path | None:
        """Our file, if it is there and as we left it."""
        return self._find(name, self._read_list())

    def has_written(self, name: str) -> bool:
        """Whether a file of exactly this name was ever ours."""
        return name in self._read_list()

    def write(self, name: str, content: str | bytes) -> Path:
        return self._put(name, lambda scratch: scratch.write_bytes(_as_bytes(content)))

    def copy(self, source: Path) -> Path:
        return self._put(usual_name(source), lambda scratch: shutil.copyfile(source, scratch))

    def _put(self, name: str, fill: Callable[[Path], object]) -> Path:
        with _scratch_for(self.folder / name) as scratch:
            fill(scratch)
            checksum = _checksum(scratch)
            listed = self._read_list()
            path = self._find(name, listed)
            # The list comes first and has the old checksum too, so that the file is ours wherever a kill strikes.
            if path is None:
                paths = (self.folder / each for each in names_for(name))
                path = next(each for each in paths if not os.path.lexists(each))
                listed[path.name] = [checksum]
            else:
                listed[path.name] = [_checksum(path), checksum]
            self._save_list(listed)
            scratch.replace(path)
        return path

    def _find(self, name: str, listed: dict[str, list[str]]) -> Path | None:
        for file_name, checksums in listed.items():
            path = self.folder / file_name
            is_candidate = path.name == file_name and usual_name(path) == name
            if is_candidate and _is_plain_file(path) and _checksum(path) in checksums:
                return path
        return None

    def _read_list(self) -> dict[str, list[str]]:
        try:
            return msgspec.json.decode((self.folder / LIST).read_bytes(), type=dict[str, list[str]])
        except (FileNotFoundError, ValueError, msgspec.DecodeError):
            paths = (self.folder / name for name in _SHAPES)
            return {path.name: [_checksum(path)] for path in paths if _has_our_shape(path)}

    def _save_list(self, listed: dict[str, list[str]]) -> None:
        write_file(self.folder / LIST, msgspec.json.encode(listed))


def _is_plain_file(path: Path) -> bool:
    return path.is_file() and not path.is_symlink()


def _has_our_shape(path: Path) -> bool:
    if not _is_plain_file(path):
        return False
    with path.open("rb") as file:
        start = file.read(1000)
        file.seek(max(path.stat().st_size - _END_BYTES, 0))
        end = file.read()
    start_shape, end_shape = _SHAPES[path.name]
    return bool(re.match(start_shape, start) and re.search(end_shape, end))


def _checksum(path: Path) -> str:
    checksum = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            checksum.update(chunk)
    return checksum.hexdigest()


def _as_bytes(content: str | bytes) -> bytes:
    return content.encode(errors="replace") if isinstance(content, str) else content


@contextlib.contextmanager
def _scratch_for(path: Path) -> Iterator[Path]:
    scratch = path.with_name(f".{path.name}.{os.getpid()}.{threading.get_ident()}.tmp")
    try:
        yield scratch
    finally:
        with ignoring(OSError):
            scratch.unlink(missing_ok=True)

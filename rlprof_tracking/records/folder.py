"""Reading and writing a run folder."""

from __future__ import annotations

import contextlib
import json
import os
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from rlprof_tracking.records.lock import FolderLock, has_writer
from rlprof_tracking.records.meta import RunMeta
from rlprof_tracking.records.timeline import Timeline
from rlprof_tracking.records.window import Window

META = "run.json"
WINDOWS = "windows.jsonl"
SUMMARY = "summary.json"
REPORT = "report.html"
INTERVALS = "intervals.csv"
TRACE = "trace.json.gz"


def run_files(folder: Path) -> list[Path]:
    """The folder's files, the most useful first."""
    return [folder / name for name in (REPORT, SUMMARY, META, INTERVALS, TRACE, WINDOWS) if (folder / name).is_file()]


def read_meta(folder: Path) -> RunMeta:
    """A run that was killed has the status `interrupted`. Raises `ValueError` for a damaged or newer folder."""
    path = folder / META
    if not path.is_file():
        if not folder.exists():
            raise FileNotFoundError(f"{folder} does not exist")
        inside = sorted(item.parent.name for item in folder.glob(f"*/{META}"))
        hint = f"; it holds runs, such as {folder / inside[-1]}" if inside else ""
        raise ValueError(f"{folder} is not a run folder: it has no {META}{hint}")
    alive = has_writer(folder)  # asked first, so that a run that ends meanwhile is not taken for killed
    try:
        meta = RunMeta.from_json(json.loads(path.read_bytes(), parse_constant=_refuse_constant))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"cannot read {path}: {error}") from None
    if meta.status == "running" and not alive:
        meta.status = "interrupted"
    return meta


def _refuse_constant(name: str) -> None:
    raise ValueError(f"it holds {name}")


def read_windows(folder: Path) -> Iterator[Window]:
    """A last line that was cut off is passed over; any other damage raises `ValueError`."""
    path = folder / WINDOWS
    if not path.is_file():
        raise ValueError(f"{folder} is damaged: it has no {WINDOWS}")
    decoder = json.JSONDecoder(parse_constant=_refuse_constant)
    with path.open("rb") as lines:
        for number, line in enumerate(lines, 1):
            try:
                if line.strip():
                    yield Window.from_json(decoder.decode(line.decode("utf-8-sig" if number == 1 else "utf-8")))
            except (ValueError, RecursionError) as error:
                # With carriage returns for line ends, the whole file would pass for one cut-off line.
                if line.endswith(b"\n") or b"\r" in line.rstrip():
                    reason = error.msg if isinstance(error, json.JSONDecodeError) else error
                    raise ValueError(
                        f"{path} is damaged at line {number} ({reason}); remove that line to read the rest"
                    ) from None


def read_timeline(folder: Path) -> Timeline:
    path = folder / INTERVALS
    return Timeline.from_csv(path.read_text("utf-8", errors="replace")) if path.is_file() else Timeline()


def write_file(path: Path, content: str | bytes) -> None:
    """Readers see the old file or the new one, never a part."""
    scratch = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        scratch.write_bytes(content.encode(errors="replace") if isinstance(content, str) else content)
        scratch.replace(path)
    finally:
        with contextlib.suppress(OSError):
            scratch.unlink()


class RunWriter:
    """The one writer of a run folder. Raises `BlockingIOError` if there is another."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        folder.mkdir(parents=True, exist_ok=True)
        self._lock = FolderLock(folder)
        self._meta_text = ""
        #: Lines wait here while the disk is full.
        self._unwritten: deque[bytes] = deque(maxlen=10_000)

    @property
    def size(self) -> int:
        path = self.folder / WINDOWS
        return path.stat().st_size if path.exists() else 0

    def write_meta(self, meta: RunMeta) -> None:
        text = json.dumps(meta.to_json(), indent=2)
        if text != self._meta_text:
            if not self._meta_text:
                (self.folder / WINDOWS).touch()
            write_file(self.folder / META, text)
            self._meta_text = text

    def append(self, window: Window) -> None:
        self._unwritten.append(json.dumps(window.to_json(), separators=(",", ":")).encode() + b"\n")
        with (self.folder / WINDOWS).open("a+b", buffering=0) as file:
            self._mend_last_line(file.fileno())
            while self._unwritten:
                line = self._unwritten[0]
                if file.write(line) != len(line):
                    os.ftruncate(file.fileno(), _last_line(file.fileno())[0])
                    raise OSError("the disk is full")
                self._unwritten.popleft()

    @staticmethod
    def _mend_last_line(descriptor: int) -> None:
        start, line = _last_line(descriptor)
        if line:
            try:
                Window.from_json(json.loads(line))
            except ValueError:
                os.ftruncate(descriptor, start)
            else:  # only its line end is missing, and readers have counted it
                os.write(descriptor, b"\n")

    def close(self) -> None:
        self._lock.release()


def _last_line(descriptor: int) -> tuple[int, bytes]:
    """Where the unfinished last line starts, and its bytes; empty if the file ends with a line end."""
    size = os.fstat(descriptor).st_size
    length = 1
    while True:
        os.lseek(descriptor, max(size - length, 0), os.SEEK_SET)
        _, found, line = os.read(descriptor, length).rpartition(b"\n")
        if found or length >= size:
            return size - len(line), line
        length *= 64

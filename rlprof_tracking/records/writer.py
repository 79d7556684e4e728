"""Writes a run folder: appends its windows, and keeps `run.json` and the derived files current."""

from __future__ import annotations

import json
import os
import shutil
from collections import deque
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO

from rlprof_tracking.records.folder import META, WINDOWS, holds_run, is_our_meta, source_path
from rlprof_tracking.records.lock import FolderLock
from rlprof_tracking.records.meta import RunMeta
from rlprof_tracking.records.own_files import OwnFiles, names_for, write_file
from rlprof_tracking.records.window import Window


class RunWriter:
    """The one writer of a run folder. Raises `BlockingIOError` if there is another."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.remakes = True  #: whether a folder that has been removed is made again
        folder.mkdir(parents=True, exist_ok=True)
        self._lock: FolderLock | None = FolderLock(folder)
        self._is_new = not holds_run(folder)
        self._meta_text = ""
        #: Kept open, since then it can still be read when it has been removed.
        self._windows: BinaryIO | None = None
        self._windows_path = folder / WINDOWS
        self._last_bytes = (0, b"")  # the size of the windows and their end, as we left them
        #: Lines wait here while the disk is full or slow.
        self._unwritten: deque[bytes] = deque(maxlen=10_000)

    def add(self, window: Window) -> None:
        """Does not touch the disk, so any thread may call it."""
        self._unwritten.append(json.dumps(window.to_json(), separators=(",", ":")).encode() + b"\n")

    def write(self, meta: RunMeta, files: Mapping[str, str | bytes]) -> None:
        """Write the windows that were added, `meta`, and other files by name."""
        if not self.remakes and not self.folder.is_dir():
            return
        self._keep_lock()
        windows = self._open_windows()
        try:
            self._append(windows)
        finally:
            self._last_bytes = _size_and_end(windows)
            self._write_meta(meta)
        own_files = OwnFiles(self.folder)
        if self._is_new:
            own_files.begin()
        for name, content in files.items():
            own_files.write(name, content)

    def _keep_lock(self) -> None:
        if self._lock is not None and not self._lock.is_in_place():
            self._lock.release()
            self._lock = None
        if self._lock is None:
            self.folder.mkdir(parents=True, exist_ok=True)
            self._lock = FolderLock(self.folder)

    def _open_windows(self) -> BinaryIO:
        earlier = self._windows
        if earlier is None:
            self._windows_path = self._free_path(WINDOWS) if self._is_new else source_path(self.folder, WINDOWS)
        elif self._user_took_windows():
            self._windows_path = self._free_path(WINDOWS)
        is_missing = not self._windows_path.exists()
        self._windows = self._windows_path.open("a+b", buffering=0)
        if earlier is not None:
            with earlier:
                if is_missing and _size_and_end(earlier) == self._last_bytes:
                    earlier.seek(0)
                    shutil.copyfileobj(earlier, self._windows)
        return self._windows

    def _user_took_windows(self) -> bool:
        try:
            with self._windows_path.open("rb") as file:
                return _size_and_end(file) != self._last_bytes
        except FileNotFoundError:
            return False

    def _free_path(self, name: str) -> Path:
        paths = (self.folder / each for each in names_for(name))
        return next(path for path in paths if not os.path.lexists(path))

    def _append(self, windows: BinaryIO) -> None:
        if self._unwritten:
            _mend_last_line(windows.fileno())
        while self._unwritten:
            line = self._unwritten[0]
            if windows.write(line) != len(line):
                start, _ = _last_line(windows.fileno())
                windows.truncate(start)
                raise OSError("the disk is full")
            self._unwritten.popleft()

    def _write_meta(self, meta: RunMeta) -> None:
        text = json.dumps(meta.to_json(), indent=2)
        path = source_path(self.folder, META)
        if not is_our_meta(path):
            write_file(self._free_path(META), text)
        elif text != self._meta_text:
            write_file(path, text)
        self._meta_text = text

    def close(self) -> None:
        if self._windows is not None:
            self._windows.close()
        if self._lock is not None:
            self._lock.release()


def _size_and_end(file: BinaryIO) -> tuple[int, bytes]:
    size = file.seek(0, os.SEEK_END)
    file.seek(max(size - 100, 0))
    return size, file.read()


def _mend_last_line(descriptor: int) -> None:
    start, line = _last_line(descriptor)
    if line:
        try:
            Window.from_json(json.loads(line))
        except ValueError:
            os.ftruncate(descriptor, start)
        else:  # only its line end is missing, and readers have counted it
            os.write(descriptor, b"\n")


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

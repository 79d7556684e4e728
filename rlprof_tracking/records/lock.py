"""Keeps two writers out of one run folder, and tells a run that is going from one that was killed."""

from __future__ import annotations

import errno
import os
import sys
import threading
from pathlib import Path

_NAME = ".lock"

# A POSIX lock ends with its process and is not inherited by forked workers. But it does not keep out its own
# process, and closing any handle on the file releases it, so this process's locks are listed here too.
_held: set[tuple[int, Path]] = set()
_guard = threading.Lock()


class FolderLock:
    """Raises `BlockingIOError` if the folder has a writer."""

    def __init__(self, folder: Path) -> None:
        self._path = folder.resolve() / _NAME
        self._key = (os.getpid(), folder.resolve())
        with _guard:
            if self._key in _held:
                raise BlockingIOError(f"{folder} is in use")
            self._descriptor = os.open(folder / _NAME, os.O_RDWR | os.O_CREAT, 0o666)
            if _is_taken(self._descriptor, keep=True):
                os.close(self._descriptor)
                raise BlockingIOError(f"{folder} is in use")
            _held.add(self._key)

    def is_in_place(self) -> bool:
        """False once the folder has been removed."""
        return self._path.exists() and os.path.samestat(self._path.stat(), os.fstat(self._descriptor))

    def release(self) -> None:
        with _guard:
            _held.discard(self._key)
            os.close(self._descriptor)


def has_writer(folder: Path) -> bool:
    with _guard:
        if (os.getpid(), folder.resolve()) in _held:
            return True
        try:
            descriptor = os.open(folder / _NAME, os.O_RDONLY)
        except OSError:
            return False
        try:
            return _is_taken(descriptor, keep=False)
        finally:
            os.close(descriptor)


def _is_taken(descriptor: int, keep: bool) -> bool:
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            os.lockf(descriptor, os.F_TLOCK if keep else os.F_TEST, 0)
    except OSError as error:
        # Any other error means a file system without locks, where a writer goes ahead and a reader trusts run.json.
        return error.errno in (errno.EACCES, errno.EAGAIN) or not keep
    return False

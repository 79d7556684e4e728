"""Keeps the run folder up to date. Every touch of the disk is made by a thread that may be left behind."""

from __future__ import annotations

import itertools
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from rlprof_tracking.live.run import Run, new_run, read_run
from rlprof_tracking.live.sinks.base import Sink, ends_by, in_background
from rlprof_tracking.records import folder
from rlprof_tracking.records.faults import Faults
from rlprof_tracking.records.own_files import usual_name
from rlprof_tracking.records.update import Update
from rlprof_tracking.records.window import Window
from rlprof_tracking.records.writer import RunWriter

OPEN_WAIT_S = 10.0
_READ_BYTES_PER_S = 1e6  # a stored run is read ten times as fast
_WRITE_WAIT_S = 1.0
_TIMELINE_EVERY_S = 60.0


class FolderSink(Sink):
    """`run` is the run in memory, also where the folder cannot be written."""

    name = "write to the run folder"

    def __init__(self, run_dir: Path, faults: Faults) -> None:
        self.run = new_run(run_dir)
        self.files: list[Path] = []  #: of the completed folder
        self._faults = faults
        self._writer: RunWriter | None = None
        self._size = -1  # of the windows on disk when `run` last had them all
        self._turn = threading.Lock()
        self._latest = threading.Thread()
        self._timeline_due = 0.0
        self._unsaved: dict[str, str] = {}  # files, by name

    @property
    def report(self) -> Path | None:
        """That of the completed folder."""
        return next((path for path in self.files if usual_name(path) == folder.REPORT), None)

    def _on_disk(self, work: Callable[[], object], deadline: float) -> bool:
        """Returns whether `work` was done by `deadline`."""

        def in_turn() -> None:
            with self._turn, self._faults.guard(self.name, ours=False):
                work()
            self.cpu_ns += time.thread_time_ns()

        self._latest = in_background("folder", in_turn)
        return ends_by(self._latest, deadline)

    def _warn_of_stall(self) -> None:
        self._faults.warn("stalled disk", f"the disk under {self.run.run_dir} does not answer; training goes on")

    def open(self) -> None:
        """Take up the stored run, if there is one."""
        sizes: list[int] = []
        opened: list[tuple[RunWriter, Run]] = []
        self.files = []
        self._unsaved = {}
        in_time = self._on_disk(
            lambda: sizes.append(folder.windows_size(self.run.run_dir)), time.monotonic() + OPEN_WAIT_S
        )
        deadline = time.monotonic() + OPEN_WAIT_S + sum(sizes) / _READ_BYTES_PER_S
        if not in_time or not self._on_disk(lambda: opened.append(self._find_place()), deadline):
            self._warn_of_stall()
            self._on_disk(lambda: opened[0][0].close() if opened else None, 0)
        elif opened:
            self._writer, self.run = opened[0]

    def _find_place(self) -> tuple[RunWriter, Run]:
        wanted = self.run.run_dir
        reason = ""  # why the run cannot go there
        for number in itertools.count(1):
            run_dir = wanted if number == 1 else wanted.with_name(f"{wanted.name}-{number}")
            if number > 1 and run_dir.exists():
                continue
            writer = None
            try:
                writer = RunWriter(run_dir)
                run = self._stored_run(run_dir)
            except (BlockingIOError, ValueError) as error:
                if writer is not None:
                    writer.close()
                reason = reason or str(error)
            else:
                if reason:
                    self._faults.warn("folder", f"{reason}; this run goes to {run_dir}")
                return writer, run
        raise AssertionError("unreachable")

    def _stored_run(self, run_dir: Path) -> Run:
        if not folder.holds_run(run_dir):
            return new_run(run_dir)
        if folder.windows_size(run_dir) == self._size:
            return self.run
        run = read_run(run_dir)
        run.assume_figures_shown()
        return run

    def take(self, window: Window, update: Update | None) -> None:
        if self._writer is not None:
            self._writer.add(window)
            self.save()

    def save(self, files: Mapping[str, str] = {}) -> None:
        """While the disk is still busy with the last call, what is new waits for the next."""
        self._unsaved.update(files)
        if (writer := self._writer) is not None and not self._latest.is_alive():
            unsaved = self._unsaved
            self._unsaved = {}
            if time.monotonic() >= self._timeline_due and self.run.timeline.stretches:
                unsaved[folder.INTERVALS] = self.run.timeline.to_csv()
                self._timeline_due = time.monotonic() + _TIMELINE_EVERY_S
            self._on_disk(lambda: writer.write(self.run.meta, unsaved), time.monotonic() + _WRITE_WAIT_S)

    def finish(self, deadline: float) -> None:
        if (writer := self._writer) is None:
            return
        run = self.run
        files: dict[str, str | bytes] = {folder.INTERVALS: run.timeline.to_csv()}
        with self._faults.guard("write the report"):
            files.update(run.derived_files(run.summary()))

        def complete() -> None:
            try:
                writer.write(run.meta, files)
            finally:
                self.files = folder.run_files(run.run_dir)

        # The trackers, which come next, keep half of the time.
        if not self._on_disk(complete, (time.monotonic() + deadline) / 2):
            self._warn_of_stall()

    def close(self, deadline: float) -> None:
        """Store what the trackers have confirmed, and let the next writer in."""
        if (writer := self._writer) is None:
            return
        self._writer = None

        def close() -> None:
            try:
                writer.write(self.run.meta, {})
                self._size = folder.windows_size(self.run.run_dir)
            finally:
                writer.close()

        is_stalled = self._latest.is_alive()
        self._on_disk(close, 0 if is_stalled else max(deadline, time.monotonic() + _WRITE_WAIT_S))

    def drop_if_removed(self) -> None:
        """Once training has returned, a folder that is removed stays removed."""
        if self._writer is not None:
            self._writer.remakes = False

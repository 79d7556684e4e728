"""A whole log as a run: its metadata and its windows, in bounded memory."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain

from rlprof_tracking.records.meta import RunMeta
from rlprof_tracking.records.redaction import redact
from rlprof_tracking.records.window import Window, WindowSum, add_windows
from rlprof_tracking.trainer_logs.gathering import LoggedStep, NoTimersError, recognise, whole_steps
from rlprof_tracking.trainer_logs.gpu_use import job_readings, with_gpu_use
from rlprof_tracking.trainer_logs.log import TrainerLog
from rlprof_tracking.trainer_logs.steps import gpu_count, window_of
from rlprof_tracking.trainer_logs.switches import advice_for, numbers_for, settings_for
from rlprof_tracking.trainer_logs.table import TrainerTable

#: A log with more steps gets several to a window.
MAX_WINDOWS = 2048


def read_log(log: TrainerLog, tables: Sequence[TrainerTable]) -> tuple[RunMeta, list[Window]]:
    """Raises `ValueError` unless the log has the timers of exactly one of `tables`."""
    source = redact(log.source)
    table, rows = recognise(source, log.rows, tables)
    steps = whole_steps(table, rows)
    first = next(steps, None)  # a console log's config has been read by then
    table = table.under(log.config)
    tally = _StepTally(table, numbers_for(table, log.config))
    tally.add_all(chain([first], steps) if first else ())
    windows = tally.windows()
    if not windows:
        raise NoTimersError.of(source, [table])

    notes = [*log.notes, *tally.notes(), *table.file.notes]
    gpus = tally.gpus
    if log.gpu_readings:
        readings = job_readings(log.gpu_readings, gpus, notes)
        windows = with_gpu_use(windows, readings, notes)
        gpus = gpus or len(readings)
    if gpus:
        # Steps that do not tell the count had that of the others.
        windows = [replace(window, gpu_held_ns=window.gpu_held_ns or window.wall_ns * gpus) for window in windows]
    else:
        notes.append("the log does not say how many GPUs the job held, so its GPU hours are unknown")
    meta = RunMeta(
        name=redact(log.name),
        status=log.status,
        started_unix_ms=log.started_unix_ms,
        framework=redact(table.name),
        timed_by_trainer=True,
        read_from=source,
        device="cuda" if gpus else "unknown",
        cores=0,
        counts_steps=any(window.env_steps for window in windows),
        gpus=[{"index": index} for index in range(gpus or 0)],
        settings=settings_for(table, log.config),
        advice=advice_for(table, log.config),
        interval_s=min(window.wall_ns for window in windows) / 1e9,
        notes=[redact(note) for note in notes],
    )
    return meta, windows


class _StepTally:
    """Makes windows of steps, and joins neighbours whenever there are too many."""

    def __init__(self, table: TrainerTable, settings: dict[str, float]) -> None:
        self.gpus: int | None = None  #: the latest count
        self._table = table
        self._settings = settings
        self._closed: list[Window] = []
        self._open = WindowSum()
        self._open_steps = 0
        self._steps_per_window = 1
        self._last: LoggedStep | None = None  # of those that took time
        self._env_steps = 0
        self._number: int | None = None  # of the last step of training
        self._restarts = 0
        self._missing = 0

    def add_all(self, steps: Iterable[LoggedStep]) -> None:
        for step in steps:
            numbers = {**self._settings, **step.numbers}
            self.gpus = gpu_count(self._table, numbers) or self.gpus
            if window := window_of(self._table, numbers, self.gpus, step.updates):
                self._follow_numbering(step)
                self._add(window, step)

    def windows(self) -> list[Window]:
        self._close()
        return self._closed

    def notes(self) -> list[str]:
        notes = []
        if self._restarts:
            times = "once" if self._restarts == 1 else f"{self._restarts} times"
            notes.append(f"the job went back to an earlier step {times}; steps that it trained again count again")
        if self._missing and not self._env_steps:  # with env steps, a trainer may number its rows by them
            notes.append(f"the log lacks {self._missing:,} of its steps, and their time is not counted")
        return notes

    def _follow_numbering(self, step: LoggedStep) -> None:
        if not step.updates:
            return
        if self._number is not None:
            self._restarts += step.number <= self._number
            self._missing += max(step.number - self._number - step.updates, 0)
        self._number = step.number

    def _add(self, window: Window, step: LoggedStep) -> None:
        self._last = step
        self._env_steps += window.env_steps
        self._open.add(window)
        self._open_steps += 1
        if self._open_steps == self._steps_per_window:
            self._close()
        if len(self._closed) == MAX_WINDOWS:
            pairs = zip(self._closed[::2], self._closed[1::2], strict=True)
            self._closed = [_with_last_return(add_windows(pair)) for pair in pairs]
            self._steps_per_window *= 2

    def _close(self) -> None:
        if self._last is None or not self._open_steps:
            return
        position = max(self._last.number, 0)  # the trainer's own, so that our curves lie beside its
        window = replace(self._open.total(), step=position, unix_ms=self._last.unix_ms)
        self._closed.append(_with_last_return(window))
        self._open = WindowSum()
        self._open_steps = 0


def _with_last_return(window: Window) -> Window:
    return replace(window, returns=window.returns[-1:])

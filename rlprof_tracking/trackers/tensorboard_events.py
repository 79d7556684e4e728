"""The two ways in which our points get into TensorBoard's event files: the user's writer, or a file of our own."""

from __future__ import annotations

import importlib
import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple


class Point(NamedTuple):
    step: int
    unix_ms: int
    values: Mapping[str, Any]  #: by tag: numbers, Markdown, or a ready summary


def _event(point: Point) -> Any:
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.plugins.text.summary_v2 import text_pb

    event = Event(wall_time=point.unix_ms / 1000, step=point.step)
    for key, value in point.values.items():
        if isinstance(value, (int, float)):
            event.summary.value.add(tag=key, simple_value=value)
        else:
            summary = text_pb(f"{key}/text_summary", value) if isinstance(value, str) else value
            event.summary.MergeFromString(summary.SerializeToString())
    return event


class UsersWriter:
    """Writes to the file of a `SummaryWriter` of torch or tensorboardX.

    It goes past the writer's own methods. A subclass may pass each point on to another tracker, and our steps are not
    the user's: after one of them, W&B would drop the user's rows.
    """

    def __init__(self, writer: Any) -> None:
        self.writer = writer

    @property
    def folder(self) -> str:
        return str(getattr(self.writer, "log_dir", None) or self.writer.logdir)  # the second is tensorboardX's

    @property
    def is_open(self) -> bool:
        return self.writer.file_writer is not None

    def write(self, points: Sequence[Point]) -> None:
        file_writer = self.writer.file_writer
        is_tensorboardx = any(cls.__module__.startswith("tensorboardX") for cls in type(file_writer).__mro__)
        library = "tensorboardX" if is_tensorboardx else "torch.utils.tensorboard"
        summaries = importlib.import_module(f"{library}.summary")
        for point in points:
            for key, value in point.values.items():
                if isinstance(value, str):
                    summary = summaries.text(key, value)
                else:  # tensorboardX's `scalar` would warn of a NaN in the user's tensors
                    summary = summaries.Summary(value=[{"tag": key, "simple_value": value}])
                file_writer.add_summary(summary, point.step, point.unix_ms / 1000)
        file_writer.flush()


class _SkrlWriter(UsersWriter):
    """skrl has a class of its own, around TensorBoard's `EventFileWriter`."""

    @property
    def folder(self) -> str:
        return str(self.writer._event_file_writer.get_logdir())

    @property
    def is_open(self) -> bool:
        return not self.writer._event_file_writer._async_writer._closed

    def write(self, points: Sequence[Point]) -> None:
        for point in points:
            self.writer._event_file_writer.add_event(_event(point))
        self.writer._event_file_writer.flush()


def users_writer(writer: Any) -> UsersWriter:
    return _SkrlWriter(writer) if hasattr(writer, "_event_file_writer") else UsersWriter(writer)


class EventFile:
    """A file of our own, under a name that TensorBoard reads and W&B's sync passes over."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._path: Path | None = None

    def write(self, points: Sequence[Point], index: int, is_whole: bool = False) -> None:
        """`index` is that of the next update. With `is_whole`, a file that had the same beginning is replaced."""
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        events = []
        if self._path is None or not self._path.exists():
            self._path = self._new_file(index, is_whole)
            events.append(Event(wall_time=points[0].unix_ms / 1000, file_version="brain.Event:2"))
        events += map(_event, points)
        with self._path.open("ab") as file:
            for event in events:
                RecordWriter(file).write(event.SerializeToString())

    def _new_file(self, index: int, is_whole: bool) -> Path:
        """A run never adds to an earlier file, since a reader stops at a record that a kill left unfinished."""
        endings = itertools.chain([""], (f"_{number:04d}" for number in itertools.count(2)))
        paths = (self._folder / f"rlprof-{index:07d}{ending}.tfevents" for ending in endings)
        path = next(path for path in paths if is_whole or not path.exists())
        self._folder.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"")
        return path

"""The note that a run leaves beside TensorBoard's events, which says whose report lies there."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

import msgspec

from rlprof_tracking.records.interruptions import ignoring
from rlprof_tracking.records.meta import RunMeta
from rlprof_tracking.records.own_files import write_file

ORIGIN = "origin.json"
#: Where a run writes its events if the script has no writer.
OWN_EVENTS = "tensorboard"


def run_id(meta: RunMeta) -> str:
    return f"{meta.name}@{meta.started_unix_ms}"


@dataclass(frozen=True)
class Origin:
    id: str
    run_dir: str
    status: str = "running"  #: that the report beside it shows
    report: str = "report.html"  #: that file's name

    def to_json(self) -> bytes:
        return msgspec.json.encode(self)


def write_origin(place: Path, origin: Origin) -> None:
    """A file of that name which is not ours is left alone."""
    if read_origin(place) is not None or not os.path.lexists(place / ORIGIN):
        write_file(place / ORIGIN, origin.to_json())


def read_origin(place: Path) -> Origin | None:
    with ignoring(OSError, ValueError, msgspec.DecodeError):
        return msgspec.json.decode((place / ORIGIN).read_bytes(), type=Origin)
    return None

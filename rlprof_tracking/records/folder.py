"""The files of a run folder, and reading them."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path

from rlprof_tracking.records.lock import has_writer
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
    with path.open("rb") as lines:
        for number, line in enumerate(lines, 1):
            try:
                if line.strip():
                    yield Window.from_line(line)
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


def windows_size(folder: Path) -> int:
    path = folder / WINDOWS
    return path.stat().st_size if path.exists() else 0

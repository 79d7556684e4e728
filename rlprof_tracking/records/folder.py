"""The files of a run folder, and reading them."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterator
from pathlib import Path

from rlprof_tracking.records.lock import has_writer
from rlprof_tracking.records.meta import RunMeta
from rlprof_tracking.records.own_files import OwnFiles, names_for
from rlprof_tracking.records.own_files import write_file as write_file
from rlprof_tracking.records.timeline import Timeline
from rlprof_tracking.records.window import Window

META = "run.json"
WINDOWS = "windows.jsonl"
SUMMARY = "summary.json"
REPORT = "report.html"
INTERVALS = "intervals.csv"
TRACE = "trace.json.gz"
#: A run's last window holds all the sampled stacks that no earlier one stored.
MAX_LINE_BYTES = 2**18


def source_path(folder: Path, name: str) -> Path:
    """Where `META` or `WINDOWS` is. It has another name only if a file of the user's has its usual one."""
    paths = (folder / each for each in names_for(name))
    return next(path for path, following in itertools.pairwise(paths) if not following.exists())


def is_our_meta(path: Path) -> bool:
    """Told by its keys and not by a checksum, so that it may be edited."""
    if not path.is_file():
        return False
    content = path.read_bytes()
    return b'"format_version"' in content and b'"started_unix_ms"' in content


def holds_run(folder: Path) -> bool:
    """Whether a run was stored here, however damaged. A `run.json` of another kind is the user's."""
    meta = source_path(folder, META)
    if is_our_meta(meta):
        return True
    is_cut_off = meta.is_file() and not meta.read_bytes().rstrip().endswith((b"}", b"]"))
    return is_cut_off and source_path(folder, WINDOWS).is_file()


def run_files(folder: Path) -> list[Path]:
    """Our files in the folder, the most useful first. `usual_name` says which is which."""
    own_files = OwnFiles(folder)
    meta = source_path(folder, META)
    paths = [
        own_files.find(REPORT),
        own_files.find(SUMMARY),
        meta if is_our_meta(meta) else None,
        own_files.find(INTERVALS),
        own_files.find(TRACE),
        source_path(folder, WINDOWS),
    ]
    return [path for path in paths if path is not None and path.is_file()]


def read_meta(folder: Path) -> RunMeta:
    """A run that was killed has the status `interrupted`. Raises `ValueError` for a damaged or newer folder."""
    path = source_path(folder, META)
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
    path = source_path(folder, WINDOWS)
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


def last_window(folder: Path) -> Window:
    """Raises `ValueError` if there is none, or it was cut off."""
    with source_path(folder, WINDOWS).open("rb") as file:
        file.seek(max(windows_size(folder) - MAX_LINE_BYTES, 0))
        _, _, last_line = file.read().rstrip().rpartition(b"\n")
    return Window.from_line(last_line)


def read_timeline(folder: Path) -> Timeline:
    own_files = OwnFiles(folder)
    path = own_files.find(INTERVALS)
    if path is None and own_files.has_written(INTERVALS):  # a spreadsheet may have saved it again
        path = folder / INTERVALS
    if path is None or not path.is_file():
        return Timeline()
    return Timeline.from_csv(path.read_text("utf-8", errors="replace"))


def windows_size(folder: Path) -> int:
    path = source_path(folder, WINDOWS)
    return path.stat().st_size if path.exists() else 0

"""The report of a run in TensorBoard's log folder: the stored one while that is current, or one made from windows."""

from __future__ import annotations

import contextlib
import functools
import os
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from rlprof_tracking.records import folder
from rlprof_tracking.records.origin import OWN_EVENTS, Origin, read_origin, run_id
from rlprof_tracking.records.own_files import usual_name

_PLACES = ("rlprof", "rlprof-*")


@dataclass(frozen=True)
class Shown:
    """What the tab has for one run."""

    report: Path  #: the stored one, beside the events
    status: str
    changed: float  #: when, in Unix time
    run_dir: Path | None = None  #: if the report is to be made from its windows
    note: str = ""

    def page(self) -> str:
        """Raises `ValueError` with what to tell the reader."""
        try:
            if self.run_dir is not None:
                return _build(self.run_dir, self.status, self.changed)
            return self.report.read_text("utf-8", errors="replace")
        except (OSError, ValueError, ImportError) as error:
            advice = f" {_command(self.run_dir)} makes it." if self.run_dir else f" {self.note}"
            raise ValueError(f"This run's report cannot be shown here: {error}.{advice}".strip()) from None


def places(events: str) -> Iterator[Path]:
    """One for each run that was profiled into this folder of events."""
    real = Path(os.path.realpath(events))
    yield from sorted(path for pattern in _PLACES for path in real.glob(pattern) if _is_plain(path))
    if real.name == OWN_EVENTS and not os.path.lexists(real / _PLACES[0]):  # it has had no refresh yet
        yield real / _PLACES[0]


def _is_plain(path: Path) -> bool:
    """A link could lead out of a shared log folder to any file of the user who runs TensorBoard."""
    return os.path.exists(path) and Path(os.path.realpath(path)) == path


def look_at(place: Path) -> Shown | None:
    origin = read_origin(place)
    report = _report_in(place, origin)
    written = _changed(report) if _is_plain(report) else None
    if found := _find_run(place, origin):
        run_dir, status = found
        measured = _changed(folder.source_path(run_dir, folder.WINDOWS)) or 0.0
        # While the run goes on it refreshes the report itself, which costs less than reading all its windows.
        agrees = origin is not None and origin.status == status
        if written is not None and agrees and (status == "running" or written >= measured):
            return Shown(report, status, written)
        return Shown(report, status, measured, run_dir)
    if origin is None or origin.status != "running":
        return None if written is None else Shown(report, origin.status if origin else "", written)
    if written is None and os.path.lexists(report):  # a link
        return None
    note = "It has had no refresh." if written is None else "This is the last refresh."
    note += f" If the run was killed, {_command(Path(origin.run_dir))} makes the whole report where it ran."
    return Shown(report, origin.status, written or 0.0, note=note)


def _report_in(place: Path, origin: Origin | None) -> Path:
    """Anyone may have written `origin`, so it can name only a report in this folder."""
    named = place / Path(origin.report if origin else folder.REPORT).name
    return named if usual_name(named) == folder.REPORT else place / folder.REPORT


def _changed(path: Path) -> float | None:
    with contextlib.suppress(OSError):
        return path.stat().st_mtime
    return None


def _command(run_dir: Path) -> str:
    return f"rlprof report {shlex.quote(str(run_dir))}"


def _find_run(place: Path, origin: Origin | None) -> tuple[Path, str] | None:
    """The run's folder and status, if that folder can be read from here."""
    around = [place.parent.parent] if place.parent.name == OWN_EVENTS else []
    for run_dir in around + ([Path(origin.run_dir)] if origin else []):
        with contextlib.suppress(OSError, ValueError):
            meta = folder.read_meta(run_dir)
            if origin is None or origin.id == run_id(meta):
                return run_dir, meta.status
    return None


@functools.lru_cache(maxsize=8)
def _build(run_dir: Path, status: str, changed: float) -> str:
    """The last two arguments tell the cache when the run has changed."""
    from rlprof_tracking.analysis.history import History
    from rlprof_tracking.analysis.summary import summarise
    from rlprof_tracking.report.html import render_report

    meta = folder.read_meta(run_dir)
    history = History(folder.read_windows(run_dir))
    return render_report(summarise(meta, history), meta, history, folder.read_timeline(run_dir))

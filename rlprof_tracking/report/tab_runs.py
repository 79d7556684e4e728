"""The report of a run in TensorBoard's log folder: the stored one while that is current, or one made from windows."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from rlprof_tracking.records import folder
from rlprof_tracking.records.meta import RunMeta
from rlprof_tracking.records.origin import OWN_EVENTS, Origin, read_origin, run_id
from rlprof_tracking.records.own_files import OwnFiles, usual_name

_FIRST_PLACE = "rlprof"
_PLACE = re.compile(r"rlprof(-\d+)?")  # our event files begin alike


@dataclass(frozen=True)
class Shown:
    """What the tab has for one run."""

    report: Path  #: the stored one, beside the events
    status: str
    changed: float  #: when, in Unix time
    run_dir: Path | None = None  #: if the report is to be made from its windows
    note: str = ""
    source: Path | None = None  #: a folder with its windows, if there is one here
    id: str = ""  #: of the run, if that is known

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
    yield from sorted(path for path in real.glob("rlprof*") if _PLACE.fullmatch(path.name) and _is_plain(path))
    if real.name == OWN_EVENTS and not os.path.lexists(real / _FIRST_PLACE):  # it has had no refresh yet
        yield real / _FIRST_PLACE


def run_folders(log_dir: str) -> Iterator[Path]:
    """At any depth. Such a run may have no events here: it joined the user's writer, or was killed too early."""
    for path, folders, files in os.walk(os.path.realpath(log_dir)):
        folders.sort()
        if folder.META in files and not _PLACE.fullmatch(os.path.basename(path)):
            folders.clear()
            yield Path(path)


def look_at_folder(run_dir: Path) -> Shown | None:
    try:
        meta = folder.read_meta(run_dir)
    except (OSError, ValueError):
        return None
    report = OwnFiles(run_dir).find(folder.REPORT) or run_dir / folder.REPORT
    written = _changed(report) if _is_plain(report) else None
    measured = _changed(folder.source_path(run_dir, folder.WINDOWS)) or 0.0
    if written is not None and meta.status != "interrupted" and (meta.status == "running" or written >= measured):
        return Shown(report, meta.status, written, source=run_dir, id=run_id(meta))
    return Shown(report, meta.status, measured, run_dir, source=run_dir, id=run_id(meta))


def _is_plain(path: Path) -> bool:
    """A link could lead out of a shared log folder to any file of the user who runs TensorBoard."""
    return os.path.exists(path) and Path(os.path.realpath(path)) == path


def look_at(place: Path) -> Shown | None:
    origin = read_origin(place)
    report = _report_in(place, origin)
    written = _changed(report) if _is_plain(report) else None
    if found := _find_run(place, origin):
        run_dir, meta = found
        status = meta.status
        measured = _changed(folder.source_path(run_dir, folder.WINDOWS)) or 0.0
        # While the run goes on it refreshes the report itself, which costs less than reading all its windows.
        agrees = origin is not None and origin.status == status
        if written is not None and agrees and (status == "running" or written >= measured):
            return Shown(report, status, written, source=run_dir, id=run_id(meta))
        return Shown(report, status, measured, run_dir, source=run_dir, id=run_id(meta))
    if origin is None or origin.status != "running":
        if written is None:
            return None
        has_copy = all(_is_plain(place / name) for name in (folder.META, folder.WINDOWS))
        return Shown(report, origin.status if origin else "", written, source=place if has_copy else None)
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


def _find_run(place: Path, origin: Origin | None) -> tuple[Path, RunMeta] | None:
    """The run's folder and its `run.json`, if that folder can be read from here."""
    around = [place.parent.parent] if place.parent.name == OWN_EVENTS else []
    for run_dir in around + ([Path(origin.run_dir)] if origin else []):
        with contextlib.suppress(OSError, ValueError):
            meta = folder.read_meta(run_dir)
            if origin is None or origin.id == run_id(meta):
                return run_dir, meta
    return None


def comparison_page(runs: Sequence[tuple[str, Shown]]) -> str:
    """The first is the baseline. Raises `ValueError` with what to tell the reader."""
    for name, shown in runs:
        if shown.source is None:
            raise ValueError(f"{name} cannot be compared: its run folder cannot be read from here.")
    try:
        return _compare([(name, shown.source) for name, shown in runs if shown.source])
    except (OSError, ValueError, ImportError) as error:
        raise ValueError(f"These runs cannot be compared here: {error}.") from None


def _compare(folders: Sequence[tuple[str, Path]]) -> str:
    from rlprof_tracking.analysis.compare import compare_runs
    from rlprof_tracking.analysis.compare.learning import shared_target
    from rlprof_tracking.analysis.compare.runs import ComparedRun, under_own_names
    from rlprof_tracking.analysis.history import History
    from rlprof_tracking.report.comparison_html import render_comparison

    metas = {name: folder.read_meta(path) for name, path in folders}
    target = shared_target(metas.values())
    runs = [ComparedRun(name, metas[name], History(folder.read_windows(path)), target) for name, path in folders]
    runs = under_own_names(runs)
    return render_comparison(compare_runs(runs, (), target), runs)


@functools.lru_cache(maxsize=8)
def _build(run_dir: Path, status: str, changed: float) -> str:
    """The last two arguments tell the cache when the run has changed."""
    from rlprof_tracking.analysis.history import History
    from rlprof_tracking.analysis.summary import summarise
    from rlprof_tracking.report.html import render_report

    meta = folder.read_meta(run_dir)
    history = History(folder.read_windows(run_dir))
    return render_report(summarise(meta, history), meta, history, folder.read_timeline(run_dir))

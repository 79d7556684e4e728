"""A run as its folder holds it, and all that is made from that: the summary, the report, and what trackers get."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from rlprof_tracking.analysis.history import History
from rlprof_tracking.analysis.metrics import replay, run_metrics, run_params
from rlprof_tracking.analysis.summary import summarise
from rlprof_tracking.records import folder
from rlprof_tracking.records.keys import PREFIX, RUN_PREFIX
from rlprof_tracking.records.meta import RunMeta
from rlprof_tracking.records.origin import run_id
from rlprof_tracking.records.own_files import OwnFiles, usual_name
from rlprof_tracking.records.timeline import Timeline
from rlprof_tracking.records.update import RunInfo, Snapshot, Update
from rlprof_tracking.report.embed import as_frame, findings_text

#: Told of a folder that is about to be loaded, for which this process may still hold something back.
before_loading: list[Callable[[Path], None]] = []


class Run:
    """What `load_run` returns. `run_dir` and `summary()` are public, and a notebook shows it as the report."""

    def __init__(self, run_dir: Path, meta: RunMeta, history: History, timeline: Timeline) -> None:
        self.run_dir = run_dir
        self.meta = meta
        self.history = history
        self.timeline = timeline

    def summary(self) -> dict[str, Any]:
        """The same as `summary.json`."""
        return summarise(self.meta, self.history)

    def info(self) -> RunInfo:
        meta = self.meta
        # These two change no measurement, so they are not among the settings by which runs are compared.
        terms = {"target_return": meta.target_return, "price_per_hour": meta.price_per_hour}
        params = run_params(meta) | {PREFIX + name: value for name, value in terms.items() if value is not None}
        return RunInfo(meta.name, self.run_dir, params, meta.tags, meta.trackers, run_id(meta), meta.started_unix_ms)

    def assume_figures_shown(self) -> None:
        """Releases up to 0.2.0 did not note which figures a tracker has, so take them to be those of the stored run."""
        if all("shown" in location for location in self.meta.trackers.values()):
            return
        metrics, texts = run_metrics(self.meta, self.history)
        shown = {"metrics": sorted(metrics), "texts": sorted(texts)}
        self.meta.trackers = {name: {"shown": shown, **location} for name, location in self.meta.trackers.items()}

    def updates(self, start: int = 0, brief: bool = False) -> Iterator[Update]:
        return replay(self.meta, folder.read_windows(self.run_dir), start, brief)

    def snapshot(self, summary: dict[str, Any], files: Mapping[str, str], urgent: bool = False) -> Snapshot:
        metrics, texts = run_metrics(self.meta, self.history)
        texts.update(status=self.meta.status, findings=findings_text(summary))
        ranks = self.history.totals()
        return Snapshot(
            self.meta.status,
            sum(rank.step for rank in ranks),
            self.history.highest_step,
            ranks[0].unix_ms or self.meta.started_unix_ms,
            {RUN_PREFIX + key: value for key, value in metrics.items()},
            {RUN_PREFIX + key: text for key, text in texts.items()},
            files,
            urgent,
        )

    def _report(self, summary: dict[str, Any]) -> str:
        from rlprof_tracking.report.html import render_report

        return render_report(summary, self.meta, self.history, self.timeline)

    def _repr_html_(self) -> str:
        return as_frame(self._report(self.summary()))

    def live_files(self, summary: dict[str, Any]) -> dict[str, str]:
        """Those that are kept current while the run goes on, by name."""
        return {folder.REPORT: self._report(summary), folder.SUMMARY: json.dumps(summary, indent=2, allow_nan=False)}

    def derived_files(self, summary: dict[str, Any]) -> dict[str, str | bytes]:
        """The files that follow from the windows and the timeline, by name."""
        from rlprof_tracking.report.perfetto import perfetto_trace

        return {**self.live_files(summary), folder.TRACE: perfetto_trace(self.timeline, self.meta.name)}

    def write_derived(self, summary: dict[str, Any]) -> Path:
        """Returns the report's path."""
        own_files = OwnFiles(self.run_dir)
        paths = {name: own_files.write(name, content) for name, content in self.derived_files(summary).items()}
        return paths[folder.REPORT]


def new_run(run_dir: Path) -> Run:
    meta = RunMeta(name=run_dir.name, started_unix_ms=int(time.time() * 1000))
    return Run(run_dir, meta, History(), Timeline())


def read_run(run_dir: Path) -> Run:
    meta = folder.read_meta(run_dir)
    history = History(folder.read_windows(run_dir))
    return Run(run_dir, meta, history, folder.read_timeline(run_dir))


def load_run(path: str | os.PathLike[str]) -> Run:
    """Read a run folder, also of a run that is still going or was killed.

    Raises:
        FileNotFoundError: If there is no such folder.
        ValueError: If it is not a run folder, is damaged, or has a newer format.
    """
    run_dir = Path(path).expanduser()
    if run_dir.is_file() and usual_name(run_dir) in (folder.META, folder.SUMMARY, folder.WINDOWS, folder.REPORT):
        run_dir = run_dir.parent
    for prepare in before_loading:
        prepare(run_dir)
    return read_run(run_dir)

"""A run as its folder holds it, and all that is made from that: the summary, the report, and what trackers get."""

from __future__ import annotations

import json
import os
import shutil
import tempfile
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from rlprof_tracking.analysis.history import History
from rlprof_tracking.analysis.metrics import replay, run_metrics, run_params
from rlprof_tracking.analysis.summary import summarise
from rlprof_tracking.live import sources
from rlprof_tracking.records import folder
from rlprof_tracking.records.keys import PREFIX, RUN_PREFIX
from rlprof_tracking.records.meta import RunMeta
from rlprof_tracking.records.origin import run_id
from rlprof_tracking.records.own_files import OwnFiles, usual_name
from rlprof_tracking.records.timeline import Timeline
from rlprof_tracking.records.update import RunInfo, Snapshot, Update
from rlprof_tracking.report.embed import as_frame, findings_text, roles_text
from rlprof_tracking.trainer_logs.gathering import NoTimersError
from rlprof_tracking.trainer_logs.step_times import StepTimes
from rlprof_tracking.trainer_logs.stores import Kind, kind_of

#: Told of a folder that is about to be loaded, for which this process may still hold something back.
before_loading: list[Callable[[Path], None]] = []


class Run:
    """What `load_run` returns. `run_dir` and `summary()` are public, and a notebook shows it as the report."""

    def __init__(self, run_dir: Path, meta: RunMeta, history: History, timeline: Timeline) -> None:
        self.run_dir = run_dir
        self.meta = meta
        self.history = history
        self.timeline = timeline
        self.is_temporary = False  #: its folder was made for this object, and goes with it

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
        if roles := roles_text(summary):
            texts["roles"] = roles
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


def load_run(path: str | os.PathLike[str], *, trainer: str | None = None, tracking_uri: str | None = None) -> Run:
    """Read a run folder, also of a run that is still going or was killed, or a run that was never profiled.

    Args:
        path: A run folder, or "latest"; a trainer's console log, JSON lines, TensorBoard folder or W&B run folder;
            "mlflow:RUN_ID"; or "wandb:ENTITY/PROJECT/ID".
        trainer: The name of the trainer that wrote a log, or a TOML file with its table. By default its keys tell.
        tracking_uri: Where "mlflow:RUN_ID" is.

    Raises:
        FileNotFoundError: If there is no such file or folder.
        ValueError: If it is none of these, is damaged, or has a newer format.
    """
    path = sources.resolve(os.fspath(path))
    if sources.is_remote(path):
        return _fetch_run(path, trainer, tracking_uri)
    run_dir = Path(path).expanduser()
    if run_dir.is_file() and usual_name(run_dir) in (folder.META, folder.SUMMARY, folder.WINDOWS, folder.REPORT):
        run_dir = run_dir.parent
    for prepare in before_loading:
        prepare(run_dir)
    if logs := sources.logs_in(run_dir):
        try:
            return _only_run(run_dir, logs, trainer)
        except NoTimersError:
            if not sources.holds_runs(run_dir):  # otherwise the error below names one of them
                raise
    return read_run(run_dir)


def _only_run(path: Path, logs: Sequence[Path], trainer: str | None) -> Run:
    if len(logs) == 1:
        return _fetch_run(str(logs[0]), trainer, None)
    (log, run), *others = islice(each_once(_load_logs(logs, trainer)), 2)
    if others:
        raise ValueError(f"{path} is not a run folder, and holds several runs' logs; name one, such as {log}")
    return run


def load_runs(source: str, *, trainer: str | None = None, tracking_uri: str | None = None) -> Iterator[tuple[str, Run]]:
    """As `load_run`, but a folder may hold many logs. Gives each run with the argument that would name it alone."""
    logs = [] if sources.is_remote(source) else sources.logs_in(Path(source).expanduser())
    if len(logs) < 2:
        yield source, load_run(source, trainer=trainer, tracking_uri=tracking_uri)
    else:
        yield from each_once(_load_logs(logs, trainer))


def _load_logs(logs: Sequence[Path], trainer: str | None) -> Iterator[tuple[Path, Run]]:
    """Those with a trainer's timers, of which there must be one."""
    lacks = []
    for log in logs:
        try:
            yield log, _fetch_run(str(log), trainer, None)
        except NoTimersError as error:
            lacks.append(error)
    if len(lacks) == len(logs):
        raise lacks[0]


def each_once(logged: Iterable[tuple[Path, Run]], profiled: Sequence[StepTimes] = ()) -> Iterator[tuple[str, Run]]:
    """Without the runs that an earlier log of another kind has given, or that are among the `profiled`."""
    known: list[tuple[Kind, StepTimes]] = []
    for log, run in logged:
        kind = kind_of(log)
        times = step_times(run.run_dir)
        if any(times.is_of_same_run(other) for other_kind, other in known if other_kind != kind):
            continue
        known.append((kind, times))
        if not any(map(times.is_of_same_run, profiled)):
            yield str(log), run


def step_times(run_dir: Path) -> StepTimes:
    return StepTimes(folder.read_meta(run_dir).framework, folder.read_windows(run_dir))


def _fetch_run(source: str, trainer: str | None, tracking_uri: str | None) -> Run:
    scratch = Path(tempfile.mkdtemp(prefix="rlprof-"))
    try:
        run = read_run(sources.fetch_into(scratch, source, trainer, tracking_uri))
    except BaseException as error:
        shutil.rmtree(scratch)
        if type(error) is ValueError:  # the user knows nothing of the scratch folder
            raise ValueError(str(error).replace(str(scratch / "rlprof"), source)) from None
        raise
    run.is_temporary = True
    weakref.finalize(run, shutil.rmtree, scratch, ignore_errors=True)
    return run

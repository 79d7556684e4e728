"""Finds the runs under some folders and in MLflow, each once, and reads what they used."""

from __future__ import annotations

import contextlib
import json
import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rlprof_tracking.accounting.fleet import MlflowRun, read_mlflow_runs
from rlprof_tracking.accounting.usage import AMOUNTS, OUTCOME, RunUsage, add_up_usage, env_id, most_wasteful, usage_of
from rlprof_tracking.analysis.compare.grouping import seed_of
from rlprof_tracking.analysis.compare.learning import Attempt, shared_target
from rlprof_tracking.analysis.compute import compute_report
from rlprof_tracking.analysis.returns import SPENDING, LearningCurve, episode_return
from rlprof_tracking.live.run import Run, each_once, load_run, load_runs, read_run, step_times
from rlprof_tracking.live.sources import MLFLOW, holds_runs, is_remote, logs_in, resolve
from rlprof_tracking.records import folder
from rlprof_tracking.records.meta import RunMeta
from rlprof_tracking.records.origin import ORIGIN, run_id
from rlprof_tracking.records.redaction import redact
from rlprof_tracking.records.window import WindowSum
from rlprof_tracking.trackers.mlflow_fetch import fetch_labels, search_runs
from rlprof_tracking.trainer_logs.gathering import NoTimersError
from rlprof_tracking.trainer_logs.step_times import StepTimes
from rlprof_tracking.trainer_logs.stores import kind_of

#: Windows that take less room than this are read about as fast as the summary that was derived from them.
_SMALL_BYTES = 16_384
_LOG_ENDINGS = (".log", ".gz", ".out", ".jsonl")
_ALWAYS_REPORTED = ("wall_hours", "cpu_cores", "cpu_core_hours", "env_steps")


@dataclass(frozen=True)
class _Stored:
    path: Path
    meta: RunMeta
    size: int  #: of the windows


class Inventory:
    """Is given the sources of runs, and then asked for the result of `rlprof usage --json`."""

    def __init__(self, trainer: str | None, tracking_uri: str | None, warn: Callable[[str], None]) -> None:
        self._trainer = trainer
        self._tracking_uri = tracking_uri
        self._warn = warn
        self._sources: list[str] = []
        self._roots: list[Path] = []
        self._fetched: dict[str, Run] = {}  # by source; their folders last as long as they do
        self._in_mlflow: list[MlflowRun] = []

    def add(self, source: str) -> None:
        source = resolve(source)
        self._sources.append(source)
        path = Path(source).expanduser()
        if not is_remote(source) and (holds_runs(path) or not logs_in(path)):
            self._roots.append(path)
            return
        try:
            self._fetched.update(load_runs(source, trainer=self._trainer, tracking_uri=self._tracking_uri))
        except NoTimersError:
            if not path.is_dir():
                raise

    def add_search(self, experiments: Sequence[str], query: str) -> None:
        self._sources.append("the MLflow runs found")
        self._in_mlflow = [MlflowRun(run) for run in search_runs(experiments, query, self._tracking_uri)]

    def usage(self, by: str | None, target: float | None, top: int | None) -> dict[str, Any]:
        """By default the target is the runs' own, if they share it and an env."""
        skipped: dict[Path | str, str] = {}
        self._add_logs_beside_runs()
        found = _find_runs([*self._roots, *(run.run_dir for run in self._fetched.values())], skipped)
        metas = [copies[0].meta for copies in found] + [run.meta for run in self._in_mlflow if run.meta.settings]
        if target is None and len({env_id(meta) for meta in metas}) == 1:
            target = shared_target(metas)
        runs, copies = _read_runs(found, target, top is not None, skipped)
        runs = self._under_their_sources(runs)
        for path, reason in skipped.items():
            self._warn(f"skipped {path}: {reason}")
        unmeasured = self._add_from_mlflow(runs, target, skipped)
        if not runs:
            what = "no readable run" if skipped else "no run"
            raise ValueError(f"there is {what} under {', '.join(self._sources)}")
        tags = sorted({tag for run in runs for tag in run.meta.tags})
        if by is not None and by not in tags:
            self._warn(f"no run has the tag {by!r}; their tags: {', '.join(tags) or 'none'}")
        unread = [{"path": str(path), "reason": reason} for path, reason in skipped.items()]
        ranking = {} if top is None else most_wasteful([*runs, *unmeasured], top)
        return {**add_up_usage(runs, by, target), **ranking, "copies": copies, "skipped": unread}

    def _add_logs_beside_runs(self) -> None:
        """In a folder that holds both, the logs of runs that were not profiled."""
        logs = [log for root in self._roots for log in _logs_beside_runs(root)]
        logged = []
        for path in sorted(logs, key=kind_of):
            with contextlib.suppress(ValueError, OSError, ImportError):  # most files are no trainer's log
                logged.append((path, load_run(path, trainer=self._trainer)))
        if not logged:
            return
        profiled = [times for root in self._roots for times in _timed_by_trainers(root)]
        self._fetched.update(each_once(logged, profiled))

    def _under_their_sources(self, runs: Sequence[RunUsage]) -> list[RunUsage]:
        """A run that was fetched lies in a scratch folder, which is of no use to the reader."""
        sources = {str(run.run_dir): source for source, run in self._fetched.items()}
        named = [replace(run, source=sources.get(run.source, run.source)) for run in runs]
        return [replace(run, name=self._mlflow_name(run.source)) for run in named]

    def _mlflow_name(self, source: str) -> str:
        if not source.startswith(MLFLOW):
            return ""
        return redact(fetch_labels(source.removeprefix(MLFLOW), self._tracking_uri).get("mlflow.runName", ""))

    def _add_from_mlflow(
        self, runs: list[RunUsage], target: float | None, skipped: dict[Path | str, str]
    ) -> list[RunUsage]:
        """Adds those that `runs` lacks. Returns those of which nothing was measured."""
        known = {run_id(run.meta) for run in runs} | {run.source for run in runs}
        others = [run for run in self._in_mlflow if not known & {run_id(run.meta), run.source}]
        unmeasured = []
        for run, usage in zip(others, read_mlflow_runs(others, target, self._trainer, self._tracking_uri), strict=True):
            if isinstance(usage, str):
                skipped[run.source] = usage
                unmeasured.append(run.unmeasured_row())
            else:
                runs.append(usage)
        return unmeasured


def _logs_beside_runs(root: Path) -> Iterator[Path]:
    if not root.is_dir() or folder.holds_run(root):
        return
    for entry in sorted(root.iterdir()):
        is_ours = entry.is_dir() and (folder.holds_run(entry) or holds_runs(entry) or any(entry.rglob(ORIGIN)))
        if not is_ours and (entry.is_dir() or entry.suffix in _LOG_ENDINGS):
            yield from logs_in(entry)


def _timed_by_trainers(root: Path) -> Iterator[StepTimes]:
    """The runs of ours in it of which a trainer may have a log with the same times."""
    for meta_path in root.rglob(folder.META):
        with contextlib.suppress(ValueError, OSError):
            if b'"timed_by_trainer": true' in meta_path.read_bytes():
                yield step_times(meta_path.parent)


def read_usage(path: Path) -> RunUsage:
    """Of one run folder, with its outcome."""
    return _usage(_Stored(path, folder.read_meta(path), folder.windows_size(path)), None, with_outcome=True)


def _find_runs(roots: Sequence[Path], skipped: dict[Path | str, str]) -> list[list[_Stored]]:
    """The folders of each run."""
    # Trackers copy a run's files, at each stop of a run that is resumed. All copies begin alike.
    alike: defaultdict[tuple[str, int, bytes], list[_Stored]] = defaultdict(list)
    for path in _run_folders(roots, skipped):
        try:
            meta = folder.read_meta(path)
            if not folder.source_path(path, folder.WINDOWS).is_file():
                raise ValueError(f"it has no {folder.WINDOWS}")
            with folder.source_path(path, folder.WINDOWS).open("rb") as windows:
                first_line = windows.readline(folder.MAX_LINE_BYTES)
                size = windows.seek(0, os.SEEK_END)
            alike[meta.name, meta.started_unix_ms, first_line].append(_Stored(path, meta, size))
        except (ValueError, OSError) as error:
            skipped[path] = str(error)
    return list(alike.values())


def _read_runs(
    found: Sequence[list[_Stored]], target: float | None, with_outcome: bool, skipped: dict[Path | str, str]
) -> tuple[list[RunUsage], int]:
    """The runs, and how many more folders repeat one of them."""
    runs = []
    repeats = 0
    for copies in found:
        # The longest is the latest. Among equals the run's own folder, which knows whether it is still going.
        copies.sort(key=lambda stored: (stored.size, stored.path.name == stored.meta.name))
        while copies:
            stored = copies.pop()
            try:
                runs.append(_usage(stored, target, with_outcome))
            except (ValueError, OSError) as error:
                skipped[stored.path] = str(error)
            else:
                repeats += len(copies)
                break
    return runs, repeats


def _run_folders(roots: Sequence[Path], skipped: dict[Path | str, str]) -> Iterator[Path]:
    def note(error: OSError) -> None:
        skipped[Path(error.filename)] = error.strerror or str(error)

    seen: set[str] = set()
    for root in roots:
        if not root.is_dir():
            raise ValueError(f"{root} {'is not a folder' if root.exists() else 'does not exist'}")
        for path, folders, files in os.walk(root, onerror=note, followlinks=True):
            real = os.path.realpath(path)
            if real in seen:
                folders.clear()
                continue
            seen.add(real)
            folders.sort()
            if folder.META in files or folder.WINDOWS in files:
                yield Path(path)


def _usage(stored: _Stored, target: float | None, with_outcome: bool) -> RunUsage:
    usage = _from_summary(stored, target) if with_outcome or stored.size > _SMALL_BYTES else None
    if with_outcome and (usage is None or "recoverable_hours" not in usage.outcome):  # earlier releases lack that
        usage = usage_of(read_run(stored.path), target)
    return replace(usage or _from_windows(stored, target), source=str(stored.path))


def _from_windows(stored: _Stored, target: float | None) -> RunUsage:
    # A `History` would also make series, which cost more than all the rest in a short run.
    sums: defaultdict[int, WindowSum] = defaultdict(WindowSum, {0: WindowSum()})
    curve = LearningCurve()
    for window in folder.read_windows(stored.path):
        sums[window.rank].add(window, returns=window.returns[-1:])
        if target is not None and window.rank == 0:
            curve.add(window)
    ranks = [sums[rank].total() for rank in sorted(sums)]
    attempt = None if target is None else Attempt.of(curve, ranks, target, seed_of(stored.meta))
    return RunUsage(stored.meta, compute_report(ranks, stored.meta), episode_return(ranks), attempt)


def _summarised(meta: RunMeta, summary: Mapping[str, Any], target: float | None) -> RunUsage:
    """Raises `LookupError` if the summary does not tell of `target`, and `ValueError` if it is not sound."""
    compute = summary["compute"]
    mean = summary.get("episode_return")
    attempt = None
    if target is not None and mean is None:
        attempt = Attempt(None, {}, None)
    elif target is not None:
        result = summary["to_target"]
        if result["target_return"] != target:
            raise LookupError(target)
        if result["reached"]:
            spent = {name: result[name] for name in SPENDING}
        else:
            spent = {name: compute.get(name) or None for name in SPENDING}
        currency = compute.get("currency", "") if "cost" in compute else None
        attempt = Attempt(bool(result["reached"]), spent, currency, seed_of(meta))
    outcome = {key: summary[key] for key in OUTCOME if key in summary}
    figures = [mean, *map(outcome.get, ("recoverable_hours", "recoverable_cost", "steps_per_s"))]
    figures += attempt.spent.values() if attempt else ()
    if not all(figure is None or math.isfinite(figure) for figure in figures):
        raise ValueError("a figure is not finite")
    return RunUsage(meta, compute, mean, attempt, outcome)


def _from_summary(stored: _Stored, target: float | None) -> RunUsage | None:
    """From `summary.json`, if that is sound and covers every window."""
    summary_path = stored.path / folder.SUMMARY
    windows_path = folder.source_path(stored.path, folder.WINDOWS)
    try:
        summary = json.loads(summary_path.read_bytes())
        compute: dict[str, Any] = summary["compute"]
        amounts = [compute[name] for name in _ALWAYS_REPORTED]
        amounts += [compute.get(name, 0) for name in (*AMOUNTS, "cost")]
        amounts += compute.get("cost_by_currency", {}).values()
        is_sound = all(0 <= amount < math.inf for amount in amounts)
        if not is_sound or stored.meta.status == "running" or summary["status"] != stored.meta.status:
            return None
        usage = _summarised(stored.meta, summary, target)
        is_newer = summary_path.stat().st_mtime_ns >= windows_path.stat().st_mtime_ns
        has_last_step = folder.last_window(stored.path).step == compute["env_steps"] > 0
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None  # it is only derived; the windows decide whether the run is damaged
    # Either sign can be missing from a good summary: copying changes file times, and the steps of a loaded model or
    # of many ranks are not the run's. But a run that was resumed and killed keeps an old summary, so it needs both.
    if stored.meta.status == "interrupted":
        return usage if is_newer and has_last_step else None
    return usage if is_newer or has_last_step else None

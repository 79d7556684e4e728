"""Reads the runs that a command names: folders, folders of runs, trainers' logs, and runs in a tracker."""

from __future__ import annotations

import argparse
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from rlprof_tracking.analysis.compare.grouping import settings_of, value_of
from rlprof_tracking.analysis.compare.learning import shared_target
from rlprof_tracking.analysis.compare.runs import ComparedRun
from rlprof_tracking.live.run import Run, load_run, load_runs
from rlprof_tracking.live.sources import MLFLOW, is_remote
from rlprof_tracking.records.folder import META, WINDOWS
from rlprof_tracking.trackers.mlflow_fetch import fetch_labels, search_runs
from rlprof_tracking.trainer_logs.gathering import NoTimersError

RUN_HELP = "a run folder, a trainer's log, TensorBoard folder or W&B folder, mlflow:RUN_ID or wandb:ENTITY/PROJECT/ID"


def add_source_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--trainer", metavar="NAME", help="the trainer that wrote a log, or a TOML file (default: its keys tell)")
    add("--tracking-uri", metavar="URI", help="where mlflow:RUN_ID is (default: MLFLOW_TRACKING_URI, or ./mlflow.db)")


def named_run(source: str, args: argparse.Namespace) -> Run:
    return load_run(source, trainer=args.trainer, tracking_uri=args.tracking_uri)


class RunSources:
    """Collects runs, holding only one of them whole at a time.

    Args:
        keys: Those of `--by`. A run from MLflow takes any that it lacks from the user's own tags and parameters.
        target: That of `--target-return`.
    """

    def __init__(
        self, trainer: str | None, tracking_uri: str | None, keys: Sequence[str], target: float | None
    ) -> None:
        self.notes: list[str] = []
        self._tracking_uri = tracking_uri
        self._trainer = trainer
        self._keys = keys
        self._given_target = target
        self._runs: list[ComparedRun] = []  # each under the argument that would name it alone

    def add(self, source: str) -> None:
        inner = [self._read(str(folder)) for folder in _run_folders_in(source)]
        if not inner:
            found = load_runs(source, trainer=self._trainer, tracking_uri=self._tracking_uri)
            inner = [self._cut_down(name, run) for name, run in found]
        self._runs += sorted(inner, key=lambda run: run.meta.started_unix_ms)

    def add_search(self, experiments: Sequence[str], query: str) -> None:
        found = search_runs(experiments, query, self._tracking_uri)
        if not found:
            raise ValueError("no MLflow run matches; check --experiment and --search")
        known = {run.name for run in self._runs}
        unprofiled = 0
        for run_id in found:
            try:
                if MLFLOW + run_id not in known:
                    self._runs.append(self._read(MLFLOW + run_id))
            except NoTimersError:
                unprofiled += 1
        if unprofiled == len(found):
            raise ValueError(
                f"none of the {unprofiled} MLflow runs found has a stored profile; check --experiment and --search"
            )
        if unprofiled:
            how_many = f"{unprofiled} of the {len(found)} MLflow runs found"
            self.notes.append(f"left out for want of a stored profile: {how_many}")

    def finish(self) -> tuple[list[ComparedRun], float | None]:
        """The runs under their own names, and the target: the one given, or else the runs' own if they agree."""
        runs = self._runs
        target = self._given_target
        if target is None:
            target = shared_target(run.meta for run in runs)
        if target is not None:
            # A run that has no target of its own was read before that of the others was known.
            runs = [run if run.target == target else self._read(run.name, target) for run in runs]
        counts = Counter(run.meta.name for run in runs)
        for run in runs:
            # A run whose name does not tell it from the others goes by where it came from.
            if run.meta.name and counts[run.meta.name] == 1:
                run.name = run.meta.name
        return runs, target

    def _read(self, source: str, target: float | None = None) -> ComparedRun:
        run = load_run(source, trainer=self._trainer, tracking_uri=self._tracking_uri)
        return self._cut_down(source, run, target)

    def _cut_down(self, source: str, run: Run, target: float | None = None) -> ComparedRun:
        if source.startswith(MLFLOW) and self._keys:
            self._take_labels(source.removeprefix(MLFLOW), run)
        choices = (target, self._given_target, run.meta.target_return)
        chosen = next((choice for choice in choices if choice is not None), None)
        return ComparedRun(source, run.meta, run.history, chosen)

    def _take_labels(self, run_id: str, run: Run) -> None:
        labels = fetch_labels(run_id, self._tracking_uri)
        settings = settings_of(run.meta, run.history.totals())
        for key in self._keys:
            if key in labels and value_of(settings, key) is None:
                run.meta.tags[key] = labels[key]


def _run_folders_in(source: str) -> list[Path]:
    """Empty unless `source` is a folder of runs."""
    if is_remote(source):
        return []
    path = Path(source).expanduser()
    if (path / META).exists() or (path / WINDOWS).exists():
        return []
    return [meta.parent for meta in sorted(path.glob(f"*/{META}"))]

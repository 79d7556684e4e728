"""Reads the runs that `rlprof compare` names: folders, folders of runs, and runs in MLflow."""

from __future__ import annotations

import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from rlprof_tracking.analysis.compare.grouping import settings_of, value_of
from rlprof_tracking.analysis.compare.learning import shared_target
from rlprof_tracking.analysis.compare.runs import ComparedRun
from rlprof_tracking.live.run import Run, load_run
from rlprof_tracking.records.folder import META, WINDOWS
from rlprof_tracking.trackers.mlflow_fetch import NotProfiledError, fetch_run, search_runs

_MLFLOW = "mlflow:"


class RunSources:
    """Collects runs, holding only one of them whole at a time.

    Args:
        keys: Those of `--by`. A run from MLflow takes any that it lacks from the user's own tags and parameters.
        target: That of `--target-return`.
    """

    def __init__(self, tracking_uri: str | None, keys: Sequence[str], target: float | None) -> None:
        self.notes: list[str] = []
        self._tracking_uri = tracking_uri
        self._keys = keys
        self._given_target = target
        self._runs: list[ComparedRun] = []  # each under the argument that would name it alone

    def add(self, source: str) -> None:
        inner = [self._read(str(folder)) for folder in _run_folders_in(source)]
        inner.sort(key=lambda run: run.meta.started_unix_ms)
        self._runs += inner or [self._read(source)]

    def add_search(self, experiments: Sequence[str], query: str) -> None:
        found = search_runs(experiments, query, self._tracking_uri)
        if not found:
            raise ValueError("no MLflow run matches; check --experiment and --search")
        known = {run.name for run in self._runs}
        unprofiled = 0
        for run_id in found:
            try:
                if _MLFLOW + run_id not in known:
                    self._runs.append(self._read(_MLFLOW + run_id))
            except NotProfiledError:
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
        run = self._fetch(source) if source.startswith(_MLFLOW) else load_run(source)
        choices = (target, self._given_target, run.meta.target_return)
        chosen = next((choice for choice in choices if choice is not None), None)
        return ComparedRun(source, run.meta, run.history, chosen)

    def _fetch(self, source: str) -> Run:
        with tempfile.TemporaryDirectory() as scratch:
            folder, labels = fetch_run(source.removeprefix(_MLFLOW), Path(scratch), self._tracking_uri)
            try:
                run = load_run(folder)
            except ValueError as error:
                raise ValueError(str(error).replace(str(folder), source)) from None
        settings = settings_of(run.meta, run.history.totals())
        for key in self._keys:
            if key in labels and value_of(settings, key) is None:
                run.meta.tags[key] = labels[key]
        return run


def _run_folders_in(source: str) -> list[Path]:
    """Empty unless `source` is a folder of runs."""
    if source.startswith(_MLFLOW):
        return []
    path = Path(source).expanduser()
    if (path / META).exists() or (path / WINDOWS).exists():
        return []
    return [meta.parent for meta in sorted(path.glob(f"*/{META}"))]

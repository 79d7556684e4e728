"""What the runs of an MLflow experiment used.

A profiled run has its figures among its metrics, which come with the search's answer. Only the others are fetched.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from rlprof_tracking.accounting.usage import AMOUNTS, RunUsage, usage_of
from rlprof_tracking.analysis.compare.grouping import seed_of
from rlprof_tracking.analysis.compare.learning import Attempt
from rlprof_tracking.analysis.returns import SPENDING
from rlprof_tracking.live.run import load_run
from rlprof_tracking.live.sources import MLFLOW
from rlprof_tracking.records.keys import PREFIX, RUN_PREFIX
from rlprof_tracking.records.meta import STATUSES, RunMeta
from rlprof_tracking.records.redaction import redact, redact_tags
from rlprof_tracking.trackers.mlflow_fetch import client_settings
from rlprof_tracking.trainer_logs.table import tables_for

_FETCHES_AT_ONCE = 8
#: Our params that are no settings of the training; nor is any with a slash in its name.
_NOT_SETTINGS = {
    "run_id", "run_name", "framework", "script", "git_commit", "device", "cpu_cores", "world_size", "gpu_count",
    "env_id", "n_envs", "env_kind", "target_return", "price_per_hour",
}  # fmt: skip
_STATUSES = {"FINISHED": "finished", "FAILED": "failed", "KILLED": "interrupted"}


class MlflowRun:
    """One that a search has found."""

    def __init__(self, run: Any) -> None:
        self.source = MLFLOW + run.info.run_id
        self.name = redact(run.info.run_name or run.info.run_id)
        self._run = run
        self._figures = {
            key: value for key, value in _under(RUN_PREFIX, run.data.metrics).items() if math.isfinite(value)
        }
        self._texts = _under(RUN_PREFIX, run.data.tags)
        self._params = _under(PREFIX, run.data.params) | _under(f"{PREFIX}changed/", run.data.tags)
        self.meta = self._meta()

    def _meta(self) -> RunMeta:
        params = self._params
        info = self._run.info
        name, _, started = params.get("run_id", "").rpartition("@")
        status = self._texts.get("status")
        if status not in STATUSES or (status == "running" and info.status != "RUNNING"):
            status = _STATUSES.get(info.status, "running")
        users_tags = {
            key: value for key, value in self._run.data.tags.items() if not key.startswith((PREFIX, "mlflow."))
        }
        return RunMeta(
            name=name or self.name,
            status=str(status),
            started_unix_ms=int(started) if started.isdecimal() else info.start_time or 0,
            script=params.get("script", ""),
            env={"id": params.get("env_id"), "n_envs": params.get("n_envs")},
            settings={key: value for key, value in params.items() if "/" not in key and key not in _NOT_SETTINGS},
            tags=redact_tags(users_tags | _under(f"{PREFIX}tag/", self._run.data.tags)),
            target_return=float(params["target_return"]) if "target_return" in params else None,
        )

    def listed_usage(self, target: float | None) -> RunUsage | None:
        """From its metrics, if they tell all. They do not for an earlier release's run, or for another target."""
        figures = self._figures
        predates_ranking = "max_speedup" in figures and "recoverable_hours" not in figures
        has_other_target = target is not None and target != self.meta.target_return and "episode_return" in figures
        if "cpu_core_hours" not in figures or predates_ranking or has_other_target:
            return None
        compute: dict[str, Any] = {name: figures[name] for name in (*AMOUNTS, "cost") if name in figures}
        compute.update({name: self._texts[name] for name in ("currency", "gpu_model") if name in self._texts})
        compute.update(
            env_steps=int(figures.get("env_steps", 0)),
            busy_cpu_core_hours=figures["cpu_core_hours"] * figures.get("cpu_util_pct", 0) / 100,
            cpu_cores=float(self._params.get("cpu_cores", 0)) * int(self._params.get("world_size", 1)) or None,
            gpu_count=int(self._params.get("gpu_count", 0)) or None,
            algorithm=self._params.get("algorithm"),
        )
        attempt = None if target is None else self._attempt(compute)
        outcome = {**figures, **self._texts}
        return RunUsage(self.meta, compute, figures.get("episode_return"), attempt, outcome, self.source, self.name)

    def _attempt(self, compute: Mapping[str, Any]) -> Attempt:
        reached = self._figures.get("target_reached")
        if reached is None:
            return Attempt(None, {}, None)
        spent = {name: self._figures.get(f"{name}_to_target") if reached else compute.get(name) for name in SPENDING}
        currency = compute.get("currency", "") if "cost" in compute else None
        return Attempt(bool(reached), spent, currency, seed_of(self.meta))

    def may_tell_more(self, trainer: str | None) -> bool:
        """Whether it was profiled, or has a known trainer's timers."""
        tables = tables_for(trainer)
        return bool(self._figures) or any(table.own_key(key) for key in self._run.data.metrics for table in tables)

    def unmeasured_row(self) -> RunUsage:
        """For a run of which MLflow knows only how long it was open."""
        info = self._run.info
        compute = {"wall_hours": (info.end_time - info.start_time) / 3.6e6} if info.end_time and info.start_time else {}
        return RunUsage(self.meta, compute, None, None, {}, self.source, self.name)


def _under(prefix: str, values: Mapping[str, Any]) -> dict[str, Any]:
    return {key.removeprefix(prefix): value for key, value in values.items() if key.startswith(prefix)}


def read_mlflow_runs(
    runs: Sequence[MlflowRun], target: float | None, trainer: str | None, tracking_uri: str | None
) -> list[RunUsage | str]:
    """For each run its usage, or why that is unknown."""

    def read(run: MlflowRun) -> RunUsage | str:
        if (usage := run.listed_usage(target)) is not None:
            return usage
        if not run.may_tell_more(trainer):
            return "it was not profiled, and has no timers of a known trainer"
        try:
            usage = usage_of(load_run(run.source, trainer=trainer, tracking_uri=tracking_uri), target)
        except (ValueError, OSError) as error:
            return str(error)
        usage.meta.tags = {**run.meta.tags, **usage.meta.tags}
        return replace(usage, source=run.source, name=run.name)

    with client_settings(), ThreadPoolExecutor(_FETCHES_AT_ONCE) as pool:
        return list(pool.map(read, runs))

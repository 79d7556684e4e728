"""Puts our figures into a W&B run that is open.

In the user's run we never commit a row and never pass `step=`: either would shift or drop the user's own rows.
Our values ride on the user's next row, with `rlprof/step` as their axis, and a table has every window. Their config is
theirs too, since scripts build models from it, so our settings go to the summary.
"""

from __future__ import annotations

import re
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from time import thread_time
from typing import Any

from rlprof_tracking.records.folder import REPORT
from rlprof_tracking.records.keys import PREFIX, RUN_PREFIX
from rlprof_tracking.records.own_files import usual_name
from rlprof_tracking.records.redaction import redact
from rlprof_tracking.records.update import RunInfo, Snapshot, Update
from rlprof_tracking.trackers.base import FullTracker, TrackerGone, TrackerOff, params_and_tags, prefixes, under
from rlprof_tracking.trackers.wandb_table import WindowTable

#: W&B keeps every version of the report and the table, so a new one waits until the run has grown by this share,
_MEDIA_GROWTH = 0.05
#: or by this long.
_MEDIA_GAP_MS = 600_000
#: The table also waits until the last one has cost no more than this share of a core.
_TABLE_BUDGET = 0.0005

# By the user's run, then by prefix, since each call of the training may bring a tracker of its own.
_tables: weakref.WeakKeyDictionary[Any, dict[str, WindowTable]] = weakref.WeakKeyDictionary()
_claiming = threading.Lock()


class _Rider(dict[str, Any]):
    """Values for a row that is the user's. W&B adds the time of each `log` call, which would replace that of theirs."""

    def copy(self) -> _Rider:
        return _Rider(self)

    def __setitem__(self, key: str, value: Any) -> None:
        if key != "_timestamp":
            super().__setitem__(key, value)


class WandbFeed(FullTracker):
    """With `commit`, each window is a row of its own. It leaves `run` open."""

    name = "wandb"

    def __init__(self, run: Any, owned: bool, commit: bool) -> None:
        self._run = run
        self._owned = owned
        self._commit = commit
        self._prefix = PREFIX
        self._table: WindowTable | None = None

    @property
    def location(self) -> dict[str, Any]:
        location = {"id": self._run.id, "project": self._run.project or None, "owned": self._owned}
        if not self._owned and self._run.name:
            location["run_name"] = redact(self._run.name)
        return location if self._prefix == PREFIX else {**location, "prefix": self._prefix}

    def open(self, run: RunInfo) -> None:
        self._check_open()
        self._run_name = run.name
        self._last_index = -1
        # By the run's own time.
        self._report_due_ms = 0.0
        self._table_due_ms = 0.0
        with _claiming:
            self._prefix = next(prefix for prefix in prefixes() if self._owned or self._is_free(prefix, run))
            self.describe(run)
        self._axis = f"{self._prefix}step"
        self._defined = {self._axis}
        self._run.define_metric(self._axis, hidden=True)
        self._set_summary({f"{RUN_PREFIX}status": "running"})
        if not self._commit:
            self._table = _tables.setdefault(self._run, {}).setdefault(self._prefix, WindowTable())

    def _is_free(self, prefix: str, run: RunInfo) -> bool:
        """Whether no other run was profiled under it. Release 0.2.0 said so in the config, and 0.1.0 only by name."""
        config = self._run.config
        claim = self._run.summary.get(f"{prefix}run_id", config.get(f"{prefix}run_id"))
        if claim is not None:
            return bool(claim == run.id)
        return bool(config.get(f"{prefix}run_name", run.name) == run.name)

    def describe(self, run: RunInfo) -> None:
        self._check_open()
        settings = {f"{PREFIX}run_id": run.id, **params_and_tags(run)}
        if self._owned:
            self._run.config.update(settings, allow_val_change=True)
        else:
            self._set_summary(settings)

    def _check_open(self) -> None:
        if self._run.disabled:
            raise TrackerOff("W&B is disabled")
        if self._run._is_finished:
            raise TrackerGone("the W&B run was finished before the profiler")

    def _set_summary(self, values: Mapping[str, Any]) -> None:
        self._run.summary.update(under(self._prefix, values))

    def recall(self, earlier: Callable[[], Iterable[Update]]) -> None:
        if self._table is not None and not self._table.rows:
            for update in earlier():
                self._add_to_table(update)

    def _add_to_table(self, update: Update) -> None:
        if self._table is not None:
            self._table.add(update.index, under("", _series(update)))

    def send(self, updates: Sequence[Update]) -> None:
        self._check_open()
        for update in updates:
            if update.index <= self._last_index:  # the batch failed further on, and has come again
                continue
            self._log(update)
            whole = {key: value for key, value in update.metrics.items() if key.startswith(RUN_PREFIX)}
            self._set_summary({**whole, **update.texts})
            for alert in update.alerts:
                title = f"rlprof: {alert['rule']}"[:63]
                self._run.alert(title=title, text=str(alert.get("message", "")), level="WARN", wait_duration=1)
            self._last_index = update.index

    def _log(self, update: Update) -> None:
        series = under(self._prefix, _series(update))
        # By name: of two patterns that match a key, such as ours and Lightning's `*`, W&B takes either.
        for key in sorted(series.keys() - self._defined):
            self._run.define_metric(key, step_metric=self._axis)
            self._defined.add(key)
        self._add_to_table(update)
        if self._commit:
            self._run.log({**series, "_timestamp": update.unix_ms / 1000}, commit=True)
        else:
            self._run.log(_Rider(series), commit=False)

    def take_snapshot(self, snapshot: Snapshot) -> None:
        self._check_open()
        self._set_summary({**snapshot.metrics, **snapshot.texts})
        self._withdraw([*snapshot.withdrawn_metrics, *snapshot.withdrawn_texts])
        if REPORT not in snapshot.files:
            return
        age_ms = snapshot.metrics.get(f"{RUN_PREFIX}total_time_ms", 0.0)
        gap_ms = min(age_ms * _MEDIA_GROWTH, _MEDIA_GAP_MS)
        if snapshot.urgent or age_ms >= self._report_due_ms:
            self._show_report(snapshot.files[REPORT])
            self._report_due_ms = age_ms + gap_ms
        if snapshot.urgent or age_ms >= self._table_due_ms:
            began_s = thread_time()
            self._show_table()
            cost_ms = 0 if snapshot.urgent else 1000 * (thread_time() - began_s)  # the first pays for imports
            self._table_due_ms = age_ms + max(gap_ms, cost_ms / _TABLE_BUDGET)

    def _withdraw(self, keys: Sequence[str]) -> None:
        for key, name in zip(keys, under(self._prefix, dict.fromkeys(keys)), strict=True):
            del self._run.summary[name]
            # A window's old value may still wait for the user's next row, from which it would return to the summary.
            if not key.startswith(RUN_PREFIX) and not self._commit:
                self._run.log(_Rider({name: None}), commit=False)

    def _show_report(self, page: str) -> None:
        import wandb

        self._set_summary({f"{PREFIX}report": wandb.Html(page, inject=False)})

    def _show_table(self) -> None:
        if self._table is not None and self._table.has_news:
            table, charts = self._table.for_wandb(self._prefix)
            # Logging makes the panels. They read the summary, which the row would reach only when the user logs.
            self._run.log(_Rider(charts), commit=False)
            self._run.summary.update({f"{key}_table": table for key in charts})
            self._set_summary({f"{PREFIX}windows": table})
            self._table.has_news = False

    def close(self, status: str, files: Sequence[Path]) -> None:
        import wandb

        self._check_open()
        self._set_summary({f"{RUN_PREFIX}status": status})
        by_name = {usual_name(path): path for path in files}
        if REPORT in by_name:
            self._show_report(by_name[REPORT].read_text("utf-8"))
        self._show_table()
        if files:
            run_name = re.sub(r"[^A-Za-z0-9_.-]", "_", self._run_name)[:100]
            artifact = wandb.Artifact(f"{self._prefix[:-1]}-{run_name}", type="rlprof")
            for name, path in by_name.items():
                artifact.add_file(str(path), PREFIX + name)
            self._run.log_artifact(artifact)


def _series(update: Update) -> dict[str, float]:
    of_window = {key: value for key, value in update.metrics.items() if not key.startswith(RUN_PREFIX)}
    return {**of_window, f"{PREFIX}step": update.step}

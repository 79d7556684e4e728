"""TensorBoard.

A second ordinary event file beside the user's makes TensorBoard's Python loader drop the user's points. So we write
through the user's own writer where there is one, and otherwise to a file in a folder of our own.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from rlprof_tracking.records.folder import REPORT
from rlprof_tracking.records.keys import PREFIX, RUN_PREFIX
from rlprof_tracking.records.origin import ORIGIN, OWN_EVENTS, Origin, read_origin, write_origin
from rlprof_tracking.records.own_files import OwnFiles, usual_name
from rlprof_tracking.records.redaction import redact
from rlprof_tracking.records.update import RunInfo, Snapshot, Update
from rlprof_tracking.trackers.base import FullTracker, params_and_tags, prefixes, require, under
from rlprof_tracking.trackers.markdown import escape, paragraphs
from rlprof_tracking.trackers.tensorboard_events import EventFile, Point, users_writer

_SORTED_BY = [RUN_PREFIX + key for key in ("idle_fraction_pct", "steps_per_s", "updates_per_s")]


class TensorBoardTracker(FullTracker):
    """Writes through `writer`, a `SummaryWriter`, or else to `tensorboard/` in the run folder."""

    name = "tensorboard"

    def __init__(self, writer: Any = None) -> None:
        if writer is None:
            require("tensorboard")
        self._writer = None if writer is None else users_writer(writer)
        self._prefix = PREFIX
        self._folder = None if self._writer is None else self._writer.folder  # of the events
        if self._folder and "://" not in self._folder:
            self._folder = str(Path(self._folder).resolve())
        self._place: Path | None = None  # of our files beside the events, where our tab finds the report
        self._is_prepared = False
        self._texts: dict[str, str] = {}  # as they were last written
        self._settings: dict[str, str] = {}  # until they are written

    @property
    def location(self) -> dict[str, Any]:
        location = {"dir": self._folder and redact(self._folder), "owned": self._writer is None}
        return location if self._prefix == PREFIX else {**location, "prefix": self._prefix}

    @property
    def users_run(self) -> str | None:
        return None if self._writer is None else self._folder

    def carry_on(self, later: FullTracker) -> bool:
        """SB3 makes a new writer for each `learn()`, and TensorBoard follows only the newest in a folder."""
        if not isinstance(later, TensorBoardTracker) or later.users_run != self.users_run:
            return False
        self._writer = later._writer
        return True

    def users_ends(self) -> list[tuple[Any, object]]:
        if self._writer is None:
            return []
        writer = self._writer.writer
        return [(type(writer).close, writer)]

    def prepare(self, run: RunInfo, adopt: bool = False) -> None:
        own_folder = run.run_dir.resolve() / OWN_EVENTS
        self._origin = Origin(run.id, str(own_folder.parent))
        self._own_events = EventFile(own_folder)
        self._hparams = EventFile(own_folder / "hparams")
        self._has_hparams = False
        self._next_index = run.locations.get(self.name, {}).get("delivered", 0)
        self._texts = {}
        self._is_prepared = True
        if self._writer is None:
            self._folder = str(own_folder)
            self._place = own_folder / PREFIX
            import tensorboard.compat.proto.event_pb2  # noqa: F401  (slow; better now than beside training)
        elif self._folder and "://" not in self._folder:
            folder = Path(self._folder)
            self._prefix = next(prefix for prefix in prefixes() if self._claim(folder / prefix, run))
            self._place = folder / self._prefix
            if _wandb_syncs_events():
                self._own_events = EventFile(self._place)

    def _claim(self, place: Path, run: RunInfo) -> bool:
        """Returns whether this run may use the place. Another may have been profiled into the same folder."""
        if (origin := read_origin(place)) is not None:
            return origin.id == run.id
        if OwnFiles(place).find(REPORT):  # release 0.1.0 left no origin
            earlier = run.locations.get(self.name, {})
            return earlier.get("dir") == self._folder and not earlier.get("owned")
        try:
            place.mkdir(parents=True, exist_ok=True)
            with (place / ORIGIN).open("xb") as file:
                file.write(self._origin.to_json())
        except FileExistsError:
            return False
        OwnFiles(place).begin()
        return True

    def open(self, run: RunInfo) -> None:
        if not self._is_prepared:  # inside a tracker of the user's, which passes on only the public methods
            self.prepare(run)
        self.describe(run)

    def describe(self, run: RunInfo) -> None:
        settings = under("", params_and_tags(run))
        rows = "".join(f"| {escape(key)} | {escape(value)} |\n" for key, value in settings.items())
        self._settings = {f"{PREFIX}settings": f"| setting | value |\n|---|---|\n{rows}"} if rows else {}

    def send(self, updates: Sequence[Update]) -> None:
        texts = dict(self._texts)
        points: list[Point] = []
        for update in updates:
            values: dict[str, Any] = {**update.metrics, **_changed(texts, update.texts)}
            if not points:
                values.update(self._settings)
            if update.alerts:
                messages = (escape(alert.get("message", alert["rule"])) for alert in update.alerts)
                values[f"{PREFIX}alert"] = "\n\n".join(messages)
            points.append(Point(update.step, update.unix_ms, under(self._prefix, values)))
        self._write(points, updates[0].index, is_whole=updates[0].index == 0)
        self._texts = texts
        self._settings = {}
        self._next_index = updates[-1].index + 1

    def _write(self, points: Sequence[Point], index: int, is_whole: bool = False) -> None:
        # A writer that was closed would open a second event file if we used it.
        if self._writer is not None and self._writer.is_open and not _wandb_syncs_events():
            self._writer.write(points)
        else:
            self._own_events.write(points, index, is_whole)

    def take_snapshot(self, snapshot: Snapshot) -> None:
        self._store(snapshot.files)
        # An event cannot be taken back, so a figure that is withdrawn ends in NaN, and a text in "none".
        withdrawn = dict.fromkeys(snapshot.withdrawn_metrics, math.nan)
        texts = dict(self._texts)
        changed = _changed(texts, {**snapshot.texts, **dict.fromkeys(snapshot.withdrawn_texts, "none")})
        if values := {**withdrawn, **changed, **self._settings}:
            self._write([Point(snapshot.step, snapshot.unix_ms, under(self._prefix, values))], self._next_index)
        self._texts = texts
        self._settings = {}
        if self._writer is None:  # beside a writer of the user's, our columns could push theirs out of HParams
            self._write_hparams(snapshot, {**snapshot.metrics, **withdrawn})

    def _write_hparams(self, snapshot: Snapshot, metrics: Mapping[str, float]) -> None:
        """With no experiment summary, since HParams would take all its columns from that one."""
        from tensorboard.plugins.hparams.summary_v2 import hparams_pb

        values: dict[str, Any] = {key: metrics[key] for key in _SORTED_BY if key in metrics}
        run_dir = Path(self._origin.run_dir)
        if not values or not run_dir.is_dir():
            return
        if not self._has_hparams:
            named = {f"{PREFIX}run_name": run_dir.name}
            values["session"] = hparams_pb(named, trial_id=self._origin.id, start_time_secs=snapshot.unix_ms / 1000)
        self._hparams.write([Point(snapshot.highest_step, snapshot.unix_ms, values)], self._next_index)
        self._has_hparams = True

    def _is_wanted(self, name: str) -> bool:
        """Our own events lie in the run folder, which has every file already. Only the tab needs its report."""
        return self._writer is not None or name == REPORT

    def _store(self, files: Mapping[str, str]) -> None:
        if self._place is None or REPORT not in files:
            return
        self._place.mkdir(parents=True, exist_ok=True)
        own_files = OwnFiles(self._place)
        stored = {name: own_files.write(name, content) for name, content in files.items() if self._is_wanted(name)}
        write_origin(self._place, replace(self._origin, report=stored[REPORT].name))

    def close(self, status: str, files: Sequence[Path]) -> None:
        """TensorBoard has no artifacts, so the files go beside the events."""
        wanted = [path for path in files if self._is_wanted(usual_name(path))]
        if self._place is None or not wanted:
            return
        self._place.mkdir(parents=True, exist_ok=True)
        own_files = OwnFiles(self._place)
        names = {usual_name(path): own_files.copy(path).name for path in wanted}
        write_origin(self._place, replace(self._origin, status=status, report=names.get(REPORT, REPORT)))


def _wandb_syncs_events() -> bool:
    """Then each step in the user's file becomes a row and the `global_step` of their W&B run, so ours keep out."""
    patched = getattr(sys.modules.get("wandb"), "patched", {})  # the script's `wandb/` folder may pass for the module
    return bool(patched.get("tensorboard"))


def _changed(shown: dict[str, str], texts: Mapping[str, str]) -> dict[str, str]:
    """Those of `texts` that are new, as Markdown. They are added to `shown`."""
    changed = {key: paragraphs(text) for key, text in texts.items() if shown.get(key) != text}
    shown.update(texts)
    return changed

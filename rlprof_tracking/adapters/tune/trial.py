"""A process that runs a trial of Ray Tune. Whatever is profiled in it is named and tagged after the trial."""

from __future__ import annotations

import functools
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from rlprof_tracking.live.for_adapters import Original, PatchSet, end_open_runs

_TRIAL_NAME = re.compile(r"(.*?_([0-9a-f]{5}_\d{5}|[0-9a-f]{8}))_\d+_")


class TuneTrial:
    """Also a tracker: its metrics ride on the trial's next result, which Tune hands to each of its loggers."""

    name = "tune"

    def __init__(self, trainable: Any) -> None:
        self._trainable = trainable
        self._unsent: Mapping[str, float] = {}
        self._patches = PatchSet(liftable=False)
        self._patches.method(trainable, "log_result", self._add_metrics)
        for name in ("stop", "reset"):
            self._patches.method(trainable, name, self._end_runs)

    def with_defaults(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """`given` are the profiler's options, which are the same for every trial."""
        storage = self._trainable._storage
        trackers = given.get("trackers", "auto")
        # RLlib is not told its trial's name, but the trial's folder begins with it, unless the user has named that.
        known = _TRIAL_NAME.match(storage.trial_dir_name)
        name, number = known.groups() if known else (storage.trial_dir_name, storage.trial_dir_name)
        name = f"{given['run_name']}-{_folder_name(number)}" if given.get("run_name") else _folder_name(name)
        # Tune has changed into a folder of the trial's own, which is not kept.
        folder = Path(given.get("log_dir") or "rlprof_runs").expanduser()
        log_dir = os.environ.get("TUNE_ORIG_WORKING_DIR", "") / folder
        tags = {"experiment": storage.experiment_dir_name, **self._parameters(), **(given.get("tags") or {})}
        trackers = ["auto", self] if trackers in ("auto", ["auto"]) else trackers
        return {**given, "run_name": name, "log_dir": log_dir, "tags": tags, "trackers": trackers}

    def _parameters(self) -> dict[str, Any]:
        config = self._trainable.config
        if isinstance(config, Mapping):
            return dict(_leaves(config))
        # Of RLlib's hundreds of settings, those that are being tuned are in the name of the trial's folder.
        folder = self._trainable._storage.trial_dir_name
        leaves = _leaves(config.to_dict())
        return {key: value for key, value in leaves if re.search(rf"(\d_|,){re.escape(key.split('/')[-1])}=", folder)}

    def _add_metrics(self, original: Original, /, *args: Any, **kwargs: Any) -> Any:
        kwargs.get("result", args[-1]).update(self._unsent)
        self._unsent = {}
        return original(*args, **kwargs)

    def _end_runs(self, original: Original, /, *args: Any, **kwargs: Any) -> Any:
        """Tune ends the process without its exit handlers."""
        end_open_runs("finished")
        self._unsent = {}  # the actor may serve another trial next
        return original(*args, **kwargs)

    def open(self, run: object) -> None:
        pass

    def send(self, updates: Sequence[Any]) -> None:
        self._unsent = updates[-1].metrics

    def close(self, status: str, files: Sequence[Path]) -> None:
        pass


def _leaves(config: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if isinstance(value, Mapping):
            yield from _leaves(value, f"{prefix}{key}/")
        elif isinstance(value, (str, int, float, list, tuple)) and len(str(value)) <= 200:
            yield f"{prefix}{key}", value


def _folder_name(text: str) -> str:
    return re.sub(r"[^\w .-]", "_", text)[:64]


def with_trial_defaults(options: dict[str, Any]) -> dict[str, Any]:
    trial = _current_trial()
    return options if trial is None else trial.with_defaults(options)


def _current_trial() -> TuneTrial | None:
    worker = getattr(sys.modules.get("ray._private.worker"), "global_worker", None)
    actors = getattr(worker, "actors", {}).values()
    trainable = getattr(sys.modules.get("ray.tune.trainable"), "Trainable", ())
    trials = (actor for actor in actors if isinstance(actor, trainable) and getattr(actor, "_storage", None))
    return next(map(_trial_of, trials), None)


_trial_of = functools.cache(TuneTrial)

"""Turns the `trackers` option into trackers, joining what the script already uses."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Sequence
from typing import Any

from rlprof_tracking.records.redaction import redact
from rlprof_tracking.trackers.base import FullTracker, Tracker, as_full, require
from rlprof_tracking.trackers.mlflow import MlflowTracker
from rlprof_tracking.trackers.tensorboard import TensorBoardTracker
from rlprof_tracking.trackers.wandb import WandbTracker

BY_NAME: dict[str, type[MlflowTracker | WandbTracker | TensorBoardTracker]] = {
    "mlflow": MlflowTracker,
    "wandb": WandbTracker,
    "tensorboard": TensorBoardTracker,
}
_NATIVE = {"SummaryWriter", "TensorBoardLogger", "MLFlowLogger", "WandbLogger", "ActiveRun", "Run"}


def check_choices(option: object) -> tuple[Any, ...]:
    """The option as a tuple. Raises for an unknown name or a missing library."""
    if option is None:
        return ()
    choices = tuple(option) if isinstance(option, (list, tuple)) else (option,)
    for choice in choices:
        if not isinstance(choice, str):
            if not isinstance(choice, Tracker) and not _class_names(choice) & _NATIVE:
                kind = type(choice).__name__
                raise TypeError(f"trackers: this {kind} is not a tracker; it needs open(), send() and close()")
        elif choice in BY_NAME:
            require(choice)
        elif choice != "auto":
            nearest = difflib.get_close_matches(choice.lower(), [*BY_NAME, "auto"], 1, 0)[0]
            raise ValueError(redact(f"trackers: unknown tracker {choice!r}; did you mean {nearest!r}?"))
    return choices


def _class_names(value: object) -> set[str]:
    return {cls.__name__ for cls in type(value).__mro__}


def _join(native: Any) -> FullTracker | None:
    """The tracker for another library's own run, writer or logger."""
    names = _class_names(native)
    if "SummaryWriter" in names:
        return TensorBoardTracker(native)
    if "TensorBoardLogger" in names:
        return TensorBoardTracker(native.experiment)
    if "MLFlowLogger" in names:
        return MlflowTracker.joining(native.run_id, native.experiment.tracking_uri)
    if "WandbLogger" in names:
        return WandbTracker(native.experiment)
    if "Run" in names:  # MLflow and W&B both call theirs that
        return MlflowTracker.joining(native.info.run_id) if hasattr(native, "info") else WandbTracker(native)
    return None


def choose(choices: Sequence[Any], hosts: Iterable[Any] = ()) -> list[FullTracker]:
    """Call this on the training thread, to which MLflow's active run belongs.

    Args:
        hosts: The training framework's writers and loggers.
    """
    names = {choice for choice in choices if isinstance(choice, str)}
    objects = [choice for choice in choices if not isinstance(choice, str)]
    given = [as_full(each) if isinstance(each, Tracker) else _join(each) for each in objects]
    trackers = [tracker for tracker in given if tracker is not None]
    in_use = _in_use(names, hosts) if names else {}
    wanted = names | in_use.keys() if "auto" in names else names
    wanted -= {tracker.name for tracker in trackers}
    trackers += [in_use.get(name) or BY_NAME[name]() for name in BY_NAME if name in wanted]
    return [tracker for tracker in trackers if not (isinstance(tracker, WandbTracker) and tracker.is_disabled)]


def _in_use(names: set[str], hosts: Iterable[Any]) -> dict[str, FullTracker]:
    """By name, a tracker for the first run of each kind that the script has open."""
    found = [*map(_join, hosts), WandbTracker.active()]
    if names & {"auto", "mlflow"}:
        found.append(MlflowTracker.active())
    return {tracker.name: tracker for tracker in reversed(found) if tracker is not None}

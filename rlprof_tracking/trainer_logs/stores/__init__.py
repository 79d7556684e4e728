"""A reader for each kind of store. Each gives a `TrainerLog`, and changes nothing in the store."""

from __future__ import annotations

import enum
from pathlib import Path

from rlprof_tracking.trainer_logs.log import TrainerLog
from rlprof_tracking.trainer_logs.stores import tensorboard, text, wandb

_BY_FILE_NAME = {wandb.RUN_FILES: wandb.read_run_file, tensorboard.EVENT_FILES: tensorboard.read_events}
_TEXT_FILES = ("*.log", "*.log.gz", "*.out", "*.jsonl")


class Kind(enum.IntEnum):
    """One run often has logs of several kinds. The earlier kind tells more of it."""

    WANDB = enum.auto()
    TENSORBOARD = enum.auto()
    JSON_LINES = enum.auto()
    CONSOLE = enum.auto()


def kind_of(log: Path) -> Kind:
    """Of one that `logs_under` has found."""
    if log.is_dir():
        return Kind.WANDB if any(log.glob(wandb.RUN_FILES)) else Kind.TENSORBOARD
    return Kind.JSON_LINES if log.suffix == ".jsonl" else Kind.CONSOLE


def logs_under(folder: Path) -> list[Path]:
    """At any depth, in the order of their kinds. What lies inside a W&B run folder belongs to that run."""
    for pattern in _BY_FILE_NAME:
        if any(folder.glob(pattern)):
            return [folder]
    wandb_runs = _folders_with(wandb.RUN_FILES, folder)
    events = _folders_with(tensorboard.EVENT_FILES, folder)
    texts = {file for pattern in _TEXT_FILES for file in folder.rglob(pattern) if file.is_file()}
    others = {log for log in events | texts if wandb_runs.isdisjoint(log.parents)}
    return sorted(wandb_runs | others, key=lambda log: (kind_of(log), log))


def _folders_with(pattern: str, root: Path) -> set[Path]:
    """A link, such as W&B's `latest-run`, counts as its target."""
    by_target = {file.parent.resolve(): file.parent for file in sorted(root.rglob(pattern))}
    return set(by_target.values())


def open_path(path: Path) -> TrainerLog:
    """A file of text, or a file or folder of W&B's or TensorBoard's."""
    for pattern, read in _BY_FILE_NAME.items():
        if path.is_dir() and (files := sorted(path.glob(pattern))):
            return read(path, files)
        if not path.is_dir() and path.match(pattern):
            return read(path, [path])
    return text.read_text_log(path)

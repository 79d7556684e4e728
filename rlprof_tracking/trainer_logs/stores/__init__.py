"""A reader for each kind of store. Each gives a `TrainerLog`, and changes nothing in the store."""

from __future__ import annotations

from pathlib import Path

from rlprof_tracking.trainer_logs.log import TrainerLog
from rlprof_tracking.trainer_logs.stores import tensorboard, text, wandb

_BY_FILE_NAME = {wandb.RUN_FILES: wandb.read_run_file, tensorboard.EVENT_FILES: tensorboard.read_events}
_TEXT_FILES = ("*.log", "*.log.gz", "*.out", "*.jsonl")


def logs_under(folder: Path) -> list[Path]:
    """At any depth: W&B's run folders, or else TensorBoard's, or else text logs. One run often has all three."""
    for pattern in _BY_FILE_NAME:
        if any(folder.glob(pattern)):
            return [folder]
    for pattern in _BY_FILE_NAME:
        if found := {file.parent.resolve(): file.parent for file in sorted(folder.rglob(pattern))}:
            return list(found.values())
    return sorted(file for pattern in _TEXT_FILES for file in folder.rglob(pattern) if file.is_file())


def open_path(path: Path) -> TrainerLog:
    """A file of text, or a file or folder of W&B's or TensorBoard's."""
    for pattern, read in _BY_FILE_NAME.items():
        if path.is_dir() and (files := sorted(path.glob(pattern))):
            return read(path, files)
        if not path.is_dir() and path.match(pattern):
            return read(path, [path])
    return text.read_text_log(path)

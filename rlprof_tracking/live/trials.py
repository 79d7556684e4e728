"""A trial of a study, such as Optuna or Hydra makes. Whatever is profiled during it is one run, named after it.

An adapter gives a subclass of `StudyTrial`, and a function that finds the one under way.
"""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from rlprof_tracking.live.options import Options, overrides
from rlprof_tracking.records.meta import RunMeta
from rlprof_tracking.records.redaction import HIDDEN, redact, redact_tags

#: From the adapters. Each gives the trial that the calling thread is in.
finders: list[Callable[[], StudyTrial | None]] = []

_PRUNED_NOTE = "the study pruned this trial"
_MAX_NAME_LENGTH = 80
_MAX_VALUE_IN_NAME = 24
_MAX_TAG_LENGTH = 200

_taken: set[Path] = set()  # by the trials of this process


def current_trial() -> StudyTrial | None:
    """The last adapter is asked first: a Hydra job may run an Optuna study."""
    return next(filter(None, (find() for find in reversed(finders))), None)


class StudyTrial:
    """
    Args:
        study: Begins the run's name, unless the user has given one.
        number: Such as "trial3"; empty if it is not one of many.
    """

    def __init__(self, study: str, number: str) -> None:
        self.is_pruned = False
        self.on_end: dict[Path, Callable[[str], object]] = {}  #: by run folder; each is given the status
        self._study = study
        self._number = number
        self._folders: dict[Path, Path] = {}  # by the folder that was asked for

    def parameters(self) -> Mapping[str, object]:
        """Those that have been chosen so far."""
        raise NotImplementedError

    def labels(self) -> Mapping[str, object]:
        """The tags that say which trial it is."""
        raise NotImplementedError

    def has_folder(self, options: Options) -> bool:
        return _asked_for(options) in self._folders

    def place(self, options: Options) -> Options:
        """`options` with the trial's folder, which the first call chooses."""
        if not self.has_folder(options):
            folder = self._folders[_asked_for(options)] = self._choose_folder(options)
            _taken.add(folder)
        return replace(options, run_dir=self._folders[_asked_for(options)])

    def _choose_folder(self, options: Options) -> Path:
        """A name that the script has given to this trial alone is kept, and resumes its run like any other."""
        is_shared = bool(self._number) and ("run_name" in overrides or options.run_dir in _taken)
        if options.is_named and not is_shared:
            return options.run_dir
        name = self._name(options.run_dir.name if options.is_named else self._study)
        names = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
        folders = map(options.run_dir.with_name, names)
        return next(folder for folder in folders if folder not in _taken and not os.path.lexists(folder))

    def _name(self, start: str) -> str:
        name = "-".join(filter(None, (redact(start)[: _MAX_NAME_LENGTH // 2], self._number)))
        parameters = {key: _short(value) for key, value in self.parameters().items()}
        for key, value in redact_tags(parameters).items():
            word = f"-{key.rpartition('.')[2]}={value}"
            is_plain = len(value) <= _MAX_VALUE_IN_NAME and HIDDEN not in value and "/" not in value
            if is_plain and len(name + word) <= _MAX_NAME_LENGTH:
                name += word
        return re.sub(r"[^A-Za-z0-9_.=+-]", "_", name).lstrip(".-") or "trial"

    def describe(self, meta: RunMeta, users_tags: Mapping[str, str]) -> None:
        values = {**self.parameters(), **self.labels()}
        if self.is_pruned or "trial_state" in meta.tags:  # a tracker keeps a tag, so it is put right and not dropped
            values["trial_state"] = "pruned" if self.is_pruned else "complete"
        tags = redact_tags({key: str(value) for key, value in values.items()})
        meta.tags = {**meta.tags, **{key: value[:_MAX_TAG_LENGTH] for key, value in tags.items()}, **users_tags}
        notes = [note for note in meta.notes if note != _PRUNED_NOTE]
        meta.notes = [_PRUNED_NOTE, *notes] if self.is_pruned else notes

    def status(self, ended_as: str) -> str:
        """Pruning ends a trial by an exception, which is no failure."""
        return "stopped" if self.is_pruned and ended_as in ("finished", "failed") else ended_as

    def end(self, status: str) -> None:
        while self.on_end:
            self.on_end.popitem()[1](status)


def _asked_for(options: Options) -> Path:
    return options.run_dir if options.is_named else options.run_dir.parent


def _short(value: object) -> str:
    return f"{value:.3g}" if isinstance(value, float) else str(value)

"""Writes metrics, params and tags to one MLflow run, within the limits that MLflow sets for each."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from pathlib import PurePosixPath

from rlprof_tracking.records.keys import PREFIX
from rlprof_tracking.trackers.mlflow_stores import Row, Store, StoredRun

_METRICS_PER_REQUEST = 800
_TEXTS_PER_REQUEST = 100  # params, and as many tags
_MAX_PARAM_LENGTH = 500
_MAX_TAG_LENGTH = 5000


class BatchWriter:
    """It knows what the run has, and sends only the params and tags that are new."""

    def __init__(self, store: Store, run_id: str, stored: StoredRun) -> None:
        self._store = store
        self._run_id = run_id
        self._metric_keys = set(stored.metrics)
        self._params = dict(stored.params)
        self._tags = dict(stored.tags)
        names = _FileNames if store.keeps_files else _Names
        self._metric_names = names(stored.metrics)
        self._param_names = names(stored.params)
        self._tag_names = names(stored.tags)

    def has_metric(self, key: str) -> bool:
        return self._metric_names.name(key) in self._metric_keys

    def write(
        self, metrics: Sequence[Row] = (), params: Mapping[str, object] = {}, tags: Mapping[str, str] = {}
    ) -> None:
        rows = [{**row, "key": self._metric_names.name(row["key"])} for row in metrics]
        new_params, corrections = self._sort_params(params)
        named = {self._tag_names.name(key): text[:_MAX_TAG_LENGTH] for key, text in {**tags, **corrections}.items()}
        new_tags = [(key, text) for key, text in named.items() if self._tags.get(key) != text]
        while rows or new_params or new_tags:
            self._send(rows[:_METRICS_PER_REQUEST], new_params[:_TEXTS_PER_REQUEST], new_tags[:_TEXTS_PER_REQUEST])
            del rows[:_METRICS_PER_REQUEST]
            del new_params[:_TEXTS_PER_REQUEST]
            del new_tags[:_TEXTS_PER_REQUEST]

    def _sort_params(self, params: Mapping[str, object]) -> tuple[list[tuple[str, str]], dict[str, str]]:
        """Returns those that are new, and a tag for each that has changed, since MLflow keeps a param's first value."""
        new = []
        corrections = {}
        for key, value in params.items():
            text = str(value)[:_MAX_PARAM_LENGTH]
            name = self._param_names.name(key)
            tag = f"{PREFIX}changed/{key.removeprefix(PREFIX)}"
            if name not in self._params:
                new += [(name, text)] if text else []
            elif self._params[name] != text or tag in self._tags:
                corrections[tag] = text
        return new, corrections

    def _send(self, rows: Sequence[Row], params: Sequence[tuple[str, str]], tags: Sequence[tuple[str, str]]) -> None:
        self._store.log(self._run_id, rows, dict(params), dict(tags))
        self._metric_keys.update(row["key"] for row in rows)
        self._params.update(params)
        self._tags.update(tags)

    def delete_tags(self, keys: Iterable[str]) -> None:
        for name in map(self._tag_names.name, keys):
            if name in self._tags:
                self._store.delete_tag(self._run_id, name)
                del self._tags[name]


class _Names:
    """A database takes every key as it is."""

    def __init__(self, stored: Iterable[str]) -> None:
        pass

    def name(self, key: str) -> str:
        return key


class _FileNames(_Names):
    """Names for the file store, where a key is a file's path, and so cannot also be the folder of another key."""

    def __init__(self, stored: Iterable[str]) -> None:
        self._files: set[str] = set()
        self._folders: set[str] = set()
        for key in stored:
            self._add(key)

    def _add(self, key: str) -> None:
        self._files.add(key)
        self._folders.update(map(str, PurePosixPath(key).parents))

    def name(self, key: str) -> str:
        """`key`, with an underscore after a segment whose name is taken by the other kind."""
        if key in self._files:
            return key
        *folders, file = key.split("/")
        path = ""
        for folder in folders:
            path += folder
            while path in self._files:
                path += "_"
            path += "/"
        path += file
        while path in self._folders:
            path += "_"
        self._add(path)
        return path

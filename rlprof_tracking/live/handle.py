"""What `Profiler` and every callback have in common: the run that they show to the user."""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Iterable
from pathlib import Path
from typing import Any

from rlprof_tracking.live.hooks import Hooks
from rlprof_tracking.measure.envs.description import kind_of_env


class RunHandle:
    _hooks: Hooks
    _hooks_by_kind: dict[Hashable, Hooks] | None = None

    @property
    def run_dir(self) -> Path:
        return self._hooks.run.run_dir

    def summary(self) -> dict[str, Any]:
        """The run so far, as in `summary.json`. In a job of many ranks, ask rank 0."""
        return self._hooks.run.summary()

    def _repr_html_(self) -> str | None:
        return self._hooks.run.as_html()

    def _hooks_for(self, model: object, envs: Iterable[Any]) -> Hooks:
        """For a callback that is about to see `model` train. A new model of another class or env is a new run."""
        hooks = self._hooks
        known = self._hooks_by_kind = self._hooks_by_kind or {}
        kind = (type(model).__name__, *map(kind_of_env, envs))
        if hooks.subject is None or hooks.subject() is model:
            known.setdefault(kind, hooks)
        elif kind in known:
            hooks = known[kind]
        else:
            first = next(iter(known.values()))
            hooks = known[kind] = Hooks(first.run.options.numbered(len(set(known.values())) + 1))
            warning = f"the callback is now on another algorithm or env; that is a new run, {hooks.run.run_dir}"
            self._hooks.run.faults.warn(warning, warning)
        hooks.subject = weakref.ref(model)
        self._hooks = hooks
        return hooks

"""Optuna: each trial is a run, named and tagged from its parameters, and one that is pruned says so."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from threading import get_ident
from types import ModuleType
from typing import Any

from rlprof_tracking.live.for_adapters import (
    Adapter,
    Faults,
    Launch,
    Library,
    Original,
    PatchSet,
    StudyTrial,
    outwards,
    register,
    variables_of,
)

_under_way: dict[int, OptunaTrial] = {}  # by thread


class OptunaTrial(StudyTrial):
    """It follows the trial until the study is told its outcome, by `optimize` or by the script."""

    def __init__(self, trial: Any, launch: Launch | None = None) -> None:
        study = trial.study.study_name
        super().__init__("" if study.startswith("no-name-") else study, f"trial{trial.number}")
        self._trial = trial
        self._launch = launch
        self._labels = {"study": study, "trial": trial.number}
        self._parameters: Mapping[str, object] = {}
        self._thread = get_ident()
        self._patches = PatchSet(liftable=False)
        self._patches.method(trial, "should_prune", self._notice_advice)
        self._patches.method(trial.storage, "set_trial_state_values", self._notice_end)
        _under_way[self._thread] = self

    def parameters(self) -> Mapping[str, object]:
        return self._parameters if self._trial is None else dict(self._trial.params)

    def labels(self) -> Mapping[str, object]:
        return self._labels

    def status(self, ended_as: str) -> str:
        if isinstance(sys.exc_info()[1], sys.modules["optuna"].TrialPruned):  # it is leaving the profiler's block
            self.is_pruned = True
        return super().status(ended_as)

    def _notice_advice(self, original: Original, /, *args: Any, **kwargs: Any) -> Any:
        """A script takes this advice as a rule, and its run may end before the study knows that."""
        advice = original(*args, **kwargs)
        self.is_pruned = bool(advice)
        return advice

    def _notice_end(self, original: Original, storage: Any, /, trial_id: int, state: Any, *args: Any, **kw: Any) -> Any:
        result = original(storage, trial_id, state, *args, **kw)
        if self._trial is not None and trial_id == self._trial._trial_id and state.is_finished():
            self.is_pruned = state.name == "PRUNED"
            with Faults().guard("end the trial's run"):
                self.end("failed" if state.name == "FAIL" else "finished")
        return result

    def end(self, status: str) -> None:
        self._parameters = self.parameters()
        self._trial = None
        self._patches.undo()
        if _under_way.get(self._thread) is self:
            del _under_way[self._thread]
            if self._launch is not None:
                self._launch.end_trial(status, self._thread)
        super().end(status)


def _find_trial(launch: Launch | None = None) -> OptunaTrial | None:
    """Without a launcher nothing has seen the trial begin, so it is looked for among the callers' variables."""
    trial_class = getattr(sys.modules.get("optuna"), "Trial", None)
    if trial_class is None or get_ident() in _under_way:
        return _under_way.get(get_ident())
    for frame in outwards(sys._getframe()):
        for value in variables_of(frame).values():
            if type(value) is trial_class and not value.storage.get_trial(value._trial_id).state.is_finished():
                return OptunaTrial(value, launch)
    return None


def _attach(launch: Launch, optuna: ModuleType) -> None:
    def ask(original: Original, /, *args: Any, **kwargs: Any) -> Any:
        trial = original(*args, **kwargs)
        with launch.guard("attach to the trial"):
            OptunaTrial(trial, launch)
            launch.begin_trial()
        return trial

    launch.patches.everywhere(optuna.Study.ask, ask)
    # This launch may have begun with a trial's first RL work. One that is known already is a forked child's parent's.
    if not _under_way and _find_trial(launch) is not None:
        launch.begin_trial()


register(Adapter(Library(), wakes_on=("optuna",), attach=_attach, find_trial=_find_trial))

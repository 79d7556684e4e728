"""Hydra: each job is a run, named and tagged from its overrides."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from threading import get_ident
from types import ModuleType
from typing import Any

from rlprof_tracking.live.for_adapters import DEFAULT_LOG_DIR, Adapter, Launch, Library, Original, StudyTrial, register

_latest: list[HydraJob] = []


class HydraJob(StudyTrial):
    """`config` is Hydra's own part of the job's configuration."""

    def __init__(self, config: Any) -> None:
        number = config.job.num if "num" in config.job else None  # only the jobs of a multirun have one
        super().__init__(str(config.job.name), "" if number is None else f"job{number}")
        self.config = config
        self._labels = {} if number is None else {"hydra_job": number}
        # As they were typed. Resolving one could put the value of a secret variable in its place.
        typed = sys.modules["omegaconf"].OmegaConf.to_container(config.overrides.task, resolve=False)
        pairs = (override.partition("=") for override in typed if not override.startswith("~"))
        self._parameters = {key.lstrip("+"): value for key, _, value in pairs}

    def parameters(self) -> Mapping[str, object]:
        return self._parameters

    def labels(self) -> Mapping[str, object]:
        return self._labels


def _jobs_config() -> Any:
    holder = getattr(sys.modules.get("hydra.core.hydra_config"), "HydraConfig", None)
    if holder is None or not holder.initialized():
        return None
    return holder.get() if "output_dir" in holder.get().runtime else None  # between jobs it has none


def _find_job() -> HydraJob | None:
    if (config := _jobs_config()) is None:
        return None
    if not _latest or _latest[0].config is not config:
        _latest[:] = [HydraJob(config)]
    return _latest[0]


def _with_job_defaults(options: dict[str, Any]) -> dict[str, Any]:
    """Hydra may have changed into a folder of the job's own, where the runs of a study could not be compared."""
    if (config := _jobs_config()) is None:
        return options
    log_dir = os.path.expanduser(options.get("log_dir") or DEFAULT_LOG_DIR)
    return {**options, "log_dir": os.path.join(config.runtime.cwd, log_dir)}


def _attach(launch: Launch, module: ModuleType) -> None:
    def on_job_start(original: Original, /, *args: Any, **kwargs: Any) -> Any:
        with launch.guard("attach to the job"):
            _find_job()
            launch.begin_trial()
        return original(*args, **kwargs)

    def on_job_end(original: Original, /, callbacks: Any, config: Any, job_return: Any, **kwargs: Any) -> Any:
        with launch.guard("end the job's run"):
            status = "failed" if job_return.status.name == "FAILED" else "finished"
            launch.end_trial(status, get_ident())
            while _latest:
                _latest.pop().end(status)
        return original(callbacks, config, job_return, **kwargs)

    for around in (on_job_start, on_job_end):
        launch.patches.everywhere(getattr(module.Callbacks, around.__name__), around)
    # This launch may have begun with a job's first RL work. One that is known already is a forked child's parent's.
    if not _latest and _find_job() is not None:
        launch.begin_trial()


register(
    Adapter(
        Library(),
        wakes_on=("hydra._internal.callbacks",),
        attach=_attach,
        with_defaults=_with_job_defaults,
        find_trial=_find_job,
    )
)

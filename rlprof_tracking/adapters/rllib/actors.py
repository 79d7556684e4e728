"""What runs in RLlib's env runners and learners, be they actors or part of the driver."""

from __future__ import annotations

import sys
import threading
from typing import Any

from rlprof_tracking.live.for_adapters import Hooks, Loop, OptionArguments, Original, PatchSet, Report, Span

_MEMBER = Loop("rllib", warmup_needs_update=False, is_member=True)
_LOOP = ("other",)
_SAMPLING = Span("other", "sampling", counted=False)
_INFERENCE = Span("inference", within=_LOOP)
_RUNNER = {
    "_env_to_module.__call__": Span("connectors", "env_to_module", within=_LOOP),
    "_module_to_env.__call__": Span("connectors", "module_to_env", within=_LOOP),
    "module.forward_exploration": _INFERENCE,
    "module.forward_inference": _INFERENCE,
    "_make_on_episode_callback": Span("callbacks", within=_LOOP),
    "_try_env_step": Span("logging", within=_LOOP, counted=False),  # what it does besides the step
    "get_metrics": Span("logging"),
    "get_state": Span("weight_sync"),
    "set_state": Span("weight_sync"),
}
_EPISODES = {"single_agent_episode": "SingleAgentEpisode", "multi_agent_episode": "MultiAgentEpisode"}
_EPISODE_WORK = Span("buffer_add", within=_LOOP)
UPDATE = Span("update", updates=1)
LEARNER = {"_learner_connector.__call__": Span("update", "connectors", within=("update",), counted=False)}
_OWN_PROCESS = {**LEARNER, "update": UPDATE, "get_state": Span("weight_sync")}


def time_runner(hooks: Hooks, runner: Any) -> None:
    env = None

    def sample(original: Original, /, *args: Any, **kwargs: Any) -> Any:
        nonlocal env
        if runner.env is not env:  # RLlib makes a new one after an error
            with hooks.guard("watch the env", note=True):
                hooks.forget_env(env)
                env = runner.env
                hooks.watch_env(env, only_step=True, is_read=False)
        with hooks.phase(_SAMPLING):
            return original(*args, **kwargs)

    def log_episode(_: None, length: int, ret: float, *args: object, **kwargs: object) -> None:
        hooks.episodes([float(ret)])

    hooks.around(runner, "sample", sample, "time the sampling")
    hooks.after(runner, "_log_episode_metrics", log_episode, "read the returns")
    hooks.time(runner, _RUNNER)
    if getattr(runner, "_env_runner_state_server", None) is not None:  # `sample` begins by pulling weights from it
        hooks.time_function(sys.modules["ray"].get, Span("weight_sync", within=_LOOP))
    for module, name in _EPISODES.items():
        episode = getattr(sys.modules.get(f"ray.rllib.env.{module}"), name, None)
        for method in ("add_env_step", "to_numpy"):
            hooks.time_function(getattr(episode, method, None), _EPISODE_WORK)


class _Measured:
    """One runner or learner, which waits whenever it is not called. Made on the thread that serves its calls."""

    def __init__(self, worker: Any, role: str, options: OptionArguments) -> None:
        self._hooks = Hooks(options)
        self._patches = PatchSet()
        self._waiting = self._hooks.phase(Span("wait", counted=False))
        thread = getattr(worker, "_learner_thread", None)
        if thread is not None:
            self._follow(thread)
            return
        with self._hooks.start(_MEMBER, provisional=True):
            if role == "learner":
                self._hooks.time(worker, _OWN_PROCESS)
            else:
                time_runner(self._hooks, worker)
                self._count_steps(worker)
        self._waiting.__enter__()  # until the run ends

    def _count_steps(self, runner: Any) -> None:
        """A vector env spends calls on resets, which RLlib does not count."""
        hooks = self._hooks

        def sample(original: Original, /, *args: Any, **kwargs: Any) -> Any:
            episodes = original(*args, **kwargs)
            with hooks.guard("count the steps", note=True):
                hooks.add("env_steps", sum(episode.env_steps() for episode in episodes))
            return episodes

        hooks.add("env_steps", 0)
        self._patches.method(runner, "sample", sample)

    def _follow(self, thread: Any) -> None:
        """APPO and IMPALA update on a thread of their own."""

        def update(original: Original, /, *args: Any, **kwargs: Any) -> Any:
            if threading.current_thread() is thread and not self._hooks.is_running:
                with self._hooks.start(_MEMBER, provisional=True):
                    pass
                self._waiting.__enter__()
            with self._hooks.phase(UPDATE):
                return original(*args, **kwargs)

        self._patches.everywhere(thread._update_method, update)

    def report(self, is_last: bool) -> Report | None:
        report = self._hooks.report() if self._hooks.is_running else None
        if is_last:
            self._patches.undo()
            self._hooks.end()
        return report


# An actor is a process of its own, and nothing of ours may be set on it.
_measured: dict[int, _Measured] = {}


def serve(worker: Any, role: str, options: OptionArguments, is_last: bool) -> tuple[bool, Report | None]:
    """Ray calls this in an actor. Returns whether it is being measured only from now on, and its report."""
    if id(worker) in _measured:
        measured = _measured.pop(id(worker)) if is_last else _measured[id(worker)]
        return False, measured.report(is_last)
    if not is_last:
        _measured[id(worker)] = _Measured(worker, role, options)
    return True, None

"""Launches for processes that `rlprof run` has not started: a job's children, and any script under RLPROF_AUTO=1.

A forked child gets one at once. Any other gets it from `startup`, at the first sign of RL work.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import pickle
import sys
from types import ModuleType
from typing import Any

from rlprof_tracking.job.before_kill import LastCall
from rlprof_tracking.job.mailbox import ChildBriefing, Mailbox
from rlprof_tracking.live import options, pauses
from rlprof_tracking.live.hooks import Hooks, on_start, running
from rlprof_tracking.live.hosts import adapters
from rlprof_tracking.live.launch import Launch, OwnRun
from rlprof_tracking.live.member_run import MemberRun, is_measured_otherwise
from rlprof_tracking.live.script_run import ScriptRun
from rlprof_tracking.live.session import Inheritance
from rlprof_tracking.measure.envs.evaluation import EvaluationGuess
from rlprof_tracking.measure.patch.main_thread import is_main_thread
from rlprof_tracking.measure.patch.patching import PatchSet
from rlprof_tracking.measure.patch.stubs import Original
from rlprof_tracking.records.faults import Faults
from rlprof_tracking.records.interruptions import ignoring

AUTO_VARIABLE = "RLPROF_AUTO"  #: `rlprof_tracking.pth` reads it too
_MAX_INHERITED_ENVS = 64


class ChildLaunch(Launch):
    """The child's own loop is a member of the job. A framework's training in it is a run of its own."""

    def __init__(self, mailbox: Mailbox, briefing: ChildBriefing, inheritance: Inheritance | None) -> None:
        self._inheritance = inheritance
        self._jobs_mailbox = mailbox
        self._briefing = briefing
        self._signs = PatchSet()
        self._run_name: str | None = None
        self._has_own_run = False
        super().__init__({name: value for name, value in briefing.options.items() if name != "run_name"})

    def _make_own_run(self) -> OwnRun:
        self._member = MemberRun(self._jobs_mailbox, self._briefing, self._inheritance and self._inheritance.guess)
        if self._briefing.is_launch:
            options.overrides.update(self.options)
        return self._member

    def _make_trials_run(self) -> ScriptRun | None:
        return ScriptRun() if self._briefing.is_launch else None

    def install_in_child(self) -> None:
        self.install(any_script=False)
        LastCall(self._jobs_mailbox, self.patches)
        self._signs.on_import("torch", self._wait_for_torch)
        for env in self._inheritance.envs[-_MAX_INHERITED_ENVS:] if self._inheritance else ():
            self.patches.method(env, "step", self._watch_at_first_step)
        self._inheritance = None  # or it would keep those envs alive
        if self._briefing.options.get("run_name"):
            options.framework_defaults.append(self._with_own_name)

    def hooks_for_work(self) -> Hooks | None:
        """Running ones, for RL work other than an env's."""
        self._signs.undo()
        with self.guard("measure a child process"):
            if (hooks := self.hooks_for_env()) is not None:
                self._member.begin()
            return hooks
        return None

    def _wait_for_torch(self, torch: ModuleType) -> None:
        def on_backward(original: Original, /, *args: Any, **kwargs: Any) -> Any:
            self.hooks_for_work()
            return original(*args, **kwargs)

        def on_call(original: Original, module: Any, /, *args: Any, **kwargs: Any) -> Any:
            if module._parameters:  # a data loader's transforms are modules too, but have none
                self.hooks_for_work()
            return original(module, *args, **kwargs)

        self._signs.everywhere(torch.autograd.backward, on_backward)
        self._signs.everywhere(torch.nn.Module.__call__, on_call)

    def _watch_at_first_step(self, original: Original, env: Any, /, *args: Any, **kwargs: Any) -> Any:
        """The parent has made and reset this env, so no reset tells us of it."""
        self.patches.forget([env])
        with self.guard("watch the env", note=True):
            if (hooks := self.hooks_for_env()) is not None:
                hooks.watch_env(env)
        return env.step(*args, **kwargs)

    def _with_own_name(self, given: dict[str, Any]) -> dict[str, Any]:
        """The children's runs share out the user's name: NAME, NAME-2 and so on."""
        if self._run_name is None:
            name = self._briefing.options["run_name"]
            number = os.getpid()
            with ignoring(OSError):  # the launcher has ended
                number = self._jobs_mailbox.take_run_number()
            self._run_name = name if number == 1 else f"{name}-{number}"
        return {**given, "run_name": self._run_name}

    def hand_over(self) -> None:
        self._signs.undo()
        self._faults = Faults()  # a run of its own gives its warnings
        super().hand_over()

    def _new_hooks(self, is_fresh: bool) -> Hooks:
        if is_fresh and self._has_own_run:
            self._run_name = None
        self._has_own_run = True
        return Hooks(self.options)  # type: ignore[arg-type]

    def forget_name(self) -> None:
        with contextlib.suppress(ValueError):
            options.framework_defaults.remove(self._with_own_name)

    def end(self, error: BaseException | None) -> None:
        self._signs.undo()
        self.forget_name()
        super().end(error)


class AutoLaunch(Launch):
    def _make_own_run(self) -> OwnRun:
        return ScriptRun(needs_env=True)

    def _make_trials_run(self) -> ScriptRun:
        return ScriptRun(needs_env=True)


def member_hooks() -> Hooks | None:
    """In a job's child, those that measure it for the job. Asking is a sign of RL work."""
    return Launch.current.hooks_for_work() if isinstance(Launch.current, ChildLaunch) else None


def can_launch(loaded: str) -> bool:
    """A framework that is half imported cannot be patched. `loaded` is a module that has only just been completed."""
    names = [name for adapter in adapters for name in adapter.wakes_on if name != loaded]
    specs = [getattr(sys.modules.get(name), "__spec__", None) for name in names]
    return not any(getattr(spec, "_initializing", False) for spec in specs)


def launch(inheritance: Inheritance | None = None) -> None:
    """Give this process the launch that its environment asks for."""
    if Launch.current is not None or is_measured_otherwise(is_just_forked=inheritance is not None):
        return
    if (mailbox := Mailbox.inherited()) is not None:
        # The job may be over, or the owner another release of this package.
        with ignoring(OSError, pickle.UnpicklingError, ImportError, AttributeError, TypeError):
            ChildLaunch(mailbox, mailbox.briefing(), inheritance).install_in_child()
    elif os.environ.get(AUTO_VARIABLE) == "1":
        with Faults().guard(f"profile this script, as {AUTO_VARIABLE} asks", ours=False):
            AutoLaunch({}).install(any_script=is_main_thread())
    if Launch.current is not None:
        atexit.register(_end_with_python)


def _end_with_python() -> None:
    if Launch.current is not None:
        Launch.current.end(getattr(sys, "last_value", None))


def _launch_in_forked_child() -> None:
    """It has copies of the parent's launch and hooks, which are not its own."""
    inheritances = [hooks.forget_in_child() for hooks in running.values()]
    running.clear()
    on_start.clear()
    pauses.paused.clear()
    if isinstance(Launch.current, ChildLaunch):
        Launch.current.forget_name()
    Launch.current = None
    if Mailbox.inherited() is not None:
        launch(next(filter(None, inheritances), Inheritance([], EvaluationGuess(is_before_loop=True))))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_launch_in_forked_child)

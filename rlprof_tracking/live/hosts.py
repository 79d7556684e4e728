"""A host wakes the adapters and gives them their hooks. It is `rlprof run`, or a running `Profiler`."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from threading import get_ident
from types import ModuleType
from typing import Any

from rlprof_tracking.live import options, trials
from rlprof_tracking.live.hooks import GuestHooks, Hooks, running
from rlprof_tracking.live.stopping import Training, exit_at_a_step
from rlprof_tracking.measure import libraries
from rlprof_tracking.measure.patch.patching import PatchSet
from rlprof_tracking.measure.patch.stubs import Original
from rlprof_tracking.records.faults import Faults


@dataclass(frozen=True)
class Adapter:
    """What each adapter declares. `register` makes it known."""

    library: libraries.Library
    wakes_on: tuple[str, ...] = ()  #: the modules whose import makes it needed
    #: Called with the host and each of those modules, to patch the call that starts training.
    attach: Callable[[Any, ModuleType], object] = lambda host, module: None
    in_profiler: bool = False  #: whether a running `Profiler` wakes it too, and not only `rlprof run`
    #: Given the options of any profiler in this process, it returns them with the framework's own defaults.
    with_defaults: Callable[[dict[str, Any]], dict[str, Any]] | None = None
    #: For a library that runs studies, it gives the trial that the calling thread is in.
    find_trial: Callable[[], trials.StudyTrial | None] | None = None


# Frameworks are loaded for the whole process.
adapters: list[Adapter] = []


def register(adapter: Adapter) -> None:
    adapters.append(adapter)
    libraries.register(adapter.library)
    if adapter.with_defaults is not None:
        options.framework_defaults.append(adapter.with_defaults)
    if adapter.find_trial is not None:
        trials.finders.append(adapter.find_trial)


class Host:
    """Frameworks are patched as the script imports them: it may set CUDA_VISIBLE_DEVICES and the like before that."""

    def __init__(self, faults: Faults) -> None:
        self.patches = PatchSet()
        self.guard = faults.guard
        self._faults = faults
        self._within_call: set[int] = set()  # the threads in a call that `follow_calls` profiles
        self._stepwise: dict[int, Hooks] = {}  # by thread, the training that `follow_steps` has left open

    def wake(self, wanted: Iterable[Adapter]) -> None:
        for adapter in wanted:
            for name in adapter.wakes_on:
                self.patches.on_import(name, functools.partial(self._attach, adapter))

    def _attach(self, adapter: Adapter, module: ModuleType) -> None:
        with self.guard(f"patch {module.__name__}"):
            adapter.attach(self, module)

    def warn(self, message: str) -> None:
        self._faults.warn(message, message)

    def hooks_for(self, subject: object, is_fresh: bool) -> Hooks | None:
        """For the training of a model, not started yet; `None` if another profiler has this thread.

        Args:
            is_fresh: It has not been trained before.
        """
        raise NotImplementedError

    def hooks_for_env(self) -> Hooks | None:
        """Running ones, for an env in a loop of the script's own; `None` if a framework is in charge."""
        raise NotImplementedError

    def follow_calls(self, train: object, begin: Callable[..., Training], is_fresh: Callable[[Any], bool]) -> None:
        """Profile each call of the method `train`. `begin(hooks, *arguments)` starts the hooks."""

        def around(original: Original, trainer: object, /, *args: Any, **kwargs: Any) -> Any:
            training = None
            if get_ident() not in self._within_call:  # a subclass's method may call its base's
                with self.guard("attach to the trainer"):
                    if hooks := self._next_hooks(trainer, is_fresh(trainer)):
                        training = begin(hooks, trainer, *args, **kwargs)
            if training is None:
                return original(trainer, *args, **kwargs)
            self._within_call.add(get_ident())
            try:
                return training.run(functools.partial(original, trainer, *args, **kwargs))
            finally:
                self._within_call.discard(get_ident())

        self.patches.everywhere(train, around)

    def follow_steps(self, step: object, begin: Callable[[Hooks, Any], object]) -> None:
        """For a method that the script's own loop calls. The training lasts until another trainer's turn."""
        current: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # the trainer of each thread
        begun: weakref.WeakSet[Any] = weakref.WeakSet()

        def around(original: Original, trainer: object, /, *args: Any, **kwargs: Any) -> Any:
            if get_ident() not in self._within_call and current.get(get_ident()) is not trainer:
                current[get_ident()] = trainer
                with self.guard("attach to the trainer"):
                    if hooks := self._next_hooks(trainer, is_fresh=trainer not in begun):
                        begun.add(trainer)
                        begin(hooks, trainer)
                        exit_at_a_step(hooks)
                        self._stepwise[get_ident()] = hooks
            return original(trainer, *args, **kwargs)

        self.patches.everywhere(step, around)

    def _next_hooks(self, subject: object, is_fresh: bool) -> Hooks | None:
        if (earlier := self._stepwise.pop(get_ident(), None)) is not None:
            earlier.end()
        return self.hooks_for(subject, is_fresh)


class ProfilerHost(Host):
    """Every framework that trains on the profiler's thread joins the profiler's own run."""

    def __init__(self, hooks: Hooks) -> None:
        super().__init__(hooks.run.faults)
        self._hooks = hooks
        self._guest: GuestHooks | None = None
        hooks.on_end(self.patches.undo)
        self.wake(adapter for adapter in adapters if adapter.in_profiler)

    def _is_free(self) -> bool:
        session = self._hooks.run.session
        if running.get(get_ident()) is not self._hooks or session is None:
            return False
        if self._guest is not None and session.has_left_loop():
            self._guest.end()
        return not session.has_guest

    def hooks_for(self, subject: object, is_fresh: bool) -> Hooks | None:
        is_between_calls = running.get(get_ident()) is self._hooks and get_ident() not in self._within_call
        if self._guest is not None and is_between_calls:
            self._guest.end()  # its loop was left early
        if not self._is_free():
            return None
        self._guest = GuestHooks(self._hooks)
        return self._guest

    def hooks_for_env(self) -> Hooks | None:
        if not self._is_free():
            return None
        exit_at_a_step(self._hooks)
        return self._hooks

"""`Profiler`, for any training loop, and `phase`."""

from __future__ import annotations

import operator
import os
from threading import get_ident
from types import TracebackType
from typing import TYPE_CHECKING, Any, SupportsFloat, TypeVar

import rlprof_tracking.adapters  # noqa: F401  (which registers them)
from rlprof_tracking.live.handle import RunHandle
from rlprof_tracking.live.hooks import Hooks, running
from rlprof_tracking.live.hosts import ProfilerHost
from rlprof_tracking.live.implicit_launch import member_hooks
from rlprof_tracking.live.loop import Loop
from rlprof_tracking.live.options import OptionArguments
from rlprof_tracking.live.session import Session
from rlprof_tracking.live.stopping import exit_at_a_step
from rlprof_tracking.measure.envs.layers import can_watch
from rlprof_tracking.measure.patch.hiding import compiled_as
from rlprof_tracking.measure.patch.references import Reference, refer_to
from rlprof_tracking.measure.timing.phases import Phase, check_name, no_phase
from rlprof_tracking.measure.timing.spans import Span
from rlprof_tracking.measure.timing.timers import Timers
from rlprof_tracking.records.meta import plain_settings

if TYPE_CHECKING:
    from contextlib import AbstractContextManager

    from typing_extensions import Unpack

Env = TypeVar("Env")


class Profiler(RunHandle):
    """Profiles the thread that starts it. Starting it again continues the same run.

    ```python
    with Profiler(trackers="mlflow") as prof:
        envs = prof.watch_env(envs)
        while not prof.should_stop:
            with prof.phase("inference"): ...
            envs.step(actions)
            with prof.phase("update"): ...
    ```

    Bad options raise here. After that, a fault of the profiler or of a tracker is one logged warning.
    """

    def __init__(self, **options: Unpack[OptionArguments]) -> None:
        self.__setstate__((Hooks(options), os.getpid()))

    def __getstate__(self) -> tuple[Hooks, int]:
        return self._hooks, self._pid

    def __setstate__(self, state: tuple[Hooks, int]) -> None:
        self._hooks, self._pid = state
        self._envs: list[Reference] = []  # to be watched at the next start
        self._settings: dict[str, Any] = {}
        self._counts_steps = False

    @property
    def _is_copy(self) -> bool:
        """Whether this is a child process. Unless it starts the copy, what it says goes to the job's run."""
        return self._pid != os.getpid()

    @property
    def _measuring(self) -> Hooks | None:
        if self._hooks.is_running:
            return self._hooks
        return member_hooks() if self._is_copy else None

    @property
    def _session(self) -> Session | None:
        return None if (hooks := self._measuring) is None else hooks.run.session

    def start(self) -> Profiler:
        """For code that cannot use `with`."""
        hooks = self._hooks
        if hooks.is_running:
            raise RuntimeError("this profiler is already running")
        with hooks.start(Loop(settings=self._settings, is_hand_written=True)):
            session = self._session
            assert session is not None
            session.counts.script_steps = 0 if self._counts_steps else None
            for reference in self._envs:
                if (env := reference()) is not None:
                    hooks.watch_env(env)
            self._envs = []
            hooks.on_end(lambda: self._envs.extend(session.envs.references()))
            if hooks.run.options.enforces_budget:
                exit_at_a_step(hooks)
            ProfilerHost(hooks)
        return self

    def stop(self) -> None:
        self._hooks.end()

    def __enter__(self) -> Profiler:
        return self.start()

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._hooks.end(error)

    @compiled_as(no_phase)
    def phase(self, name: str) -> Phase:
        """A context manager, or decorator, that books its time to `name`. Any thread or child may use it."""
        hooks = self._hooks
        if hooks.run.session is None and self._is_copy:
            return phase(name)
        try:
            return Phase(hooks.timers, hooks.marked[name])
        except TypeError:
            check_name(name)
            raise

    def watch_env(self, env: Env) -> Env:
        """Time `env`'s steps, resets and layers, and count its steps. Returns `env` itself, unchanged."""
        if not can_watch(env):
            raise TypeError(f"watch_env needs an env with step(), and reset() or num_envs; got {type(env).__name__}")
        if (hooks := self._measuring) is not None:
            hooks.watch_env(env)
        if not self._hooks.is_running:
            self._envs.append(refer_to(env))
        return env

    def step(self, n: int = 1) -> None:
        """Count `n` env steps. Once this has been called, the steps of watched envs no longer count."""
        n = operator.index(n)
        if n < 0:
            raise ValueError(f"n must be 0 or more, got {n}")
        self._counts_steps = True
        if (session := self._session) is not None:
            session.counts.script_steps = (session.counts.script_steps or 0) + n
            self._hooks.before_step()

    def episode(self, return_: SupportsFloat) -> None:
        """Record a training episode's return. Once this has been called, those of watched envs no longer count."""
        if isinstance(return_, str):
            raise TypeError(f"an episode's return must be a number, got {return_!r}")
        value = float(return_)
        if (session := self._session) is not None and not session.is_evaluating():
            session.returns.add_from_script(value)

    def describe(self, **settings: object) -> None:
        """Record settings that a hand-written loop knows, such as `algorithm`, `seed` and `precision`."""
        self._settings.update(plain_settings(settings))

    @property
    def should_stop(self) -> bool:
        """Whether the budget or an alert asks training to end. Ranks must all read it equally often."""
        return self._hooks.should_stop()


@compiled_as(no_phase)
def phase(name: str) -> Phase:
    """Marks a phase of the running profiler, in any thread or child process, and does nothing if there is none.

    Use it as a context manager or as a decorator. Inside code that torch.compile traces it does nothing.
    """
    check_name(name)
    return _AmbientPhase(name)


def _ambient_hooks() -> Hooks | None:
    """This thread's, or else those of the only run in the process, or in a job's child, those of the job."""
    if (hooks := running.get(get_ident())) is not None:
        return hooks
    others = list(running.values())
    return others[0] if len(others) == 1 else member_hooks()


class _AmbientPhase(Phase):
    """Looks for the profiler at each use, since a decorator is made long before."""

    __slots__ = ("_name",)

    def __init__(self, name: str) -> None:
        self._name = name
        self._timers = _NO_TIMERS

    def _find_profiler(self) -> bool:
        if (hooks := _ambient_hooks()) is not None:
            self._timers = hooks.timers
            self._span = hooks.marked[self._name]
        return hooks is not None

    def __enter__(self) -> None:
        if self._find_profiler():
            super().__enter__()

    @property
    def name(self) -> str:
        return self._name

    def for_call(self) -> Phase:
        return _AmbientPhase(self._name)

    @compiled_as(no_phase)
    def for_suspendable(self, awaits: bool) -> AbstractContextManager[None]:
        hooks = _ambient_hooks()
        found = Phase(hooks.timers, hooks.marked[self._name]) if hooks else Phase(_NO_TIMERS, Span(self._name))
        return found.for_suspendable(awaits)


_NO_TIMERS = Timers()

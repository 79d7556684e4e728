"""Times the calls of jitted functions, each as the phase that its program amounts to."""

from __future__ import annotations

import contextlib
import math
import sys
import time
import weakref
from dataclasses import dataclass, field
from typing import Any

from rlprof_tracking.adapters.gymnax.calls import batch_around_call, concrete
from rlprof_tracking.adapters.gymnax.programs import Program
from rlprof_tracking.adapters.gymnax.returns import HeldRewards, Pick, find_rewards
from rlprof_tracking.adapters.trainers import note_gpu
from rlprof_tracking.live.for_adapters import Hooks, Host, Original, Span

_WARMUP = Span("warmup")
_SPANS = {
    "compiled": Span("compiled", updates=1),
    "update": Span("update", updates=1),
    **{phase: Span(phase) for phase in ("env_step", "env_reset", "inference")},
}
#: Operations outside `jit` compile too, in the loop's first rounds.
_FIRST_ROUNDS = 3
#: A call returns before its work is done. On a CPU, waiting gives that work its phase, but keeps Python from running
#: ahead, which slows a loop of short calls by a third. So only calls this long are waited for,
_LONG_S = 0.001
#: until this many in a row were short, and then one in so many, to see whether that still holds.
_PATIENCE = 4
_LOOK_EVERY = 128
_NO_RETURNS = (
    "returns are read only on a CPU, from a function that gives back the env's step or LogWrapper's info; "
    "use Profiler.episode"
)


@dataclass
class _Variant:
    """A function as compiled for some shapes."""

    env_steps: float
    is_training: bool
    rewards: tuple[Pick, bool] | None


@dataclass
class _Function:
    program: Program
    phase: str | None
    calls: int = 0
    short_calls: int = 0  #: in a row
    has_many_shapes: bool = False
    variants: dict[object, _Variant] = field(default_factory=dict)


class JaxLoop:
    """It begins with the first function that steps or resets an env."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._jax = sys.modules["jax"]
        self._hooks: Hooks | None = None
        self._functions: weakref.WeakKeyDictionary[Any, _Function] = weakref.WeakKeyDictionary()
        self._rounds = 0
        self._is_first_call = False
        self._has_compiled = False

    def run(self, jitted: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (batch := batch_around_call()) is None:
            return jitted(*args, **kwargs)
        function = self._functions.get(jitted) or self._meet(jitted, args, kwargs)
        hooks = self._hooks
        if function.phase is None or hooks is None or not hooks.is_running:
            return jitted(*args, **kwargs)
        if function.program.env_steps:
            hooks.before_step()
        self._is_first_call = not function.calls
        self._has_compiled = False
        with hooks.phase(_SPANS[function.phase]):
            began_s = time.perf_counter()  # the call counts too, since JAX does some work before it returns
            result = jitted(*args, **kwargs)
            if self._is_on_cpu and (function.short_calls < _PATIENCE or not function.calls % _LOOK_EVERY):
                self._jax.block_until_ready(self._arrays(result))
                function.short_calls = 0 if time.perf_counter() - began_s >= _LONG_S else function.short_calls + 1
        function.calls += 1
        self._is_first_call = False
        if function.program.env_steps or function.program.resets:
            with hooks.guard("count steps and returns", note=True):
                variant = self._variant(hooks, function, jitted, args, kwargs, result)
                self._count(hooks, function, variant, batch, result)
        return result

    def compile(self, original: Original, /, *args: Any, **kwargs: Any) -> Any:
        """Compiling again later is no warm-up, and stays in sight as a cost."""
        self._has_compiled = True
        with self._warmup(self._is_first_call or self._rounds < _FIRST_ROUNDS):
            return original(*args, **kwargs)

    def _warmup(self, is_wanted: bool = True) -> contextlib.AbstractContextManager[None]:
        return self._hooks.phase(_WARMUP) if self._hooks and is_wanted else contextlib.nullcontext()

    def _meet(self, jitted: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Function:
        """Tracing is cached, so the call that follows does not run the function's Python again."""
        function = self._functions[jitted] = _Function(Program(), None)
        if self._jax.config.jax_disable_jit:
            return function
        with self._host.guard("read a jitted function"):
            with self._warmup():
                program = Program.of(jitted.trace(*args, **kwargs).jaxpr.jaxpr)
            function.program = program
            function.phase = program.phase
            function.has_many_shapes = jitted._cache_size() > 1
            if (program.env_steps or program.resets) and (hooks := self._host.hooks_for_env()):
                self._begin(hooks)
                if program.phase == "compiled":
                    name = jitted.__name__
                    why = f"{name} runs the env and a network inside one jit"
                    hooks.note(f"{why}, so its time cannot be divided", quietly=True)
                    hooks.keep()  # one call may be the whole run
        return function

    def _begin(self, hooks: Hooks) -> None:
        if hooks is not self._hooks:
            self._is_on_cpu = self._jax.default_backend() == "cpu"
            self._rewards = HeldRewards(hooks.episodes)
            self._hooks = hooks
            hooks.on_end(self._rewards.read)
            note_gpu(hooks, self._jax.default_backend())

    def _arrays(self, result: object) -> list[Any]:
        return [concrete(leaf) for leaf in self._jax.tree.leaves(result)]

    def _variant(self, hooks: Hooks, function: _Function, jitted: Any, args: Any, kwargs: Any, result: Any) -> _Variant:
        function.has_many_shapes |= self._has_compiled and jitted._cache_size() > 1
        shapes = tuple(array.shape for array in self._arrays(result)) if function.has_many_shapes else None
        if shapes not in function.variants:
            steps = Program.of(jitted.trace(*args, **kwargs).jaxpr.jaxpr).env_steps
            rewards = find_rewards(result, steps) if self._is_on_cpu else None
            # A marked evaluation is known at each call. One that only a function's name gives away is judged once.
            is_training = hooks.is_evaluating() or not hooks.is_evaluating(by_names=True)
            function.variants[shapes] = _Variant(steps, is_training, rewards)
            if math.isnan(steps):
                loss = "env steps inside a while_loop or a cond are not counted"
                hooks.note(f"{loss}; Profiler.step counts them", quietly=True)
            if steps and is_training and rewards is None:
                hooks.note(_NO_RETURNS, quietly=True)
        return function.variants[shapes]

    def _count(self, hooks: Hooks, function: _Function, variant: _Variant, batch: int, result: Any) -> None:
        if not variant.is_training or hooks.is_evaluating():
            return
        steps = variant.env_steps * batch
        if not steps:  # a reset, whose observations come first
            shape = self._arrays(result)[0].shape
            for size in (*shape[:1], 1):
                self._rewards.start_anew(size)
            return
        self._rounds += 1
        if not math.isnan(steps):
            hooks.add("env_steps", int(steps))
        if variant.rewards is not None:
            pick, are_returns = variant.rewards
            self._rewards.add(tuple(map(concrete, pick(result))), steps, are_returns)
            if not function.short_calls:  # they are ready
                self._rewards.read()

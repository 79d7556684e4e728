"""Puts timers on the layers of one env, and sums its rewards. Workers do the same for the envs that they hold."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from rlprof_tracking.measure.envs import layers
from rlprof_tracking.measure.envs.rewards import RewardSums, layer_with_raw_rewards
from rlprof_tracking.measure.patch.attributes import has_method
from rlprof_tracking.measure.patch.references import Reference, refer_to
from rlprof_tracking.measure.patch.stubs import Around, Original
from rlprof_tracking.measure.timing.spans import Span
from rlprof_tracking.measure.timing.timers import EnvStep, Timers, layer_timer

_RESET = Span("env_reset")
#: The methods by which a layer is stepped. A vector env may be stepped in two halves.
_STEP_METHODS = ("step", "step_async", "step_wait")


@functools.cache
def step_span(layer: str, is_inner: bool = False, counted: bool = True, pool: int = 0) -> Span:
    """One object for all envs that are alike, so that a loop with a new env for each episode adds no sections."""
    return Span("env_step", layer=layer, is_inner=is_inner, counted=counted, pool=pool)


class TimedEnv:
    """It holds no layer alive. Its owner patches the outermost layer with `step_timer` and `reset_timer`.

    Args:
        sums_rewards: False if the returns are known in another way.
    """

    def __init__(self, env: Any, timers: Timers, sums_rewards: bool) -> None:
        self.stacks: list[tuple[str, ...]] = []  #: the distinct ones, as class names
        self.base_packages: set[str] = set()
        self.ended: list[float] = []  #: the returns of the episodes that the env has ended; the owner takes them out
        self.cut: list[float] = []  #: those of the episodes that a reset has cut off
        self._timers = timers
        self.step = EnvStep()
        self._layers: list[Reference] = []
        self._inner_ids: list[tuple[Reference, list[int]]] = []
        self._sums_rewards = sums_rewards
        self._sums: dict[int, RewardSums] = {}  # by the id of the layer whose rewards they are
        self._outermost_id = id(env)
        self.time_layers(env)

    @property
    def name(self) -> str:
        """Of the outermost layer."""
        return self.stacks[0][0]

    def layers(self) -> list[Any]:
        """Those that are still alive, the outermost first."""
        return [layer for reference in self._layers if (layer := reference()) is not None]

    def has_changed(self) -> bool:
        """Whether a layer now steps another env than it did."""
        for reference, ids in self._inner_ids:
            if (layer := reference()) is not None and list(map(id, layers.inner_envs(layer))) != ids:
                return True
        return False

    def cut_off(self) -> None:
        """For an env that the loop has left behind."""
        for sums in self._sums.values():
            sums.cut_off()

    def time_layers(self, env: Any) -> None:
        """Also anew, once `has_changed`."""
        stacks = list(layers.walk_stacks(env))
        raw_layers = map(layer_with_raw_rewards, stacks) if self._sums_rewards else ()
        earlier = {id(layer): self._sums.get(id(layer)) for layer in self.layers()}
        self._sums = {id(raw): earlier.get(id(raw)) or RewardSums(raw, self.ended, self.cut) for raw in raw_layers}
        self.outermost_sums = self._sums.get(self._outermost_id)
        self.stacks = []
        self._layers = [refer_to(env)]
        self._inner_ids = []
        done: set[int] = set()
        for stack in stacks:
            classes = layers.class_names(stack)
            if classes not in self.stacks:
                self.stacks.append(classes)
            if layers.pool_class(stack[-1]) is None:
                self.base_packages.add(type(stack[-1]).__module__.partition(".")[0])
            names = layers.layer_names(classes)
            for depth, layer in enumerate(stack):
                if id(layer) in done:
                    continue
                done.add(id(layer))
                if inner := layers.inner_envs(layer):
                    self._inner_ids.append((refer_to(layer), list(map(id, inner))))
                if depth:
                    self._layers.append(refer_to(layer))
                    self._time_inner_step(layer, names[depth])
                    self._time_inner_reset(layer, stack[depth - 1], is_base=layer is stack[-1])

    def _time_inner_step(self, layer: object, name: str) -> None:
        span = step_span(name, is_inner=True)
        sums = self._sums.get(id(layer))
        for method in _STEP_METHODS:
            if not has_method(layer, method):
                continue
            on_result = sums.add_step if sums and method == method_with_results(layer) else None
            if _takes_one_argument(getattr(layer, method)):
                timer = layer_timer(span, self.step, on_result)
            else:
                timer = _telling(on_result, self._timers.timer(span))
            self._timers.patches.method(layer, method, timer)

    def _time_inner_reset(self, layer: object, outer: object, is_base: bool) -> None:
        """A reset within a step begins at few layers, so the others need no timer."""
        may_begin_here = is_base or layers.is_serial(outer) or "autoreset" in type(outer).__name__.lower()
        if has_method(layer, "reset") and (may_begin_here or id(layer) in self._sums):
            self._timers.patches.method(layer, "reset", self._reset_timer(id(layer)))

    def step_timer(self, span: Span, has_results: bool) -> Around:
        """For a method of the outermost layer. While it runs, the inner layers are timed."""
        timed = self._timers.timer(span)

        def step(original: Original, /, *args: Any, **kwargs: Any) -> Any:
            outer_stopwatch = self.step.stopwatch
            try:
                self.step.stopwatch = self._timers.stopwatch()
                result = timed(original, *args, **kwargs)
            finally:
                self.step.stopwatch = outer_stopwatch
            if has_results and self.outermost_sums is not None:
                self.outermost_sums.add_step(result)
            return result

        return step

    def reset_timer(self) -> Around:
        """For the outermost layer."""
        return self._reset_timer(self._outermost_id)

    def _reset_timer(self, layer_id: int) -> Around:
        timed = self._timers.timer(_RESET)
        if (sums := self._sums.get(layer_id)) is None:
            return timed

        def reset(original: Original, /, *args: Any, **kwargs: Any) -> Any:
            sums.cut_off(kwargs.get("options"))
            return timed(original, *args, **kwargs)

        return reset


def method_with_results(layer: object) -> str:
    """Where there are two halves, `step` calls them, and an outer layer may call only them."""
    return "step_wait" if has_method(layer, "step_wait") else "step"


def _takes_one_argument(method: object) -> bool:
    code = getattr(getattr(method, "__func__", None), "__code__", None)
    if code is None or code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS):
        return False
    return bool(code.co_argcount == 2 and not code.co_kwonlyargcount)


def _telling(on_result: Callable[[Any], object] | None, timed: Around) -> Around:
    if on_result is None:
        return timed

    def step(original: Original, /, *args: Any, **kwargs: Any) -> Any:
        result = timed(original, *args, **kwargs)
        on_result(result)
        return result

    return step

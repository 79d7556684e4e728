"""One env that the training loop steps: which of its calls are training, and the steps and returns of those."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from threading import get_ident
from typing import Any

from rlprof_tracking.measure.counts import Counts
from rlprof_tracking.measure.envs import calls, layers
from rlprof_tracking.measure.envs.evaluation import EvaluationGuess, is_held_for_evaluation
from rlprof_tracking.measure.envs.search import workers_of
from rlprof_tracking.measure.envs.timed_env import TimedEnv, method_with_results, step_span
from rlprof_tracking.measure.envs.workers import WorkerPool
from rlprof_tracking.measure.patch.attributes import has_method
from rlprof_tracking.measure.patch.references import refer_to
from rlprof_tracking.measure.patch.stubs import Around, Original
from rlprof_tracking.measure.returns import Returns
from rlprof_tracking.measure.timing.spans import Span
from rlprof_tracking.measure.timing.stopwatch import Section, Stopwatch
from rlprof_tracking.measure.timing.timers import Timers
from rlprof_tracking.records.keys import safe_name

_GUESSED_EVALUATION = Span("eval", counted=False)


class Use(enum.Enum):
    """What a call of an env is for."""

    TRAINING = enum.auto()
    MARKED_EVALUATION = enum.auto()
    GUESSED_EVALUATION = enum.auto()
    #: It looks like an evaluation, but nothing else has been seen. Evolution strategies only ever "evaluate".
    UNSURE = enum.auto()


@dataclass
class EnvRecords:
    """What the watched envs of a run share, and where they put what they find."""

    timers: Timers
    now: Callable[[], float]
    counts: Counts
    returns: Returns
    guess: EvaluationGuess | None = None  #: for a loop that may not mark its evaluations
    before_step: Callable[[], object] | None = None  #: called outside the timers
    #: The processes to which watched envs hand their steps, as `workers_of` gives them. Their steps are the same ones.
    workers: set[int | None] = field(default_factory=set)
    counts_steps: bool = False
    has_trained: bool = False
    guessed_evaluation_s: float = 0.0
    #: These count when the window closes, unless the loop has been seen to train by then.
    unsure_steps: int = 0
    unsure_returns: list[tuple[Sequence[float], int]] = field(default_factory=list)
    _without_workers: set[tuple[str, ...]] = field(default_factory=set)

    def find_workers(self, stack: layers.Stack) -> set[int | None]:
        """A loop may make a new env for each episode, so one of each kind is searched."""
        kind = layers.class_names(stack)
        workers = set() if kind in self._without_workers else workers_of(stack)
        if not workers:
            self._without_workers.add(kind)
        return workers


class WatchedEnv:
    """It does not keep the env alive.

    Args:
        only_step: The loop never steps it in two halves, by `step_async` and `step_wait`.
        is_read: Whether its steps are counted and its rewards summed here. If not, an adapter calls `add_steps` and
            `add_returns`.
        on_gone: Told when the env has been closed or dropped.
    """

    def __init__(
        self,
        env: Any,
        records: EnvRecords,
        pool: WorkerPool | None,
        only_step: bool,
        is_read: bool,
        on_gone: Callable[[Any], object],
    ) -> None:
        self.env = refer_to(env, on_gone)
        self.pool = pool
        self.n_envs = layers.count_envs(layers.first_stack(env))
        self.timed = TimedEnv(env, records.timers, sums_rewards=is_read and pool is None)
        self._workers = records.find_workers(layers.first_stack(env))
        self._records = records
        self._steps_in_call = self.n_envs if is_read else 0
        self._is_held_for_evaluation: bool | None = None
        self._use: Use | None = None  # of its last step; `None` after a reset
        self._trains_from: Section | None = None  # where its last step was called, if that was one of training
        self._under_evaluation = records.timers.timer(_GUESSED_EVALUATION)

        patches = records.timers.patches
        if has_method(env, "reset"):
            patches.method(env, "reset", self._reset_patch())
        if has_method(env, "close") and pool is None:
            patches.method(env, "close", self._close_patch(on_gone))
        if has_method(env, "step_wait") and not only_step:
            self.time_halves(env, "step_async", "step_wait")
        has_results = only_step or method_with_results(env) == "step"
        self.is_timed = patches.method(env, "step", self._step_patch(self.timed.name, calls.STEP, has_results))

    def time_halves(self, layer: object, first: str, second: str) -> None:
        """For a layer that the loop may also step by two calls: one that sends the actions, and one that waits."""
        name = safe_name(type(layer).__name__)
        patches = self._records.timers.patches
        patches.method(layer, first, self._step_patch(name, calls.FIRST_HALF, has_results=False))
        patches.method(layer, second, self._step_patch(name, calls.STEP, has_results=True))

    def add_steps(self, count: int) -> None:
        """Those of the call that is under way or has just ended."""
        records = self._records
        records.counts_steps = True
        if self._use is Use.TRAINING and records.counts.envs_count:
            if (stopwatch := records.timers.stopwatch()) is not None:
                stopwatch.env_steps += count
        elif self._use is Use.UNSURE and records.counts.envs_count:
            records.unsure_steps += count

    def add_returns(self, values: Sequence[float]) -> None:
        """Those of the episodes that ended in its last step."""
        records = self._records
        time_ns = round(records.now() * 1e9)
        if self._use is Use.TRAINING:
            records.returns.add_from_env(values, time_ns)
        elif self._use is Use.UNSURE:
            records.unsure_returns.append((values, time_ns))

    def leave_behind(self) -> None:
        """The loop has gone on to another env, and so has cut this one's episode off."""
        if self.n_envs == 1:
            self.timed.cut_off()
            self._take_returns()

    def _take_returns(self, wanted: bool = True) -> None:
        timed = self.timed
        if wanted:
            self.add_returns([*timed.ended, *timed.cut])
        timed.ended.clear()
        timed.cut.clear()

    def _judge(self, stopwatch: Stopwatch) -> Use:
        """It walks the stack, so it is not asked while the env trains on."""
        records = self._records
        if stopwatch.section.place.in_evaluation:
            return Use.MARKED_EVALUATION
        if records.guess is None:
            return Use.TRAINING
        if self._is_held_for_evaluation is None:
            self._is_held_for_evaluation = is_held_for_evaluation(self.env())
        if not self._is_held_for_evaluation and not records.guess.is_under_way():
            return Use.TRAINING
        return Use.GUESSED_EVALUATION if records.has_trained else Use.UNSURE

    def _step_patch(self, layer: str, kind: float, has_results: bool) -> Around:
        records = self._records
        span = step_span(layer, counted=kind == calls.STEP, pool=self.pool.number if self.pool else 0)
        timed = self.timed.step_timer(span, has_results)
        steps = self._steps_in_call if kind == calls.STEP else 0
        find_stopwatch = records.timers.stopwatches.get
        counts = records.counts
        pool = self.pool
        timed_env = self.timed
        under_way = timed_env.step

        def step(original: Original, /, *args: Any, **kwargs: Any) -> Any:
            """Between real work each further frame costs microseconds, so a step like the last one takes no other."""
            stopwatch = find_stopwatch(get_ident())
            if stopwatch is None or (outer := stopwatch.section) is not self._trains_from or records.before_step:
                return judged_step(original, *args, **kwargs)
            try:
                under_way.stopwatch = stopwatch
                stopwatch.enter(span)
                began_s = stopwatch.since_s
                result = original(*args, **kwargs)
            finally:
                under_way.stopwatch = None
                try:
                    stopwatch.switch_to(outer)
                finally:
                    stopwatch.section = outer  # in case a signal handler has raised in the line above
            call = (began_s, stopwatch.since_s, kind)
            stopwatch.env_calls.extend(call)
            if pool is not None and pool.is_in_contact:
                pool.log.extend(call)
            if counts.envs_count:
                stopwatch.env_steps += steps
            if has_results and timed_env.outermost_sums is not None:
                timed_env.outermost_sums.add_step(result)
            if timed_env.ended or timed_env.cut:
                self._take_returns()
            return result

        def judged_step(original: Original, /, *args: Any, **kwargs: Any) -> Any:
            stopwatch = records.timers.stopwatch() or self._adopt_thread()
            if stopwatch is None:
                return original(*args, **kwargs)
            place = stopwatch.section.place
            if place.in_step or place.in_reset:  # as when `step` calls `step_wait`
                return timed(original, *args, **kwargs)
            if records.before_step is not None:
                records.before_step()
            if self._use is not Use.TRAINING or place.in_evaluation:
                self._begin_use(stopwatch)
            self._trains_from = stopwatch.section if self._use is Use.TRAINING else None
            is_counted = self._use is Use.TRAINING or self._use is Use.UNSURE
            result = self._call(
                stopwatch, self._use, kind if is_counted else calls.IGNORED, timed, original, args, kwargs
            )
            if self._use is Use.TRAINING and records.counts.envs_count:
                stopwatch.env_steps += steps
            elif steps:
                self.add_steps(steps)
            if self.timed.ended or self.timed.cut:
                self._take_returns()
            return result

        return step

    def _adopt_thread(self) -> Stopwatch | None:
        is_anothers_worker = None in self._records.workers and not self._workers
        return None if is_anothers_worker else self._records.timers.adopt()

    def _forget_use(self) -> None:
        self._use = None
        self._trains_from = None

    def _begin_use(self, stopwatch: Stopwatch) -> None:
        self._use = self._judge(stopwatch)
        self._records.has_trained |= self._use is Use.TRAINING
        self._records.workers |= self._workers
        if self.pool is not None and stopwatch.thread == self.pool.thread:
            self.pool.make_contact()

    def _reset_patch(self) -> Around:
        timed = self.timed.reset_timer()

        def reset(original: Original, /, *args: Any, **kwargs: Any) -> Any:
            stopwatch = self._records.timers.stopwatch()
            if stopwatch is None:
                result = timed(original, *args, **kwargs)
                self._take_returns(wanted=False)
                self._forget_use()
                return result
            if stopwatch.section.place.in_step or stopwatch.section.place.in_reset:
                return timed(original, *args, **kwargs)
            use = self._judge(stopwatch)
            # An evaluation that takes the env over interrupts an episode of training, but does not end it.
            cuts_training = use is self._use and use in (Use.TRAINING, Use.UNSURE)
            kind = calls.CUTTING_RESET if cuts_training else calls.IGNORED
            result = self._call(stopwatch, use, kind, timed, original, args, kwargs)
            self._take_returns(wanted=cuts_training)
            if "reset_mask" not in (kwargs.get("options") or ()):
                self._forget_use()
            return result

        return reset

    def _call(
        self,
        stopwatch: Stopwatch,
        use: Use | None,
        kind: float,
        timed: Around,
        original: Original,
        args: Any,
        kwargs: Any,
    ) -> Any:
        """Make a timed call of the outermost layer, and log it."""
        records = self._records
        began_s = records.now()
        if use is Use.GUESSED_EVALUATION:
            result = self._under_evaluation(timed, original, *args, **kwargs)
            records.guessed_evaluation_s += stopwatch.since_s - max(began_s, stopwatch.tasks_ended_s)
        else:
            result = timed(original, *args, **kwargs)
        entry = (max(began_s, stopwatch.tasks_ended_s), stopwatch.since_s, kind)
        stopwatch.env_calls.extend(entry)
        if self.pool is not None and self.pool.is_in_contact:
            self.pool.log.extend(entry)
        return result

    def _close_patch(self, on_gone: Callable[[Any], object]) -> Around:
        def close(original: Original, /, *args: Any, **kwargs: Any) -> Any:
            on_gone(self.env)
            return original(*args, **kwargs)

        return close

"""The part that runs inside an env's worker process: it times the env there, and answers the trainer's requests."""

from __future__ import annotations

import pickle
from dataclasses import dataclass
from typing import Any, NamedTuple

from rlprof_tracking.measure import libraries
from rlprof_tracking.measure.clock import Clock
from rlprof_tracking.measure.envs import layers
from rlprof_tracking.measure.envs.description import env_id_of
from rlprof_tracking.measure.envs.timed_env import TimedEnv, step_span
from rlprof_tracking.measure.patch.attributes import has_method
from rlprof_tracking.measure.patch.hiding import hide_patches
from rlprof_tracking.measure.patch.patching import PatchSet
from rlprof_tracking.measure.patch.stubs import Around, Original
from rlprof_tracking.measure.sampler.samples import Sample, SampleReader
from rlprof_tracking.measure.sampler.sampling import Sampler
from rlprof_tracking.measure.timing.laps import Lap
from rlprof_tracking.measure.timing.stopwatch import Section, Stopwatch
from rlprof_tracking.measure.timing.timers import Timers

#: A trainer that was interrupted mid-step cannot tell us to stop, so we do when it has not asked for so many steps.
_ABANDONED_STEPS = 1_000_000


class Request(NamedTuple):
    token: int  #: tells one watch of the env from the next
    workers: int
    hotspots: bool
    libraries: tuple[libraries.Library, ...]
    is_last: bool  #: afterwards nothing of ours is left in the worker


@dataclass(frozen=True)
class WorkerAnswer:
    """All since the last one."""

    lap: Lap
    episodes: list[tuple[int, float]]  #: when each ended, and its return
    samples: list[Sample]
    stacks: list[tuple[str, ...]]
    env_id: str | None
    our_thread: int | None


class _Watch:
    def __init__(self, env: Any, request: Request) -> None:
        self.token = request.token
        self._stopwatch = Stopwatch(Clock())
        self._timers = Timers()
        self._hiding = PatchSet(liftable=False)
        self._timed = TimedEnv(env, self._timers, sums_rewards=True)
        self._env_id = env_id_of(layers.first_stack(env)[-1])
        self._episodes: list[tuple[int, float]] = []
        self._calls = 0  # since the last answer
        self._timers.patches.method(env, "step", self._step_timer())
        if has_method(env, "reset"):
            self._timers.patches.method(env, "reset", self._reset_timer())
        hide_patches(self._hiding)
        self._stopwatch.tasks.append(self._stop_if_abandoned)
        self._stopwatch.start()
        self._timers.stopwatches[self._stopwatch.thread] = self._stopwatch
        # Outside the env's calls a worker only waits for the trainer.
        self._sampler = Sampler(self._stopwatch, peers=request.workers, only_in_spans=True)
        self._reader = SampleReader()
        if request.hotspots:
            self._sampler.start()

    def _step_timer(self) -> Around:
        """A worker wakes with cold caches for each step, so this is one frame. No signal handler raises here."""
        env = self._timed
        stopwatch = self._stopwatch
        span = step_span(env.name)

        def step(original: Original, /, *args: Any, **kwargs: Any) -> Any:
            outer = stopwatch.section
            env.step.stopwatch = stopwatch
            stopwatch.enter(span)
            try:
                result = original(*args, **kwargs)
            finally:
                stopwatch.switch_to(outer)
                env.step.stopwatch = None
            self._calls += 1
            if env.outermost_sums is not None:
                env.outermost_sums.add_step(result)
            if env.ended or env.cut:
                self._note_episodes()
            return result

        return step

    def _reset_timer(self) -> Around:
        timed = self._timed.reset_timer()

        def reset(original: Original, /, *args: Any, **kwargs: Any) -> Any:
            result = timed(original, *args, **kwargs)
            self._note_episodes()
            return result

        return reset

    def _note_episodes(self) -> None:
        env = self._timed
        ended_ns = round(self._stopwatch.since_s * 1e9)
        self._episodes += [(ended_ns, value) for value in (*env.ended, *env.cut)]
        env.ended.clear()
        env.cut.clear()

    def _stop_if_abandoned(self, entering: Section) -> bool:
        if self._calls > _ABANDONED_STEPS:
            _stop_watching()
        return False

    def answer(self) -> WorkerAnswer:
        episodes = self._episodes
        self._episodes = []
        self._calls = 0
        samples = self._reader.read(self._sampler.take(), self._timed.base_packages)
        lap = self._stopwatch.lap()
        return WorkerAnswer(lap, episodes, samples, self._timed.stacks, self._env_id, self._sampler.watcher_id)

    def stop(self) -> None:
        self._sampler.stop()
        self._timers.stopwatches.clear()
        self._timers.patches.undo()
        self._hiding.undo()


# A worker has one env, and nothing may be left on it.
_watches: list[_Watch] = []


def serve(variables: list[tuple[str, object]], pickled_request: bytes) -> WorkerAnswer:
    """Start timing the env if need be, and answer.

    Args:
        variables: Those of the worker's loop, among which is its env.
    """
    request: Request = pickle.loads(pickled_request)
    if _watches and _watches[0].token != request.token:
        _stop_watching()
    if not _watches:
        for library in request.libraries:
            libraries.register(library)
        envs = [value for _, value in sorted(variables, key=lambda item: item[0] != "env") if layers.is_env(value)]
        if not envs:
            raise LookupError("no variable of the worker holds an env")
        _watches.append(_Watch(envs[0], request))
    answer = _watches[0].answer()
    if request.is_last:
        _stop_watching()
    return answer


def _stop_watching() -> None:
    while _watches:
        _watches.pop().stop()

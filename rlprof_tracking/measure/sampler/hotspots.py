"""Adds what the sampler saw to the open window: the lines in which the time went, estimated phases and stalls.

Timers say how long a phase, a part or a layer took. The samples in it only divide that time.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Sequence

import numpy as np

from rlprof_tracking.measure.envs.all_envs import Envs
from rlprof_tracking.measure.open_window import OpenWindow
from rlprof_tracking.measure.probe import Probe
from rlprof_tracking.measure.sampler.estimates import Estimator
from rlprof_tracking.measure.sampler.frames import make_trail, stack_text
from rlprof_tracking.measure.sampler.samples import Sample, SampleReader
from rlprof_tracking.measure.sampler.sampling import Sampler, ThreadState
from rlprof_tracking.measure.sampler.stalls import LongWait, StallFinder
from rlprof_tracking.measure.sampler.waits import waits_for_another
from rlprof_tracking.measure.step_axis import StepAxis
from rlprof_tracking.measure.timing.laps import Lap
from rlprof_tracking.measure.timing.stopwatch import Stopwatch
from rlprof_tracking.records.trails import COMPILING_AGAIN, Stall, Trail, longest

#: A window stores its largest trails, and the rest add up until they are among the largest. The first and the last
#: windows store more, so that a short run has them all.
_MOST_STORED = 128
_FEWEST_STORED = 8
_MAX_HELD = 1024
_MAX_STALLS = 5
#: A pace that changes by this factor is sampled closely again, once in so many windows at most.
_NEW_PACE = 1.5
_CALM_WINDOWS = 60

Scope = tuple[str, str]  #: a phase, and its layer or part


class Hotspots(Probe):
    """
    Args:
        reader: It may have read the same loop before.
        age_s: Of the run, if this start carries it on.
    """

    name = "hotspots"

    def __init__(self, stopwatch: Stopwatch, envs: Envs, axis: StepAxis, reader: SampleReader, age_s: float) -> None:
        self.sampler = Sampler(stopwatch)
        #: For a loop whose phases are to be estimated, those that it marks itself.
        self.marked: Container[str] | None = None
        #: Whether a wait in this phase may be one for another member of the job.
        self.may_wait_in: Callable[[str], bool] = lambda phase: False
        self._envs = envs
        self._stopwatch = stopwatch
        self._axis = axis
        self._reader = reader
        self._age_s = age_s
        self._estimator = Estimator(lambda frame: reader.frames.source_of(frame))
        self._stalls = StallFinder()
        self._last_stall: Stall | None = None
        self._weights: defaultdict[Scope, Counter[Trail]] = defaultdict(Counter)  # of this window's samples
        self._latest: dict[Scope, Counter[Trail]] = {}  # of the last window that had samples in each scope
        self._held: Counter[Trail] = Counter()
        self._compilations = _Compilations()
        self._set_up_ends_ns: int | None = None
        self._windows = 0
        self._hurried_at = -_CALM_WINDOWS
        self._pace = 0.0
        self._is_last = False

    def start(self) -> None:
        self.sampler.start(self._age_s)

    def forget_past(self) -> None:
        self._latest.clear()
        self._held.clear()
        self._windows = 0
        self.sampler.hurry()

    def finish(self) -> None:
        self._is_last = True

    def close(self) -> None:
        self.sampler.stop()

    def add_lap(self, window: OpenWindow, lap: Lap) -> None:
        own = self._reader.read(self.sampler.take(), self._envs.base_packages)
        from_workers = self._envs.take_samples(self._stopwatch.thread)
        if self.marked is not None:
            self._learn_the_loop(own, lap)
        steps_ended_ns, _ = lap.intervals.of_phase("env_step")
        for sample in (*own, *from_workers):
            trail = self._trail(sample)
            trail = self._compilations.mark(trail, sample, int(steps_ended_ns.searchsorted(sample.time_ns)))
            if self._is_wait(sample, trail):
                trail = trail._replace(phase="wait", waiting=True)
            self._weights[sample.place.phase, trail.part][trail] += round(sample.weight_ns)
        self._compilations.steps_before += len(steps_ended_ns)
        window.stalls += [self._stall(wait, from_workers, own) for wait in self._stalls.find(lap.intervals)]

    def _learn_the_loop(self, samples: Iterable[Sample], lap: Lap) -> None:
        for sample in samples:
            if sample.place.layer or sample.place.part or sample.place.phase == "env_step":
                self._estimator.learn(sample.frames, sample.place.phase)
        if self._set_up_ends_ns is None:
            work = [lap.intervals.of_phase(name) for name in ("env_step", "inference", "update")]
            starts_ns = [int(ends_ns[0] - lengths_ns[0]) for ends_ns, lengths_ns in work if len(ends_ns)]
            self._set_up_ends_ns = min(starts_ns, default=None)

    def _phase(self, sample: Sample) -> str:
        """That of the timers, or for time that none has claimed, an estimate."""
        if sample.place.phase != "other" or self.marked is None:
            return sample.place.phase
        records = self._envs.records
        frames = sample.frames
        if self._envs.has_any and sample.time_ns < (self._set_up_ends_ns or 0) and not self._age_s:
            return "warmup"
        guess = records.guess if records.has_trained else None
        if guess and any(frame.is_own and guess.is_named_so(frame.code_id, frame.name) for frame in frames):
            return "eval"
        phase = self._estimator.phase_of(frames)
        return "other" if phase is None or phase in self.marked else phase

    def _trail(self, sample: Sample) -> Trail:
        part = sample.place.layer or sample.place.part or ""
        return make_trail(sample.frames, sample.line, self._phase(sample), part, sample.state is ThreadState.WAITING)

    def _is_wait(self, sample: Sample, trail: Trail) -> bool:
        phase = "other" if sample.state is ThreadState.WAITING_FOR_GIL else trail.phase
        # A thread with no RL work of its own has nothing that a sleep could stand for.
        has_work = self._stopwatch.has_updated or self._stopwatch.env_steps or sample.place.phase != "other"
        only_polls = sample.state is ThreadState.WAITING and not has_work
        return self.may_wait_in(phase) and (only_polls or waits_for_another(sample))

    def _stall(self, wait: LongWait, *sources: Sequence[Sample]) -> Stall:
        """With the stack on which most of it went, from the first source that saw it."""
        stall = Stall(wait.length_ns, wait.start_ns, 0, wait.phase, ())
        if self._last_stall is not None and self._last_stall.began_ns == wait.start_ns:
            stall = self._last_stall._replace(duration_ns=wait.length_ns)
        for samples in sources:
            within = [sample for sample in samples if wait.start_ns <= sample.time_ns <= wait.end_ns]
            if within and not stall.stack:
                most = _on_longest_line(within)
                stall = stall._replace(phase=self._phase(most), stack=stack_text(most.frames, most.line))
        self._last_stall = stall
        return stall

    def close_window(self, window: OpenWindow) -> None:
        weights = self._take_weights()
        times_ns = {scope: _time_in(window, *scope) for scope in weights}
        for scope, trails in weights.items():
            shares = divide(times_ns[scope], trails)
            self._held.update(shares)
            if scope[0] == "other":
                _move_estimates(window, shares)
            elif waited_ns := sum(time for trail, time in shares.items() if trail.phase == "wait" != scope[0]):
                window.waited_ns[scope[0]] += waited_ns
        self._store(window)
        self._follow_pace(window)

    def _take_weights(self) -> dict[Scope, Counter[Trail]]:
        sampled = {scope: trails for scope, trails in self._weights.items() if trails.total()}
        self._weights = defaultdict(Counter)
        # A scope that no sample has met in this window is divided as it last was. Set-up and imports do not recur.
        earlier = dict(self._latest)
        for scope, trails in sampled.items():
            self._latest[scope] = Counter({trail: ns for trail, ns in trails.items() if trail.phase != "warmup"})
        return earlier | sampled

    def _store(self, window: OpenWindow) -> None:
        count = max(_MOST_STORED * 3 // (3 + self._windows), _FEWEST_STORED)
        if self._is_last:
            count = 2 * _MOST_STORED
        ranked = (+self._held).most_common(_MAX_HELD)
        window.trails = ranked[:count]
        self._held = Counter(dict(ranked[count:]))
        if stalls := longest(window.stalls, _MAX_STALLS):
            steps_ago = self._axis.since(np.array([stall.began_ns for stall in stalls])).tolist()
            window.stalls = [stall._replace(steps_ago=ago) for stall, ago in zip(stalls, steps_ago, strict=True)]

    def _follow_pace(self, window: OpenWindow) -> None:
        self._windows += 1
        before = self._pace
        self._pace = window.env_calls / max(window.wall_ns, 1)
        has_changed = max(before, self._pace) > _NEW_PACE * min(before, self._pace) > 0
        if has_changed and self._windows > 3 and self._windows >= self._hurried_at + _CALM_WINDOWS:
            self._hurried_at = self._windows
            self.sampler.hurry()


class _Compilations:
    """Counts how often each line is compiled. A sample elsewhere, or an env step, tells two compilations apart."""

    def __init__(self) -> None:
        self.steps_before = 0  #: the env's, before the lap that is being read
        self._counts: Counter[tuple[str, int]] = Counter()
        self._last: object = None

    def mark(self, trail: Trail, sample: Sample, steps_in_lap: int) -> Trail:
        if not sample.frames[-1].is_compiler:
            self._last = None
            return trail
        line = (trail.file, trail.line)
        this = (line, self.steps_before + steps_in_lap)
        self._counts[line] += this != self._last
        self._last = this
        return trail._replace(calls=(*trail.calls, COMPILING_AGAIN)) if self._counts[line] > 2 else trail


def divide(time_ns: float, weights: Counter[Trail]) -> Counter[Trail]:
    """A scope's time among its trails."""
    scale = time_ns / max(weights.total(), 1)
    return Counter({trail: round(weight * scale) for trail, weight in weights.items()})


def _on_longest_line(samples: Sequence[Sample]) -> Sample:
    weights: Counter[object] = Counter()
    for sample in samples:
        weights[sample.frames[sample.line]] += round(sample.weight_ns)
    return max(samples, key=lambda sample: weights[sample.frames[sample.line]])


def _time_in(window: OpenWindow, phase: str, part: str) -> float:
    if part:
        return window.part_ns.get(f"{phase}/{part}") or window.layer_ns.get(part, 0.0)
    if phase == "env_step" and window.layer_ns:
        divided_ns = sum(window.layer_ns.values())
    else:
        divided_ns = sum(wall_ns for key, wall_ns in window.part_ns.items() if key.startswith(f"{phase}/"))
    return max(window.phase_ns.get(phase, 0.0) - divided_ns, 0.0)


def _move_estimates(window: OpenWindow, shares: Counter[Trail]) -> None:
    waiting_ns = sum(wall_ns for trail, wall_ns in shares.items() if trail.waiting)
    cores = window.phase_cpu_ns["other"] / max(window.phase_ns["other"] - waiting_ns, 1)
    for trail, wall_ns in shares.items():
        if trail.phase != "other" and wall_ns:
            window.move("other", trail.phase, wall_ns, 0.0 if trail.waiting else cores * wall_ns)
            window.estimated_ns[trail.phase] += wall_ns

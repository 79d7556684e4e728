"""A session: the instruments that measure one stretch of training, such as one `learn()`."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rlprof_tracking.analysis.gpu_busy import busy_by_phase
from rlprof_tracking.analysis.gpu_fit import ReadingSums
from rlprof_tracking.job.children import Children
from rlprof_tracking.job.descendants import Descendants
from rlprof_tracking.job.mailbox import ChildBriefing
from rlprof_tracking.job.member import Briefing, Hardware, Report
from rlprof_tracking.job.ranks import find_rank
from rlprof_tracking.job.threads import Threads
from rlprof_tracking.job.whole import Job
from rlprof_tracking.live.loop import Loop
from rlprof_tracking.live.options import Options
from rlprof_tracking.measure import host
from rlprof_tracking.measure.buffers import find_capacity
from rlprof_tracking.measure.clock import Clock
from rlprof_tracking.measure.counts import Counts
from rlprof_tracking.measure.envs.all_envs import Envs
from rlprof_tracking.measure.envs.calls import EnvCalls
from rlprof_tracking.measure.envs.evaluation import EvaluationGuess
from rlprof_tracking.measure.envs.watched_env import EnvRecords
from rlprof_tracking.measure.envs.workers import PoolSettings
from rlprof_tracking.measure.gpu.gpus import Gpus
from rlprof_tracking.measure.gpu.kineto import Tracer
from rlprof_tracking.measure.memory import Memory, Sharing
from rlprof_tracking.measure.meter import Meter
from rlprof_tracking.measure.patch.hiding import hide_patches
from rlprof_tracking.measure.patch.patching import PatchSet
from rlprof_tracking.measure.probe import Probe
from rlprof_tracking.measure.returns import RecentReturns, Returns
from rlprof_tracking.measure.sampler.hotspots import Hotspots
from rlprof_tracking.measure.sampler.samples import SampleReader
from rlprof_tracking.measure.sampler.sources import keep_source
from rlprof_tracking.measure.sampler.waits import WaitsWithoutSampler, may_wait_in
from rlprof_tracking.measure.shape.looks import Shape
from rlprof_tracking.measure.stacks import frames_of, outwards, values_in_scope
from rlprof_tracking.measure.step_axis import StepAxis
from rlprof_tracking.measure.suspensions import SuspensionWatch
from rlprof_tracking.measure.thread_times import ThreadClock, ThreadTimes
from rlprof_tracking.measure.timing.phases import NamedSpans
from rlprof_tracking.measure.timing.stopwatch import Section, Stopwatch
from rlprof_tracking.measure.timing.timeline import TimelineSample
from rlprof_tracking.measure.timing.timers import Timers, timer_cost_ns
from rlprof_tracking.measure.timing.torch_parts import time_torch
from rlprof_tracking.records.faults import Faults
from rlprof_tracking.records.meta import RunMeta, plain_settings

#: By then a loop has made its replay buffer.
_BUFFER_SEARCH_AFTER_S = 1.0
_MEMBERS_WARMUP_NS = 1_000_000_000


@dataclass
class Experience:
    """What a run carries from one session to the next."""

    returns: RecentReturns = field(default_factory=RecentReturns)
    reader: SampleReader = field(default_factory=SampleReader)
    descendants: Descendants = field(default_factory=Descendants)
    sharing: Sharing = field(default_factory=Sharing)
    #: If the next session follows at once, as in a loop of short calls: how long the run has been measured,
    age_s: float = 0.0
    #: and whether it is past its warm-up.
    is_warm: bool = False


class Inheritance(NamedTuple):
    """What a forked child has of its parent's loop."""

    envs: list[Any]
    guess: EvaluationGuess  #: the parent's functions are still on the child's stack


class Session:
    """Made and started on the training thread. In between, an adapter adds its timers and counts.

    Args:
        marked: The phases that the user marks.
    """

    def __init__(
        self,
        loop: Loop,
        timers: Timers,
        marked: NamedSpans,
        options: Options,
        clock: Clock,
        experience: Experience,
        faults: Faults,
    ) -> None:
        self.loop = loop
        self.made_ns = clock.now_ns()
        self.rank, self.world_size = find_rank()
        self.on_end: list[Callable[[], object]] = []  #: called before the last window closes
        self.patch_sets = [timers.patches]  #: undone at the end
        self.stopwatch = Stopwatch(clock, task_gap_s=min(0.5, options.interval_s / 4))
        self.suspensions = SuspensionWatch()
        self.meter = Meter(self.stopwatch, clock, self.suspensions, faults)
        self.meter.warming_up = not experience.is_warm
        self.meter.warmup_needs_update = loop.warmup_needs_update
        self._own_loop = loop
        self._settings: dict[str, object] = {}  # of the frameworks that have trained in it
        self._timers = timers
        self._marked = marked
        self._clock = clock
        self._faults = faults
        self._guess = EvaluationGuess(is_before_loop=True)
        self._cores = host.usable_cores(loop.local_ranks or host.launched_ranks())
        self._hardware: Hardware | None = None
        self._add_probes(options, experience)
        self._follow(loop)

    def _add_probes(self, options: Options, experience: Experience) -> None:
        """In an order in which each finds what it reads of the others."""
        clock = self._clock
        faults = self._faults
        axis = self._axis = StepAxis()
        self._reader = experience.reader
        self.counts = Counts(self.stopwatch)
        self.returns = Returns(clock, self.counts, axis, experience.returns, options.target_return, faults)
        self.returns.is_for_owner = self.loop.is_member
        records = EnvRecords(self._timers, clock.now, self.counts, self.returns)
        self._has_sampler = options.hotspots and clock.is_real
        pool_settings = PoolSettings(self._cores, timer_cost_ns(clock), self._has_sampler)
        self.envs = Envs(records, self.stopwatch, axis, pool_settings, faults)
        self.gpus = self._find_gpus(options)
        self._make_job(options, experience)
        # Neither a GPU's nor the workers' use of the device is known for so short an interval.
        self.timeline = TimelineSample(lambda: None if self.gpus.gpus or self.envs.pools else self._cores)
        memory = Memory(lambda: [*self.envs.processes(), *self.job.processes()], experience.sharing)
        self.meter.add_probes(self.gpus, memory, self.envs, self.job, self.counts, axis, self.returns, self.timeline)
        self.meter.on_warm.append(self.envs.fetch)
        if clock.is_real and ThreadClock.exists():
            self.meter.add_probes(ThreadTimes())
        sampler = self._sampler_for(self.stopwatch, experience.age_s)
        self._hotspots = sampler if isinstance(sampler, Hotspots) else None
        self.meter.add_probes(sampler)
        if self._hotspots is not None:
            shape = Shape(self.stopwatch, experience.age_s, faults)
            self.meter.add_probes(shape)
            self.stopwatch.tasks.append(shape.follow)
            self.meter.on_warm.append(shape.hurry)
        if options.gpu_trace:
            self._add_tracer()
        if not experience.age_s:
            self._buffer_search_due_s = clock.now() + _BUFFER_SEARCH_AFTER_S
            self.stopwatch.tasks.append(self._look_for_buffer)

    def _make_job(self, options: Options, experience: Experience) -> None:
        loop = self.loop
        has_children = options.children and self._clock.is_real and not loop.is_member
        if experience.descendants.pid != os.getpid():  # the profiler was made before a fork
            experience.descendants = Descendants()
        descendants = experience.descendants if has_children else None
        experience.descendants.has_other_ranks = self.world_size > 1
        briefing = Briefing(options.interval_s, options.hotspots, self._faults.note)
        job = self.job = Job(self.hardware, self.world_size, briefing, self.envs.records, descendants, self._faults)
        self.meter.complete = job.complete
        self.envs.on_pool = lambda pool: job.count_elsewhere(process.pid for process in pool.cpu.processes)
        if options.devices is None:
            self.gpus.others = lambda: [process.pid for process in job.processes()]
        self.threads: Threads | None = None
        if loop.members is not None:
            job.add_transport(loop.members, has_driver=True)
            return
        if loop.is_child or not loop.is_member:  # a framework knows the threads of its own actors
            self.threads = Threads(self._timers, self._clock, self.hardware, self._side_meter)
        if self.threads is not None and not loop.is_member:
            job.follow_threads(self.threads)
        if has_children:
            # For a child that is a whole training. Which tracker's run it could join, we cannot know.
            own_run = {
                "log_dir": options.run_dir.parent,
                "trackers": [],
                "tags": options.tags,
                "verbose": options.verbose,
            }
            job.follow_children(Children(ChildBriefing(options.interval_s, options.hotspots, own_run, is_launch=False)))

    def _sampler_for(self, stopwatch: Stopwatch, age_s: float) -> Probe:
        waits = may_wait_in if self.loop.is_child else self.job.may_wait_in
        if not self._has_sampler:
            return WaitsWithoutSampler(waits) if self._clock.is_real else Probe()
        hotspots = Hotspots(stopwatch, self.envs, self._axis, self._reader, age_s)
        hotspots.may_wait_in = waits
        return hotspots

    def _side_meter(self, stopwatch: Stopwatch) -> Meter:
        sampler = self._sampler_for(stopwatch, age_s=0.0)
        if isinstance(sampler, Hotspots):
            sampler.marked = self._marked
        meter = Meter(stopwatch, self._clock, self.suspensions, self._faults)
        meter.add_probes(EnvCalls(stopwatch), sampler)
        return meter

    def _find_gpus(self, options: Options) -> Gpus:
        devices = self.loop.devices if options.devices is None else options.devices
        # A job's other ranks may hold a little memory on this rank's neighbours.
        may_use_more = devices is None or (bool(devices) and self.world_size == 1)
        discover = options.devices is None and may_use_more
        return Gpus(devices or (), discover, self._faults, ReadingSums().add, self.made_ns)

    def _add_tracer(self) -> None:
        tracer = Tracer(self._timers, self.stopwatch, self._clock, self._faults, busy_by_phase, self.gpus.ordinals)
        self.meter.add_probes(tracer)
        self.stopwatch.tasks.append(lambda entering: not self.meter.warming_up and tracer.start_or_end(entering))
        self.on_end.append(tracer.end_last)

    def _look_for_buffer(self, entering: Section) -> bool:
        if self._clock.now() >= self._buffer_search_due_s:
            self._buffer_search_due_s = float("inf")
            with self._faults.guard("look for a replay buffer", ours=False):
                if "buffer_bytes" not in self.counts.levels and (capacity := find_capacity(values_in_scope())):
                    self.counts.levels["buffer_capacity"] = lambda: capacity
        return False

    # The loop

    def _follow(self, loop: Loop) -> None:
        self.loop = loop
        self._calls_with_loop = self._calls_named(loop.within_call)
        self.envs.records.guess = self._guess if loop.is_hand_written else None
        if self._hotspots is not None:
            self._hotspots.marked = self._marked if loop.is_hand_written else None

    def _calls_named(self, function: str | None) -> set[int]:
        frames = frames_of(self.stopwatch.thread) if function else ()
        return {id(frame) for frame in frames if frame.f_code.co_name == function}

    def has_left_loop(self) -> bool:
        """Whether the training thread has done so without a word to us. Any thread may ask."""
        calls = self._calls_with_loop
        return bool(calls) and calls.isdisjoint(self._calls_named(self.loop.within_call))

    def take_guest(self, loop: Loop) -> None:
        """A framework begins to train within a `Profiler`."""
        self.meter.take_lap()
        self._settings.update(loop.settings)
        self._follow(loop)

    def part_from_guest(self) -> None:
        """The run is still named after the framework, but holds nothing of it."""
        if self.has_started:
            self.meter.take_lap()
        self.counts.end_framework()
        self.returns.envs_count = True
        self._own_loop.framework = self.loop.framework
        self._own_loop.advice = self.loop.advice
        self._follow(self._own_loop)

    @property
    def has_guest(self) -> bool:
        return self.loop is not self._own_loop

    def begins_within_loop(self, guess: EvaluationGuess | None = None) -> None:
        """For a session that begins in the middle of the script, where a function under way may be an evaluation."""
        self._guess = guess or EvaluationGuess(is_before_loop=False)
        self._follow(self.loop)

    # Measuring

    def start(self) -> None:
        hiding = PatchSet(liftable=False)
        self.patch_sets.append(hiding)
        hide_patches(hiding)
        time_torch(self._timers)
        if self._hotspots is not None:
            for frame in outwards(sys._getframe()):
                keep_source(frame.f_code.co_filename)
        self.meter.start()
        self._timers.stopwatches[self.stopwatch.thread] = self.stopwatch

    @property
    def has_started(self) -> bool:
        return self._timers.stopwatches.get(self.stopwatch.thread) is self.stopwatch

    @property
    def timers_patches(self) -> PatchSet:
        return self._timers.patches

    @property
    def has_updated(self) -> bool:
        """Whether any thread of this process has made an update."""
        return self.stopwatch.has_updated or (self.threads is not None and self.threads.has_updated)

    def forget_past(self) -> None:
        """The run begins only now. What other members have reported is kept."""
        if not self.job.has_runners:
            with self.job.without_reports():
                self.meter.forget_past()

    def waits_for_warm_members(self) -> bool:
        """Warm-up ends with this thread's first update. One that leaves the work to others may never make any."""
        is_idle = not self.stopwatch.has_updated and not self.stopwatch.env_steps
        return self.meter.warming_up and is_idle and self.job.has_members and self.meter.open_ns > _MEMBERS_WARMUP_NS

    def inheritance(self) -> Inheritance:
        """For a child that has just been forked."""
        envs = [env for reference in self.envs.references() if (env := reference()) is not None]
        return Inheritance(envs, self._guess if self.counts.steps() else EvaluationGuess(is_before_loop=True))

    def is_evaluating(self) -> bool:
        """Whether the calling thread is within the phase `eval`."""
        return (self._timers.stopwatch() or self.stopwatch).section.place.in_evaluation

    def is_between_env_calls(self) -> bool:
        """Whether the caller is the training thread, at a moment at which it may use the envs' pipes."""
        place = self.stopwatch.section.place
        return self._timers.stopwatch() is self.stopwatch and not place.in_step and not place.in_reset

    def follow_rewrites(self) -> None:
        with self._faults.guard("follow a class that was loaded anew", ours=False):
            for patches in list(self.patch_sets):
                patches.follow_rewrites()
                for name in patches.compiled():
                    self._faults.note(f"{name} is part of a compiled graph, so its time counts for its caller")

    def stop(self, closes_window: bool, asks_workers: bool) -> None:
        """Undo every patch, and let go of the loop's objects."""
        try:
            if asks_workers and self.is_between_env_calls():
                self.envs.fetch(is_last=True)
            while self.on_end:
                with self._faults.guard("end the measuring"):
                    self.on_end.pop()()
            if closes_window and self.has_started:
                self.follow_rewrites()
                self.meter.close_window(is_last=True)
        finally:
            self.abandon()
            self.meter.stop()
            if self.threads is not None:
                self.threads.close()

    def abandon(self) -> None:
        """Only undo the patches. That is all that a forked child has to do."""
        if self.has_started:
            self._timers.stopwatches.clear()
        while self.patch_sets:
            self.patch_sets.pop().undo()

    # What it knows of the run

    def hardware(self) -> Hardware:
        if self._hardware is None:
            self._hardware = Hardware.of_this_process(self._cores, is_rank=self.world_size > 1)
        return self._hardware.with_gpus([gpu.facts for gpu in self.gpus.gpus])

    def report(self) -> Report:
        """For a member of a job: the closed windows, which are then gone from here."""
        closed = self.meter.closed
        windows = tuple(closed.popleft() for _ in range(len(closed)))
        now_ns = self._clock.now_ns()
        episodes = tuple(batch._replace(time_ns=batch.time_ns - now_ns) for batch in self.returns.take_for_owner())
        workers = tuple(filter(None, self.envs.records.workers))
        notes = list(self._faults.notes)
        unix_ns = self._clock.unix_ns()
        return Report(windows, self.hardware(), self.envs.describe(), notes, episodes, workers, unix_ns=unix_ns)

    def describe(self, meta: RunMeta) -> None:
        meta.framework = self.loop.framework
        meta.world_size = self.world_size
        meta.env = self.envs.describe() or meta.env
        self.job.describe(meta)
        meta.counts_steps = self.envs.records.counts_steps or self.counts.has_steps
        meta.versions = host.versions()
        meta.slurm = host.slurm()
        meta.advice = dict(self.loop.advice)
        meta.settings = plain_settings({**host.library_settings(), **self._settings, **self._own_loop.settings})

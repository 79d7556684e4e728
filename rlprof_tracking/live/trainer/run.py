"""The run itself. The training thread only hands rows over; a thread of ours reads the GPUs and publishes.

run = TrainerRun(options, "verl", config, writers=[], cannot_stop="")
with run.timer("timing_s/gen"):
    ...
run.add_row({"timing_s/step": 30.0, "timing_s/gen": 20.0}, step=1, last_step=100)
run.end("finished")
"""

from __future__ import annotations

import contextlib
import math
import queue
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from rlprof_tracking.analysis.gpu_fit import LOOKBACK_S
from rlprof_tracking.job.ray_gpus import GpuReadings, RayGpus
from rlprof_tracking.live import exits
from rlprof_tracking.live.options import check_options
from rlprof_tracking.live.publisher import Publisher, deadline_for
from rlprof_tracking.live.trainer.phase_use import PhaseUse
from rlprof_tracking.measure import host
from rlprof_tracking.records.faults import Faults
from rlprof_tracking.records.meta import RunMeta
from rlprof_tracking.records.window import Window
from rlprof_tracking.trackers.choose import choose
from rlprof_tracking.trainer_logs.log import flattened
from rlprof_tracking.trainer_logs.steps import gpu_count, window_of
from rlprof_tracking.trainer_logs.switches import advice_for, numbers_for, settings_for
from rlprof_tracking.trainer_logs.table import find_table

_TICK_S = 0.5
_LOOK_FOR_GPUS_S = 60.0
_LAST_STEP_WAIT_S = 8.0
#: Less time than this before the first step is counted with that step.
_LEAST_START_S = 1.0


class _Stretch(NamedTuple):
    window: Window
    step: int
    last_step: int | None
    start_s: float
    end_s: float
    unix_ms: int


class TrainerRun:
    """Make it on the training thread, once the trainer's trackers are open. Nothing is stored before its first step.

    Args:
        config: The trainer's, as nested dicts.
        cannot_stop: Why a budget cannot end this training safely; empty if it can.
    """

    def __init__(
        self,
        options: Mapping[str, Any],
        trainer: str,
        config: Mapping[str, Any],
        writers: Iterable[Any],
        cannot_stop: str,
    ) -> None:
        checked = check_options(options)
        self.faults = Faults()
        self.first_phase = "warmup"  #: of the time before the first step, which trainers leave untimed
        self.on_end: list[Callable[[], object]] = []
        self._config = flattened(config, ".")
        self._table = find_table(trainer).under(self._config)
        self._settings = numbers_for(self._table, self._config)
        self._cannot_stop = cannot_stop
        if cannot_stop and (checked.budget or any(alert.stop for alert in checked.alerts)):
            self.faults.note(f"a budget or an alert cannot end this run, and will only warn: {cannot_stop}")

        self._publisher = Publisher(checked, self.faults)
        self._trackers = []
        with self.faults.guard("join the trackers", ours=False):
            self._trackers = choose(checked.trackers, writers)
        self._gpus = RayGpus(self.faults.note) if "ray" in sys.modules and checked.devices != () else None
        self._gpu_facts: dict[str, dict[str, Any]] = {}
        self._gpu_count = 0
        self._phase_use = PhaseUse()

        self._has_steps = False
        self._is_open = False
        self._row_s = time.monotonic()  # when the last row came
        self._published_s = self._row_s
        self._stretches: queue.SimpleQueue[_Stretch | None] = queue.SimpleQueue()
        self._ending = threading.Lock()
        self._exits = exits.ExitWatch(self.end, flush=lambda: None, forget=self._forget_in_child)
        self._thread = threading.Thread(target=self._work, name="rlprof-trainer", daemon=True)
        self._thread.start()
        self._exits.open()
        exits.end_runs_at_exit()

    # On the training thread

    @contextlib.contextmanager
    def timer(self, key: str) -> Iterator[None]:
        """Around one of the trainer's timers, so that GPU readings can be told by phase. `key` is the logged one."""
        timer = self._table.timers.get(key)
        if timer is None:
            yield
            return
        phase = timer.phase.partition("/")[0]
        self._phase_use.enter(phase)
        try:
            yield
        finally:
            self._phase_use.leave(phase)

    def add_row(self, metrics: Mapping[str, object], step: int, last_step: int | None) -> bool:
        """Returns whether the row is that of a step. Time between the trainer's timers is `other`."""
        numbers = {**self._settings, **self._table.pick(metrics)}
        if self._table.file.step not in numbers:
            return False
        gpus = gpu_count(self._table, numbers) or 0
        window = window_of(self._table, numbers, gpus)
        if window is None:
            return False
        now_s = time.monotonic()
        untimed_s = max(now_s - self._row_s - window.wall_ns / 1e9, 0)
        untimed_ns = round(untimed_s * 1e9)
        if not self._has_steps and untimed_s >= _LEAST_START_S:
            phase = self.first_phase
            start = Window(wall_ns=untimed_ns, phase_ns={phase: untimed_ns}, phase_calls={phase: 1})
            self._hand_over(replace(start, warmup=phase == "warmup"), gpus, step - 1, None, self._row_s + untimed_s)
        else:
            phase_ns = {**window.phase_ns, "other": window.phase_ns.get("other", 0) + untimed_ns}
            window = replace(window, wall_ns=window.wall_ns + untimed_ns, phase_ns=phase_ns)
        self._hand_over(window, gpus, step, last_step, now_s)
        self._has_steps = True
        return True

    def _hand_over(self, window: Window, gpus: int, step: int, last_step: int | None, end_s: float) -> None:
        window = replace(window, gpu_held_ns=window.wall_ns * gpus)
        unix_ms = round((time.time() - (time.monotonic() - end_s)) * 1000)
        self._stretches.put(_Stretch(window, step, last_step, self._row_s, end_s, unix_ms))
        self._row_s = end_s

    def should_stop(self) -> bool:
        return self._publisher.stop_wanted and not self._cannot_stop

    # On our own thread

    def _work(self) -> None:
        look_at_s = 0.0
        while True:
            if self._gpus is not None and time.monotonic() >= look_at_s:
                look_at_s = time.monotonic() + _LOOK_FOR_GPUS_S
                self._look_for_gpus(self._gpus)
            with contextlib.suppress(queue.Empty):
                stretch = self._stretches.get(timeout=_TICK_S)
                if stretch is None:
                    return
                with self.faults.guard("publish a step"):
                    self._publish(stretch)
            if self._is_open:
                with self.faults.guard("check the budget"):
                    self._check_budget()

    def _look_for_gpus(self, gpus: RayGpus) -> None:
        with self.faults.guard("find the job's GPUs", ours=False, note=True):
            gpus.look_for_gpus()

    def _readings(self, start_s: float) -> dict[str, GpuReadings]:
        if self._gpus is None:
            return {}
        if not self._is_open:  # some trainers start their workers after their trackers
            self._look_for_gpus(self._gpus)
        with self.faults.guard("read the job's GPUs", ours=False, note=True):
            return self._gpus.since(start_s - LOOKBACK_S)
        return {}

    def _publish(self, stretch: _Stretch) -> None:
        readings = self._readings(stretch.start_s)
        self._gpu_facts.update({name: {**gpu.facts, "device": name} for name, gpu in readings.items()})
        window = self._phase_use.added_to(stretch.window, stretch.start_s, stretch.end_s, readings)
        # Ray's count comes first, since the trainer's leaves out GPUs that only generate.
        held = self._gpus.count if self._gpus is not None else 0
        self._gpu_count = held or window.gpu_held_ns // window.wall_ns or self._gpu_count
        window = replace(window, gpu_held_ns=window.wall_ns * self._gpu_count)

        publisher = self._publisher
        if not self._is_open:
            publisher.open()
        remaining = math.inf if stretch.last_step is None else stretch.last_step - stretch.step + 1
        publisher.aim(max(stretch.step, 0) - 1, "updates", remaining)  # so that our curves lie beside the trainer's
        publisher.describe(self._describe)
        if not self._is_open:
            self._is_open = True
            publisher.folder.save()
            with self.faults.guard("join the trackers", ours=False):
                publisher.connect(self._trackers)
        publisher.hold(window, stretch.unix_ms)
        self._published_s = stretch.end_s

    def _check_budget(self) -> None:
        open_ns = round((time.monotonic() - self._published_s) * 1e9)
        self._publisher.check_budget(open_ns, 0, round(time.time() * 1000), self._cannot_stop)

    def _describe(self, meta: RunMeta) -> None:
        unread = [{"index": index} for index in range(len(self._gpu_facts), self._gpu_count)]
        meta.framework = self._table.name
        meta.timed_by_trainer = True
        meta.counts_steps = False
        meta.cores = 0
        meta.device = "cuda" if self._gpu_count else "unknown"
        meta.gpus = [*self._gpu_facts.values(), *unread]
        if not self._is_open:
            meta.versions = host.versions()
            meta.slurm = host.slurm()
            meta.settings = settings_for(self._table, self._config)
            meta.advice = advice_for(self._table, self._config)

    # From any thread

    def end(self, status: str) -> None:
        """Call this before the trainer closes its trackers. It is safe to call again."""
        if not self._ending.acquire(blocking=False):
            return
        with exits.sigterm_held(), self.faults.guard("finish the run"):
            self._stretches.put(None)
            self._tell_of_end()
            if threading.current_thread() is not self._thread:  # a finalizer may run on any thread
                self._thread.join(_LAST_STEP_WAIT_S)
            if self._gpus is not None:
                self._gpus.close()
            try:
                if self._is_open:
                    self._publisher.complete(status, deadline_for(status))
            finally:
                self._exits.close()

    def _tell_of_end(self) -> None:
        while self.on_end:
            self.on_end.pop()()

    def _forget_in_child(self) -> None:
        self._ending.acquire(blocking=False)
        self._tell_of_end()

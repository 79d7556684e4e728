"""Divides the trainer's wait for a pool of env workers into simulation, stragglers, resets and transport.

Each of the trainer's calls is set beside what each worker did meanwhile. The mean worker's step is `simulation`, what
the slowest one took beyond that is `straggler_wait`, and the rest of the wait is `transport`. Time that the workers
have not told of yet waits for a later window.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from rlprof_tracking.measure.envs import calls
from rlprof_tracking.measure.open_window import OpenWindow
from rlprof_tracking.measure.timing.cpu_use import Floats
from rlprof_tracking.measure.timing.laps import Lap, Suspension
from rlprof_tracking.measure.worker_side import WorkerAnswer

#: The returns of episodes that ended in one call, and the time of that call.
EpisodesByCall = list[tuple[Sequence[float], int]]


class Fetched(NamedTuple):
    """The trainer's calls between two fetches, and the answer of each worker to the second."""

    calls: calls.Calls
    answers: Sequence[WorkerAnswer]

    @property
    def until_ns(self) -> int:
        return min(answer.lap.end_ns for answer in self.answers)


class WorkerTimes:
    """
    Args:
        pool: See `Span.pool`.
        parallel: How many of the workers can run at once.
    """

    def __init__(self, pool: int, timer_cost_ns: float, parallel: float) -> None:
        self._pool = pool
        self._timer_cost_ns = timer_cost_ns
        self._parallel = parallel
        self._is_divided = False
        # All of these have yet to be booked.
        self._trainer_ns: defaultdict[str, float] = defaultdict(float)  # by layer in this process
        self._simulation_ns: defaultdict[str, float] = defaultdict(float)  # by layer in the workers
        self._straggler_ns = 0.0
        self._reset_ns = 0.0
        self._answered_ns = 0.0  # of the trainer's steps, those that the workers have told of
        self._unmoved_reset_ns = 0.0

    def add_trainer_lap(self, lap: Lap) -> None:
        for place, wall_ns in lap.wall_by_place(self._timer_cost_ns).items():
            if place.pool == self._pool and place.layer:
                self._trainer_ns[place.layer] += wall_ns

    def add_fetched(
        self, window: OpenWindow, fetched: Fetched, first_worker: int, suspensions: Iterable[Suspension]
    ) -> EpisodesByCall:
        made = fetched.calls
        is_step = made.kinds == calls.STEP
        all_steps_ns, slowest_ns, slowest_with_reset_ns = np.zeros((3, int(is_step.sum())))
        layers_ns: defaultdict[str, float] = defaultdict(float)
        for worker, answer in enumerate(fetched.answers, first_worker):
            lap = answer.lap.without(suspensions)
            window.overhead_ns += lap.timer_calls * self._timer_cost_ns / self._parallel
            whole_step_ns, step_ns = made.work_in_each(*lap.intervals.of_phase("env_step"))
            whole_reset_ns, reset_ns = made.work_in_each(*lap.intervals.of_phase("env_reset"))
            all_steps_ns += step_ns[is_step]
            slowest_ns = np.maximum(slowest_ns, step_ns[is_step])
            slowest_with_reset_ns = np.maximum(slowest_with_reset_ns, (step_ns + reset_ns)[is_step])
            window.phase_calls["env_reset"] += np.count_nonzero(whole_reset_ns[is_step])
            _add_steps(window, str(worker), whole_step_ns[is_step & (whole_step_ns > 0)])
            for place, wall_ns in lap.wall_by_place(self._timer_cost_ns).items():
                if place.layer:
                    layers_ns[place.layer] += wall_ns

        simulation_ns = float(all_steps_ns.sum()) / len(fetched.answers)
        all_layers_ns = max(sum(layers_ns.values()), 1)
        for layer, wall_ns in layers_ns.items():
            self._simulation_ns[layer] += simulation_ns * wall_ns / all_layers_ns
        self._straggler_ns += float(slowest_ns.sum()) - simulation_ns
        self._reset_ns += float((slowest_with_reset_ns - slowest_ns).sum())
        self._answered_ns += float(made.lengths_ns(suspensions)[is_step | (made.kinds == calls.FIRST_HALF)].sum())
        self._is_divided |= bool(is_step.any())
        return _episodes_of_training(fetched)

    def book(self, window: OpenWindow, vector: str, name_outside: Callable[[str], str], expects_more: bool) -> None:
        """
        Args:
            vector: The layer that waits for the workers.
            expects_more: Whether the workers will tell of the steps that they have not told of yet.
        """
        waited_ns = self._trainer_ns.pop(vector, 0.0)
        wrappers_ns = sum(self._trainer_ns.values())
        for layer, wall_ns in self._trainer_ns.items():
            window.layer_ns[layer] += wall_ns
        has_wrappers = bool(self._trainer_ns)
        self._trainer_ns.clear()

        explained_ns = sum(self._simulation_ns.values()) + self._straggler_ns + self._reset_ns
        known_ns = min(waited_ns, max(self._answered_ns - wrappers_ns, explained_ns)) if expects_more else waited_ns
        if known_ns < waited_ns:
            self._trainer_ns[vector] = waited_ns - known_ns
        self._answered_ns = 0.0
        if not known_ns:
            return
        scale = min(known_ns / max(explained_ns, 1), 1.0)  # the clocks of two processes may differ by a little
        simulation_ns = scale * sum(self._simulation_ns.values())
        window.layer_ns[vector] += known_ns - simulation_ns - scale * self._reset_ns
        for layer, wall_ns in self._simulation_ns.items():
            window.layer_ns[name_outside(layer)] += scale * wall_ns
        if self._is_divided:
            window.part_ns["env_step/simulation"] += simulation_ns
            window.part_ns["env_step/straggler_wait"] += scale * self._straggler_ns
            window.part_ns["env_step/transport"] += known_ns - scale * explained_ns
            if has_wrappers:
                window.part_ns["env_step/vector_wrappers"] += wrappers_ns
        self._move_resets(window, scale * self._reset_ns)
        self._simulation_ns.clear()
        self._straggler_ns = 0.0
        self._reset_ns = 0.0

    def _move_resets(self, window: OpenWindow, reset_ns: float) -> None:
        """The trainer waited for them within its steps."""
        self._unmoved_reset_ns += reset_ns
        if moved_ns := min(self._unmoved_reset_ns, window.phase_ns.get("env_step", 0.0)):
            window.move("env_step", "env_reset", moved_ns)
            self._unmoved_reset_ns -= moved_ns


def _add_steps(window: OpenWindow, worker: str, step_ns: Floats) -> None:
    if len(step_ns):
        window.add_step_times(step_ns)
        window.worker_ns[worker] += float(step_ns.sum())
        window.worker_steps[worker] += len(step_ns)


def _episodes_of_training(fetched: Fetched) -> EpisodesByCall:
    made = fetched.calls
    ended = [episode for answer in fetched.answers for episode in answer.episodes]
    during = made.during(np.array([time_ns for time_ns, _ in ended], np.int64))
    kinds = np.append(made.kinds, calls.IGNORED)
    by_call: defaultdict[int, list[float]] = defaultdict(list)
    for call, (_, value) in zip(during.tolist(), ended, strict=True):
        if kinds[call] != calls.IGNORED:
            by_call[call].append(value)
    return [(values, int(made.starts_ns[call])) for call, values in by_call.items()]

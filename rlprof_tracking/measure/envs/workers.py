"""A vector env whose envs live in worker processes: asks the workers what they have measured.

The training thread asks over the env's own pipes, between two steps. `worker_times` sets the answers beside the
trainer's waits when a window closes.
"""

from __future__ import annotations

import threading
from array import array
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from rlprof_tracking.measure import libraries
from rlprof_tracking.measure.envs import worker_link
from rlprof_tracking.measure.envs.calls import take_calls
from rlprof_tracking.measure.envs.description import Description
from rlprof_tracking.measure.envs.layers import layer_names, pool_class
from rlprof_tracking.measure.envs.worker_cpu import WorkerCpu
from rlprof_tracking.measure.envs.worker_times import EpisodesByCall, Fetched, WorkerTimes
from rlprof_tracking.measure.open_window import OpenWindow
from rlprof_tracking.measure.patch.patching import PatchSet
from rlprof_tracking.measure.patch.references import refer_to
from rlprof_tracking.measure.patch.stubs import Original
from rlprof_tracking.measure.sampler.samples import Sample
from rlprof_tracking.measure.timing.laps import Lap, Suspension
from rlprof_tracking.measure.worker_side import Request, WorkerAnswer
from rlprof_tracking.records.faults import Faults

_LEFT_ALONE = "the env raised an error or is stepped by another thread; its workers are left alone"


class PoolSettings(NamedTuple):
    cores: float
    timer_cost_ns: float
    hotspots: bool


class WorkerPool:
    """It does not keep the env alive.

    Args:
        env: The vector env that has the workers.
        number: See `Span.pool`.
        thread: The training thread.
    """

    def __init__(self, env: Any, number: int, thread: int, settings: PoolSettings, faults: Faults) -> None:
        self.env = refer_to(env)
        self.number = number
        self.size = len(env.processes)
        self.description = Description(self.size, [()])  #: of the watched env; the workers add their layers to it
        self.log = array("d")  #: the trainer's calls since the last fetch
        self.cpu = WorkerCpu(process.pid for process in env.processes)
        self.is_in_contact = False
        self._may_contact = True
        self.thread = thread
        self._settings = settings
        self._faults = faults
        self._outer_layers: tuple[str, ...] = ()  # class names, in this process
        self._times = WorkerTimes(number, settings.timer_cost_ns, parallel=min(self.size, max(settings.cores, 1)))
        self._fetched: deque[Fetched] = deque()
        self._samples: deque[Sample] = deque(maxlen=20_000)
        self._pipes = threading.RLock()  # held while we use them
        self._patches = PatchSet()
        self._class = pool_class(env)
        assert self._class is not None
        for name in self._class.stepping_methods:
            self._patches.method(env, name, self._guard_step)
        for name in self._class.other_methods:
            self._patches.method(env, name, self._guard_use)
        self._patches.method(env, "close", self._close)

    # Knowing that the pipes are ours to use

    def _guard_use(self, original: Original, /, *args: Any, **kwargs: Any) -> Any:
        if self._may_contact and threading.get_ident() != self.thread:
            self._leave_alone(_LEFT_ALONE)
        return original(*args, **kwargs)

    def _guard_step(self, original: Original, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return self._guard_use(original, *args, **kwargs)
        except BaseException as error:
            self._leave_alone(_LEFT_ALONE if isinstance(error, Exception) else None)
            raise

    def _leave_alone(self, reason: str | None) -> None:
        """Returns once we are done with the pipes, for good."""
        with self._pipes:
            if reason and self._may_contact:
                self._faults.note(reason)
            self._may_contact = False
            self.is_in_contact = False

    def _close(self, original: Original, env: object, /, *args: Any, **kwargs: Any) -> Any:
        # With `terminate` or `timeout`, the caller expects workers that may never answer.
        is_plain = not args and not any(kwargs.values())
        self.release(ask=is_plain and threading.get_ident() == self.thread)
        return original(env, *args, **kwargs)

    def release(self, ask: bool) -> None:
        if ask:
            self.fetch(is_last=True)
        self._leave_alone(None)
        self._patches.undo()
        self.cpu.release()

    # Asking, on the training thread

    def make_contact(self) -> None:
        """Start the workers' timers. Only as it is about to step the env is it certain that the pipes are free."""
        with self._pipes:
            if self._may_contact and not self.is_in_contact:
                self._outer_layers = self.description.stacks[0]
                self.is_in_contact = True
                self.fetch()

    def fetch(self, is_last: bool = False) -> None:
        with self._pipes:
            env = self.env()
            if not self.is_in_contact or env is None:
                return
            with self._faults.guard("reach the env's workers", ours=False, note=True):
                if worker_link.is_idle(env):
                    self._ask_workers(env, is_last)
                return
            self._leave_alone(None)

    def _ask_workers(self, env: Any, is_last: bool) -> None:
        request = Request(id(self), self.size, self._settings.hotspots, tuple(libraries.registered), is_last)
        replies = worker_link.fetch(env, request)
        answers = [reply for reply in replies if isinstance(reply, WorkerAnswer)]
        if len(answers) < len(replies):
            reason = next(reply for reply in replies if isinstance(reply, str))
            worker_link.fetch(env, request._replace(is_last=True))
            self._leave_alone(f"the env's workers cannot be seen ({reason}); env_step is timed from outside only")
            return
        inner_stacks = dict.fromkeys(stack for answer in answers for stack in answer.stacks)
        self.description.stacks = [self._outer_layers + stack for stack in inner_stacks]
        self.description.env_id = answers[0].env_id
        self.cpu.our_thread = answers[0].our_thread
        self._fetched.append(Fetched(take_calls(self.log), answers))
        for answer in answers:
            self._samples += answer.samples
        if is_last:
            self._leave_alone(None)

    # For the window

    @property
    def gives_step_times(self) -> bool:
        return self.is_in_contact or bool(self._fetched)

    @property
    def is_spent(self) -> bool:
        env = self.env()
        return (env is None or bool(env.closed)) and not self._fetched and not self._samples

    def take_samples(self) -> Iterator[Sample]:
        """Each worker stands for its share of the trainer's wait."""
        while self._samples:
            sample = self._samples.popleft()
            place = sample.place._replace(layer=sample.place.layer and self._name_outside(sample.place.layer))
            yield sample._replace(place=place, weight_ns=sample.weight_ns / self.size)

    def add_lap(self, lap: Lap) -> None:
        self._times.add_trainer_lap(lap)

    def close_window(self, window: OpenWindow, first_worker: int, suspensions: Iterable[Suspension]) -> EpisodesByCall:
        """Returns the episodes of training that the workers have told of.

        Args:
            first_worker: The number of its first worker among those of all pools.
        """
        episodes: EpisodesByCall = []
        while self._fetched and self._fetched[0].until_ns <= window.end_ns:
            episodes += self._times.add_fetched(window, self._fetched.popleft(), first_worker, suspensions)
        outer_names = layer_names(self._outer_layers or self.description.stacks[0])
        expects_more = self.gives_step_times and self.env() is not None
        self._times.book(window, outer_names[-1], self._name_outside, expects_more)
        self.cpu.book(window)
        return episodes

    def _name_outside(self, name: str) -> str:
        """A worker's name for a layer, renumbered if a vector wrapper outside has the same class name."""
        outside = len(self._outer_layers)
        for stack in self.description.stacks:
            inside = layer_names(stack[outside:])
            if name in inside:
                return layer_names(stack)[outside + inside.index(name)]
        return name

"""The envs of a run: which are watched, what they are, and what their calls add to a window."""

from __future__ import annotations

import itertools
import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import psutil

from rlprof_tracking.measure.envs import calls, layers
from rlprof_tracking.measure.envs.description import Description, describe, merge
from rlprof_tracking.measure.envs.watched_env import EnvRecords, WatchedEnv
from rlprof_tracking.measure.envs.workers import PoolSettings, WorkerPool
from rlprof_tracking.measure.open_window import OpenWindow
from rlprof_tracking.measure.patch.references import Reference, refer_to, release_dropped
from rlprof_tracking.measure.probe import Probe
from rlprof_tracking.measure.sampler.samples import Sample
from rlprof_tracking.measure.step_axis import StepAxis
from rlprof_tracking.measure.timing.laps import Lap, Suspension
from rlprof_tracking.measure.timing.stopwatch import Section, Stopwatch
from rlprof_tracking.records.faults import Faults

#: Workers are asked as each window closes, and at least this often.
_FETCH_GAP_S = 20.0
#: Looking for envs that were put inside others may take this share of the time.
_SWAP_CHECK_SHARE = 0.001
_MAX_DESCRIPTIONS = 64


class Envs(Probe):
    """Any thread may have an env watched. Workers are asked only for the envs of the run's own thread, and on it."""

    name = "the envs"

    def __init__(
        self, records: EnvRecords, stopwatch: Stopwatch, axis: StepAxis, settings: PoolSettings, faults: Faults
    ) -> None:
        self.records = records
        self.pools: list[WorkerPool] = []
        self.on_pool: Callable[[WorkerPool], object] = lambda pool: None
        self.base_packages: frozenset[str] = frozenset()  #: in which the base envs are defined
        self._stopwatch = stopwatch
        self._axis = axis
        self._settings = settings
        self._faults = faults
        self._watched: dict[int, WatchedEnv] = {}  # by the id of their references
        self._by_layer: dict[int, WatchedEnv] = {}
        self._gone: deque[object] = deque()  # the references of envs that were closed or dropped
        self._descriptions: dict[object, Description] = {}
        self._suspensions: deque[Suspension] = deque(maxlen=16)
        self._lock = threading.RLock()  # side threads add envs too
        self._fetched = threading.Event()
        self._fetch_due_s = records.now() + _FETCH_GAP_S
        self._swap_check_due_s = 0.0
        stopwatch.tasks.append(self._look_after)

    # Watching

    def watch(self, env: Any, only_step: bool = False, is_read: bool = True) -> WatchedEnv | None:
        """`WatchedEnv` explains the arguments. With `only_step`, no other thread is using the env now."""
        with self._faults.guard(f"watch {type(env).__name__}", ours=False, note=True), self._lock:
            env = layers.stepping_layer(env)
            return self.find(env) or self._add(env, only_step, is_read)
        return None

    def find(self, layer: object) -> WatchedEnv | None:
        """The watched env of which this is a layer."""
        watched = self._by_layer.get(id(layer))
        if watched is None or watched.env() is layer:
            return watched
        return watched if any(layer is other for other in watched.timed.layers()) else None

    @property
    def has_any(self) -> bool:
        return bool(self._descriptions)

    def references(self) -> list[Reference]:
        """To the envs that are neither closed nor dropped."""
        gone = set(map(id, self._gone))
        envs = [watched.env() for key, watched in self._watched.copy().items() if key not in gone]
        return [refer_to(env) for env in envs if env is not None]

    def _add(self, env: Any, only_step: bool, is_read: bool) -> WatchedEnv:
        self._remove_gone()
        pool = self._pool_for(env)
        watched = WatchedEnv(env, self.records, pool, only_step, is_read, self._gone.append)
        self._watched[id(watched.env)] = watched
        self.records.counts_steps |= is_read and watched.is_timed
        self._learn_layers(watched)
        if not watched.is_timed:
            self._faults.note(f'{type(env).__name__}.step is compiled code; time it with phase("env_step") and step(n)')
        if pool is not None and only_step:
            pool.make_contact()
        return watched

    def _pool_for(self, env: Any) -> WorkerPool | None:
        vector_env = layers.pool_of(env)
        if vector_env is None or threading.get_ident() != self._stopwatch.thread:
            return None
        pool = next((pool for pool in self.pools if pool.env() is vector_env), None)
        if pool is None:
            taken = {pool.number for pool in self.pools}
            number = next(number for number in itertools.count(1) if number not in taken)
            pool = WorkerPool(vector_env, number, self._stopwatch.thread, self._settings, self._faults)
            self.pools = [*self.pools, pool]
            self.on_pool(pool)
        return pool

    def _learn_layers(self, watched: WatchedEnv) -> None:
        self._by_layer.update(dict.fromkeys(map(id, watched.timed.layers()), watched))
        self.base_packages |= watched.timed.base_packages
        description = describe(watched.env(), watched.n_envs, watched.timed.stacks, self._faults)
        if watched.pool is not None:
            watched.pool.description = description
        kind = (description.n_envs, description.env_id, *description.stacks)
        latest = list(self._descriptions.items())[-_MAX_DESCRIPTIONS:]
        self._descriptions = {**dict(latest), kind: description}

    def forget(self, env: Any) -> None:
        """For an env that the loop has replaced by another."""
        if (watched := self.find(env)) is not None:
            if watched.pool is not None:
                watched.pool.release(ask=True)
            self._remove(watched)

    def _remove_gone(self) -> None:
        release_dropped()
        while self._gone:
            if (watched := self._watched.get(id(self._gone.popleft()))) is not None:
                watched.leave_behind()
                self._remove(watched)
        if len(self._by_layer) > 64 + 16 * len(self._watched):
            self._by_layer = {key: watched for key, watched in self._by_layer.items() if watched.env() is not None}

    def _remove(self, watched: WatchedEnv) -> None:
        self._watched.pop(id(watched.env), None)
        if alive := watched.timed.layers():
            own = [layer for layer in alive if self._by_layer.get(id(layer)) is watched]
            self.records.timers.patches.forget(own)
            for layer in own:
                del self._by_layer[id(layer)]

    # Work on the training thread

    def _look_after(self, entering: Section) -> bool:
        now_s = self.records.now()
        if now_s >= self._fetch_due_s:
            self.fetch()
        if now_s >= self._swap_check_due_s:
            began_s = self.records.now()
            with self._faults.guard("follow the env's layers", ours=False, note=True):
                self._follow_swaps()
            self._swap_check_due_s = began_s + (self.records.now() - began_s) / _SWAP_CHECK_SHARE
        return False

    def _follow_swaps(self) -> None:
        """A curriculum may put a new env inside a wrapper or a vector env."""
        release_dropped()
        for watched in list(self._watched.values()):
            if (env := watched.env()) is not None and watched.timed.has_changed():
                watched.timed.time_layers(env)
                self._learn_layers(watched)

    def fetch(self, is_last: bool = False) -> None:
        """Ask the workers for what they have measured."""
        for pool in self.pools:
            pool.fetch(is_last)
        self._fetch_due_s = self.records.now() + _FETCH_GAP_S
        self._fetched.set()

    def ask_for_fetch(self, timeout_s: float) -> None:
        """From another thread, so that the window which it is about to close has the workers' times."""
        if any(pool.is_in_contact for pool in self.pools):
            self._fetched.clear()
            self._fetch_due_s = 0.0
            self._stopwatch.hurry_tasks()
            self._fetched.wait(timeout_s)

    # For the window

    def take_samples(self, thread: int) -> list[Sample]:
        """Those of the workers for which that thread has waited."""
        pools = self.pools if thread == self._stopwatch.thread else []
        return [sample for pool in pools for sample in pool.take_samples()]

    def processes(self) -> Iterator[psutil.Process]:
        return (process for pool in self.pools for process in pool.cpu.processes)

    def describe(self) -> dict[str, Any]:
        """For `RunMeta.env`."""
        return merge(list(self._descriptions.values()))

    def add_lap(self, window: OpenWindow, lap: Lap) -> None:
        self._suspensions += lap.suspensions
        made = calls.take_calls(self._stopwatch.env_calls)
        self._axis.add_calls(made.starts_ns[made.kinds == calls.STEP])
        for pool in self.pools:
            pool.add_lap(lap)
        with_step_times = not any(pool.gives_step_times for pool in self.pools)
        calls.add_calls(window, made, self._suspensions, lap, with_step_times)

    def close_window(self, window: OpenWindow) -> None:
        self._settle_guesses(window)
        first_worker = 0
        for pool in self.pools:
            for values, time_ns in pool.close_window(window, first_worker, self._suspensions):
                self.records.returns.add_from_env(values, time_ns)
            first_worker += pool.size
        if spent := [pool for pool in self.pools if pool.is_spent]:
            self.pools = [pool for pool in self.pools if pool not in spent]

    def _settle_guesses(self, window: OpenWindow) -> None:
        records = self.records
        evaluation_s = records.guessed_evaluation_s
        records.guessed_evaluation_s -= evaluation_s
        if evaluation_s:
            window.estimated_ns["eval"] += evaluation_s * 1e9
        steps = records.unsure_steps
        records.unsure_steps -= steps
        episodes = [records.unsure_returns.pop() for _ in range(len(records.unsure_returns))]
        if not records.has_trained:
            records.counts.other_steps += steps
            for values, time_ns in episodes:
                records.returns.add_from_env(values, time_ns)

    def finish(self) -> None:
        for pool in self.pools:
            pool.release(ask=False)

    close = finish

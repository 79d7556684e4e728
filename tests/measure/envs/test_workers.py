"""Envs in worker processes."""

import functools
import hashlib
import multiprocessing
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import gymnasium as gym
import numpy as np
import psutil
import pytest
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecNormalize

from rlprof_tracking import Profiler
from rlprof_tracking.measure import host
from rlprof_tracking.measure.envs import worker_link
from rlprof_tracking.sb3 import ProfilerCallback
from tests.planted import (
    PlantedEnv,
    Slow,
    Thin,
    findings,
    layers,
    real_clock,
    same_weights,
    share_of,
    shares,
    small_ppo,
)


def make(kind, factories, method="fork", **arguments):
    if kind == "sb3":
        return SubprocVecEnv(factories, method)
    return gym.vector.AsyncVectorEnv(factories, context=method, **arguments)


def ask(envs, name):
    return envs.env_method(name) if hasattr(envs, "env_method") else envs.call(name)


def profile(envs, steps, **options):
    envs.reset()
    with Profiler(trackers=[], verbose=0, **options) as prof:
        prof.watch_env(envs)
        for _ in range(steps):
            envs.step(np.zeros(envs.num_envs, int))
    return prof.summary()


class Inspected(Thin):
    def leftovers(self):
        patching = sys.modules.get("rlprof_tracking.measure.patch.patching")
        return [name for layer in (self, self.env) for name in vars(layer) if "rlprof" in name], len(patching._patches)


def inspected(**settings):
    return Inspected(PlantedEnv(**settings))


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
@pytest.mark.parametrize("kind", ["sb3", "gymnasium"])
@real_clock
def test_simulation_and_straggler_wait_match_the_workers_own_times(kind, method):
    envs = make(kind, [functools.partial(inspected, step_ms=ms, length=10**6) for ms in (2, 8)], method)
    summary = profile(envs, 60, interval_s=0.2)
    fast, slow = (planted["env"] / steps for planted, steps in ask(envs, "planted_ms"))
    assert list(ask(envs, "leftovers")) == [([], 0)] * 2
    envs.close()
    stats = summary["phase_stats"]["env_step"]
    parts = {name: ms / 60 for name, ms in stats["parts"].items()}
    assert parts["simulation"] == pytest.approx((fast + slow) / 2, rel=0.15)
    assert parts["straggler_wait"] == pytest.approx((slow - fast) / 2, rel=0.2)
    assert sum(stats["parts"].values()) == pytest.approx(stats["total_time_ms"])
    assert [worker["mean_step_ms"] for worker in summary["env"]["workers"].values()] == pytest.approx(
        [fast, slow], rel=0.15
    )
    assert list(layers(summary)) == [type(envs).__name__, "Inspected", "PlantedEnv"]
    times = summary["env"]["step_time_ms"]
    assert 2 <= times["p50"] <= times["p99"] <= times["max"]
    assert times["p99"] >= 7.8


@pytest.mark.parametrize("kind", ["serial", "sb3", "gymnasium"])
@real_clock
def test_a_slow_wrapper_and_a_slow_reset_are_named_alike(kind):
    factories = [lambda: Thin(Slow(PlantedEnv(reset_ms=40, length=10), 5))] * 2
    envs = DummyVecEnv(factories) if kind == "serial" else make(kind, factories)
    summary = profile(envs, 55)
    planted = [ms for ms, _ in ask(envs, "planted_ms")]
    envs.close()
    waited = (sum if kind == "serial" else max)(ms["env_reset"] * 5 / 6 for ms in planted)  # one came before the start
    assert shares(summary)["env_reset"] == pytest.approx(share_of(summary, waited), abs=4)
    assert summary["env"]["bottleneck"] == findings(summary)["slow_wrapper"]["subject"] == "Slow"
    assert "slow_reset" in findings(summary)


@pytest.mark.parametrize("kind", ["sb3", "gymnasium"])
@real_clock
def test_a_big_frame_from_an_instant_env_is_transport(kind):
    envs = make(kind, [lambda: PlantedEnv(shape=(1000, 1000, 4), dtype=np.uint8, length=10**6)] * 2)
    summary = profile(envs, 30)
    envs.close()
    stats = summary["phase_stats"]["env_step"]
    assert stats["parts"]["transport"] > 0.8 * stats["total_time_ms"]
    assert summary["env"]["observation_bytes"] == 4_000_000


@pytest.mark.parametrize("kind", ["sb3", "gymnasium"])
@real_clock
def test_a_cost_in_every_100th_step_of_a_worker_is_counted(kind):
    envs = make(kind, [lambda: Inspected(Slow(PlantedEnv(length=51), lambda step: 0 if step % 100 else 8))])
    summary = profile(envs, 5100, interval_s=0.3)
    (planted, steps), leftovers = ask(envs, "planted_ms")[0], ask(envs, "leftovers")[0]
    envs.close()
    assert leftovers == ([], 0)
    assert share_of(summary, layers(summary)["Slow"] * 5100) == pytest.approx(
        share_of(summary, planted["wrapper"]), abs=8
    )
    assert summary["env"]["workers"]["0"]["steps"] == steps
    assert summary["phase_stats"]["env_reset"]["calls"] == {"sb3": 5100 // 51, "gymnasium": 5100 // 52}[kind]


@real_clock
def test_the_workers_cpu_time_counts():
    envs = make("sb3", [lambda: PlantedEnv(step_ms=10, cores=1)])
    worker = psutil.Process(envs.processes[0].pid)
    before = sum(worker.cpu_times()[:2])
    summary = profile(envs, 60)
    used_pct = share_of(summary, 1000 * (sum(worker.cpu_times()[:2]) - before)) / host.usable_cores()
    envs.close()
    assert used_pct - 5 < summary["avg_util_pct"] < used_pct + 15


@real_clock
def test_waiting_for_the_workers_logs_counts_as_our_cost(monkeypatch):
    fetches, fetch = [], worker_link.fetch
    monkeypatch.setattr(worker_link, "fetch", lambda *args: fetches.append(time.sleep(0.04)) or fetch(*args))
    envs = make("sb3", [lambda: PlantedEnv(step_ms=5)])
    envs.reset()
    with Profiler(trackers=[], verbose=0, interval_s=0.3) as prof:
        prof.watch_env(envs)
        while len(fetches) < 6:
            envs.step(np.zeros(1, int))
    envs.close()
    summary = prof.summary()
    assert summary["profiler_overhead_pct"] >= share_of(summary, 40 * 3)  # the others may fall in the warm-up


def test_weights_are_bit_identical():
    def train(callback):
        env = make_vec_env("CartPole-v1", 2, 0, vec_env_cls=SubprocVecEnv, vec_env_kwargs={"start_method": "fork"})
        model = small_ppo(VecNormalize(env)).learn(512, callback=callback)
        env.close()
        return model.policy

    profiled = ProfilerCallback(trackers=[], verbose=0, interval_s=0.02)
    assert same_weights(train(None), train(profiled))
    stats = profiled.summary()["phase_stats"]["env_step"]
    assert list(stats["parts"]) == ["simulation", "straggler_wait", "transport", "vector_wrappers"]
    assert sum(stats["parts"].values()) == pytest.approx(stats["total_time_ms"], rel=0.02)


@real_clock
def test_workers_with_different_stacks():
    envs = make("gymnasium", [lambda: Slow(PlantedEnv(), 4), lambda: Thin(PlantedEnv())])
    found = layers(profile(envs, 15))
    planted = ask(envs, "planted_ms")[0][0]["wrapper"]
    envs.close()
    assert found["Slow"] == pytest.approx(planted / 15 / 2, rel=0.2)
    assert found["Thin"] < 0.3


@pytest.mark.parametrize("kind", ["sb3", "gymnasium"])
def test_workers_that_cannot_import_the_package_live_on(kind, warnings_of):
    parent = os.getpid()

    def blind():
        if os.getpid() != parent:
            sys.modules["rlprof_tracking.measure.worker_side"] = None
        return inspected(step_ms=1)

    envs = make(kind, [blind, inspected])
    summary = profile(envs, 10, interval_s=0.01)
    assert list(ask(envs, "leftovers")) == [([], 0)] * 2
    envs.close()
    assert len(warnings_of()) == len(warnings_of("workers cannot be seen (ModuleNotFoundError")) == 1
    assert summary["phase_stats"]["env_step"]["calls"] == 10
    assert "parts" not in summary["phase_stats"]["env_step"]


def test_an_env_that_is_no_gymnasium_env_works_in_a_worker():
    class Duck:
        metadata, render_mode = {}, None
        observation_space, action_space = gym.spaces.Discrete(2), gym.spaces.Discrete(2)

        def reset(self, seed=None, options=None):
            return 0, {}

        def step(self, action):
            return 0, 0.0, False, False, {}

        def close(self):
            pass

    envs = make("gymnasium", [Duck])
    assert list(layers(profile(envs, 5))) == ["AsyncVectorEnv", "Duck"]
    envs.close()


@pytest.mark.parametrize("kind", ["sb3", "gymnasium"])
def test_the_env_may_be_closed_first(kind, warnings_of):
    with Profiler(trackers=[], verbose=0) as prof:
        envs = prof.watch_env(make(kind, [lambda: PlantedEnv(step_ms=1)]))
        envs.reset()
        for _ in range(5):
            envs.step_async([0])
            envs.step_wait()
        envs.close()
    assert prof.summary()["env"]["workers"]["0"]["steps"] == prof.summary()["env_steps"] == 5
    assert [process.exitcode for process in envs.processes] == [0]
    assert not warnings_of()


@pytest.mark.parametrize("kind", ["sb3", "gymnasium"])
def test_ctrl_c_mid_step_leaves_the_pipes_in_step(kind):
    envs = make(kind, [lambda: PlantedEnv(step_ms=lambda step: 1500 if step == 3 else 0)])
    envs.reset()
    prof = Profiler(trackers=[], verbose=0)

    def train():
        with prof:
            prof.watch_env(envs)
            envs.step([0])
            envs.step([0])
            threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
            envs.step([0])

    with pytest.raises(KeyboardInterrupt):
        train()
    assert prof.summary()["status"] == "interrupted"
    assert envs.step_wait()[1] == [1.0]
    assert ask(envs, "planted_ms")[0][1] == 3
    envs.close()


def test_ctrl_c_while_we_fetch_is_held_back_until_the_answers_are_in(monkeypatch):
    envs = make("sb3", [PlantedEnv] * 2)
    receive = envs.remotes[0].recv
    signals = [0, signal.SIGINT]
    monkeypatch.setattr(envs.remotes[0], "recv", lambda: os.kill(os.getpid(), signals.pop()) or receive())
    with pytest.raises(KeyboardInterrupt), Profiler(trackers=[], verbose=0) as prof:
        prof.watch_env(envs).step([0, 0])
    monkeypatch.undo()
    assert ask(envs, "planted_ms") == [({}, 0)] * 2
    envs.close()


def test_workers_that_another_thread_steps_are_left_alone(warnings_of):
    envs = make("gymnasium", [PlantedEnv] * 2)
    envs.reset()
    with Profiler(trackers=[], verbose=0, interval_s=0.002) as prof:
        prof.watch_env(envs)
        first = threading.Event()
        actor = threading.Thread(target=lambda: [(envs.step([0, 0]), first.set()) for _ in range(1000)])
        actor.start()
        first.wait()
        while actor.is_alive():
            with prof.phase("update"):
                actor.join(0.001)
    envs.close()
    assert len(warnings_of()) == len(warnings_of("stepped by another thread")) == 1


def test_a_stuck_worker_can_still_be_terminated():
    envs = make("gymnasium", [lambda: PlantedEnv(step_ms=600_000)])
    envs.reset()
    with Profiler(trackers=[], verbose=0, interval_s=0.01) as prof:
        prof.watch_env(envs).step_async([0])
        with pytest.raises(multiprocessing.TimeoutError):
            envs.step_wait(timeout=0.15)
        with prof.phase("update"):
            envs.close(terminate=True)
    assert not envs.processes[0].is_alive()


class Pooled(gym.Wrapper):
    def __init__(self, threads):
        super().__init__(PlantedEnv(length=10**6))
        self.run_all = ThreadPoolExecutor(threads).map if threads > 1 else map

    def step(self, action):
        list(self.run_all(hashlib.sha256, [bytes(2**21)] * 6))
        return self.env.step(action)


@pytest.mark.parametrize(("threads", "found"), [(1, [[]]), (3, [[3], [4]])])
def test_a_pool_of_threads_in_each_worker_is_found_and_our_own_thread_is_not(threads, found, monkeypatch):
    """The thread that hands out the pool's work may be busy enough to count too."""
    if threads == 1:  # so that any thread counts, however little it does
        monkeypatch.setattr("rlprof_tracking.measure.thread_times._BUSY_S", 0)
        monkeypatch.setattr("rlprof_tracking.measure.thread_times._BUSY_SHARE", 0)
    monkeypatch.setattr(host, "usable_cores", lambda *ranks: 2.0)
    envs = make("sb3", [functools.partial(Pooled, threads)] * 2)
    summary = profile(envs, 250, interval_s=0.5)
    envs.close()
    pools = [item["evidence"]["worker_threads"] for item in summary["findings"] if item["id"] == "worker_threads"]
    assert pools in found

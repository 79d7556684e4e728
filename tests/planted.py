"""Envs and clocks with planted costs. On the real clock, each cost measures itself."""

import os
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

from rlprof_tracking.measure.clock import Clock

ROOT = Path(__file__).parent.parent

#: For tests of shares on the real clock: a machine that stalls adds time that nobody planted.
#: The errors are those of a figure that is off, and of a line or a finding that is missing for that reason.
real_clock = pytest.mark.flaky(
    reruns=2, only_rerun=["AssertionError", "KeyError", "IndexError", "StopIteration", "ValueError"]
)


class FakeClock:
    def __init__(self):
        self.now = 10**12
        self.cpu = 0
        self.unix_offset = 1_700_000_000 * 10**9
        self.ms = Counter()

    def as_clock(self):
        return Clock(lambda: self.now, lambda: self.now / 1e9, lambda: self.cpu, lambda: self.now + self.unix_offset)

    def spend(self, name, ms, cores=0.0):
        self.ms[name] += ms
        self.cpu += round(ms * 1e6 * cores)
        self.now += round(ms * 1e6)

    def window(self, profiler):
        """Lets the profiler look at the clock, which closes a window if one is due."""
        profiler._hooks.run.flush()


class Stopwatch:
    def __init__(self):
        self.ms = Counter()

    def spend(self, name, ms, cores=0.0):
        if not ms:
            return
        began = time.perf_counter()
        if cores:
            while time.perf_counter() - began < ms / 1000:
                pass
        else:
            time.sleep(ms / 1000)
        self.ms[name] += (time.perf_counter() - began) * 1000


def _cost(ms, count):
    return ms(count) if callable(ms) else ms


class PlantedEnv(gym.Env):
    def __init__(self, timer=None, step_ms=0, reset_ms=0, length=20, cores=0.0, shape=(4,), dtype=np.float32):
        self.timer = timer or Stopwatch()
        self.step_ms, self.reset_ms, self.length, self.cores = step_ms, reset_ms, length, cores
        self.observation_space = gym.spaces.Box(0, 1, shape, dtype)
        self.action_space = gym.spaces.Discrete(2)
        self.observation = np.zeros(shape, dtype)
        self.age = self.steps = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.timer.spend("env_reset", self.reset_ms)
        self.age = 0
        return self.observation, {}

    def step(self, action):
        self.steps += 1
        self.age += 1
        self.timer.spend("env", _cost(self.step_ms, self.steps), self.cores)
        return self.observation, 1.0, False, self.age >= self.length, {}

    def planted_ms(self):
        return dict(self.timer.ms), self.steps


class Slow(gym.Wrapper):
    def __init__(self, env, ms, name="wrapper"):
        super().__init__(env)
        self.ms, self.label, self.count = ms, name, 0

    def step(self, action):
        self.count += 1
        self.unwrapped.timer.spend(self.label, _cost(self.ms, self.count))
        return super().step(action)


class Thin(gym.Wrapper):
    pass


class Collects:
    """A tracker."""

    def __init__(self):
        self.steps, self.closes, self.status = [], 0, None

    def open(self, run):
        pass

    def send(self, updates):
        self.steps += [update.step for update in updates]

    def close(self, status, files):
        self.closes, self.status, self.files = self.closes + 1, status, files


def share_of(summary, ms):
    return 100 * ms / summary["total_time_ms"]


def shares(summary):
    return {name: stats["time_fraction_pct"] for name, stats in summary["phase_stats"].items()}


def layers(summary):
    return {layer["name"]: layer["overhead_ms"] for layer in summary["env"]["wrappers"]}


def findings(summary):
    return {finding["id"]: finding for finding in summary["findings"]}


def faults(summary):
    """The findings, without those that any untuned script gets, or any on a busy machine."""
    ordinary = ("few_envs", "small_batches", "distribution_checks", "starved")
    return {name: finding for name, finding in findings(summary).items() if name not in ordinary}


def small_ppo(env, **settings):
    from stable_baselines3 import PPO

    defaults = {"n_steps": 64, "batch_size": 64, "n_epochs": 1, "seed": 0, "device": "cpu"}
    return PPO("MlpPolicy", env, policy_kwargs={"net_arch": [16]}, **{**defaults, **settings})


def same_weights(first, second):
    import torch

    pairs = list(zip(first.state_dict().values(), second.state_dict().values(), strict=True))
    return bool(pairs) and all(torch.equal(*pair) for pair in pairs)


def python_env(**variables):
    return {**os.environ, "PYTHONPATH": str(ROOT), **variables}


def python(*arguments, check=True, **variables):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, env=python_env(**variables), timeout=240
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def only_run(log_dir="rlprof_runs"):
    from rlprof_tracking import load_run

    (path,) = Path(log_dir).iterdir()
    return load_run(path)

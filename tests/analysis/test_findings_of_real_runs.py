"""What constructed windows cannot show: that real training raises no false finding, and a real leak a true one."""

import mmap

import pytest
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.env_util import make_vec_env

from rlprof_tracking.sb3 import ProfilerCallback
from tests.planted import PlantedEnv, faults, real_clock, small_ppo


def found(model, steps, *callbacks, interval_s=0.2):
    profiled = ProfilerCallback(trackers=[], verbose=0, interval_s=interval_s)
    model.learn(steps, callback=[profiled, *callbacks])
    model.get_env().close()
    return faults(profiled.summary())


def dqn(env, **settings):
    return DQN("MlpPolicy", env, **{"learning_starts": 20, "buffer_size": 1000, "seed": 0, "device": "cpu", **settings})


@real_clock
@pytest.mark.parametrize("name", ["PPO", "DQN", "SAC"])
def test_a_healthy_run_gets_no_finding(name):
    model, steps = {
        "PPO": lambda: (PPO("MlpPolicy", make_vec_env("CartPole-v1", 4), n_steps=128, device="cpu"), 2048),
        "DQN": lambda: (dqn("CartPole-v1"), 1500),
        "SAC": lambda: (SAC("MlpPolicy", "Pendulum-v1", learning_starts=50, batch_size=32, device="cpu"), 170),
    }[name]()
    assert found(model, steps, CheckpointCallback(steps // model.n_envs, "saved")) == {}


@real_clock
def test_the_steps_before_learning_starts_raise_nothing():
    assert found(dqn(PlantedEnv(step_ms=lambda step: 5 * (step <= 200)), learning_starts=200), 1000) == {}


@real_clock  # which cuts the windows whose growth must be steady
def test_a_leak_is_found():
    def fresh_megabyte():
        """Straight from the system: the heap may hold freed pages that are still resident."""
        pages = mmap.mmap(-1, 1_000_000)
        pages.write(b"x" * 1_000_000)
        return pages

    leak = []
    leaking = PlantedEnv(step_ms=lambda step: leak.append(fresh_megabyte()) or 2)
    result = found(small_ppo(leaking), 320, interval_s=0.1)
    leak.clear()
    assert result["memory_growth"]["evidence"]["growth_mb"] > 150


def test_a_replay_buffer_that_fills_is_no_leak():
    frames = PlantedEnv(step_ms=2, shape=(60_000,))
    filling = dqn(frames, buffer_size=600, batch_size=2, policy_kwargs={"net_arch": [2]})
    assert "memory_growth" not in found(filling, 500, interval_s=0.1)

"""Steps and returns decide which setting is cheaper, so each must be right however the loop treats its envs."""

import gc
import math
import signal
import weakref

import gymnasium as gym
import numpy as np
import pytest

from rlprof_tracking import Profiler
from tests.planted import PlantedEnv, Slow, Thin


def profiler(**options):
    return Profiler(trackers=[], verbose=0, **options)


def counts(prof):
    summary = prof.summary()
    return summary["env_steps"], summary["episodes"], summary["episode_return"]


def play(env, steps):
    env.reset()
    for _ in range(steps):
        env.step(0)


class Scored(PlantedEnv):
    """Each episode is one step, with the next of these rewards."""

    def __init__(self, rewards):
        super().__init__()
        self.rewards = iter(rewards)

    def step(self, action):
        return self.observation, next(self.rewards), True, False, {}


def play_all(rewards, **options):
    with profiler(**options) as prof:
        env = prof.watch_env(Scored(rewards))
        for _ in rewards:
            play(env, 1)
    return prof


class Batch:
    num_envs = 1000

    def reset(self):
        pass

    def step(self, actions):
        return None, np.arange(1000.0), np.ones(1000, bool), np.zeros(1000, bool), {}


@pytest.mark.parametrize("wrap", [lambda env: env, Thin, lambda env: gym.vector.SyncVectorEnv([lambda: env])])
def test_an_env_that_the_script_drops_is_freed_at_once(wrap):
    gc.disable()
    try:
        with profiler() as prof:
            inner = PlantedEnv()
            alive = weakref.ref(inner)
            env = prof.watch_env(wrap(inner))
            env.reset()
            env.step(env.action_space.sample())
            del env, inner
            assert alive() is None
    finally:
        gc.enable()
    assert prof.summary()["env_steps"] == 1


def test_every_one_of_many_open_envs_is_counted():
    with profiler() as prof:
        envs = [prof.watch_env(Thin(PlantedEnv(length=3))) for _ in range(300)]
        for env in envs:
            play(env, 3)
    assert counts(prof) == (900, 300, 3)


@pytest.fixture
def timeouts():
    """The TimeoutErrors that SIGALRM has raised. Python drops one that lands in a callback of the collector."""
    raised = []

    def time_out(*_):
        raised.append(TimeoutError)
        raise TimeoutError

    earlier = signal.signal(signal.SIGALRM, time_out)
    gc.disable()
    yield raised
    gc.enable()
    signal.signal(signal.SIGALRM, earlier)


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs a timer's signal")
@pytest.mark.timeout(method="thread")
def test_steps_count_after_signal_handlers_have_raised_anywhere(timeouts):
    with profiler() as prof:
        env = prof.watch_env(Thin(Thin(PlantedEnv(length=10**9))))
        play(env, 1)
        for round_ in range(300):
            with pytest.raises(TimeoutError):  # noqa: PT012
                signal.setitimer(signal.ITIMER_REAL, 0.0002 + round_ * 1e-6)
                while len(timeouts) == round_:
                    with prof.phase("inference"):
                        pass
                    env.step(0)
        before = prof.summary()
        play(env, 50)
    after = prof.summary()
    assert after["env_steps"] - before["env_steps"] == 50
    assert after["phase_stats"]["env_step"]["calls"] - before["phase_stats"]["env_step"]["calls"] == 50


def test_an_episode_that_the_loop_cuts_off_counts():
    with profiler() as prof:
        env = prof.watch_env(Thin(PlantedEnv(length=1000)))
        for steps in (10, 30):
            play(env, steps)
        env.reset()
        env.reset()
    assert counts(prof) == (40, 2, 20)


def test_all_the_episodes_that_end_at_once_are_averaged():
    with profiler() as prof:
        prof.watch_env(Batch()).step(None)
    assert counts(prof) == (1000, 1000, 499.5)


def test_the_mean_goes_on_over_a_resume():
    play_all([10.0] * 90, run_name="run")
    assert counts(play_all([110.0] * 10, run_name="run")) == (100, 100, 20)


def test_a_run_that_has_diverged_shows_no_return():
    summary = play_all([5.0] * 50 + [math.nan] * 30).summary()
    assert (summary["episode_return"], "NaN" in summary["notes"][0]) == (None, True)


@pytest.mark.parametrize("name", ["evaluate", "validate", "test", "run_eval", "evaluate_policy"])
def test_a_second_env_in_a_function_that_evaluates_is_not_training(name):
    def evaluation(env):
        play(env, 7)

    evaluation.__code__ = evaluation.__code__.replace(co_name=name)
    with profiler() as prof:
        first, second = (prof.watch_env(PlantedEnv(length=length)) for length in (3, 7))
        for _ in range(2):
            play(first, 3)
            evaluation(second)
    assert counts(prof) == (6, 2, 3)


def test_the_training_env_is_not_training_while_it_is_evaluated(clock):
    with profiler() as prof:
        env = prof.watch_env(Slow(PlantedEnv(clock, length=4), 1))
        play(env, 4)
        with prof.phase("eval"):
            play(env, 3)
        play(env, 4)
    assert counts(prof) == (8, 2, 4)
    assert prof.summary()["phase_stats"]["eval"]["total_time_ms"] == pytest.approx(3)

"""Exact accounting, on a clock that moves only when told to."""

import gc
import json
import random
import threading
import weakref
from itertools import pairwise

import gymnasium as gym
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import rlprof_tracking
from rlprof_tracking import Profiler, load_run
from rlprof_tracking.measure.timing.phases import MAX_PHASES
from tests.planted import PlantedEnv, Slow, Thin, layers


def profiler(**options):
    return Profiler(**{"trackers": [], "verbose": 0, **options})


def times(summary):
    return {name: stats["total_time_ms"] for name, stats in summary["phase_stats"].items()}


def test_the_innermost_phase_wins_and_the_rest_is_other(clock):
    with profiler() as prof:
        clock.spend("", 5)
        for _ in range(3):
            with prof.phase("outer"):
                clock.spend("", 10, cores=2)
                with prof.phase("inner"):
                    clock.spend("", 20, cores=1)
                prof.step(4)
    summary = prof.summary()
    assert times(summary) == {"inner": 60, "other": 5, "outer": 30}
    assert {name: stats["avg_util_pct"] for name, stats in summary["phase_stats"].items()} == pytest.approx(
        {"inner": 50, "other": 0, "outer": 100}
    )
    assert summary["phase_stats"]["inner"]["calls"] == 3
    assert (summary["env_steps"], summary["status"]) == (12, "finished")
    assert summary["steps_per_s"] == pytest.approx(12 / 0.095)
    assert summary["idle_fraction_pct"] == pytest.approx(100 * 35 / 95)
    assert not [key for key in {**summary, **summary["compute"]} if "gpu" in key]
    assert summary == load_run(prof.run_dir).summary() == json.loads((prof.run_dir / "summary.json").read_text())


def test_on_a_cpu_the_bottleneck_is_the_slowest_phase_however_busy(clock):
    with profiler() as prof:
        with prof.phase("busy"):
            clock.spend("", 100, cores=2)
        with prof.phase("waiting"):
            clock.spend("", 40)
    summary = prof.summary()
    assert (summary["bottleneck_phase"], summary["bottleneck_basis"]) == ("busy", "time")
    assert summary["slowest_phase"] == "busy"


class Skip(gym.Wrapper):
    def step(self, action):
        return [self.env.step(action) for _ in range(4)][-1]

    def reset(self, **arguments):
        result = self.env.reset(**arguments)
        self.env.step(0)
        return result


def test_frame_skip_is_charged_to_the_emulator_and_steps_under_a_reset_or_an_evaluation_are_not_steps(clock):
    env = Slow(Skip(Slow(PlantedEnv(clock, step_ms=1, reset_ms=7), 0.005)), 2)
    with profiler() as prof:
        assert prof.watch_env(env) is env
        env.reset()
        for _ in range(10):
            env.step(0)
        with prof.phase("eval"):
            env.reset()
            with prof.phase("inference"):
                clock.spend("", 3)
            env.step(0)
    summary = prof.summary()
    assert times(summary) == pytest.approx({"env_reset": 8.005, "env_step": 60.2, "eval": 8.005 + 3 + 6.02})
    assert layers(summary) == pytest.approx({"Slow": 2, "Skip": 0, "Slow_2": 0.02, "PlantedEnv": 4})
    assert list(layers(summary)) == ["Slow", "Skip", "Slow_2", "PlantedEnv"]
    assert summary["env"]["wrappers"][1]["mean_cumulative_ms"] == pytest.approx(4.02)
    assert (summary["env"]["bottleneck"], summary["env_steps"]) == ("PlantedEnv", 10)


@pytest.mark.parametrize("period", [100, 97, 256])
def test_a_rare_cost_stays_in_its_layer(clock, period):
    env = Thin(Slow(PlantedEnv(clock, step_ms=0.05, cores=1), lambda step: 0 if step % period else 5))
    with profiler() as prof:
        prof.watch_env(env)
        for _ in range(20_000):
            env.step(0)
            with prof.phase("inference"):
                clock.spend("inference", 0.1, cores=2)
    summary = prof.summary()
    assert times(summary)["env_step"] == pytest.approx(clock.ms["env"] + clock.ms["wrapper"])
    assert layers(summary) == pytest.approx({"Thin": 0, "Slow": clock.ms["wrapper"] / 20_000, "PlantedEnv": 0.05})
    assert summary["phase_stats"]["inference"]["avg_util_pct"] == pytest.approx(100, abs=3)
    assert summary["env"]["step_time_ms"]["p50"] == pytest.approx(0.05, rel=0.03)
    assert summary["env"]["step_time_ms"]["max"] == pytest.approx(5.05)


def test_envs_with_different_stacks_are_not_mixed_up(clock):
    class Other(Slow):
        pass

    envs = gym.vector.SyncVectorEnv(
        [lambda: Slow(PlantedEnv(clock, step_ms=1), 2), lambda: Other(Thin(PlantedEnv(clock, step_ms=1)), 5)]
    )
    with profiler() as prof:
        prof.watch_env(envs).reset()
        for _ in range(5):
            envs.step([0, 0])
    assert layers(prof.summary()) == {"SyncVectorEnv": 0, "Slow": 2, "Other": 5, "Thin": 0, "PlantedEnv": 2}
    assert list(layers(prof.summary()))[-1] == "PlantedEnv"


@pytest.mark.parametrize("mode", ["NEXT_STEP", "SAME_STEP", "DISABLED"])
def test_autoreset_modes_under_a_vector_wrapper(clock, mode):
    envs = gym.vector.SyncVectorEnv(
        [lambda: PlantedEnv(clock, step_ms=1, reset_ms=10, length=4)] * 3, autoreset_mode=gym.vector.AutoresetMode[mode]
    )
    envs = gym.wrappers.vector.TransformReward(envs, lambda reward: clock.spend("wrapper", 0.5) or reward)
    with profiler() as prof:
        prof.watch_env(envs).reset()
        for _ in range(20):
            if envs.step([0, 0, 0])[3].any() and mode == "DISABLED":
                envs.reset()
    summary = prof.summary()
    assert times(summary) == {"env_step": clock.ms["env"] + 10, "env_reset": clock.ms["env_reset"]}
    assert (summary["env_steps"], summary["env"]["n_envs"], summary["env"]["observation_bytes"]) == (60, 3, 16)
    assert layers(summary)["TransformReward"] == 0.5


def test_an_autoreset_wrapper_books_the_resets_of_inner_layers(clock):
    class SlowReset(gym.Wrapper):
        def reset(self, **arguments):
            clock.spend("env_reset", 3)
            return super().reset(**arguments)

    env = gym.wrappers.Autoreset(SlowReset(PlantedEnv(clock, step_ms=1, length=2)))
    with profiler() as prof:
        prof.watch_env(env).reset()
        for _ in range(9):
            env.step(0)
    assert times(prof.summary()) == {"env_step": 6, "env_reset": 12}


def test_a_native_vector_env_is_one_layer():
    envs = gym.make_vec("CartPole-v1", 16, vectorization_mode="vector_entry_point")
    with profiler() as prof:
        prof.watch_env(envs).reset(seed=0)
        envs.step(envs.action_space.sample())
    summary = prof.summary()
    assert (list(layers(summary)), summary["env"]["kind"], summary["env_steps"]) == (
        ["CartPoleVectorEnv"],
        "native",
        16,
    )


def test_a_pettingzoo_parallel_env(clock):
    from pettingzoo import ParallelEnv
    from pettingzoo.utils import BaseParallelWrapper

    class Team(ParallelEnv):
        agents = possible_agents = ("a", "b")

        def observation_space(self, agent):
            return gym.spaces.Box(0, 1, (3,))

        def reset(self, seed=None, options=None):
            clock.spend("", 5)

        def step(self, actions):
            clock.spend("", 2)

    class Shaping(BaseParallelWrapper):
        def step(self, actions):
            clock.spend("", 1)
            return super().step(actions)

    with profiler() as prof:
        env = prof.watch_env(Shaping(Team()))
        env.reset()
        env.step({})
    assert layers(prof.summary()) == {"Shaping": 1, "Team": 2}
    assert (times(prof.summary())["env_reset"], prof.summary()["env"]["observation_bytes"]) == (5, 24)


def test_phases_survive_exceptions_and_work_as_decorators(clock):
    prof = profiler()

    @prof.phase("update")
    def fails():
        clock.spend("", 3)
        raise KeyError

    @rlprof_tracking.phase("ambient")
    def ambient():
        clock.spend("", 4)
        return "value"

    assert ambient() == "value"
    with prof:
        with pytest.raises(KeyError):
            fails()
        clock.spend("", 2)
        ambient()
    assert times(prof.summary()) == {"ambient": 4, "other": 2, "update": 3}
    assert prof.summary()["updates"] == 1


def test_other_threads_do_not_change_the_main_threads_shares(clock):
    env = PlantedEnv(clock, step_ms=1)
    with profiler() as prof:
        prof.watch_env(env)

        def elsewhere():
            with prof.phase("elsewhere"), rlprof_tracking.phase("elsewhere"):
                env.step(0)

        with prof.phase("waiting"):
            thread = threading.Thread(target=elsewhere)
            thread.start()
            thread.join()
    roles = prof.summary()["roles"]
    assert (times(roles["driver"]), times(roles["env_runner"])) == ({"waiting": 1}, {"env_step": 1})


def test_an_optimizer_that_raises_leaves_the_phases_in_order(clock):
    import torch

    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.1)
    with profiler() as prof:
        with pytest.raises(ZeroDivisionError), prof.phase("update"):
            optimizer.step(lambda: clock.spend("", 2) or 1 / 0)
        clock.spend("", 1)
    assert times(prof.summary()) == {"other": 1, "update": 2}
    assert prof.summary()["phase_stats"]["update"]["parts"] == {"optimizer": 2}


def test_a_later_step_under_the_users_phase_does_not_finish_the_one_that_raised(clock):
    import torch

    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.1)
    with profiler() as prof:
        with pytest.raises(ZeroDivisionError), prof.phase("update"):
            optimizer.step(lambda: 1 / 0)
        with prof.phase("critic"):
            optimizer.step()
            clock.spend("", 3)
    assert times(prof.summary()) == {"critic": 3}


def test_a_compiled_optimizer_step_keeps_its_graph():
    import torch

    def graphs_of_a_step():
        torch.compiler.reset()
        weight, graphs = torch.ones(2, requires_grad=True), []
        weight.grad = torch.ones(2)
        optimizer = torch.optim.SGD([weight], 0.5)
        torch.compile(lambda: optimizer.step(), backend=lambda graph, _: graphs.append(graph) or graph)()
        return len(graphs), weight.tolist()

    with profiler():
        profiled = graphs_of_a_step()
    assert profiled == graphs_of_a_step() == (1, [0.5, 0.5])


def test_phase_names_are_made_safe_and_limited(clock, warnings_of):
    with profiler() as prof:
        for name in ["a/b", "a%b", "=1+1", "<b>\x1b", "..", "update ", *map(str, range(100))]:
            with prof.phase(name):
                clock.spend("", 1)
        for bad in ("", "  ", None, [1]):
            with pytest.raises((TypeError, ValueError), match="name"):
                prof.phase(bad)
    found = times(prof.summary())
    assert {"a_b", "a_b_2", "_1_1", "_b__", "_", "update_2"} <= found.keys()
    assert (len(found), found["more_phases"]) == (MAX_PHASES + 1, 106 - MAX_PHASES)
    assert len(warnings_of("more_phases")) == 1


def test_a_loop_that_counts_no_steps_has_no_rate(clock, warnings_of):
    with profiler(interval_s=1, alerts="steps_per_s < 1") as prof:
        for _ in range(3):
            clock.spend("", 1000)
            clock.window(prof)
    assert (prof.summary()["steps_per_s"], prof.summary()["alerts"]) == (None, [])
    assert [update.step for update in load_run(prof.run_dir).updates()] == [1, 2, 3, 4]
    assert warnings_of("does not measure steps_per_s")


def test_a_resumed_run_adds_up_and_leaves_the_pause_out(clock):
    for _ in range(2):
        with profiler(run_name="same", price_per_hour=3600, currency="EUR") as prof:
            clock.spend("", 2000)
            prof.step(100)
        clock.spend("", 50_000)
    with prof:
        clock.spend("", 2000)
        prof.step(100)
    summary = load_run("rlprof_runs/same").summary()
    assert (summary["total_time_ms"], summary["env_steps"], summary["steps_per_s"]) == (6000, 300, 50)
    assert (summary["compute"]["cost"], summary["compute"]["currency"]) == (pytest.approx(6), "EUR")


def test_the_timeline_is_a_bounded_sample_of_the_whole_run(clock):
    with profiler(interval_s=1) as prof:
        for _ in range(150):
            for name in ("-a", "b") * 200:
                with prof.phase(name):
                    clock.spend("", 2.5, cores=1)
            clock.window(prof)
    stretches = load_run(prof.run_dir).timeline.stretches
    assert len(stretches) == 32
    assert stretches[0][0][:3] == (0, 2.5, "-a")
    assert max(after[0].start_ms - before[0].start_ms for before, after in pairwise(stretches)) < 12_000
    assert stretches[-1][0].start_ms > 140_000
    assert ",-a," not in (prof.run_dir / "intervals.csv").read_text()


_trees = st.recursive(
    st.integers(0, 50_000) | st.just("window"),
    lambda inner: st.tuples(st.sampled_from(["a", "b", "update", "logging"]), st.lists(inner, max_size=4)),
    max_leaves=20,
)


@settings(derandomize=True, deadline=None, max_examples=25, suppress_health_check=list(HealthCheck))
@given(st.lists(_trees, max_size=6))
def test_every_instant_belongs_to_its_innermost_phase(clock, program):
    def play(item, current):
        if item == "window":
            clock.window(prof)
        elif isinstance(item, int):
            clock.spend(current, item / 16, cores=1)
        else:
            with prof.phase(item[0]):
                for child in item[1]:
                    play(child, item[0])

    clock.ms.clear()
    with profiler(interval_s=1) as prof:
        for item in [1, *program]:
            play(item, "other")
    assert times(prof.summary()) == pytest.approx(dict(+clock.ms))
    assert prof.summary()["total_time_ms"] == pytest.approx(clock.ms.total())
    assert prof.summary()["avg_util_pct"] == pytest.approx(50)


def test_no_global_random_state_is_used():
    import numpy as np

    before = random.getstate(), np.random.get_state()[1].tolist()
    with profiler(trackers="tensorboard", interval_s=0.01) as prof:
        env = prof.watch_env(Thin(PlantedEnv()))
        for _ in range(5000):
            env.step(0)
    assert (random.getstate(), np.random.get_state()[1].tolist()) == before


def test_closed_envs_are_let_go(clock):
    alive = weakref.WeakSet()
    with profiler() as prof:
        for _ in range(20):
            alive.add(env := prof.watch_env(Thin(PlantedEnv(clock, step_ms=1))))
            env.step(0)
            env.close()
        gc.collect()
        assert len(alive) == 1
    assert (prof.summary()["env_steps"], layers(prof.summary())) == (20, {"Thin": 0, "PlantedEnv": 1})


def test_the_log_stays_bounded_without_the_monitors_help(clock):
    longest = 0
    with profiler(interval_s=10**6) as prof:
        prof._hooks.run._monitor.stop(10)
        for _ in range(100_000):
            with prof.phase("work"):
                clock.spend("", 0.01)
            longest = max(longest, len(prof._session.stopwatch._log.changes))
    assert longest < 150_000  # of 400,000
    assert (times(prof.summary()), prof.summary()["phase_stats"]["work"]["calls"]) == ({"work": 1000}, 100_000)

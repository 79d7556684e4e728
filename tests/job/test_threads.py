"""Side threads of a `Profiler`, on the injected clock: only one thread spends time at any moment."""

import sys
import threading
import time

import pytest

from rlprof_tracking import Profiler, phase
from tests.planted import PlantedEnv, Slow, layers


def in_thread(work):
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()


def times(figures):
    return {name: stats["total_time_ms"] for name, stats in figures["phase_stats"].items()}


@pytest.mark.parametrize("is_ambient", [False, True])
def test_a_phase_works_in_any_thread_and_leaves_the_loops_own_alone(clock, is_ambient):
    with Profiler(verbose=0) as prof:

        def upload():
            with (phase if is_ambient else prof.phase)("upload"):
                clock.spend("", 30)

        with prof.phase("update"):
            clock.spend("", 70)
            in_thread(upload)
    summary = prof.summary()
    assert times(summary) == pytest.approx({"update": 100})
    assert times(summary["roles"]["helper"]) == pytest.approx({"upload": 30})
    assert summary["bottleneck_role"] is None


def test_a_collector_thread_has_the_steps_layers_and_returns(clock):
    with Profiler(verbose=0) as prof:
        env = prof.watch_env(Slow(PlantedEnv(clock, step_ms=1, length=5), 2))

        def collect():
            env.reset()
            for _ in range(5):
                env.step(0)

        for _ in range(4):
            in_thread(collect)
            with prof.phase("update"):
                clock.spend("", 1)
    summary = prof.summary()
    assert (summary["env_steps"], summary["updates"], summary["episodes"], summary["episode_return"]) == (20, 4, 4, 5)
    assert layers(summary["roles"]["env_runner"]) == pytest.approx({"Slow": 2, "PlantedEnv": 1})


def test_two_runs_in_two_threads_take_nothing_of_each_other(clock):
    def other():
        with Profiler(verbose=0, run_name="other") as prof, phase("update"):
            clock.spend("", 5)
        results.append(prof.summary())

    results = []
    with Profiler(verbose=0) as prof:
        in_thread(other)
    assert (prof.summary()["updates"], "roles" in prof.summary(), results[0]["updates"]) == (0, False, 1)


def test_the_switch_interval_is_as_it_was():
    before = sys.getswitchinterval()

    def work():
        with phase("work"):
            time.sleep(0.2)

    with Profiler(verbose=0) as prof:
        in_thread(work)
    assert prof.summary()["roles"]["helper"]["hotspots"][0]["source"] == "time.sleep(0.2)"
    assert sys.getswitchinterval() == before

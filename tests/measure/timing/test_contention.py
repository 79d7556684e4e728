"""A thread that loses its core does so in our reading of the CPU clock, if one comes before the kernel's next tick."""

import pytest

from rlprof_tracking import Profiler
from rlprof_tracking.live.hooks import Hooks
from rlprof_tracking.measure.clock import Clock
from tests.planted import PlantedEnv, Thin, layers, shares


def test_the_time_without_a_core_goes_to_the_work_that_used_up_the_turn(clock, monkeypatch):
    turn_began = clock.cpu

    def cpu_ns():
        nonlocal turn_began
        clock.now += 3 * (clock.cpu - turn_began)  # three others have as long a turn
        turn_began = clock.cpu
        return clock.cpu

    plain = clock.as_clock()
    monkeypatch.setattr(Hooks, "clock", Clock(plain.now_ns, plain.now, cpu_ns, plain.unix_ns))
    with Profiler(verbose=0, interval_s=100) as prof:
        env = prof.watch_env(Thin(PlantedEnv(clock, step_ms=5, cores=1)))
        for _ in range(50):
            env.step(0)
            with prof.phase("inference"):
                clock.spend("", 15, cores=1)
    assert shares(prof.summary()) == pytest.approx({"env_step": 25, "inference": 75})
    assert layers(prof.summary()) == pytest.approx({"Thin": 0, "PlantedEnv": 20})

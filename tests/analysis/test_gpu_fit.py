"""The fit, on simulated loops whose true utilisation is known."""

from collections import Counter

import numpy as np
import pytest

from rlprof_tracking.analysis.gpu_fit import ReadingSums, fit_phases

TRUTH = {"env": 0, "inference": 30, "sample": 0, "update": 90}


def ppo(rollout_s, update_s):
    return [("env", 0.006), ("inference", 0.004)] * round(rollout_s / 0.01) + [
        ("sample", update_s / 200),
        ("update", update_s / 4),
    ] * 4


LOOPS = {
    "slow": [("env", 3.0), ("inference", 2.0), ("update", 2.5)],
    "ppo": ppo(2.0, 1.0),
    "medium ppo": ppo(0.5, 0.3),
    "fast ppo": ppo(0.13, 0.08),
    "sac": [("env", 0.0005), ("inference", 0.001), ("update", 0.0055)],
}


def simulate(loop, period, held, seed, seconds=60):
    rng = np.random.default_rng(seed)
    spans = loop * int(seconds / sum(duration for _, duration in loop))
    durations = np.array([duration for _, duration in spans]) * rng.uniform(0.8, 1.2, len(spans))
    times = np.r_[0, durations.cumsum()]
    names = list(dict(loop))
    cumulative = np.array([np.r_[0, (durations * [phase == name for phase, _ in spans]).cumsum()] for name in names])
    busy = np.array([TRUTH[name] for name in names]) @ cumulative
    read = rng.uniform(0.1, 0.2, 10 * seconds).cumsum()
    read = read[read < times[-1]]
    ends = read // period * period if held else read
    utils = np.round((np.interp(ends, times, busy) - np.interp(ends - period, times, busy)) / period)
    collector, sums = ReadingSums(), Counter()
    for chunk in np.array_split(np.arange(len(read)), 6):
        sums.update(collector.add(names, times, cumulative, read[chunk], utils[chunk]))
    return fit_phases(sums, dict(zip(names, cumulative[:, -1], strict=True)), busy[-1] / times[-1])


@pytest.mark.parametrize("held", [False, True])
@pytest.mark.parametrize("period", [1 / 6, 0.22, 0.45, 0.78, 1.0])
@pytest.mark.parametrize("loop", LOOPS)
def test_no_figure_lies_outside_its_stated_error(loop, period, held):
    for seed in range(3):
        fit = simulate(LOOPS[loop], period, held, seed)
        assert fit.util_pct or fit.joint_util_pct is not None
        for name, util in fit.util_pct.items():
            assert abs(util - TRUTH[name]) <= fit.error_pct[name], name


@pytest.mark.parametrize("held", [False, True])
def test_slow_phases_are_read_directly(held):
    fit = simulate(LOOPS["slow"], 1 / 6, held, 0)
    assert fit.util_pct == pytest.approx({"env": 0, "inference": 30, "update": 90}, abs=1)


@pytest.mark.parametrize("held", [False, True])
def test_ppo_update_is_found_and_the_rollout_gets_a_joint_figure(held):
    fit = simulate(LOOPS["ppo"], 1 / 6, held, 0)
    assert fit.util_pct == pytest.approx({"update": 90}, abs=5)
    assert fit.joint_util_pct == pytest.approx(12, abs=3)


def test_phases_that_alternate_within_a_reading_get_no_figure():
    assert simulate(LOOPS["sac"], 1 / 6, True, 0).util_pct == {}


def test_an_idle_gpu_is_idle_in_every_large_phase():
    fit = fit_phases({}, {"env": 60, "update": 39.9, "logging": 0.1}, 0.0)
    assert fit.util_pct == {"env": 0.0, "update": 0.0}

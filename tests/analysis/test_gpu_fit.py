"""The fit, on simulated loops whose true utilisation is known."""

import json
from collections import Counter

import numpy as np
import pytest
from scipy.optimize import lsq_linear

from rlprof_tracking.analysis.gpu_fit import ReadingSums, fit_phases, solve_in_percent
from rlprof_tracking.analysis.gpu_phases import gpu_phase_util
from rlprof_tracking.records.window import Window
from tests.planted import ROOT, python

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
        for name, util in fit.util_pct.items():
            assert abs(util - TRUTH[name]) <= fit.error_pct[name], name
        rest = [(name, seconds) for name, seconds in LOOPS[loop] if name not in fit.util_pct]
        if rest:
            truth = np.average([TRUTH[name] for name, _ in rest], weights=[seconds for _, seconds in rest])
            # The simulation stretches each phase by chance, which moves the truth by up to 3 points.
            assert abs(fit.joint_util_pct - truth) <= fit.joint_error_pct + 3
        if loop == "slow":
            assert fit.util_pct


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


def test_the_bounded_solution_is_scipys():
    rng = np.random.default_rng(0)
    bounded = 0
    for size in rng.integers(1, 13, 300):
        shares, readings = rng.dirichlet(np.full(size, rng.uniform(0.2, 20)), 40), rng.uniform(-60, 160, 40)
        expected = lsq_linear(shares, readings, bounds=(0, 100), method="bvls").x
        assert solve_in_percent(shares.T @ shares, shares.T @ readings) == pytest.approx(expected, abs=0.01)
        bounded += expected.min() < 1e-6 and expected.max() > 100 - 1e-6
    assert bounded > 50


def test_a_fit_loads_no_scipy():
    script = """
import sys
from rlprof_tracking.analysis.gpu_fit import fit_phases
sums = {"n": 20, "yy": 64_000, "xx/a/a": 10, "xx/b/b": 10, "xy/a": 800}
print(round(fit_phases(sums, {"a": 1, "b": 1}, 40).util_pct["a"]), "scipy" in sys.modules)
"""
    assert python("-c", script).stdout.split() == ["79", "False"]


def test_readings_of_a_real_h200_stay_within_the_stated_error():
    """Recorded for 12 s while one kernel ran for 5 to 250 ms at a time, with rests as long."""
    recorded = json.loads((ROOT / "tests/analysis/h200_readings.json").read_text())
    edges_s = np.ravel(recorded["busy_ms"]) / 1000
    changed_ms, values = np.array(recorded["changes"], float).T
    read_s = np.arange(0.5, edges_s[-1], 0.137)
    readings = values[np.searchsorted(changed_ms / 1000, read_s) - 1]
    busy = np.arange(len(edges_s) - 1) % 2 == 0
    cumulative = np.array([np.append(0, np.cumsum(np.diff(edges_s) * chosen)) for chosen in (busy, ~busy)])
    sums = ReadingSums().add(["busy", "rest"], edges_s, cumulative, read_s, readings)
    hundredfold = {key: 100 * value for key, value in sums.items()}  # a longer run must not make it overconfident
    assert readings.mean() == pytest.approx(100 * cumulative[0, -1] / edges_s[-1], abs=4)
    times = dict(zip(["busy", "rest"], cumulative[:, -1], strict=True))
    assert fit_phases(sums, times, readings.mean()).util_pct == {}  # 12 s are too few
    fit = fit_phases(hundredfold, times, readings.mean())
    for name, truth in {"busy": 100, "rest": 0}.items():
        assert abs(fit.util_pct[name] - truth) <= fit.error_pct[name]


def test_a_traces_slowdown_corrects_only_the_phases_own_work():
    trace = {"calls/own": 10, "wall/own": 120, "during/own": 60, "launched/own": 60}
    trace |= {"calls/after": 10, "wall/after": 200, "during/after": 80}
    window = Window(phase_ns={"own": 220, "after": 300}, phase_calls={"own": 20, "after": 20}, gpu_trace=trace)
    found = gpu_phase_util(window, None)
    assert (found.util_pct, found.error_pct) == (pytest.approx({"own": 60}), pytest.approx({"own": 11}))

"""The fit of NVML's readings on phases."""

import json

import numpy as np
import pytest
from scipy.optimize import lsq_linear

from rlprof_tracking.analysis.gpu_fit import ReadingSums, fit_phases, solve_in_percent
from rlprof_tracking.analysis.gpu_phases import gpu_phase_util
from rlprof_tracking.records.window import Window
from tests.planted import ROOT, python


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
    recorded = json.loads((ROOT / "tests/h200_readings.json").read_text())
    edges_s = np.ravel(recorded["busy_ms"]) / 1000
    changed_ms, values = np.array(recorded["changes"], float).T
    read_s = np.arange(0.5, edges_s[-1], 0.137)
    readings = values[np.searchsorted(changed_ms / 1000, read_s) - 1]
    busy = np.arange(len(edges_s) - 1) % 2 == 0
    cumulative = np.array([np.append(0, np.cumsum(np.diff(edges_s) * chosen)) for chosen in (busy, ~busy)])
    sums = ReadingSums().add(["busy", "rest"], edges_s, cumulative, read_s, readings)
    hundredfold = {key: 100 * value for key, value in sums.items()}  # a longer run must not make it overconfident
    assert readings.mean() == pytest.approx(100 * cumulative[0, -1] / edges_s[-1], abs=4)
    for each in (sums, hundredfold):
        fit = fit_phases(each, dict(zip(["busy", "rest"], cumulative[:, -1], strict=True)), readings.mean())
        for name, util in fit.util_pct.items():
            assert abs(util - {"busy": 100, "rest": 0}[name]) <= fit.error_pct[name]
    assert fit.util_pct.keys() == {"busy", "rest"}


def test_a_traces_slowdown_corrects_only_the_phases_own_work():
    trace = {"calls/own": 10, "wall/own": 120, "during/own": 60, "launched/own": 60}
    trace |= {"calls/after": 10, "wall/after": 200, "during/after": 80}
    window = Window(phase_ns={"own": 220, "after": 300}, phase_calls={"own": 20, "after": 20}, gpu_trace=trace)
    found = gpu_phase_util(window, None)
    assert (found.util_pct, found.error_pct) == (pytest.approx({"own": 60}), pytest.approx({"own": 11}))

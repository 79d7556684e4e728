import json
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rlprof_tracking import profile_env_wrappers, track_gpu_utilization


@pytest.mark.parametrize("container", [list, tuple, np.array])
def test_worked_gpu_example(container):
    result = track_gpu_utilization(
        container([0, 100, 150, 350]), container([10, 50, 90]), container(["env", "act", "learn"])
    )
    assert result == {
        "total_time_ms": 350.0,
        "avg_gpu_util_pct": 61.43,
        "phase_stats": {
            "act": {"total_time_ms": 50.0, "avg_util_pct": 50.0, "time_fraction_pct": 14.29},
            "env": {"total_time_ms": 100.0, "avg_util_pct": 10.0, "time_fraction_pct": 28.57},
            "learn": {"total_time_ms": 200.0, "avg_util_pct": 90.0, "time_fraction_pct": 57.14},
        },
        "bottleneck_phase": "env",
        "gpu_idle_fraction_pct": 38.57,
    }
    assert list(result["phase_stats"]) == ["act", "env", "learn"]
    assert repr(json.loads(json.dumps(result))) == repr(result), "plain Python values"


def test_worked_wrapper_example():
    assert profile_env_wrappers(["Norm", "Stack", "Base"], [[5, 7], (4, 4), np.array([1])]) == {
        "wrappers": [
            {"name": "Norm", "mean_cumulative_ms": 6.0, "overhead_ms": 2.0, "overhead_pct": 33.33},
            {"name": "Stack", "mean_cumulative_ms": 4.0, "overhead_ms": 3.0, "overhead_pct": 50.0},
            {"name": "Base", "mean_cumulative_ms": 1.0, "overhead_ms": 1.0, "overhead_pct": 16.67},
        ],
        "bottleneck": "Stack",
        "total_overhead_ms": 6.0,
    }


@pytest.mark.parametrize("origin", [0, 0.7, 1.7e12])
def test_a_tie_in_the_last_bits_goes_to_the_first_phase(origin):
    times = origin + np.array([0.1, 0.2, 0.3, 0.4])
    assert track_gpu_utilization(times, [0, 0, 0], ["z", "b", "a"])["bottleneck_phase"] == "z"


def test_a_tie_between_layers_goes_to_the_first_and_rounding_makes_no_tie():
    assert profile_env_wrappers(["A", "B", "C"], [[0.3], [0.2], [0.1]])["bottleneck"] == "A"
    assert profile_env_wrappers(["A", "B"], [[2.001], [1.001]])["bottleneck"] == "B"


def test_negative_overhead_and_zero_totals():
    assert profile_env_wrappers(["A", "B"], [[1], [1.5]])["wrappers"][0]["overhead_pct"] == -50.0
    assert profile_env_wrappers(["A"], [[0]])["wrappers"][0]["overhead_pct"] == 0.0
    assert track_gpu_utilization([0, 0, 5], [80, 20], ["a", "b"])["phase_stats"]["a"]["avg_util_pct"] == 0.0


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (track_gpu_utilization, ([], [], []), "timestamps_ms needs at least 2"),
        (track_gpu_utilization, ([0, 1], [1, 2], ["a"]), "gpu_util_pct has 2 values"),
        (track_gpu_utilization, ([0, 1], [1], []), "phase_labels has 0 values"),
        (track_gpu_utilization, ([0, 2, 1], [1, 1], ["a", "a"]), "timestamps_ms[2] = 1 is earlier"),
        (track_gpu_utilization, ([3, 3], [1], ["a"]), "timestamps_ms has no elapsed time"),
        (track_gpu_utilization, ([0, float("nan")], [1], ["a"]), "timestamps_ms[1] = nan"),
        (track_gpu_utilization, ([0, 1, 2], [1, 101], ["a", "a"]), "gpu_util_pct[1] = 101 is outside"),
        (track_gpu_utilization, ([0, 1, 2], [1, None], ["a", "a"]), "gpu_util_pct[1] = None"),
        (track_gpu_utilization, ([0, [1]], [1], ["a"]), "timestamps_ms[1] = [1]"),
        (track_gpu_utilization, ([0, 1], [1], [None]), "phase_labels[0] = None"),
        (track_gpu_utilization, ([0, 1], [1], "a"), "phase_labels must be a list"),
        (profile_env_wrappers, ([], []), "wrapper_names is empty"),
        (profile_env_wrappers, (["A"], [[1], [2]]), "cumulative_step_times has 2 lists"),
        (profile_env_wrappers, (["A", "B"], [[1], []]), "cumulative_step_times[1] is empty"),
        (profile_env_wrappers, (["A"], [[1, -1]]), "cumulative_step_times[0][1] = -1 is negative"),
        (profile_env_wrappers, (["A"], [1]), "cumulative_step_times[0] must be a list"),
    ],
)
def test_bad_input_names_the_argument_and_the_position(function, arguments, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        function(*arguments)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.tuples(st.integers(1, 999), st.integers(0, 100), st.sampled_from("abc")), min_size=1))
def test_bottleneck_agrees_with_exact_arithmetic(intervals):
    durations, utils, labels = zip(*intervals, strict=True)
    waste = {}
    for duration, util, label in intervals:
        waste[label] = waste.get(label, 0) + duration * (100 - util)
    result = track_gpu_utilization(np.cumsum([0, *durations]) / 10, utils, labels)
    assert result["bottleneck_phase"] == max(waste, key=waste.get)
    assert result["gpu_idle_fraction_pct"] == pytest.approx(sum(waste.values()) / sum(durations), abs=0.0051)

import json
import random
from itertools import pairwise

import pytest

from rlprof_tracking.analysis.compare import compare_runs, slower_runs
from rlprof_tracking.analysis.compare.runs import ComparedRun
from tests.report.runs import ns, run_of, window


def compare(*runs):
    named = zip("abc", runs, strict=False)
    result = compare_runs([ComparedRun(name, run.meta, run.history, None) for name, run in named])
    return json.loads(json.dumps(result, allow_nan=False))


def paced(*steps, **meta):
    """A run with these counts of steps in its windows of one second."""
    return run_of([window(steps=count) for count in steps], **meta)


def costs(table):
    return {name: cost["ms_per_step"] for name, cost in table.items()}


def test_speed_and_costs_are_per_env_step_of_the_steady_state():
    slow = window({"env_step": 800, "update": 200}, 1000, env_calls=250, layer_ns=ns({"Stack": 700, "Sim": 100}))
    fast = window({"env_step": 400, "update": 600}, 4000, env_calls=500, layer_ns=ns({"Sim": 400}))
    compiling = window({"update": 60_000}, 10, warmup=True)
    a, b = compare(run_of([slow] * 6), run_of([compiling, *[fast] * 6]))["runs"]
    assert (a["name"], a["steps_per_s"], a["speedup"], a["beyond_noise"]) == ("a", pytest.approx(1000), 1, None)
    assert (b["steps_per_s"], b["speedup"], b["basis"]) == (pytest.approx(4000), pytest.approx(4), "steady")
    assert costs(a["phases"]) == pytest.approx({"env_step": 0.8, "update": 0.2})
    assert costs(b["phases"]) == pytest.approx({"env_step": 0.1, "update": 0.15})
    assert costs(a["layers"]) == pytest.approx({"Stack": 0.7, "Sim": 0.1})
    assert costs(b["layers"]) == pytest.approx({"Sim": 0.1})
    assert b["beyond_noise"] is b["phases"]["env_step"]["beyond_noise"] is True
    assert b["layers"]["Sim"]["beyond_noise"] is False


def test_ranks_add_up_to_one_job():
    two = run_of([window(rank=rank) for _ in range(6) for rank in (0, 1)], world_size=2)
    result = compare(paced(*[1000] * 6), two)
    assert result["runs"][1]["speedup"] == pytest.approx(2)
    assert costs(result["runs"][1]["phases"]) == pytest.approx({"env_step": 0.3, "update": 0.2})
    assert result["settings"] == {"world_size": [1, 2]}


def test_only_settings_that_differ_are_listed():
    a = paced(1, name="x", settings={"seed": 1, "n_steps": 8}, slurm={"job_id": "1"}, versions={"torch": "2.1"})
    b = paced(1, name="y", settings={"seed": 1}, slurm={"job_id": "2"}, versions={"torch": "2.2"}, tags={"pr": "7"})
    assert compare(a, b)["settings"] == {"n_steps": [8, None], "tag/pr": [None, "7"], "version/torch": ["2.1", "2.2"]}


def test_few_windows_leave_the_noise_unknown_however_many_scraps_there_are():
    scraps = [window({"env_step": 1}, 5)] * 20
    result = compare(paced(*[1000] * 9), run_of([*[window(steps=5000)] * 4, *scraps]))
    b = result["runs"][1]
    assert (b["speedup"], b["windows"]) == (pytest.approx(5), 4)
    assert b["beyond_noise"] is b["speedup_range"] is b["noise_pct"] is b["phases"]["update"]["beyond_noise"] is None
    assert "the noise of b is unknown" in result["notes"][0]


def test_the_noise_is_a_t_interval():
    # The mean is 1000 and its standard error 44.7; Student's t for 5 degrees of freedom is 2.571.
    assert compare(paced(*[900, 1100] * 3))["runs"][0]["noise_pct"] == pytest.approx(11.5, abs=0.01)


@pytest.mark.parametrize(
    ("windows", "likeness", "gain", "least", "most"),
    [(6, 0, 1, 0, 0.06), (60, 0, 1, 0.005, 0.07), (60, 0.7, 1, 0, 0.1), (60, 0, 1.05, 0.95, 1)],
)
def test_equal_runs_are_seldom_called_different_and_a_real_gain_is_found(windows, likeness, gain, least, most):
    rng = random.Random(0)

    def noisy(rate):
        wobble, counts = rng.gauss(0, 0.05), []
        for _ in range(windows):
            wobble = likeness * wobble + rng.gauss(0, 0.05) * (1 - likeness**2) ** 0.5
            counts.append(round(rate * (1 + wobble)))
        return paced(*counts)

    # Building a run is the slow part, so each is compared with both of its neighbours.
    runs = (noisy(1000 * gain if index % 2 else 1000) for index in range(201))
    found = [compare(*pair)["runs"][1]["beyond_noise"] for pair in pairwise(runs)]
    assert set(found) <= {True, False}
    assert least <= sum(found) / len(found) <= most


def test_windows_that_alternate_between_rollout_and_update_are_not_noise():
    def alternating(steps):
        return run_of([window({"env_step": 1000}, steps), window({"update": 1000}, 0)] * 32)

    assert compare(alternating(1000), alternating(1100))["runs"][1]["beyond_noise"] is True


def test_a_run_that_never_left_warm_up_is_judged_whole_with_a_note():
    result = compare(paced(*[1000] * 6), run_of([window(steps=3000, warmup=True)] * 6))
    assert (result["runs"][1]["basis"], result["runs"][1]["speedup"]) == ("whole_run", pytest.approx(3))
    assert result["notes"][0] == "b has no steady state, so its figures are those of its warm-up"


def test_runs_without_env_steps_are_compared_by_update():
    result = compare(*(run_of([window(steps=0, updates=count)] * 6) for count in (10, 20)))
    assert (result["unit"], result["runs"][1]["speedup"], result["runs"][1]["ms_per_step"]) == ("update", 2, 50)


def test_a_run_without_steps_never_passes_a_check():
    assert slower_runs(compare(paced(1000), paced(0))["runs"], 50) == {"b": 100}
    for runs in ((paced(1000), paced()), (paced(), paced(1000)), (paced(0), paced(1000))):
        result = compare(*runs)
        assert result["runs"][1]["speedup"] is None
        with pytest.raises(ValueError, match="no measured steps"):
            slower_runs(result["runs"], 50)

import math
import random

import pytest

from rlprof_tracking.analysis.compare import compare_runs
from rlprof_tracking.analysis.compare.learning import Attempt, Attempts, cheapest
from rlprof_tracking.analysis.compare.runs import ComparedRun
from rlprof_tracking.analysis.noise import Scatter, gap
from rlprof_tracking.records.trails import Trail
from rlprof_tracking.report.comparison_verdict import verdict
from tests.made_runs import learning
from tests.report.runs import ns, run_of, window


def compare(runs, by=(), target=None):
    return compare_runs([ComparedRun(run.meta.name, run.meta, run.history, target) for run in runs], by, target)


def run(name, steps=1000, windows=1, tags=None, **settings):
    return run_of([window(steps=steps)] * windows, name=name, settings=settings, tags=tags or {})


def groups(*runs, **options):
    return [(group["name"], group["runs"]) for group in compare(runs, **options)["groups"]]


def test_runs_that_differ_only_in_their_seed_are_a_group_in_the_order_first_given():
    runs = [run(name, lr=lr, seed=seed) for name, lr, seed in (("w", 3, 0), ("x", 1, 0), ("y", 3, 1), ("z", 1, 7))]
    assert groups(*runs) == [("lr=3", 2), ("lr=1", 2)]
    assert groups(*runs, by=["seed"]) == [("seed=0", 2), ("seed=1", 1), ("seed=7", 1)]
    assert "also differ in lr" in compare(runs, by=["seed"])["notes"][0]
    assert groups(run("a", tags={"seed": "1"}), run("b", tags={"seed": "2"})) == [("a and 1 more", 2)]
    assert groups(run("ppo-x7f", seed=1), run("ppo-b22", seed=2)) == [("ppo-*", 2)]


def test_runs_that_record_the_same_are_told_apart_by_name():
    assert groups(run("before", seed=0), run("after", seed=0)) == [("before", 1), ("after", 1)]
    runs = [run(f"{code}-seed{seed}", seed=seed) for seed in range(2) for code in ("before", "after")]
    assert groups(*runs) == [("before", 2), ("after", 2)]


def test_a_run_that_is_given_twice_is_no_repeat():
    a, b = run("a", lr=1), run("b", 2000, lr=2)
    result = compare([a, a, b, b], by=["lr"])
    assert [(group["runs"], group["beyond_noise"]) for group in result["groups"]] == [(1, None), (1, None)]


def test_two_steady_seeds_of_one_setting_do_not_differ():
    result = compare([run("a", 1000, 8, seed=0), run("b", 1300, 8, seed=1)])
    assert (len(result["groups"]), result["runs"][1]["beyond_noise"]) == (1, False)


@pytest.mark.parametrize(("steps", "beyond"), [(1100, None), (1300, True)])
def test_single_runs_need_a_wide_lead_and_say_what_they_cannot_see(steps, beyond):
    result = compare([run("a", 1000, 8, lr=1), run("b", steps, 8, lr=2)])
    assert result["groups"][1]["beyond_noise"] is beyond
    assert "cannot see what lasts a whole run" in result["notes"][0]


def test_the_range_is_students_over_the_runs():
    # The logarithms lie 0.1 either side of their means; Student's t for 4 degrees of freedom is 2.776.
    sizes = [(lr, round(10**6 * lr * math.exp(shift))) for lr in (1, 2) for shift in (-0.1, 0, 0.1)]
    result = compare([run(str(seed), steps, lr=lr, seed=seed) for seed, (lr, steps) in enumerate(sizes)])
    factor = math.exp(2.776 * 0.1 * math.sqrt(2 / 3))
    assert result["groups"][1]["speedup_range"] == pytest.approx([2 / factor, 2 * factor], rel=1e-3)


@pytest.mark.parametrize(
    ("counts", "scatters", "shift", "least", "most"),
    [
        ((2, 2), (1, 1), 0, 0.01, 0.055),
        ((3, 3), (1, 1), 0, 0.02, 0.055),
        ((1, 4), (1, 1), 0, 0.03, 0.065),
        ((3, 10), (3, 1), 0, 0.02, 0.075),
        ((3, 3), (1, 1), 5, 0.95, 1),
    ],
)
def test_equal_settings_are_seldom_called_different_and_a_real_gap_is_found(counts, scatters, shift, least, most):
    rng = random.Random(0)

    def differs():
        plans = zip(counts, scatters, (0, shift), strict=True)
        return gap(*(Scatter.of([rng.gauss(mean, sd) for _ in range(n)]) for n, sd, mean in plans)).exceeds_noise()

    assert least <= sum(differs() for _ in range(2000)) / 2000 <= most


def test_many_equal_settings_seldom_hold_any_false_difference():
    rng, alarms = random.Random(0), 0
    for _ in range(100):
        runs = [
            run(f"{lr}/{seed}", round(rng.gauss(1e4, 500)), lr=lr, seed=seed) for lr in range(8) for seed in (0, 1, 2)
        ]
        answers = [group["beyond_noise"] for group in compare(runs)["groups"][1:]]
        assert len(answers) == 7
        assert None not in answers
        alarms += any(answers)
    assert alarms <= 8


@pytest.mark.parametrize("limit", [math.inf, 1.5])
def test_equal_settings_seldom_differ_in_what_a_target_costs_even_if_seeds_fail(limit):
    rng = random.Random(0)

    def attempts():
        hours = [rng.lognormvariate(0, 0.5) for _ in range(3)]
        spent = [{"wall_hours": min(each, limit), "env_steps": None, "gpu_hours": None, "cost": None} for each in hours]
        return Attempts(Attempt(each < limit, own, None) for each, own in zip(hours, spent, strict=True))

    found = [cheapest({"a": attempts(), "b": attempts()}, None) for _ in range(1000)]
    answers = [best["beyond_noise"] for best in found if best]
    assert answers.count(True) <= 55
    assert answers.count(False) >= 900


@pytest.mark.parametrize(("seeds", "beyond"), [((0, 1, 2), True), ((0, 0, 0), None)])
def test_repeats_of_one_seed_do_not_show_how_learning_varies(seeds, beyond):
    runs = [
        run_of(learning(1000 + index, 2000 * lr), name=f"{lr}-r{index}", settings={"lr": lr, "seed": seed})
        for lr in (1, 2)
        for index, seed in enumerate(seeds)
    ]
    result = compare(runs, by=["lr"], target=100)
    assert result["cheapest"]["beyond_noise"] is beyond
    assert any("share a seed" in note for note in result["notes"]) is not bool(beyond)


@pytest.mark.parametrize("order", [1, -1])
def test_the_cause_is_where_the_slower_one_lost_time_though_another_phase_changed_more(order):
    fast = window({"env_step": 100, "inference": 100, "update": 500}, layer_ns=ns({"Vec": 50, "Sim": 50}))
    slow = window({"env_step": 450, "inference": 400, "update": 100}, layer_ns=ns({"Vec": 50, "Blur": 340, "Sim": 60}))
    result = compare([run_of([fast] * 6, name="fast"), run_of([slow] * 6, name="slow")][::order])
    for cause in (result["groups"][1]["cause"], result["fastest"]["cause"]):
        assert (cause["slower"], cause["phase"], cause["layer"]) == ("slow", "env_step", "Blur")
        assert cause["extra_ms_per_step"] == pytest.approx(0.35)


def sampled(name, *lines):
    """From the number, the text and the milliseconds of each line of one function."""
    trails = tuple(
        (Trail("update", "", (), f"{name}.py", number, "learn", text, True, (), False), ms * 10**6)
        for number, text, ms in lines
    )
    return run_of([window({"update": sum(ms for _, _, ms in lines)}, trails=trails)] * 6, name=name)


def test_the_cause_is_the_new_line_and_not_the_larger_one_that_it_moved():
    old = sampled("old", (7, "total += a * b", 600))
    new = sampled("new", (7, "rows = rows + [a]", 400), (8, "total += a * b", 600))
    assert verdict(compare([old, new])).endswith("0.400 ms more per env step in update (new.py:7 in learn).")


def test_no_line_is_blamed_if_the_faster_run_was_not_sampled():
    old = run_of([window({"update": 600})] * 6, name="old")
    assert compare([old, sampled("new", (7, "total += a * b", 1000))])["fastest"]["cause"]["hotspot"] is None


def test_dearer_hardware_can_lose_though_it_is_faster():
    cheap, dear = learning(1000, 5000, price=1), learning(2000, 5000, price=10, gpus=1)
    result = compare([run_of(cheap, name="cpu"), run_of(dear, name="gpu", device="cuda:0")], target=100)
    assert (result["fastest"]["name"], result["cheapest"]["name"]) == ("gpu", "cpu")
    assert result["cheapest"]["reason"] == {"kind": "hardware", "factor": pytest.approx(10)}

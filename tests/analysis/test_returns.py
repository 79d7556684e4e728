import random

import pytest

from rlprof_tracking.analysis.history import History
from rlprof_tracking.analysis.returns import episode_return, to_target
from rlprof_tracking.records.returns import ReturnPoint, thin
from rlprof_tracking.records.window import Window, add_windows
from tests.made_runs import learning, window
from tests.report.runs import run_of

S = 10**9


def reached(windows, target):
    history = History(windows)
    return to_target(history.curve, history.totals(), target)


def test_the_summary_says_what_the_target_cost():
    summary = run_of(learning(1000, 2500, gpus=2, price=7200), target_return=100.0).summary()
    assert (summary["episode_return"], summary["episodes"]) == (400, 100)
    spent = {"env_steps": 2500, "wall_hours": 2.5 / 3600, "gpu_hours": 5 / 3600, "cost": 5}
    assert summary["to_target"] == pytest.approx({"target_return": 100, "reached": True, **spent})


@pytest.mark.parametrize(("windows", "outcome"), [(learning(1000, 10**6), False), ([window(1)], None)])
def test_a_target_that_was_missed_or_cannot_be_known_has_no_figures(windows, outcome):
    unknown = dict.fromkeys(("env_steps", "wall_hours", "gpu_hours", "cost"))
    assert reached(windows, 100) == {"target_return": 100, "reached": outcome, **unknown}


def test_a_lucky_start_does_not_count_and_a_later_fall_does_not_undo_it():
    means = [(9, 500), (10, -30), (11, -20), (12, -90), (13, -10)]
    points = tuple(ReturnPoint(index * S, index * 10, *each) for index, each in enumerate(means, 1))
    assert reached([window(5, 50, returns=points)], -20)["env_steps"] == 30


def test_ranks_count_together():
    other = [window(1, rank=1, gpus=1)] * 9 + [window(1, rank=1, gpus=1, returns=(ReturnPoint(S, 1000, 25, 0.0),))]
    windows = [*learning(1000, 5000, gpus=1), *other]
    result = reached(windows, 100)
    assert (result["env_steps"], result["gpu_hours"]) == (10_000, pytest.approx(10 / 3600))
    assert episode_return(History(windows).totals()) == pytest.approx(200 * 100 / 125)


def test_a_cost_that_covers_part_of_the_way_or_two_currencies_is_unknown():
    free, euros, dollars = (
        learning(1000, 5000, **price) for price in ({}, {"price": 1, "currency": "EUR"}, {"price": 1})
    )
    assert reached([*free[:6], *euros[6:]], 100)["cost"] is None
    assert reached([*free[:2], *euros[2:]], 100)["cost"] is None
    assert reached([*dollars[:2], *euros[2:]], 100)["cost"] is None


def test_an_episode_that_a_worker_told_late_counts_from_when_it_ended():
    late = window(1, gpus=1, price=3600, returns=(ReturnPoint(-S // 2, -500, 100, 7.0),))
    result = reached([window(2, 2000, gpus=1, price=3600), late], 7)
    assert (result["env_steps"], result["gpu_hours"], result["cost"]) == pytest.approx((1500, 1.5 / 3600, 1.5))
    assert reached([late], 7)["wall_hours"] == 0


def test_a_long_run_keeps_few_points_and_still_finds_early_and_late_targets():
    history = History(learning(1000, 100, steps=3_000_000, windows=300))
    assert len(history.curve.points) + len(history.curve.highs) < 11_000
    for steps in (300, 12_300, 2_999_900):
        found = to_target(history.curve, history.totals(), steps)["env_steps"]
        assert steps <= found <= 1.005 * steps


def test_thinning_keeps_the_crossing_the_highest_and_the_last():
    rng = random.Random(0)
    points = [ReturnPoint(index, index, 100, min(index, 4000 - index) + rng.gauss(0, 3)) for index in range(3000)]
    kept = thin(points, 32, target=777)
    first = next(point for point in points if point.mean >= 777)
    assert len(kept) <= 32
    assert kept == sorted(kept)
    assert {first, max(points, key=lambda point: point.mean), points[-1]} <= set(kept)


def test_a_sum_of_windows_counts_from_its_own_start_and_can_be_stored():
    total = add_windows(learning(1000, 100, steps=200_000, windows=200))
    assert total.returns[-1] == (200 * S, 200_000, 100, 200_000)
    assert len(total.returns) <= 512
    assert Window.from_json({"wall_ns": 5, "returns": [[1, 2, 3, -4.5]]}).returns[0].mean == -4.5
    for point in ([1, 2, -1, 4.5], [1, 2, 3, 1e300], [1, 2, 3, float("nan")]):
        with pytest.raises(ValueError, match=r"returns\[0\]"):
            Window.from_json({"wall_ns": 5, "returns": [point]})

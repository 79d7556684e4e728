"""A stored run is loaded in blocks of windows, and must come out as if they had been added one by one."""

import random
from dataclasses import replace

import pytest

from rlprof_tracking.analysis.history import History
from rlprof_tracking.analysis.returns import to_target
from rlprof_tracking.records.returns import ReturnPoint
from tests.made_runs import window


@pytest.fixture(scope="module")
def windows():
    """Of two ranks, with a second warm-up, a price that comes late and changes, and a return that wanders upwards."""
    rng = random.Random(0)
    made = []
    mean = 0.0
    for index in range(1500):
        points = []
        for tenth in range(1, 11):
            mean += rng.gauss(0.05, 1)
            points.append(ReturnPoint(tenth * 10**8, tenth * 100, 100, mean))
        price = None if index < 3 else 3600 * (1 + index // 700)
        common = {"warmup": index < 5 or 900 <= index < 907, "step": 1000 * (index + 1), "gpus": 1 + index // 1100}
        made.append(window(rng.uniform(1, 2), price=price, returns=tuple(points), **common))
        made.append(window(1, rank=1, **common))
    return made


def exact_amounts(sums):
    return [replace(total, returns=total.returns[-1:], cost={}) for total in sums]


def test_loading_gives_the_sums_of_adding_one_by_one(windows):
    loaded = History(windows)
    added = History()
    for each in windows:
        added.add(each)
    assert exact_amounts(loaded.totals()) == exact_amounts(added.totals())
    assert exact_amounts(loaded.steady_totals("sb3")) == exact_amounts(added.steady_totals("sb3"))
    assert exact_amounts(loaded.series()) == exact_amounts(added.series())
    assert exact_amounts(loaded.steady_series("sb3")) == exact_amounts(added.steady_series("sb3"))
    assert (loaded.update_count, loaded.highest_step) == (1500, 3_000_000)
    for high, expected in zip(loaded.curve.highs, added.curve.highs, strict=True):
        assert high == pytest.approx(expected)


@pytest.mark.parametrize("target", [5, 300, 600])
def test_a_target_is_reached_at_the_same_step_in_a_long_run(windows, target):
    means = [point.mean for each in windows for point in each.returns]
    episodes = next(count for count, mean in enumerate(means, 1) if mean >= target)
    history = History(windows)
    assert to_target(history.curve, history.totals(), target)["env_steps"] == 2 * 100 * episodes

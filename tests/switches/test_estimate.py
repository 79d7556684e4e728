"""The arithmetic of a trial, on simulated turns whose true speed-ups are known."""

import math
import random
from collections import Counter
from itertools import combinations

import pytest

from rlprof_tracking.switches.estimate import estimate, is_gain
from rlprof_tracking.switches.log import Ended, Offered, Turn, Unusable
from rlprof_tracking.switches.rounds import plan_round

NAMES = ["threads", "validate_args", "foreach", "fused", "inference_mode", "gc", "batch_size"]


def steady(chance):
    while True:
        yield math.exp(chance.gauss(0, 0.05))


def with_stalls(chance):
    while True:
        yield math.exp(chance.gauss(0, 0.03)) * (chance.uniform(2, 6) if chance.random() < 0.06 else 1)


def with_neighbours(chance):
    """Another job comes and goes, and the run slows down as it learns."""
    is_shared = False
    for turn in range(1000):
        is_shared ^= chance.random() < 0.15
        yield (1 + is_shared) * (1 + turn / 100) * math.exp(chance.gauss(0, 0.03))


def simulated(seed, turns, noise=steady, **speedups):
    chance = random.Random(seed)
    factors = noise(chance)
    planned = [(number, on) for number in range(1, turns // 9 + 2) for on in plan_round(NAMES, chance)]
    events = [Offered(name, f"use({name})") for name in NAMES]
    for number, on in planned[:turns]:
        work = chance.choice((100, 200))
        events.append(Turn(number, on, work * next(factors) / math.prod(speedups.get(name, 1) for name in on), work))
    return events


def by_name(result):
    return {switch["name"]: switch for switch in result["switches"]}


def test_a_round_has_a_control_and_is_balanced():
    names = ["threads", "validate_args", "gc", "fused", "batch_size"]
    turns = plan_round(names, random.Random(0))
    assert [] in turns
    assert [turn for turn in turns if "batch_size" in turn] == [["batch_size"]]
    assert Counter(name for turn in turns for name in turn) == {**dict.fromkeys(names, 4), "batch_size": 1}
    assert set(Counter(pair for turn in turns for pair in combinations(turn, 2)).values()) == {2}
    assert turns != plan_round(names, random.Random(1))


def test_foreach_and_fused_are_never_on_together():
    assert not any({"foreach", "fused"} <= set(turn) for turn in plan_round(NAMES, random.Random(0)))


@pytest.mark.parametrize("noise", [steady, with_stalls, with_neighbours])
@pytest.mark.parametrize("turns", [13, 40, 150])
def test_switches_that_do_nothing_are_called_a_gain_in_at_most_one_trial_of_twenty(noise, turns):
    trials = [estimate(simulated(seed, turns, noise)) for seed in range(300)]
    assert sum(any(switch["speedup"] for switch in trial["switches"]) for trial in trials) == 300
    assert sum(any(map(is_gain, trial["switches"])) for trial in trials) <= 15


def test_gains_are_found_and_their_ranges_hold_the_truth():
    truth = {"validate_args": 1.15, "fused": 1.2, "foreach": 1.1, "threads": 0.8, "batch_size": 2.0}
    results = [estimate(simulated(seed, 90, **truth)) for seed in range(100)]
    assert {tuple(sorted(result["together"]["names"])) for result in results[:10]} == {("fused", "validate_args")}
    assert results[0]["together"]["speedup"] == pytest.approx(1.15 * 1.2, rel=0.05)
    assert results[0]["switches"][0]["name"] == "batch_size"
    all_hold = [
        all(row["speedup_range"][0] < truth.get(name, 1) < row["speedup_range"][1] for name, row in rows.items())
        for rows in map(by_name, results)
    ]
    assert sum(all_hold) >= 90


@pytest.mark.parametrize(("by_script", "remedy"), [(True, "train for longer"), (False, "more --seconds")])
def test_too_few_turns_give_no_figure(by_script, remedy):
    result = estimate([*simulated(0, 9, validate_args=2), Ended(by_script)])
    assert {switch["speedup"] for switch in result["switches"]} == {None}
    assert result["together"] == {"names": [], "speedup": None, "speedup_range": None}
    assert "too short" in result["note"]
    assert remedy in result["note"]


def test_a_switch_that_raised_has_no_figure_and_spoils_no_other():
    result = estimate([*simulated(0, 180, fused=9, gc=1.3), Unusable("fused", "RuntimeError: no")])
    assert (by_name(result)["fused"]["speedup"], by_name(result)["fused"]["error"]) == (None, "RuntimeError: no")
    assert (result["together"]["names"], result["note"]) == (["gc"], None)

import random

import pytest

from rlprof_tracking.analysis.history import History
from rlprof_tracking.records.meta import RunMeta
from rlprof_tracking.sweep.grid import Combination, combine
from rlprof_tracking.sweep.ranking import Trial, compare_sweep
from rlprof_tracking.sweep.terminal import print_sweep
from tests.made_runs import learning, window


def trials(value, *seconds, steps=1000, updates=20):
    """A repeat for each time; `None` is one that failed."""
    combination = Combination({"n": value}, ("train.py", value))
    for repeat, time_s in enumerate(seconds, 1):
        if time_s is None:
            yield Trial(combination, repeat, "failed", "exit status 1", "run", "log")
        else:
            run = RunMeta(status="finished"), History([window(time_s, steps, updates=updates)])
            yield Trial(combination, repeat, "finished", None, "run", "log", run=run)


def test_only_the_names_of_settings_are_filled_in():
    template = ["t.py", '{"lr": {a}}', "{b}{a}", "{other} {} {0} {"]
    first, second = combine(["a={b},\\1", "b=[1\\,2]"], template, 1)
    assert first.words == ("t.py", '{"lr": {b}}', "[1,2]{b}", "{other} {} {0} {")
    assert second.words[2] == "[1,2]\\1"


def test_repeats_are_compared_with_the_first_combination_that_finished():
    result = compare_sweep(
        [*trials("a", None), *trials("b", 5, 10, 20), *trials("c", 5, None, 4, 6.25), *trials("d", 20)]
    )
    assert [row.get("speedup") for row in result["combinations"]] == pytest.approx([None, 1, 2, 0.5])
    assert (result["baseline"], result["best"], result["best_by"]) == ({"n": "b"}, {"n": "c"}, "speed")
    best = result["combinations"][2]
    assert (best["total_time_ms"], best["finished_repeats"]) == (pytest.approx(5000), 3)


@pytest.mark.parametrize(
    ("first", "second", "verdict"),
    [
        ((10, 11, 12), (5, 6, 7), True),
        ((10, 11, 12), (5, 6, 10.5), False),
        ((8, 10), (6, 7.5), False),
        ((10,), (5,), None),
    ],
)
def test_a_lead_is_clear_only_if_it_exceeds_the_scatter(first, second, verdict):
    assert compare_sweep([*trials("a", *first), *trials("b", *second)])["best_beyond_noise"] is verdict


@pytest.mark.parametrize("settings", ["ab", "abcd"])
def test_equal_settings_seldom_have_a_clear_best(settings):
    rng, clear = random.Random(0), 0
    for _ in range(300):
        runs = [trial for name in settings for trial in trials(name, rng.gauss(10, 1), rng.gauss(10, 1))]
        clear += compare_sweep(runs)["best_beyond_noise"]
    assert clear <= 0.05 * 300
    apart = [trial for name in settings for trial in trials(name, *([1, 1.1] if name == "b" else [10, 11]))]
    assert compare_sweep(apart)["best_beyond_noise"] is True


def test_the_best_is_the_cheapest_to_the_target_and_swept_seeds_are_repeats(capsys):
    def trial(epochs, seed, rate, needed):
        run = RunMeta(status="finished"), History(learning(rate, needed, 40_000))
        return Trial(Combination({"epochs": epochs, "seed": str(seed)}, ()), 1, "finished", None, "run", "log", run=run)

    runs = [trial("1", seed, 2000 + seed, 30_000 + 1000 * seed) for seed in range(3)]
    runs += [trial("10", seed, 500 + seed, 2000 + 100 * seed) for seed in range(3)]
    assert compare_sweep(runs)["best"]["epochs"] == "1"
    result = compare_sweep(runs, 100)
    assert (result["best"]["epochs"], result["best_by"], result["best_beyond_noise"]) == ("10", "target", True)
    assert [(group["name"], group["runs"]) for group in result["groups"]] == [("epochs=1", 3), ("epochs=10", 3)]
    print_sweep({**result, "sweep_dir": "there"})
    out = capsys.readouterr().out
    assert "Best: epochs=10, the cheapest way to the target.\n" in out
    assert "but epochs=10 reaches a return of 100 cheaper than epochs=1 because it needs 14.76x fewer env steps" in out


def test_doing_less_work_does_not_win():
    result = compare_sweep([*trials("a", 10, steps=1000), *trials("b", 5, steps=100)])
    assert result["best"] == {"n": "a"}
    assert "100 to 1,000 steps" in result["notes"][0]


def test_a_cuda_setting_that_ran_on_the_cpu_is_noted():
    on_gpu = next(trials("cuda:1", 10))
    on_gpu.run[0].device, on_gpu.run[0].gpus = "cuda:1", [{"device": "cuda:1"}]
    result = compare_sweep([*trials("cpu", 10), *trials("cuda", 10, 11), on_gpu])
    assert [note for note in result["notes"] if "GPU" in note] == ["runs with n=cuda used no GPU"]


def test_runs_without_steps_are_compared_by_time():
    result = compare_sweep([*trials("a", 10, steps=0, updates=0), *trials("b", 5, steps=0, updates=0)])
    assert (result["basis"], result["combinations"][1]["speedup"]) == ("time", 2)


def test_the_table_keeps_values_as_text(capsys):
    result = compare_sweep([*trials("a", 10, 10), *trials("[bold]", 5, 5), *trials("\x1b", None)])
    print_sweep({**result, "sweep_dir": "there"})
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "[bold] update 5.00 s 200 2.00x (2.00-2.00) 75.0 % 2/2" in lines
    assert "Best: n=[bold], the fastest." in lines
    assert "Skipped n=\\x1b: exit status 1" in lines

import re

import pytest

from rlprof_tracking.records.returns import ReturnPoint
from rlprof_tracking.report.curves import run_charts
from rlprof_tracking.report.html import render_report
from rlprof_tracking.report.labels import short_labels
from tests.made_runs import learning, window
from tests.report.runs import run_of


def page(run):
    return render_report(run.summary(), run.meta, run.history, run.timeline)


def test_the_report_plots_return_against_time_and_cost():
    # The second half costs three times as much, so the middle of the run lies at a quarter of its cost.
    windows = [*learning(1000, 5000, price=3600)[:5], *learning(1000, 5000, price=10_800)[5:]]
    run = run_of(windows, target_return=100.0)
    time, cost = run_charts(run.summary(), run.history)
    assert (time.heading, cost.heading) == ("Return against time", "Return against cost in USD")
    assert (time.scale, time.target_y) == (["200", "100", "0"], 50)
    assert "L50.0 50.0" in time.strokes[0].path
    assert "L25.0 50.0" in cost.strokes[0].path
    assert cost.ticks[1] == (pytest.approx(25), "5")
    assert "first reached the target of 100 (dashed) after 5,000 env steps, 5.00 s, 5.00 USD." in page(run)


def test_gpu_hours_are_those_of_all_ranks():
    other = [window(3600, rank=1, gpus=1)] * 10
    run = run_of([*learning(1000 / 3600, 5000, gpus=1), *other], world_size=2, device="cuda:0")
    chart = run_charts(run.summary(), run.history)[1]
    assert (chart.heading, chart.ticks[2]) == ("Return against GPU hours", (pytest.approx(50), "10"))


@pytest.mark.parametrize("mean", [0.0, -21.0, 1e-9, 1e30])
def test_one_point_can_be_drawn(mean):
    html = page(run_of([window(1, returns=(ReturnPoint(0, 0, 1, mean),))], target_return=mean))
    assert re.search(r'd="M0.0 [\d.]+L0.0 [\d.]+"', html)
    assert "did not reach" in html


def test_a_run_without_returns_has_no_plot():
    assert 'id="returns"' not in page(run_of([window(1)], target_return=1.0))


@pytest.mark.parametrize(
    "pattern", ["{}" + "-x" * 60, "x-" * 60 + "{}", "x-" * 30 + "{}" + "-y" * 30, "W" * 60 + "{}" + "W" * 60]
)
def test_long_names_are_cut_where_they_are_alike(pattern):
    parts = ["adam", "sgd", "rms_prop"]
    labels = short_labels(["short", *map(pattern.format, parts)], 36)
    assert labels.pop("short") == "short"
    assert [part in label and len(label) <= 36 for part, label in zip(parts, labels.values(), strict=True)] == [
        True
    ] * 3


def test_names_that_differ_in_two_far_places_keep_both_and_labels_never_collide():
    names = [f"experiment-lr{lr}-{'same-' * 20}seed{seed}-final" for lr in (1, 2) for seed in (0, 1)]
    assert short_labels(names, 36)[names[1]] == "experimen…-lr1…-seed1…"
    assert len(set(short_labels(["a\n", "a\\n"], 36).values())) == 2

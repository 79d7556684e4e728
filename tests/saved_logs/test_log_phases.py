"""`--phases`, on simulated loops whose true utilisation is known."""

import json
import time
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import pytest

from rlprof_tracking.records.meta import RunMeta
from rlprof_tracking.records.timeline import Timeline
from rlprof_tracking.records.window import Window
from tests.made_runs import make_run

TRUTH = {"env": 0, "inference": 30, "update": 90}
START = datetime(2025, 3, 4, 10)
START_IN_UTC_MS = 1_741_082_400_000
SLOW = [("env", 3.0), ("inference", 2.5), ("update", 4.0)]
PPO = [("env", 0.006), ("inference", 0.004)] * 200 + [("update", 1.0)]
SAC = [("env", 0.002), ("inference", 0.002), ("update", 0.01)]


def simulate(loop, seconds, poll_s=0.2, period_s=1 / 6, origin_ms=0, keep=lambda start_s: True):
    """Writes phases.csv, and returns the log of a counter that holds each period's mean until the next."""
    spans = loop * round(seconds / sum(duration for _, duration in loop))
    durations = np.array([duration for _, duration in spans]) * np.random.default_rng(0).uniform(0.8, 1.2, len(spans))
    edges = np.r_[0, durations.cumsum()]
    busy = np.r_[0, (durations * [TRUTH[name] for name, _ in spans]).cumsum()]
    read = np.arange(0, edges[-1], poll_s)
    ends = (read - 0.45 * period_s) // period_s * period_s + 0.45 * period_s
    utils = (np.interp(ends, edges, busy) - np.interp(ends - period_s, edges, busy)) / period_s
    write_phases(
        (origin_ms + start * 1e3, origin_ms + end * 1e3, name)
        for start, end, (name, _) in zip(edges, edges[1:], spans, strict=False)
        if keep(start)
    )
    return log_of(read, utils)


def write_phases(rows):
    lines = (f"{start:.3f},{end:.3f},{name},\n" for start, end, name in rows)
    Path("phases.csv").write_text("start_ms,end_ms,phase,util_pct\n" + "".join(lines))


def log_of(times_s, utils):
    stamps = (f"{START + timedelta(seconds=float(at)):%Y/%m/%d %H:%M:%S.%f}"[:-3] for at in times_s)
    rows = (f"{stamp}, {util:.0f} %\n" for stamp, util in zip(stamps, utils, strict=True))
    return "timestamp, utilization.gpu [%]\n" + "".join(rows)


def utils_of(figures):
    return {name: stats["avg_util_pct"] for name, stats in figures["phase_stats"].items()}


def assert_within_error(figures):
    for name, stats in figures["phase_stats"].items():
        assert abs(stats["avg_util_pct"] - TRUTH[name]) <= stats["util_error_pct"], name


@pytest.fixture
def zone(monkeypatch):
    def set_zone(name):
        monkeypatch.setenv("TZ", name)
        time.tzset()

    yield set_zone
    monkeypatch.undo()
    time.tzset()


@pytest.mark.parametrize("at_boundary", [10, 90])
def test_slow_phases_come_out_exactly_in_a_log_of_eleven_rows(analyze, at_boundary):
    write_phases([(0, 5000, "env"), (5000, 10_000, "update")])
    figures = analyze.gpu(log_of(range(11), [10] * 5 + [at_boundary] + [90] * 5), "--phases", "phases.csv")
    assert utils_of(figures) == {"env": 10, "update": 90}
    assert figures["phase_stats"]["env"]["time_fraction_pct"] == 50
    assert figures["bottleneck_phase"] == "env"
    assert "bottleneck_basis" not in figures


@pytest.mark.parametrize(("seconds", "poll_s", "period_s"), [(10, 0.013, 1 / 6), (10, 0.2, 0.2), (60, 1, 1)])
def test_slow_phases_are_within_five_points(analyze, seconds, poll_s, period_s):
    figures = analyze.gpu(simulate(SLOW, seconds, poll_s, period_s), "--phases", "phases.csv")
    assert utils_of(figures) == pytest.approx(TRUTH, abs=5)
    assert_within_error(figures)


def test_the_update_is_found_and_the_rollout_gets_a_joint_figure(analyze):
    figures = analyze.gpu(simulate(PPO, 60), "--phases", "phases.csv")
    assert utils_of(figures) == {"env": None, "inference": None, "update": pytest.approx(90, abs=5)}
    assert figures["joint_util"]["phases"] == ["env", "inference"]
    assert figures["joint_util"]["avg_util_pct"] == pytest.approx(12, abs=3)


def test_phases_faster_than_the_counter_get_no_figure(analyze):
    figures = analyze.gpu(simulate(SAC, 30), "--phases", "phases.csv")
    assert utils_of(figures) == dict.fromkeys(TRUTH)
    assert (figures["bottleneck_phase"], figures["bottleneck_basis"]) == ("update", "time")
    assert "too short" in analyze.warnings


def test_polling_in_step_with_a_slow_counter_gives_only_a_joint_figure(analyze):
    figures = analyze.gpu(
        simulate([("env", 0.5), ("update", 0.3)], 120, poll_s=1, period_s=1), "--phases", "phases.csv"
    )
    assert utils_of(figures) == {"env": None, "update": None}
    assert figures["joint_util"]["avg_util_pct"] == pytest.approx(90 * 0.3 / 0.8, abs=2)


def test_the_same_loop_is_resolved_under_a_fast_counter(analyze):
    figures = analyze.gpu(simulate([("env", 0.5), ("update", 0.3)], 120), "--phases", "phases.csv")
    assert figures["phase_stats"].keys() == {"env", "update"}
    assert_within_error(figures)


def test_gaps_between_sampled_stretches_are_not_a_phase(analyze):
    figures = analyze.gpu(simulate(SLOW, 95, keep=lambda start_s: start_s % 40 < 18), "--phases", "phases.csv")
    assert utils_of(figures) == pytest.approx(TRUTH, abs=2)
    assert sum(stats["time_fraction_pct"] for stats in figures["phase_stats"].values()) == pytest.approx(100, abs=0.02)
    assert "of the log's time" in analyze.warnings


def test_a_sample_shorter_than_a_reading_does_not_get_its_surroundings_utilisation(analyze):
    write_phases((start, start + 30, "env") for start in range(2000, 60_000, 5000))
    assert utils_of(analyze.gpu(log_of(range(60), [80] * 60), "--phases", "phases.csv")) == {"env": None}


def test_unix_times_are_matched_to_the_logs_local_time(analyze, zone):
    log = simulate(SLOW, 30, origin_ms=START_IN_UTC_MS - 2 * 3_600_000, keep=lambda start_s: start_s > 4)
    zone("UTC0")
    assert "begin -7,19" in analyze.error(log, "--phases", "phases.csv")
    zone("EET-2")
    assert utils_of(analyze.gpu(log, "--phases", "phases.csv")) == pytest.approx(TRUTH, abs=2)


def test_a_run_folders_intervals_count_from_the_runs_start(analyze, zone):
    zone("UTC0")
    log = simulate(SLOW, 30, origin_ms=44_000)
    Path("intervals.csv").write_text(Timeline.from_csv(Path("phases.csv").read_text()).to_csv())
    Path("run.json").write_text(json.dumps(RunMeta(started_unix_ms=START_IN_UTC_MS - 44_000).to_json()))
    assert utils_of(analyze.gpu(log, "--phases", "intervals.csv")) == pytest.approx(TRUTH, abs=2)
    assert analyze.warnings == ""


def test_intervals_after_a_resume_are_matched_to_the_time_at_which_they_ran(analyze, zone):
    zone("UTC0")
    windows = [Window(wall_ns=10 * 10**9, unix_ms=START_IN_UTC_MS + end_ms) for end_ms in (10_000, 40_000)]
    make_run(Path(), windows, started_unix_ms=START_IN_UTC_MS)
    Path("intervals.csv").write_text("start_ms,end_ms,phase\n0,10000,env\n10000,20000,update\n")
    log = log_of(range(41), [10] * 11 + [0] * 20 + [90] * 10)  # nothing ran from 10 s to 30 s
    assert utils_of(analyze.gpu(log, "--phases", "intervals.csv")) == {"env": 10, "update": 90}


def test_the_offset_says_when_the_phases_began(analyze):
    log = simulate(SLOW, 30, origin_ms=-3500)
    figures = analyze.gpu(log, "--phases", "phases.csv", "--phases-offset-s", 3.5)
    assert utils_of(figures) == pytest.approx(TRUTH, abs=2)


def test_a_log_with_no_utilisation_still_gives_the_phases_times(analyze):
    write_phases([(0, 500, "env"), (500, 2000, "update")])
    figures = analyze.gpu("utilization.gpu\n" + "[N/A]\n" * 3, "--phases", "phases.csv", "--period-s", 1)
    assert figures["phase_stats"]["update"] == {"total_time_ms": 1500, "avg_util_pct": None, "time_fraction_pct": 75}


@pytest.mark.parametrize(
    ("log", "start_ms", "message"),
    [
        ("utilization.gpu\n1\n2\n", 0, "--period-s"),
        ("time_s,utilization.gpu\n0,1\n1,2\n", START_IN_UTC_MS, "no certain date"),
        ("time_s,utilization.gpu\n0,1\n1,2\n", 9000, "the phases begin 9.0 s after"),
        ("time_s,utilization.gpu\n0,1\n5,2\n2,2\n", 0, "line 4: the time goes backwards"),
    ],
)
def test_clocks_that_cannot_be_matched_are_refused(analyze, log, start_ms, message):
    write_phases([(start_ms, start_ms + 1000, "env")])
    assert message in analyze.error(log, "--phases", "phases.csv")

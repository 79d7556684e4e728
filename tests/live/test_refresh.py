"""The report while a run goes on."""

import html
import itertools
import json
import re

import pytest

from rlprof_tracking import Profiler, load_run
from rlprof_tracking.sb3 import ProfilerCallback
from rlprof_tracking.trackers.base import FullTracker
from tests.planted import Collects, small_ppo
from tests.servers import wait_until


def train(clock, prof, seconds):
    """A step a second. Returns, for each second, how many steps the stored summary then has."""
    seen = []
    for _ in range(seconds):
        with prof.phase("update"):
            clock.spend("", 1000)
        prof.step()
        clock.window(prof)
        seen.append(stored(prof).get("env_steps", 0))
    return seen


def stored(prof):
    path = prof.run_dir / "summary.json"
    return json.loads(path.read_text()) if path.exists() else {}


def status_in(page):
    return re.search(r'class="status (\w+)"', page)[1]


@pytest.fixture
def cost_ms(monkeypatch):
    """Sets the CPU time that a refresh seems to take."""

    def set_to(ms):
        readings = itertools.count(0, ms * 1_000_000)
        monkeypatch.setattr("rlprof_tracking.live.refresh.thread_time_ns", lambda: next(readings))

    set_to(1)
    return set_to


@pytest.mark.parametrize(("ms", "gap_s"), [(1, 30), (50, 50)])
def test_refreshes_come_early_and_then_as_often_as_a_thousandth_of_a_core_allows(clock, cost_ms, ms, gap_s):
    cost_ms(ms)
    with Profiler(interval_s=1, verbose=0) as prof:
        steps = sorted(set(train(clock, prof, 150)) - {0})
        assert status_in((prof.run_dir / "report.html").read_text()) == stored(prof)["status"] == "running"
    assert steps[0] <= 12
    assert steps[-1] - steps[-2] == gap_s
    assert status_in((prof.run_dir / "report.html").read_text()) == "finished"


def test_a_long_interval_does_not_hold_the_report_back_and_gives_trackers_no_extra_point(clock, cost_ms):
    with Profiler(interval_s=3600, trackers=(tracker := Collects()), verbose=0) as prof:
        for _ in range(4):
            with prof.phase("update"):
                clock.spend("", 10_000)
            prof.step()
        wait_until(lambda: stored(prof).get("env_steps") == 4, "a report with every step", 20)
    assert tracker.steps == [4]


def test_a_resumed_run_replaces_its_final_report_before_any_new_window_is_due(clock, cost_ms):
    with Profiler(run_name="run", verbose=0) as prof:
        train(clock, prof, 3)
    with Profiler(run_name="run", verbose=0) as prof:
        clock.window(prof)
        assert (stored(prof)["status"], stored(prof)["env_steps"]) == ("running", 3)
        assert status_in((prof.run_dir / "report.html").read_text()) == "running"


def test_a_tracker_that_cannot_take_the_report_still_gets_every_window(clock, cost_ms, warnings_of):
    class NoRoom(Collects, FullTracker):
        name = "no room"

        def take_snapshot(self, snapshot):
            if snapshot.files:
                raise OSError("no room for files")

    with Profiler(interval_s=1, trackers=(tracker := NoRoom()), verbose=0) as prof:
        train(clock, prof, 15)
        wait_until(lambda: warnings_of("no room for files"), "the warning")
        train(clock, prof, 2)
        wait_until(lambda: 17 in tracker.steps, "the later windows")
    assert (tracker.steps[:17], tracker.status, len(warnings_of())) == (list(range(1, 18)), "finished", 1)


def in_notebook(value):
    return html.unescape(
        re.fullmatch(r'<iframe [^>]*sandbox="allow-scripts" [^>]*srcdoc="([^"]*)"></iframe>', value._repr_html_())[1]
    )


def test_a_notebook_shows_the_profiler_a_callback_and_a_loaded_run_as_the_report(clock):
    prof = Profiler(run_name="in-a-cell", verbose=0)
    assert prof._repr_html_() is None
    with prof:
        train(clock, prof, 2)
        assert status_in(in_notebook(prof)) == "running"
    assert in_notebook(prof) == (prof.run_dir / "report.html").read_text()
    assert '<h1>in-a-cell <span class="status finished">' in in_notebook(load_run(prof.run_dir))
    callback = ProfilerCallback(run_name="called-back", verbose=0)
    small_ppo("CartPole-v1", n_steps=8, batch_size=8).learn(8, callback=callback)
    assert "<h1>called-back" in in_notebook(callback)

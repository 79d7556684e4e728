"""What a run prints, and `ls`, `watch` and `latest`."""

import json
import os
import pty
import subprocess
import sys
from pathlib import Path

import pytest

from rlprof_tracking import Profiler
from tests.made_runs import append
from tests.planted import PlantedEnv, Slow, python_env
from tests.report.runs import MS, gpu_window, store, window


@pytest.mark.parametrize("verbose", [0, 1, 2])
def test_a_run_ends_with_a_few_lines_and_the_tables_only_on_request(clock, capsys, verbose):
    with Profiler(run_name="x", interval_s=1, verbose=verbose) as prof:
        env = prof.watch_env(Slow(PlantedEnv(clock, step_ms=1), 90))
        env.reset()
        for _ in range(19):
            env.step(0)
            with prof.phase("update"):
                clock.spend("", 9)
            clock.window(prof)
    lines = capsys.readouterr().out.splitlines()
    if not verbose:
        assert lines == []
        return
    assert lines[0].endswith(str(prof.run_dir))
    assert lines[3].startswith("Bottleneck: env_step")
    assert ["slow_wrapper" in line for line in lines].count(True) == 1
    assert lines[-1] == f"Report: {prof.run_dir / 'report.html'}"
    assert any("own ms/step" in line for line in lines) == (verbose == 2)
    assert verbose == 2 or (len(lines) <= 10 and "Phases: env_step 91 %, update 9 %." in lines)


def test_active_multiprocessors_and_a_suspension_are_shown(rlprof):
    sm = {"gpu_sm_seen_ns": {"update": 1000 * MS}, "gpu_sm_active_ns": {"update": 120 * MS}}
    store("run", [gpu_window({"update": 1000}, 90, suspended_ns=30_000 * MS, **sm)], device="cuda:0")
    out = rlprof("report", "run")[1]
    assert ("are active 12 %" in out, "Suspended for 30.0 s" in out) == (True, True)
    page = Path("run/report.html").read_text("utf-8")
    assert "multiprocessors active</dt><dd>12.0" in page
    assert "Suspended</dt><dd>30.0 s" in page


def test_the_latest_run_is_the_one_measured_last_and_ends_the_list(rlprof, monkeypatch):
    monkeypatch.setenv("RLPROF_LOG_DIR", "mine")
    assert "no run in mine" in rlprof("report", "latest")[2]
    assert "no run in mine" in rlprof("ls")[1]
    store("mine/resumed", [window(unix_ms=9000)], started_unix_ms=1000)
    store("mine/sweep/newer", [window(unix_ms=6000)], started_unix_ms=5000, status="running")
    store("mine/old", [window(unix_ms=3000)], started_unix_ms=2000)
    (store("mine/damaged", []) / "windows.jsonl").write_text("what\n")
    assert json.loads(rlprof("report", "latest", "--json")[1])["name"] == "resumed"
    assert rlprof("compare", "mine/old", "latest")[0] == 0
    assert json.loads(rlprof("usage", "latest", "--json")[1])["total"]["runs"] == 1
    _, out, err = rlprof("ls")
    rows = [line.split()[:2] for line in out.splitlines()[2:-1]]
    assert rows == [["old", "finished"], ["sweep/newer", "interrupted"], ["resumed", "finished"]]
    assert "skipped mine/damaged" in err
    listed = json.loads(rlprof("ls", "mine", "-n", 1, "--json")[1])
    assert ([run["name"] for run in listed["runs"]], listed["earlier_runs"]) == (["resumed"], 3)


def test_watch_shows_each_change_and_ends_with_the_run(rlprof, monkeypatch):
    from rlprof_tracking.records.writer import RunWriter

    run_dir = store("rlprof_runs/live", [window()], status="running")
    writer = RunWriter(run_dir)
    events = iter([lambda: None, lambda: append(run_dir, [window({"update": 1000}, 500)]), writer.close])
    monkeypatch.setattr("rlprof_tracking.cli.watch.time.sleep", lambda seconds: next(events)())
    status, out, _ = rlprof("watch")
    headings = [line.partition(" steps")[0] for line in out.splitlines() if line.startswith("rlprof:")]
    assert status == 0
    assert [heading[13:] for heading in headings] == ["(running): 1,000", "(running): 1,500", "(interrupted): 1,500"]
    assert f"update {'█' * 24} 100.0 % 70.0 %" in " ".join(out.split())


def test_watch_draws_in_a_plain_terminal():
    store("rlprof_runs/liné", [window()] * 3)
    ours, theirs = pty.openpty()
    env = python_env(TERM="xterm", PYTHONIOENCODING="ascii", COLUMNS="60")
    done = subprocess.run([sys.executable, "-m", "rlprof_tracking", "watch"], stdout=theirs, env=env)
    os.close(theirs)
    screen = os.read(ours, 2**16).decode("ascii")
    os.close(ours)
    assert (done.returncode, "steps/s ### 1,000" in screen) == (0, True)

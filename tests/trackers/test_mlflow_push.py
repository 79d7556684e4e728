"""`rlprof push` after a kill, and from another directory."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import mlflow
import pytest

from rlprof_tracking import load_run
from rlprof_tracking.trackers import MlflowTracker
from tests import made_runs
from tests.trackers.test_mlflow import run_id_of
from tests.trackers.test_mlflow_stores import train

KILLED = """
import os, signal, time, mlflow
from rlprof_tracking import Profiler
run_id = mlflow.start_run().info.run_id
with Profiler(run_name="my run", interval_s=0.1) as prof:
    while "rlprof/run/env_steps" not in mlflow.get_run(run_id).data.metrics:
        with prof.phase("update"):
            time.sleep(0.05)
        prof.step()
    os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_killed_run_says_since_when_and_its_command_ends_the_users_run(mlflow_client, rlprof, monkeypatch, tmp_path):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    subprocess.run([sys.executable, "-c", KILLED], timeout=120, check=False)
    (run,) = mlflow_client.search_runs(["0"])
    note = run.data.tags["rlprof/run/status_note"]
    assert (run.info.status, note[:16]) == ("RUNNING", "running as of 20")

    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    monkeypatch.chdir(tmp_path.parent)
    assert rlprof(*shlex.split(note.partition(": rlprof ")[2]))[0] == 0
    (run,) = mlflow_client.search_runs(["0"])
    assert (run.info.status, run.data.tags["rlprof/run/status"]) == ("KILLED", "interrupted")
    assert "running" not in run.data.tags["rlprof/run/status_note"]
    assert run.info.end_time == load_run(tmp_path / "rlprof_runs/my run").history.totals()[0].unix_ms


@pytest.mark.parametrize("whose", ["a living process's", "only named to us"])
def test_push_leaves_a_run_open_that_may_be_in_use(whose, mlflow_client, clock, rlprof):
    if whose == "only named to us":
        prof = train(clock, trackers=MlflowTracker(mlflow_client.create_run("0").info.run_id))
    else:
        mlflow.start_run()
        prof = train(clock)
    meta = prof.run_dir / "run.json"
    meta.write_text(json.dumps({**json.loads(meta.read_text()), "status": "interrupted"}))
    assert rlprof("push", prof.run_dir, "--tracker", "mlflow")[0] == 0
    assert mlflow_client.get_run(run_id_of(prof)).info.status == "RUNNING"


def test_a_pushed_run_has_the_times_at_which_it_ran(mlflow_client, rlprof, tmp_path):
    run_dir = made_runs.make_run(tmp_path / "run", [made_runs.window(60, unix_ms=65_000)], started_unix_ms=5000)
    assert rlprof("push", run_dir, "--tracker", "mlflow")[0] == 0
    (run,) = mlflow_client.search_runs(["0"])
    assert (run.info.start_time, run.info.end_time) == (5000, 65_000)


@pytest.mark.parametrize("variable", [None, "sqlite:///team.db"])
def test_push_from_elsewhere_finds_the_store_and_never_makes_one(
    variable, mlflow_client, clock, rlprof, monkeypatch, tmp_path
):
    Path("mlflow.db").rename("team.db")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "sqlite:///team.db")
    prof = train(clock, trackers="mlflow")
    run_id = run_id_of(prof)
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    if variable is None:
        monkeypatch.delenv("MLFLOW_TRACKING_URI")
    status, said, _ = rlprof("push", prof.run_dir, "--tracker", "mlflow")
    assert (status, run_id in said, str(tmp_path / "team.db") in said) == (0, True, True)

    (tmp_path / "team.db").rename(tmp_path / "moved.db")
    status, _, error = rlprof("push", prof.run_dir, "--tracker", "mlflow")
    assert (status, "set MLFLOW_TRACKING_URI" in error) == (2, True)
    assert [path.name for path in tmp_path.rglob("*.db")] == ["moved.db"]


def test_a_script_that_changes_directory_after_opening_its_run_is_joined_there(mlflow_client, clock, monkeypatch):
    Path("mlflow.db").rename("before_chdir.db")
    store = f"sqlite:///{Path('before_chdir.db').resolve()}"
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "sqlite:///before_chdir.db")
    with mlflow.start_run():
        Path("outputs").mkdir()
        monkeypatch.chdir("outputs")
        prof = train(clock)
    assert load_run(prof.run_dir).meta.trackers["mlflow"]["uri"] == store
    assert mlflow.MlflowClient(store).get_run(run_id_of(prof)).data.metrics["rlprof/run/env_steps"] == 20

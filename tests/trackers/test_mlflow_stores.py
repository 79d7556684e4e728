"""Which run in which store is written to, and what counts as written."""

import json
import random
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import mlflow
import pytest

from rlprof_tracking import Profiler
from rlprof_tracking.trackers import MlflowTracker, RunInfo, Update, mlflow_local
from rlprof_tracking.trackers.base import TrackerGone
from tests.servers import answering
from tests.trackers.test_mlflow import run_id_of, series, stored, windows

RUN = RunInfo("run", Path("run"))


def train(clock, count=2, **options):
    with Profiler(interval_s=1, verbose=0, **options) as prof:
        windows(clock, prof, count)
    return prof


def update(**metrics):
    return Update(0, 1, 1000, metrics)


def test_a_new_database_appears_whole_and_a_job_that_is_overtaken_keeps_the_others(mlflow_client, monkeypatch):
    uri, make = f"sqlite:///{Path('new/mlflow.db').resolve()}", mlflow_local._new_database

    def overtaken():
        statements = make()
        with closing(sqlite3.connect("new/mlflow.db")) as database:
            assert not database.execute("SELECT * FROM sqlite_master").fetchall()
        monkeypatch.setattr(mlflow_local, "_new_database", lambda: statements)
        MlflowTracker(tracking_uri=uri).open(RunInfo("quick", Path("quick")))
        return statements

    monkeypatch.setattr(mlflow_local, "_new_database", overtaken)
    MlflowTracker(tracking_uri=uri).open(RunInfo("slow", Path("slow")))
    assert {run.info.run_name for run in mlflow.MlflowClient(uri).search_runs(["0"])} == {"quick", "slow"}


@pytest.mark.parametrize("name", ["folder", "text", "file:missing?mode=ro&uri=true", "file:empty?mode=ro&uri=true"])
def test_a_database_that_cannot_be_opened_is_never_handed_to_mlflows_retries(name, clock, warnings_of, monkeypatch):
    Path("folder").mkdir()
    Path("empty").touch()
    monkeypatch.setattr(mlflow_local, "_new_database", lambda: pytest.fail("a database was made"))
    Path("text").write_text("no database " * 100)
    monkeypatch.setattr("rlprof_tracking.trackers.mlflow.connect", lambda uri: pytest.fail("MLflow was asked"))
    prof = train(clock, trackers=MlflowTracker(tracking_uri=f"sqlite:///{name}"))
    assert warnings_of("cannot open the database")
    assert prof.summary()["env_steps"] == 20


FAULTS = {
    "login page": (200, {"Content-Type": "text/html"}, b"<form>Password</form>"),
    "login as JSON": (200, {}, b'{"login": "required"}'),
    "redirect": (302, {"Location": "/api/2.0/mlflow/elsewhere"}, b""),
    "throttled": (429, {}, b""),
    "unavailable": (503, {}, b""),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_only_mlflows_own_answer_is_a_delivery_and_a_failure_is_one_try(fault):
    is_broken = False

    def answer(request):
        if is_broken and not request.path.endswith("elsewhere"):
            return FAULTS[fault]
        info = {"run_id": "abc", "experiment_id": "0", "artifact_uri": "mlflow-artifacts:/0/abc/artifacts"}
        return 200, {}, json.dumps({"run": {"info": info}} if "runs/get" in request.path else {}).encode()

    Path("report.html").write_text("report")
    with answering(answer) as (url, requests):
        (tracker := MlflowTracker("abc", url)).open(RUN)
        tracker.close("finished", [Path("report.html")])
        assert (requests[-1].command, requests[-1].body) == ("PUT", b"report")
        is_broken, state = True, random.getstate()
        for attempt in (
            lambda: tracker.send([update(a=1.0)]),
            lambda: tracker.close("finished", [Path("report.html")]),
            lambda: MlflowTracker(tracking_uri=url, experiment="new").open(RUN),
        ):
            requests.clear()
            with pytest.raises(OSError, match="MLflow"):
                attempt()
            assert len([request for request in requests if not request.path.endswith("elsewhere")]) == 1
    assert random.getstate() == state


@pytest.mark.parametrize("trackers", ["auto", "mlflow"])
def test_the_run_that_the_environment_names_is_joined_and_left_open(trackers, mlflow_client, clock, monkeypatch):
    run_id = mlflow_client.create_run("0", run_name="job").info.run_id
    monkeypatch.setenv("MLFLOW_RUN_ID", run_id)
    prof = train(clock, trackers=trackers)
    (run,) = mlflow_client.search_runs(["0"])
    assert (run.info.status, series(mlflow_client, run_id)) == ("RUNNING", stored(prof.run_dir))
    assert mlflow.start_run().info.run_id == run_id


@pytest.mark.parametrize("whose", ["ours", "the user's"])
def test_push_makes_a_new_run_in_place_of_a_deleted_one(whose, mlflow_client, clock, rlprof):
    theirs = None if whose == "ours" else mlflow_client.create_run("0", run_name="job").info.run_id
    prof = train(clock, trackers=MlflowTracker(theirs))
    mlflow_client.delete_run(run_id_of(prof))
    for _ in range(2):
        assert rlprof("push", prof.run_dir, "--tracker", "mlflow")[0] == 0
    (run,) = mlflow_client.search_runs(["0"])
    assert (run.info.status, series(mlflow_client, run.info.run_id)) == ("FINISHED", stored(prof.run_dir))


def test_a_second_run_is_nested_in_the_users_and_resumes_there(mlflow_client, clock):
    with mlflow.start_run(run_name="job") as parent:
        for name, count in (("first", 3), ("second", 1), ("second", 1), ("first", 1)):
            train(clock, count, run_name=name).summary()
    found = {
        run.info.run_name: (run.data.tags.get("mlflow.parentRunId"), run.data.metrics["rlprof/run/env_steps"])
        for run in mlflow_client.search_runs(["0"])
    }
    assert found == {"job": (None, 40), "second": (parent.info.run_id, 20)}


def test_the_active_experiment_is_found_by_name_in_another_store(mlflow_client, monkeypatch):
    shutil.copy("mlflow.db", "other.db")
    other = mlflow.MlflowClient(f"sqlite:///{Path('other.db').resolve()}")
    stranger = other.create_experiment("a stranger's")
    assert mlflow_client.create_experiment("mine") == stranger
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", stranger)
    MlflowTracker(tracking_uri=other.tracking_uri).open(RUN)
    assert not other.search_runs([stranger])
    assert len(other.search_runs([other.get_experiment_by_name("mine").experiment_id])) == 1


def test_databricks_is_not_assumed_to_have_experiment_0(monkeypatch):
    with answering(lambda request: (200, {}, b"{}")) as (url, requests):
        monkeypatch.setenv("DATABRICKS_HOST", url)
        monkeypatch.setenv("DATABRICKS_TOKEN", "made-up")
        monkeypatch.setenv("MLFLOW_ENABLE_DB_SDK", "false")
        with pytest.raises(TrackerGone, match="MLFLOW_EXPERIMENT_NAME"):
            MlflowTracker(tracking_uri="databricks").open(RUN)
    assert not requests


def test_on_the_file_store_a_key_may_be_the_folder_of_another_and_random_is_left_alone(monkeypatch):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    # One id in ten that MLflow makes for an experiment is mended with a draw from `random`.
    monkeypatch.setattr("mlflow.store.tracking.file_store._generate_unique_integer_id", lambda: random.randrange(9**9))
    uri, state = Path("mlruns").resolve().as_uri(), random.getstate()
    (tracker := MlflowTracker(tracking_uri=uri, experiment="new")).open(RUN)
    tracker.send([update(**{"a": 1.0, "a/b": 2.0, "c/d": 3.0, "c": 4.0})])
    run_id = tracker.location["run_id"]
    (resumed := MlflowTracker(run_id, uri)).open(RUN)
    resumed.send([Update(1, 2, 2000, {"c": 5.0, "a/b": 6.0})])
    client = mlflow.MlflowClient(uri)
    assert client.get_run(run_id).data.metrics == {"a": 1, "a_/b": 6, "c/d": 3, "c_": 5}
    assert client.get_experiment(client.get_run(run_id).info.experiment_id).name == "new"
    assert random.getstate() == state

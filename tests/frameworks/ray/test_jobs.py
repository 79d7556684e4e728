import os

import pytest
from mlflow import MlflowClient

from rlprof_tracking import load_run
from tests.planted import ROOT, findings, layers, share_of, shares

pytestmark = pytest.mark.timeout(600)


def summary_in(folder, name="job"):
    return load_run(folder / "rlprof_runs" / name).summary()


def planted_line():
    lines = (ROOT / "tests/frameworks/ray/jobs.py").read_text().splitlines()
    return next(number for number, line in enumerate(lines, 1) if line.endswith("# planted"))


@pytest.fixture(scope="module")
def slow_runners(run_job):
    folder, theirs, _ = run_job("slow_runners")
    return folder, theirs, summary_in(folder)


def test_a_cost_in_the_runners_is_named(slow_runners):
    _, theirs, summary = slow_runners
    assert (summary["env_steps"], summary["episodes"]) == (theirs["steps"], theirs["episodes"])
    assert shares(summary)["env_step"] == pytest.approx(share_of(summary, theirs["env_ms"] / 2), abs=5)
    assert layers(summary)["Slow"] == pytest.approx(theirs["env_ms"] / theirs["env_calls"], rel=0.1)
    assert (summary["bottleneck_role"], summary["roles"]["env_runner"]["processes"]) == ("env_runner", 2)
    assert summary["verdict"].startswith("Bottleneck: env_runner")
    assert findings(summary)["slow_wrapper"]["line"] == f"jobs.py:{planted_line()}"
    assert (summary["status"], summary["notes"]) == ("finished", [])


def test_the_job_is_one_tracker_run_that_counts_the_machine_once(slow_runners):
    folder, _, summary = slow_runners
    (run,) = MlflowClient(f"sqlite:///{folder}/mlflow.db").search_runs(["0"])
    assert run.data.tags["rlprof/run/bottleneck_role"] == "env_runner"
    assert run.data.metrics["rlprof/run/roles/env_runner/processes"] == 2
    assert run.data.metrics["rlprof/run/cost"] == pytest.approx(summary["total_time_ms"] / 100_000, rel=0.01)
    assert summary["compute"]["cpu_cores"] <= os.cpu_count()


def test_a_checkpoint_loads_and_trains_where_this_package_is_missing(slow_runners, run_job, monkeypatch):
    monkeypatch.setenv("CHECKPOINT", str(slow_runners[0] / "checkpoint"))
    assert run_job("load_without_us")[1] == {"iteration": 11, "ours": []}


def test_a_cost_in_the_learner_is_named_under_rlprof_run(run_job):
    folder, theirs, _ = run_job("slow_learner", "--run-name", "job", "--interval-s", "2")
    summary = summary_in(folder)
    assert [path.name for path in (folder / "rlprof_runs").iterdir()] == ["job"]
    assert (summary["bottleneck_role"], summary["env_steps"]) == ("learner", theirs["steps"])
    assert shares(summary)["update"] == pytest.approx(share_of(summary, theirs["learner_ms"]), abs=5)
    assert summary["roles"]["learner"]["hotspots"][0]["line"] == planted_line()
    assert {"slow_learner", "idle_runners"} <= findings(summary).keys()


@pytest.fixture(scope="module")
def all_in_the_driver(run_job):
    return run_job("all_in_the_driver")


def test_a_dropped_algorithm_is_freed_and_one_that_raises_has_failed(all_in_the_driver):
    folder, theirs, _ = all_in_the_driver
    statuses = [summary_in(folder, name)["status"] for name in ("dropped", "failing")]
    assert (theirs["is_freed"], statuses) == (True, ["finished", "failed"])


def test_without_actors_the_time_is_explained_and_the_weights_are_the_same(all_in_the_driver):
    folder, theirs, _ = all_in_the_driver
    summary = summary_in(folder)
    assert theirs["profiled"] == theirs["plain"]
    assert (summary["env_steps"], summary["episodes"]) == (theirs["steps"], theirs["episodes"])
    assert shares(summary)["other"] < 20
    assert set(summary["roles"]) == {"driver", "env_runner", "learner"}
    assert summary["roles"]["env_runner"]["env_steps"] == theirs["steps"]


def test_appo_is_divided_and_a_budget_stops_it(run_job):
    folder, theirs, _ = run_job("appo_until_stopped")
    summary = summary_in(folder)
    assert (theirs["done"], summary["status"], summary["env_steps"]) == (True, "stopped", theirs["steps"])
    assert summary["bottleneck_role"] == "env_runner"
    assert shares(summary)["env_step"] == pytest.approx(share_of(summary, theirs["env_ms"] / 2), abs=5)
    assert summary["roles"]["learner"]["updates"] > 0
    assert "slow_wrapper" in findings(summary)


def test_on_two_nodes_a_slow_runner_is_named_and_a_killed_one_costs_a_note(run_job):
    folder, theirs, _ = run_job("two_nodes_and_a_death")
    summary = summary_in(folder)
    assert (theirs["nodes"], summary["status"], summary["env_steps"]) == (2, "finished", theirs["steps"])
    assert findings(summary)["slow_runner"]["subject"] == "runner 1"
    assert any("env_runner" in note and "open window is lost" in note for note in summary["notes"])
    assert summary["roles"]["env_runner"]["processes"] == 2


def test_a_node_without_this_package_costs_a_note(run_job):
    folder, theirs, output = run_job("runner_without_us")
    summary = summary_in(folder)
    assert (summary["status"], summary["env_steps"]) == ("finished", theirs["steps"])
    assert ["not installed on its node" in note for note in summary["notes"]] == [True]
    assert summary["bottleneck_role"] == "env_runner"
    assert output.count("ModuleNotFoundError") <= 2


@pytest.mark.parametrize(
    ("job", "flags", "parameter"),
    [("rllib_trials", (), "env_config/step_ms"), ("sb3_trials", ("--interval-s", "1"), "step_ms")],
)
def test_each_trial_is_a_run_with_its_parameters_in_its_own_tracker_run(job, flags, parameter, run_job, rlprof):
    folder, steps, _ = run_job(job, *flags)
    summaries = {path.name: load_run(path).summary() for path in (folder / "rlprof_runs").iterdir()}
    assert {name[-11:]: summary["env_steps"] for name, summary in summaries.items()} == steps
    slow_ms = {summary["tags"][parameter]: layers(summary)["Slow"] for summary in summaries.values()}
    assert 1.7 < slow_ms["2"] < 17 < slow_ms["20"]  # some of a vector env's steps only reset

    client = MlflowClient(f"sqlite:///{folder}/mlflow.db")
    runs = client.search_runs([client.get_experiment_by_name("tuning").experiment_id])
    assert ["rlprof/idle_fraction_pct" in run.data.metrics for run in runs] == [True, True]
    status, output, _ = rlprof("compare", folder / "rlprof_runs", "--by", parameter)
    assert (status, f"{parameter}=20" in output) == (0, True)


def test_the_example(run_job):
    _, _, output = run_job("example")
    assert "The job is held back by: " in output

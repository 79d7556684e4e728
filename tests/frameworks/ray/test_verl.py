"""verl's real timer and trackers, in a real Ray actor on two nodes and in the launched process. NVML is a stand-in."""

import importlib.util
import json
import pickle
from pathlib import Path

import pytest
import yaml
from mlflow import MlflowClient
from ray import cloudpickle
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from rlprof_tracking import load_run
from rlprof_tracking.adapters.verl import _setup_hook
from rlprof_tracking.trainer_logs.formula import IN_BRACES
from rlprof_tracking.trainer_logs.log import flattened
from rlprof_tracking.trainer_logs.stores import open_path
from rlprof_tracking.trainer_logs.table import find_table
from tests.planted import only_run, python

JOB = Path(__file__).with_name("verl_job.py")


class Job:
    def __init__(self, folder):
        self.folder = folder
        self.output = (folder / "console.log").read_text()
        self.result = json.loads((folder / "result.json").read_text())
        self.run = only_run(folder / "rlprof_runs")
        self.summary = self.run.summary()


@pytest.fixture(scope="module")
def cluster(run_job):
    folder, result, _ = run_job("verl", script=Path(__file__).with_name("verl_cluster.py"))
    for name, status in result["statuses"].items():
        assert status == 0, (folder / name / "console.log").read_text()[-4000:]
    return folder, result


@pytest.fixture(scope="module")
def whole(cluster):
    return Job(cluster[0] / "whole")


def seconds_by_phase(summary):
    return {name: stats["total_time_ms"] / 1000 for name, stats in summary["phase_stats"].items()}


def test_the_phases_are_those_that_the_job_measured_itself(whole):
    measured = seconds_by_phase(whole.summary)
    planted = whole.result["seconds"]
    assert {phase: measured[phase] for phase in planted} == pytest.approx(planted, rel=0.03)
    assert (whole.summary["status"], whole.summary["updates"], whole.summary["trainer"]) == ("finished", 4, "verl")
    assert "Bottleneck:" in whole.output
    assert whole.result["users_hook"] == "ran"


def test_only_the_jobs_gpus_are_read_on_both_nodes(cluster, whole):
    cards = whole.result["cards"]
    assert {int(card.removeprefix("card")) // 3 for card in cards} == {0, 1}
    assert not set(cards) & set(cluster[1]["taken"])
    assert sorted(gpu["uuid"] for gpu in whole.run.meta.gpus) == sorted(f"GPU-{card}" for card in cards)


@pytest.mark.parametrize(("phase", "util_pct"), [("generation", 30), ("update", 90), ("eval", 10)])
def test_each_phase_has_its_gpu_use_and_its_idle_hours(whole, phase, util_pct):
    stats = whole.summary["phase_stats"][phase]
    hours = 2 * whole.result["seconds"][phase] / 3600
    assert stats["avg_util_pct"] == pytest.approx(util_pct, abs=8)
    assert stats["idle_gpu_hours"] == pytest.approx(hours * (1 - util_pct / 100), abs=0.1 * hours)


def test_an_alert_fires(whole):
    assert [alert["rule"] for alert in whole.summary["alerts"]] == ["gpu_idle_fraction_pct > 20"]


def test_it_joins_verls_mlflow_run(whole):
    client = MlflowClient(f"sqlite:///{whole.folder}/mlflow.db")
    (run,) = client.search_runs([each.experiment_id for each in client.search_experiments()])
    assert (run.info.run_name, run.info.status) == ("experiment", "FINISHED")
    assert run.data.tags["rlprof/run/verdict"] == whole.summary["verdict"]
    ours = client.get_metric_history(run.info.run_id, "rlprof/time_fraction_pct/generation")
    assert {point.step for point in ours} >= {1, 2, 3, 4}


def test_it_joins_verls_tensorboard_run(whole):
    events = EventAccumulator(str(whole.folder / "tensorboard_log/project/experiment")).Reload()
    assert [point.step for point in events.Scalars("timing_s/gen")] == [1, 2, 3, 4]
    assert {point.step for point in events.Scalars("rlprof/time_fraction_pct/generation")} >= {1, 2, 3, 4}


def test_it_joins_verls_wandb_run_and_moves_none_of_its_rows(whole):
    (folder,) = (whole.folder / "wandb").glob("offline-run-*")
    rows = list(open_path(folder).rows)
    assert [(row.step, row.metrics["critic/score/mean"]) for row in rows] == [(1, 0.1), (2, 0.2), (3, 0.3), (4, 0.4)]
    assert any("rlprof/time_fraction_pct/generation" in row.metrics for row in rows)


@pytest.mark.parametrize("store", ["console.log", "tensorboard_log", "wandb"])
def test_what_verl_logged_tells_the_same_afterwards(whole, store):
    measured = seconds_by_phase(load_run(whole.folder / store).summary())
    planted = whole.result["seconds"]
    assert {phase: measured[phase] for phase in planted} == pytest.approx(planted, rel=0.03)


def test_a_budget_ends_the_job_after_a_checkpoint(cluster):
    job = Job(cluster[0] / "budget")
    last_step = job.result["steps"]
    assert last_step < 400
    assert job.result["saved"] == [last_step]
    assert (job.summary["status"], job.summary["updates"]) == ("stopped", last_step)
    assert job.summary["budget"]["spent_pct"] >= 100


def test_without_checkpoints_a_budget_only_alerts():
    done = python("-m", "rlprof_tracking", "run", "--budget-gpu-hours", 1e-5, JOB, "--steps", 12)
    summary = only_run().summary()
    assert (summary["status"], summary["updates"]) == ("finished", 12)
    assert [alert["stop"] for alert in summary["alerts"]] == [False]
    assert "training goes on: verl saves no checkpoints" in done.stderr


def test_a_job_that_fails_keeps_its_steps_and_its_error():
    done = python("-m", "rlprof_tracking", "run", JOB, "--fail-at", 3, check=False)
    summary = only_run().summary()
    assert (done.returncode, summary["status"], summary["updates"]) == (1, "failed", 3)
    assert "RuntimeError: out of memory" in done.stderr


def test_a_node_without_the_package_trains_on():
    Path("hook").write_bytes(cloudpickle.dumps(_setup_hook(pickle.dumps({}), None)))
    script = """
import pickle, sys, types
sys.modules.update({"rlprof_tracking": None, "verl.utils.tracking": types.ModuleType("verl.utils.tracking")})
pickle.load(open("hook", "rb"))()
"""
    assert "is rlprof_tracking on it?" in python("-c", script).stderr


def test_every_switch_that_the_advice_names_is_in_verls_config():
    configs = Path(importlib.util.find_spec("verl").origin).parent / "trainer/config"
    known = flattened(yaml.safe_load((configs / "_generated_ppo_trainer.yaml").read_text()), ".")
    named = {
        switch.partition("=")[0] for switch in IN_BRACES.findall(repr(list(find_table("verl").file.advice.values())))
    }
    assert named - known.keys() == {"reward_model.launch_reward_fn_async"}  # the advice says for which versions


def test_the_installed_package_alone_does_nothing():
    script = f"import runpy, sys; runpy.run_path({str(JOB)!r}, run_name='__main__'); print(sorted(sys.modules))"
    output = python("-c", script).stdout
    assert "verl.utils.tracking" in output
    assert "rlprof" not in output

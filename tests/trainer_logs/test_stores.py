"""The same run in each tracker, written by that tracker's own library."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import wandb
from mlflow.entities import Metric
from tensorboard.summary import Writer

from rlprof_tracking import load_run
from tests.trainer_logs.logs import VERL_SECONDS, json_lines, seconds_of, summary_of, verl_log, verl_rows

START_MS = 1_800_000_000_000


def timed_rows(steps=4):
    unix_ms = START_MS
    for step, row in verl_rows(steps):
        unix_ms += round(1000 * (row["timing_s/step"] + row.get("timing_s/testing", 0)))
        yield step, row, unix_ms


def files_under(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_tensorboard_with_a_file_for_each_restart_and_a_cut_record():
    rows = list(timed_rows())
    for part in (rows[:2], rows[2:]):
        writer = Writer("events/run")
        for step, row, unix_ms in part:
            for key, value in row.items():
                writer.add_scalar(key, value, step, wall_time=unix_ms / 1000)
        writer.close()
    with max(Path("events/run").iterdir()).open("ab") as file:
        file.write(b"\x20\0\0")
    before = files_under("events")
    assert seconds_of(summary_of("events")) == VERL_SECONDS
    assert files_under("events") == before


def test_a_wandb_folder():
    with wandb.init(name="maths", config={"trainer": {"test_freq": 2}}) as run:
        for step, row in verl_rows():
            run.log(row, step=step)
    wandb.teardown()
    before = files_under("wandb")
    summary = summary_of("wandb")
    assert (summary["name"], seconds_of(summary)) == ("maths", VERL_SECONDS)
    assert "trainer.test_freq (now 2)" in summary["verdict"]
    assert files_under("wandb") == before


def test_wandbs_service(monkeypatch):
    """A stand-in has the service's place."""
    readings = [{"_timestamp": START_MS / 1000 + second, "system.gpu.0.gpu": 40} for second in range(5, 800, 15)]
    run = SimpleNamespace(
        name="maths",
        state="crashed",
        created_at="2027-01-15T08:00:00Z",
        config={},
        history=lambda samples, stream, pandas: readings if stream == "system" else [],
        scan_history=lambda: ({**row, "_step": step, "_timestamp": ms / 1000} for step, row, ms in timed_rows()),
    )
    monkeypatch.setattr(wandb, "Api", lambda: SimpleNamespace(run={"lab/project/abc": run}.__getitem__))
    summary = summary_of("wandb:lab/project/abc")
    assert seconds_of(summary) == VERL_SECONDS
    assert (summary["status"], summary["gpu_idle_fraction_pct"]) == ("interrupted", pytest.approx(60))


def log_to_mlflow(client, run_id, rows):
    metrics = [Metric(key, value, unix_ms, step) for step, row, unix_ms in rows for key, value in row.items()]
    client.log_batch(run_id, metrics)


@pytest.fixture
def run_id(mlflow_client):
    run_id = mlflow_client.create_run("0", start_time=START_MS - 100_000, run_name="maths").info.run_id
    mlflow_client.log_param(run_id, "trainer/test_freq", 2)
    log_to_mlflow(mlflow_client, run_id, timed_rows())
    # The GPU is idle while the job starts, which is no part of any step.
    key = "system/gpu_0_utilization_percentage"
    readings = [Metric(key, 25 * (second > 0), START_MS + 1000 * second, 0) for second in range(-95, 800, 10)]
    mlflow_client.log_batch(run_id, readings)
    mlflow_client.set_terminated(run_id, "KILLED", START_MS + 900_000)
    return run_id


def test_mlflow_with_its_system_metrics(mlflow_client, run_id):
    before = mlflow_client.get_run(run_id).to_dictionary()
    summary = summary_of(f"mlflow:{run_id}")
    assert seconds_of(summary) == VERL_SECONDS
    assert summary["compute"]["idle_gpu_hours"] == pytest.approx(0.75 * 8 * 800 / 3600)
    assert "trainer.test_freq (now 2)" in summary["verdict"]
    assert mlflow_client.get_run(run_id).to_dictionary() == before


def test_analyze_keeps_its_keys_and_adds_the_phases(rlprof, run_id):
    result = json.loads(rlprof("analyze", f"mlflow:{run_id}", "--json")[1])
    assert list(result["gpus"]) == ["0"]
    assert result["gpu_hours"] == pytest.approx(890 / 3600, rel=0.02)  # of the one GPU that was read
    assert seconds_of(result) == VERL_SECONDS


def test_push_adds_to_the_same_run_and_touches_nothing_else(rlprof, mlflow_client, run_id):
    def theirs():
        run = mlflow_client.get_run(run_id).to_dictionary()
        own = [{key: value for key, value in kind.items() if "rlprof/" not in key} for kind in run["data"].values()]
        return run["info"], own

    before = theirs()
    for _ in range(2):
        assert rlprof("push", f"mlflow:{run_id}", "--tracker", "mlflow")[0] == 0
    (run,) = mlflow_client.search_runs(["0"])
    assert theirs() == before
    assert run.data.tags["rlprof/run/bottleneck_phase"] == "eval"
    assert run.data.metrics["rlprof/run/gpu_hours"] == pytest.approx(8 * 800 / 3600)
    assert [point.step for point in mlflow_client.get_metric_history(run_id, "rlprof/updates_per_s")] == [1, 2, 3, 4]
    assert "rlprof/report.html" in [item.path for item in mlflow_client.list_artifacts(run_id, "rlprof")]

    log_to_mlflow(mlflow_client, run_id, list(timed_rows(6))[4:])
    assert summary_of(f"mlflow:{run_id}")["updates"] == 6


def test_a_log_that_is_pushed_twice_is_one_run(rlprof, mlflow_client):
    for _ in range(2):
        assert rlprof("push", verl_log(), "--tracker", "mlflow", "--tracker", "tensorboard")[0] == 0
    (run,) = mlflow_client.search_runs(["0"])
    assert (run.info.run_name, run.info.status) == ("verl", "FINISHED")
    assert run.info.end_time - run.info.start_time == pytest.approx(800_000, abs=10)


def test_compare_searches_mlflow_for_runs_that_were_never_profiled(rlprof, mlflow_client, run_id):
    mlflow_client.create_run("0", run_name="no timers")
    result = json.loads(rlprof("compare", verl_log(gen=30.0), "--experiment", "Default", "--json")[1])
    assert [run["name"] for run in result["runs"]] == ["verl", "maths"]
    assert result["fastest"]["cause"]["phase"] == "generation"


def write_events(folder, **changes):
    writer = Writer(folder)
    for step, row in verl_rows(**changes):
        for key, value in row.items():
            writer.add_scalar(key, value, step)
    writer.close()


def sources_of(rlprof, folder):
    return {row["run"] for row in json.loads(rlprof("usage", folder, "--top", 9, "--json")[1])["top"]}


def test_a_run_with_logs_of_several_kinds_is_one_run():
    write_events("job/events", gen=60.0004)
    verl_log("job/before_the_restart.log", steps=2)
    verl_log("job/console.log")
    json_lines(verl_rows(), "job/metrics.jsonl")
    assert summary_of("job")["name"] == "events"


@pytest.mark.parametrize("beside_a_run_folder", [False, True])
def test_no_run_of_a_folder_is_hidden_by_another_kind_of_log(rlprof, beside_a_run_folder):
    write_events("lab/tracked")
    verl_log("lab/console_of_tracked.log")
    verl_log("lab/untracked.log", gen=61.0)
    expected = {"lab/tracked", "lab/untracked.log"}
    if beside_a_run_folder:
        profiled = load_run(verl_log("lab/console_of_profiled.log", gen=62.0))
        shutil.copytree(profiled.run_dir, "lab/rlprof_runs/profiled")
        expected.add("lab/rlprof_runs/profiled")
    assert sources_of(rlprof, "lab") == expected


def test_our_copy_of_a_run_beside_the_trainers_events_hides_nothing():
    write_events("tensorboard/maths")
    verl_log("tensorboard/console.log")
    profiled = load_run("tensorboard/maths")
    shutil.copytree(profiled.run_dir, "tensorboard/maths/rlprof")
    assert seconds_of(summary_of("tensorboard")) == VERL_SECONDS


def test_a_short_run_is_not_taken_for_a_part_of_another_that_once_was_as_fast(rlprof):
    Path("lab").mkdir()
    rows = [(step, {**row, "timing_s/step": row["timing_s/step"] + step}) for step, row in verl_rows(20)]
    json_lines([(step, {**row, "timing_s/gen": 60.0 + step}) for step, row in rows], "lab/long.jsonl")
    verl_log("lab/as_step_1.log", steps=1, gen=61.0)
    verl_log("lab/as_step_5.log", steps=1, gen=65.0)
    assert sources_of(rlprof, "lab") == {"lab/long.jsonl", "lab/as_step_5.log"}

"""W&B while a run goes on, and whose run is whose. Offline runs are read back with W&B's own tool."""

import itertools
import json
import time
from pathlib import Path

import pytest
import wandb

from rlprof_tracking import Profiler
from rlprof_tracking.records.update import Snapshot
from rlprof_tracking.sb3 import ProfilerCallback
from rlprof_tracking.trackers import RunInfo, Update, WandbTracker, wandb_table
from rlprof_tracking.trackers.wandb_feed import _tables
from rlprof_tracking.trackers.wandb_process import has_account
from tests.planted import small_ppo
from tests.servers import answering, wait_until
from tests.trackers.test_wandb_and_tensorboard import IDLE, _fresh_wandb, no_batching, records, rows, window  # noqa: F401

pytestmark = pytest.mark.usefixtures("no_batching")


def file_of(run, key):
    return Path(run.dir, run.summary[key]["path"]).read_text()


def charted(run, key):
    table = json.loads(file_of(run, f"rlprof/charts/{key}_table"))
    columns = dict(zip(table["columns"], zip(*table["data"], strict=True), strict=True))
    return list(zip(columns["rlprof/step"], columns[f"rlprof/{key}"], strict=True))


def test_a_script_that_never_logs_has_the_answer_and_charts_while_it_runs_and_over_a_resume(clock):
    run = wandb.init()
    run.define_metric("*", step_metric="trainer/global_step")  # as Lightning does
    with Profiler(run_name="run", interval_s=1, verbose=0) as prof:
        for _ in range(12):
            window(clock, prof)
        wait_until(lambda: run.summary.get("rlprof/windows"), "the table")
        assert run.summary["rlprof/run/status"] == "running"
        assert "update" in run.summary["rlprof/run/verdict"]
        assert run.summary["rlprof/run/findings"]
        assert 'class="status running"' in file_of(run, "rlprof/report")
        assert len(charted(run, "steps_per_s")) >= 10
    assert 'class="status finished"' in file_of(run, "rlprof/report")
    with Profiler(run_name="run", interval_s=1, verbose=0) as prof:
        window(clock, prof)
        wait_until(lambda: 'class="status running"' in file_of(run, "rlprof/report"), "the report of the resumed run")
        assert run.summary["rlprof/run/status"] == "running"
    assert dict(charted(run, "steps_per_s")) == dict.fromkeys(range(10, 131, 10), 10)
    assert run.step == 0
    run.finish()
    assert "wandb/line/v0" in json.dumps(records("config"))
    axes = {record.get("name"): record.get("step_metric") for record in records("metric")}
    assert axes[IDLE] == axes["rlprof/time_fraction_pct/update"] == "rlprof/step"


def test_a_table_that_is_dear_to_send_waits_and_the_report_does_not(monkeypatch):
    monkeypatch.setattr("rlprof_tracking.trackers.wandb_feed.thread_time", itertools.count().__next__)  # a second each
    run, shown = wandb.init(), []
    (tracker := WandbTracker(run)).open(RunInfo("run", Path("run")))
    for index, age_s in enumerate((100, 102, 200, 2100)):
        tracker.send([Update(index, index, 0, {"rlprof/steps_per_s": 1.0})])
        age = {"rlprof/run/total_time_ms": 1000 * age_s}
        tracker.take_snapshot(Snapshot("running", index, index, 0, age, {}, {"report.html": f"at {age_s} s"}))
        shown.append((file_of(run, "rlprof/report"), len(charted(run, "steps_per_s"))))
    assert shown == [("at 100 s", 1), ("at 100 s", 1), ("at 200 s", 1), ("at 2100 s", 4)]


def test_a_resume_in_a_new_process_reads_the_earlier_windows_into_the_table(clock):
    run = wandb.init()
    for value in (3, 5):
        with Profiler(run_name="run", interval_s=1, verbose=0) as prof:
            prof.episode(value)
            window(clock, prof)
        _tables.clear()  # as a new process has none
    table = json.loads(file_of(run, "rlprof/windows"))
    first = dict(zip(table["columns"], table["data"][0], strict=True))
    assert (first["rlprof/step"], first["rlprof/steps_per_s"], first["rlprof/episode_return"]) == (10, 10, 3)
    assert charted(run, "steps_per_s")[-1] == (20, 10)


def test_chunks_of_training_add_up():
    run, model = wandb.init(), small_ppo("CartPole-v1", n_steps=8, batch_size=8)
    for steps in (32, 16, 8, 8):
        model.learn(steps, callback=ProfilerCallback(verbose=0), reset_num_timesteps=False)
    run.finish()
    assert [row["rlprof/step"] for row in rows()] == [64]
    totals = [record["update"].get("rlprof/run/env_steps") for record in records("summary") if "update" in record]
    assert [total for total in totals if total][-1] == 64


def test_a_row_that_is_still_open_keeps_the_time_of_the_users_call(clock):
    spans = []
    with wandb.init() as run, Profiler(interval_s=1, verbose=0) as prof:
        for step in range(3):
            began = time.time()
            run.log({"reward": step}, step=step)
            spans.append((began, time.time()))
            window(clock, prof)
    theirs = [row for row in rows() if "reward" in row]
    assert all(IDLE in row for row in theirs)
    assert all(began <= row["_timestamp"] <= ended for row, (began, ended) in zip(theirs, spans, strict=True))


def test_unrelated_runs_get_keys_of_their_own_and_a_finish_waits_for_the_last_report(clock):
    run = wandb.init()
    for count in (2, 1):
        with Profiler(interval_s=1, verbose=0) as prof:
            for _ in range(count):
                window(clock, prof)
            if count == 1:
                run.finish()
    summary = json.dumps(records("summary"))
    assert "rlprof-2/report" in summary
    assert [(row["rlprof/step"], row["rlprof-2/step"]) for row in rows()] == [(20, 10)]


def test_a_full_table_keeps_evenly_spaced_windows(monkeypatch):
    monkeypatch.setattr(wandb_table, "MAX_ROWS", 4)
    table = wandb_table.WindowTable()
    for index in range(13):
        table.add(index, {"step": index, **({"steps_per_s": 5.0} if index > 5 else {})})
    assert table.for_wandb("")[0].data == [[0, None], [4, None], [8, 5], [12, 5]]


def test_the_id_in_the_environment_is_left_for_the_script(clock, monkeypatch):
    monkeypatch.setenv("WANDB_RUN_ID", "theirs")
    with Profiler(trackers="wandb", interval_s=1, verbose=0) as prof:
        window(clock, prof)
        assert wandb.init().id == "theirs"
    assert sorted(path.name.endswith("-theirs") for path in Path("wandb").glob("offline-run-*")) == [False, True]


def test_in_a_sweep_the_scripts_run_is_waited_for_and_joined(clock, monkeypatch, warnings_of):
    monkeypatch.setenv("WANDB_SWEEP_ID", "sweep")
    monkeypatch.setenv("WANDB_RUN_ID", "trial")
    with Profiler(trackers="wandb", interval_s=1, verbose=0) as prof:
        prof.step(5)
        clock.spend("", 1000)
        clock.window(prof)
        run = wandb.init()
        window(clock, prof)
    assert (wandb.run, run.id, run.summary["rlprof/run/env_steps"], warnings_of()) == (run, "trial", 15, [])
    assert len(list(Path("wandb").glob("offline-run-*"))) == 1


@pytest.mark.parametrize("how", ["init", "variable"])
def test_switched_off_stays_off(how, clock, monkeypatch, warnings_of):
    if how == "init":
        wandb.init(mode="disabled")
    else:
        monkeypatch.setenv("WANDB_MODE", "disabled")
    with Profiler(trackers="wandb", verbose=0):
        clock.spend("", 1000)
    assert (list(Path().rglob("*.wandb")), warnings_of()) == ([], [])


@pytest.mark.parametrize(
    ("name", "mode", "found"), [("_netrc", 0o600, True), (".netrc", 0o640, True), ("x", 0o600, False)]
)
def test_an_account_is_found_wherever_wandb_looks(name, mode, found, tmp_path, monkeypatch):
    for variable in ("WANDB_API_KEY", "NETRC"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    with answering(lambda request: (404, {}, b"")) as (url, requests):
        Path(name).write_text(f"machine {url.removeprefix('http://')}\n  login user\n  password {'a' * 40}\n")
        Path(name).chmod(mode)
        assert (has_account(wandb.Settings(base_url=url)), requests) == (found, [])

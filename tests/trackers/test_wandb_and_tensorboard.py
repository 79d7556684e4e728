"""These two share a file, since W&B can sync TensorBoard's."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import wandb
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.tensorboard import SummaryWriter

from rlprof_tracking import Profiler, load_run
from rlprof_tracking.sb3 import ProfilerCallback
from rlprof_tracking.trackers import WandbTracker
from tests.planted import PlantedEnv, only_run, python, small_ppo
from tests.servers import wait_until

IDLE = "rlprof/idle_fraction_pct"


@pytest.fixture(autouse=True)
def _fresh_wandb():
    yield
    wandb.finish()
    wandb.teardown()


def records(kind):
    (folder,) = Path("wandb").glob("offline-run-*")
    command = [sys.executable, "-m", "wandb", "leet", "inspect", "--json", str(folder)]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    return [record[kind] for record in map(json.loads, lines) if record["type"] == kind]


def rows():
    return [record["item"] for record in records("history")]


def events(folder):
    return EventAccumulator(str(folder), size_guidance={"scalars": 0, "tensors": 0}).Reload()


def text(board, key):
    return board.Tensors(f"{key}/text_summary")[-1].tensor_proto.string_val[0].decode()


def stored(run_dir):
    return [(update.step, pytest.approx(update.metrics[IDLE], abs=1e-4)) for update in load_run(run_dir).updates()]


def window(clock, prof):
    with prof.phase("update"):
        clock.spend("", 1000)
    prof.step(10)
    clock.window(prof)
    count = prof._hooks.run.publisher.run.history.update_count
    wait_until(
        lambda: all(sender.location["delivered"] == count for sender in prof._hooks.run.publisher.trackers.senders),
        "delivery",
    )


@pytest.fixture
def no_batching(monkeypatch):
    monkeypatch.setattr("rlprof_tracking.trackers.sender._CPU_BUDGET", 1e9)


@pytest.mark.parametrize("explicit_steps", [False, True])
def test_wandb_keeps_the_users_rows_and_steps(explicit_steps, clock, no_batching):
    run = wandb.init()
    with Profiler(interval_s=1, verbose=0, alerts=["idle_fraction_pct > 60"], tags={"grant": "A"}) as prof:
        for index in range(6):
            window(clock, prof)
            window(clock, prof)
            wandb.log({"reward": index}, step=100 * index if explicit_steps else None)
        clock.spend("", 1)
    assert wandb.run is run
    assert (run.summary["rlprof/run/bottleneck_phase"], run.summary["rlprof/run/env_steps"]) == ("update", 120)
    assert (run.summary["rlprof/tag/grant"], dict(run.config)) == ("A", {})
    run.finish()
    history = rows()
    scale = 100 if explicit_steps else 1
    assert [(row["_step"], row["reward"]) for row in history if "reward" in row] == [(scale * i, i) for i in range(6)]
    assert len([row for row in history if IDLE in row and "rlprof/step" in row]) >= 6
    (alert,) = records("alert")
    assert "idle_fraction_pct > 60" in alert["title"]
    (artifact,) = [record for record in records("artifact") if record["type"] == "rlprof"]
    assert "rlprof/windows.jsonl" in json.dumps(artifact)
    assert "rlprof/report" in json.dumps(records("summary"))


def test_a_script_that_logs_nothing_can_ask_for_rows(clock, no_batching):
    with wandb.init() as run, Profiler(trackers=WandbTracker(run, commit=True), interval_s=1, verbose=0) as prof:
        window(clock, prof)
        window(clock, prof)
        clock.spend("", 1)
    assert [(row["rlprof/step"], row[IDLE]) for row in rows()] == stored(prof.run_dir)


def test_wandb_finish_before_we_end(clock, no_batching, warnings_of):
    wandb.init()
    with Profiler(interval_s=1, verbose=0) as prof:
        window(clock, prof)
        wandb.finish()
        clock.spend("", 1)
    assert len(warnings_of("finished before the profiler")) == 1
    assert (wandb.run, prof.summary()["status"]) == (None, "finished")


SYNCED = """
import time, wandb
wandb.init(sync_tensorboard=True)
from torch.utils.tensorboard import SummaryWriter
from rlprof_tracking import Profiler
with SummaryWriter("tb") as writer, Profiler(interval_s=0.1, log_dir="tb/runs") as prof:
    for iteration in range(10):
        with prof.phase("update"):
            time.sleep(0.1)
        prof.step(4096)
        writer.add_scalar("loss", 1.0, iteration)
wandb.finish()
"""


def test_sync_tensorboard_keeps_the_users_rows_and_steps_and_both_trackers_have_every_window():
    python("-c", SYNCED)
    history = rows()
    assert [(row["_step"], row["global_step"]) for row in history if "loss" in row] == [(i, i) for i in range(10)]
    assert max(row.get("global_step", 0) for row in history) == 9
    expected = stored(only_run("tb/runs").run_dir)
    assert [(event.step, event.value) for event in events("tb/rlprof").Scalars(IDLE)] == expected
    tables = [json.loads(path.read_text()) for path in Path("wandb").glob("offline-*/files/**/*.table.json")]
    assert max(len(table["data"]) for table in tables) == len(expected)


def test_a_writer_that_passes_its_points_on_is_not_given_ours(clock, no_batching):
    passed_on = []

    class Forwarding(SummaryWriter):
        def add_scalar(self, tag, *arguments, **options):
            passed_on.append(tag)
            super().add_scalar(tag, *arguments, **options)

        add_text = add_scalar

    with Forwarding("tb") as writer, Profiler(interval_s=1, verbose=0) as prof:
        window(clock, prof)
        writer.add_scalar("loss", 1.0, 0)
    assert passed_on == ["loss"]
    assert events("tb").Scalars(IDLE)[0].step == 10


def test_a_script_with_a_writer_has_hparams_to_itself(clock):
    with SummaryWriter("tb") as writer, Profiler(trackers=writer, interval_s=1, verbose=0) as prof:
        window(clock, prof)
    event_files = list(Path().rglob("*tfevents*"))
    assert [path for path in event_files if b"_hparams_" in path.read_bytes()] == []
    assert event_files


def test_auto_writes_through_sb3s_writer():
    profiled = ProfilerCallback(interval_s=0.05, verbose=0, alerts=["steps_per_s > 0"], tags={"x": "<b>|*y*"})
    small_ppo(PlantedEnv(step_ms=1), tensorboard_log="tb").learn(256, callback=profiled)
    assert len(list(Path("tb").rglob("*tfevents*"))) == 1
    board = events("tb/PPO_1")
    assert [event.step for event in board.Scalars("time/fps")] == [64, 128, 192, 256]
    assert [(event.step, event.value) for event in board.Scalars(IDLE)] == stored(profiled.run_dir)
    assert text(board, "rlprof/run/bottleneck_phase") == profiled.summary()["bottleneck_phase"]
    assert "steps_per_s &#62; 0" in text(board, "rlprof/alert")
    assert "| tag/x | &#60;b&#62;&#124;&#42;y&#42; |" in text(board, "rlprof/settings")
    assert Path("tb/PPO_1/rlprof/report.html").is_file()


def test_auto_finds_a_loops_writer_and_opens_no_second_file_once_it_is_closed(clock, no_batching):
    writer = SummaryWriter("tb")
    with Profiler(interval_s=1, verbose=0) as prof:
        window(clock, prof)
        writer.close()
        window(clock, prof)
    assert len(list(Path("tb").glob("*tfevents*"))) == 1
    assert [event.step for event in events("tb").Scalars(IDLE)] == [10]
    assert events(prof.run_dir / "tensorboard").Scalars(IDLE)[0].step == 20


def test_several_trackers_at_once_and_push_to_one_that_the_run_never_had(clock, no_batching, mlflow_client, rlprof):
    for _ in range(2):
        with Profiler(trackers=["tensorboard", "mlflow"], run_name="run", interval_s=1, verbose=0) as prof:
            window(clock, prof)
            clock.spend("", 1)
    assert rlprof("push", prof.run_dir, "--tracker", "wandb", "--tracker", "tensorboard")[0] == 0
    expected = stored(prof.run_dir)
    assert len(expected) == 4
    assert [(event.step, event.value) for event in events(prof.run_dir / "tensorboard").Scalars(IDLE)] == expected
    assert [(row["rlprof/step"], row[IDLE]) for row in rows()] == expected
    (run,) = mlflow_client.search_runs(["0"])
    assert len(mlflow_client.get_metric_history(run.info.run_id, IDLE)) == 4


def test_a_later_wandb_init_does_not_get_our_run(clock, no_batching):
    with Profiler(trackers="wandb", interval_s=1, verbose=0) as prof:
        window(clock, prof)
        theirs = wandb.init(name="theirs")
    assert (wandb.run, theirs.name) == (theirs, "theirs")
    wandb.log({"still": "open"})
    assert load_run(prof.run_dir).meta.trackers["wandb"]["id"] != theirs.id

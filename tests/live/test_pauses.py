"""Short calls in quick succession share one end, and nothing is lost by it."""

import json
import shutil
import threading
from pathlib import Path

import mlflow
import pytest
import wandb
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.tensorboard import SummaryWriter

from rlprof_tracking import Budget, Profiler, load_run
from rlprof_tracking.live import pauses
from rlprof_tracking.live.sinks.folder import FolderSink
from rlprof_tracking.sb3 import ProfilerCallback
from tests.planted import Collects, python, small_ppo
from tests.servers import wait_until


@pytest.fixture(autouse=True)
def _however_slow_the_machine(monkeypatch):
    monkeypatch.setattr(pauses, "QUICK_S", 200.0)
    monkeypatch.setattr(pauses, "MIN_WAIT_S", 200.0)


def calls(clock, count, make):
    for _ in range(count):
        with make() as prof:
            clock.spend("", 100)
            prof.step(10)
    return prof


def stored_steps():
    return json.loads(Path("rlprof_runs/run/summary.json").read_text())["env_steps"]


@pytest.mark.parametrize("new_profilers", [False, True])
@pytest.mark.parametrize("reads", [lambda prof: prof.run_dir, lambda prof: load_run("rlprof_runs/run")])
def test_only_the_first_two_ends_and_the_last_are_paid_for(clock, new_profilers, reads, capsys):
    options = {"run_name": "run", "trackers": (tracker := Collects()), "interval_s": 1, "price_per_hour": 3600}
    one = Profiler(**options)
    prof = calls(clock, 25, (lambda: Profiler(**options)) if new_profilers else lambda: one)
    assert (tracker.closes, stored_steps()) == (2, 120)  # as of the first window after the second end
    reads(prof)
    assert (tracker.closes, stored_steps(), capsys.readouterr().out.count("Bottleneck")) == (3, 250, 3)
    assert tracker.steps == [10, 20, 120, 220, 250]
    summary = prof.summary()
    assert (summary["status"], summary["total_time_ms"]) == ("finished", 2500)
    assert summary["compute"]["cost"] == pytest.approx(2.5)


def test_the_run_is_completed_when_no_call_follows(clock, monkeypatch):
    monkeypatch.setattr(pauses, "MIN_WAIT_S", 0.1)
    prof = Profiler(run_name="run", trackers=(tracker := Collects()), verbose=0)
    calls(clock, 4, lambda: prof)
    wait_until(lambda: not pauses.paused, "the end")
    assert (stored_steps(), tracker.steps[-1]) == (40, 40)


def test_a_folder_that_is_removed_after_the_last_call_stays_removed(clock, warnings_of):
    prof = Profiler(trackers=[], verbose=0)
    calls(clock, 4, lambda: prof)
    shutil.rmtree("rlprof_runs")
    assert (prof.run_dir.parent.exists(), warnings_of()) == (False, [])


def test_a_budget_counts_the_calls_that_are_held_back(clock):
    prof, stops = Profiler(trackers=[], verbose=0, budget=Budget(wall_hours=0.55 / 3600)), []
    for _ in range(7):
        with prof:
            stops.append(prof.should_stop)
            clock.spend("", 100)
    assert stops == [False] * 6 + [True]


def test_the_time_between_calls_that_is_ours_counts_as_overhead(clock, monkeypatch):
    finish = FolderSink.finish
    monkeypatch.setattr(FolderSink, "finish", lambda *arguments: clock.spend("", 150) or finish(*arguments))
    monkeypatch.setattr("rlprof_tracking.measure.meter.Meter.add_overhead", lambda self, cost_ns: None)
    prof = Profiler(trackers=[], verbose=0)
    summary = calls(clock, 7, lambda: prof).summary()
    assert (summary["total_time_ms"], summary["profiler_overhead_pct"]) == (700, pytest.approx(30))


def test_a_tracker_that_hangs_is_waited_for_once(clock, monkeypatch, warnings_of):
    monkeypatch.setattr("rlprof_tracking.live.publisher.END_WAIT_S", 1.0)
    answers, ends, finish = threading.Event(), [], FolderSink.finish
    monkeypatch.setattr(FolderSink, "finish", lambda *arguments: ends.append(finish(*arguments)))
    tracker = Collects()
    tracker.open = lambda run: answers.wait()
    prof = Profiler(trackers=tracker, verbose=0)
    calls(clock, 5, lambda: prof)
    assert len(ends) == 1
    answers.set()
    assert (load_run(prof.run_dir).summary()["env_steps"], tracker.steps[-1]) == (50, 50)


def test_mlflow_has_everything_before_its_run_ends_and_the_next_run_gets_only_its_own(clock, mlflow_client):
    prof, ids = Profiler(verbose=0), []
    for total in (50, 100):
        with mlflow.start_run() as run:
            calls(clock, 5, lambda: prof)
            with mlflow.start_run(nested=True):
                pass
            assert pauses.paused, "only the end of the joined run completes ours"
        ids.append(run.info.run_id)
        assert mlflow_client.get_run(ids[-1]).data.metrics["rlprof/run/env_steps"] == total
    assert min(row.step for row in mlflow_client.get_metric_history(ids[1], "rlprof/steps_per_s")) > 50


@pytest.mark.parametrize("ends", [lambda run: wandb.finish(), lambda run: run.__exit__(None, None, None)])
def test_wandb_has_everything_before_its_run_ends(clock, ends, warnings_of):
    run, prof = wandb.init(), Profiler(verbose=0)
    try:
        calls(clock, 5, lambda: prof)
        ends(run)
    finally:
        wandb.teardown()
    assert (pauses.paused, warnings_of()) == ({}, [])
    meta = load_run(prof.run_dir)
    assert meta.meta.trackers["wandb"]["delivered"] == len(list(meta.updates())) == 3


def steps_in(folder, key="rlprof/steps_per_s"):
    """By time. TensorBoard reads files by name, and within one second, the tenth comes before the ninth."""
    events = EventAccumulator(str(folder), purge_orphaned_data=False).Reload().Scalars(key)
    return [event.step for event in sorted(events, key=lambda event: event.wall_time)]


def test_a_writer_has_everything_before_it_is_closed(clock):
    with SummaryWriter("tb") as writer:
        prof = Profiler(trackers=writer, verbose=0)
        calls(clock, 5, lambda: prof)
    assert steps_in("tb") == [10, 20, 50]


@pytest.mark.parametrize("resets", [False, True])
def test_our_steps_are_sb3s_in_each_of_its_tensorboard_runs(resets):
    model, profiler = (
        small_ppo("CartPole-v1", n_steps=8, batch_size=8, tensorboard_log="tb"),
        ProfilerCallback(verbose=0),
    )
    for _ in range(5):
        model.learn(8, callback=profiler, reset_num_timesteps=resets)
    assert load_run(profiler.run_dir).summary()["env_steps"] == 40
    assert [steps_in(path)[-1] for path in sorted(Path("tb").iterdir())] == ([8] * 5 if resets else [40])


SCRIPT = """
import multiprocessing, os, signal, time
from rlprof_tracking import Profiler
from rlprof_tracking.live import pauses
pauses.QUICK_S = pauses.MIN_WAIT_S = 200

def train():
    prof = Profiler(run_name="run", verbose=0)
    for _ in range(5):
        with prof:
            prof.step(10)
    assert pauses.paused
"""


@pytest.mark.parametrize(
    ("ending", "code"),
    [
        ("train()", 0),
        ("train(); os.kill(os.getpid(), signal.SIGTERM); time.sleep(60)", -15),
        ("child = multiprocessing.get_context('fork').Process(target=train); child.start(); child.join()", 0),
    ],
)
def test_the_run_is_completed_before_the_process_ends(ending, code):
    done = python("-c", SCRIPT + ending, check=False)
    assert (done.returncode, done.stderr, stored_steps()) == (code, "", 50)

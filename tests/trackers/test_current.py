"""What a tracker shows is the run as it now is."""

import json
import math
import threading
from pathlib import Path

import mlflow
import pytest
import wandb
from torch.utils.tensorboard import SummaryWriter

from rlprof_tracking import Profiler, load_run
from rlprof_tracking.analysis.history import History
from rlprof_tracking.analysis.metrics import Feed, replay
from rlprof_tracking.records.faults import Faults
from rlprof_tracking.records.meta import RunMeta
from rlprof_tracking.records.update import Snapshot
from rlprof_tracking.trackers import MlflowTracker, RunInfo, Update, WandbTracker
from rlprof_tracking.trackers.base import FullTracker, as_full
from rlprof_tracking.trackers.delivery import Delivery
from rlprof_tracking.trackers.sender import Sender
from tests import made_runs
from tests.planted import Collects
from tests.trackers.test_mlflow import run_id_of, windows
from tests.trackers.test_wandb_and_tensorboard import _fresh_wandb, events, text  # noqa: F401

COST = "rlprof/run/cost_to_target"


def train_to(target, clock, **options):
    """To a return of 50."""
    with Profiler(run_name="run", target_return=target, price_per_hour=2, interval_s=1, verbose=0, **options) as prof:
        for _ in range(100):
            prof.episode(50)
        windows(clock, prof, 2)
    return prof


@pytest.mark.parametrize("stored_by", ["this release", "0.2.0"])
def test_a_higher_target_withdraws_the_cost_to_the_old_one_everywhere(stored_by, mlflow_client, clock):
    run_id = mlflow.start_run().info.run_id
    run = wandb.init()
    with SummaryWriter("tb") as writer:
        prof = train_to(40, clock, trackers=["auto", writer])
        assert mlflow_client.get_run(run_id).data.metrics[COST] == run.summary[COST]
        if stored_by == "0.2.0":
            meta = json.loads((prof.run_dir / "run.json").read_text())
            for location in meta["trackers"].values():
                del location["shown"]
            (prof.run_dir / "run.json").write_text(json.dumps(meta))
        train_to(400, clock, trackers=["auto", writer])
    data = mlflow_client.get_run(run_id).data
    assert math.isnan(data.metrics[COST])
    assert (data.params["rlprof/target_return"], data.tags["rlprof/changed/target_return"]) == ("40.0", "400.0")
    assert (COST in run.summary, run.summary["rlprof/target_return"]) == (False, 400)
    assert math.isnan(events("tb").Scalars(COST)[-1].value)


def test_on_a_server_a_run_that_lost_its_cost_sorts_last(mlflow_server, clock, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", mlflow_server.uri)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "targets")
    cheapest = train_to(40, clock, trackers="mlflow", log_dir="a")
    train_to(40, clock, trackers="mlflow", log_dir="b")
    resumed = train_to(400, clock, trackers="mlflow", log_dir="b")
    client = mlflow.MlflowClient()
    experiment = client.get_experiment_by_name("targets").experiment_id
    found = client.search_runs([experiment], order_by=[f"metrics.`{COST}` ASC"])
    assert [run.info.run_id for run in found] == [run_id_of(cheapest), run_id_of(resumed)]


def lose_the_return_and_a_text(tracker):
    run = RunInfo("run", Path("run"))
    delivery = Delivery(tracker, run)
    tracker.prepare(run)
    tracker.open(run)
    returns = {"rlprof/episode_return": 5.0, "rlprof/run/episode_return": 5.0}
    delivery.send([Update(0, 10, 1000, returns, {"rlprof/run/hotspot": "train.py:3"})])
    delivery.show(Snapshot("running", 20, 20, 2000, {}, {}, {}))


def test_a_return_and_a_text_that_are_gone_leave_mlflow(mlflow_client):
    lose_the_return_and_a_text(MlflowTracker())
    (run,) = mlflow_client.search_runs(["0"])
    assert [math.isnan(value) for value in run.data.metrics.values()] == [True, True]
    assert "rlprof/run/hotspot" not in run.data.tags


def test_a_return_and_a_text_that_are_gone_leave_wandb_also_after_the_users_next_row():
    run = wandb.init()
    lose_the_return_and_a_text(WandbTracker(run))
    run.log({"loss": 1})
    keys = ("rlprof/episode_return", "rlprof/run/episode_return", "rlprof/run/hotspot")
    assert [run.summary.get(key) for key in keys] == [None] * 3


def test_what_is_described_after_the_start_reaches_every_tracker(mlflow_client, clock):
    run_id = mlflow.start_run().info.run_id
    run = wandb.init()
    with SummaryWriter("tb") as writer, Profiler(trackers=["auto", writer], interval_s=1, verbose=0) as prof:
        windows(clock, prof, 1)
        prof.describe(seed=7, hf_token="swordfish")
        windows(clock, prof, 1)
    params = mlflow_client.get_run(run_id).data.params
    assert (params["rlprof/seed"], params["rlprof/hf_token"], run.summary["rlprof/seed"]) == ("7", "***", 7)
    assert "| seed | 7 |" in text(events("tb"), "rlprof/settings")


def test_the_price_is_a_param(tmp_path):
    run = load_run(made_runs.make_run(tmp_path / "run", [made_runs.window(1)], price_per_hour=2.5))
    assert run.info().params["rlprof/price_per_hour"] == 2.5


@pytest.mark.parametrize("before_s", [[10], [10, 0.5], [10, 0.2, 0.2], [0.6]])
@pytest.mark.parametrize("is_resumed", [False, True])
def test_a_short_last_window_counts_for_no_more_than_its_length(before_s, is_resumed):
    earlier = [made_runs.window(seconds, steps=round(1000 * seconds)) for seconds in before_s]
    last = made_runs.window(0.2, steps=0)
    if is_resumed:
        update = Feed(RunMeta(), History(earlier)).add(last)
    else:
        *_, update = replay(RunMeta(), [*earlier, last])
    assert update.metrics["rlprof/steps_per_s"] == pytest.approx(1000 * sum(before_s) / (sum(before_s) + 0.2))


def test_a_window_of_the_usual_length_stands_alone_also_after_a_long_one():
    *_, update = replay(RunMeta(), [made_runs.window(600, steps=0), made_runs.window(9.9, steps=990)])
    assert update.metrics["rlprof/steps_per_s"] == pytest.approx(100)


def test_training_starts_while_a_store_keeps_its_tracker_waiting(clock, monkeypatch):
    monkeypatch.setattr("rlprof_tracking.trackers.sender.SET_UP_WAIT_S", 3600)
    is_training = threading.Event()
    answered_in_training = []

    class Stalled(Collects, FullTracker):
        name = "stalled"

        def prepare(self, run, adopt=False):
            answered_in_training.append(is_training.wait(60))

    with Profiler(trackers=(tracker := Stalled()), interval_s=1, verbose=0) as prof:
        windows(clock, prof, 1)
        is_training.set()
    assert (answered_in_training, tracker.steps[0]) == ([True], 10)


class Hanging(Collects):
    def __init__(self):
        super().__init__()
        self.answers = threading.Event()

    def open(self, run):
        self.answers.wait()


def test_a_tracker_that_was_waited_for_in_vain_is_not_waited_for_again():
    tracker = Hanging()
    sender = Sender(as_full(tracker), RunInfo("run", Path("run")), 0, list, Faults(), 0)
    sender.show(Snapshot("running", 0, 0, 0, {}, {}, {}))
    sender.wait_for_snapshot(0.01)
    waiting = threading.Thread(target=sender.wait_for_snapshot, args=(3600,), daemon=True)
    waiting.start()
    waiting.join(30)
    has_returned = not waiting.is_alive()
    sender.abandon()
    tracker.answers.set()
    assert has_returned


def test_the_end_of_a_resumed_run_does_not_wait_for_a_tracker_that_is_still_down(clock, monkeypatch):
    monkeypatch.setattr("rlprof_tracking.trackers.sender._ANSWER_WAIT_S", 0)
    monkeypatch.setattr("rlprof_tracking.live.pauses.QUICK_S", 0)
    tracker = Hanging()
    gives_up = threading.Timer(30, tracker.answers.set)
    gives_up.start()
    for wait_s in (1, 3600):
        monkeypatch.setattr("rlprof_tracking.live.publisher.END_WAIT_S", wait_s)
        with Profiler(run_name="run", trackers=tracker, interval_s=1, verbose=0) as prof:
            windows(clock, prof, 1)
    gives_up.cancel()
    assert (tracker.closes, load_run(prof.run_dir).summary()["status"]) == (0, "finished")
    tracker.answers.set()

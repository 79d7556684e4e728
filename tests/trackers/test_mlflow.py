import os
import random
import socket

import mlflow
import pytest

from rlprof_tracking import Profiler, load_run
from rlprof_tracking.sb3 import ProfilerCallback
from rlprof_tracking.trackers import MlflowTracker
from tests.planted import PlantedEnv, Slow, small_ppo
from tests.servers import MlflowServer, free_port, wait_until

IDLE = "rlprof/idle_fraction_pct"


def series(client, run_id, key=IDLE):
    return sorted((row.timestamp, row.step, row.value) for row in client.get_metric_history(run_id, key))


def stored(run_dir, key=IDLE):
    return [(update.unix_ms, update.step, update.metrics[key]) for update in load_run(run_dir).updates()]


def run_id_of(profiler):
    return load_run(profiler.run_dir).meta.trackers["mlflow"]["run_id"]


def windows(clock, prof, count):
    for _ in range(count):
        with prof.phase("update"):
            clock.spend("", 1000, cores=1)
        prof.step(10)
        clock.window(prof)


@pytest.mark.parametrize("store", ["sqlite", "server"])
def test_auto_joins_the_active_run_and_leaves_the_users_rows_alone(store, mlflow_client, request, monkeypatch):
    if store == "server":
        monkeypatch.setenv("MLFLOW_TRACKING_URI", request.getfixturevalue("mlflow_server").uri)
    client = mlflow.MlflowClient()
    before = len(client.search_runs(["0"]))
    live = []

    def cost(step):
        if step % 32 == 0:
            mlflow.log_metric("reward", step / 2, step=step)
        if step == 250:
            live.extend(wait_until(lambda: series(client, run_id), "a window while training runs"))
        return 2

    with mlflow.start_run() as run:
        run_id = run.info.run_id
        mlflow.log_param("rlprof/seed", "theirs")
        profiled = ProfilerCallback(interval_s=0.1, alerts=["idle_fraction_pct > 1"], tags={"grant (A)": 7}, verbose=0)
        small_ppo(Slow(PlantedEnv(), cost)).learn(256, callback=profiled)
        assert mlflow.active_run().info.run_id == run_id
        assert client.get_run(run_id).info.status == "RUNNING"
    data = client.get_run(run_id).data
    assert live
    assert len(client.search_runs(["0"])) == before + 1
    assert [row[1:] for row in series(client, run_id, "reward")] == [(step, step / 2) for step in range(32, 257, 32)]
    assert series(client, run_id) == stored(profiled.run_dir)
    assert data.metrics["rlprof/run/steps_per_s"] == pytest.approx(profiled.summary()["steps_per_s"])
    assert (data.metrics["rlprof/run/env_steps"], data.metrics["rlprof/run/alerts"] >= 1) == (256, True)
    assert data.tags["rlprof/run/bottleneck_wrapper"] == "Slow"
    assert data.tags["rlprof/run/bottleneck_phase"] == "env_step"
    assert "idle_fraction_pct > 1" in data.tags["rlprof/alert"]
    assert (data.params["rlprof/algorithm"], data.params["rlprof/seed"]) == ("PPO", "theirs")
    assert data.tags["rlprof/tag/grant _A_"] == "7"
    artifacts = {item.path for item in client.list_artifacts(run_id, "rlprof")}
    assert artifacts == {f"rlprof/{name}" for name in os.listdir(profiled.run_dir) if not name.startswith(".")}


def test_a_named_tracker_gets_its_own_run_in_the_default_store_and_keeps_it_over_a_resume(
    mlflow_client, monkeypatch, clock
):
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    with Profiler(trackers="mlflow", run_name="same", interval_s=1, verbose=0) as prof:
        windows(clock, prof, 2)
    assert mlflow_client.get_run(run_id_of(prof)).info.status == "FINISHED"
    with pytest.raises(KeyError), Profiler(trackers="mlflow", run_name="same", interval_s=1, verbose=0) as prof:
        raise KeyError(windows(clock, prof, 2))
    (run,) = mlflow_client.search_runs(["0"])
    assert (run.info.status, run.info.run_name, run.data.metrics["rlprof/run/env_steps"]) == ("FAILED", "same", 40)
    assert mlflow.active_run() is None


def test_auto_opens_nothing(mlflow_client):
    with Profiler(verbose=0):
        pass
    assert mlflow_client.search_runs(["0"]) == []


def test_the_user_may_end_the_run_first(mlflow_client, clock, warnings_of):
    run_id = mlflow.start_run().info.run_id
    with Profiler(interval_s=1, verbose=0) as prof:
        mlflow.end_run("KILLED")
        windows(clock, prof, 2)
    assert mlflow_client.get_run(run_id).info.status == "KILLED"
    assert len(series(mlflow_client, run_id)) >= 2
    assert (len(mlflow_client.search_runs(["0"])), warnings_of()) == (1, [])


def test_every_window_arrives_once_through_an_outage_at_the_start_and_a_kill_mid_run(
    tmp_path, mlflow_client, clock, warnings_of, monkeypatch
):
    monkeypatch.setattr("rlprof_tracking.trackers.sender.MAX_QUEUED", 3)
    monkeypatch.setattr("rlprof_tracking.trackers.sender._MAX_RETRY_WAIT_S", 0.5)
    server = MlflowServer(tmp_path)
    state = random.getstate()
    try:
        with Profiler(trackers=MlflowTracker(tracking_uri=server.uri), interval_s=1, verbose=0) as prof:
            windows(clock, prof, 5)
            server.start()
            wait_until(
                lambda: prof._hooks.run.publisher.trackers.senders[0].location["delivered"] == 5, "the first windows"
            )
            server.kill()
            windows(clock, prof, 7)
            server.start()
            clock.spend("", 5)
        assert random.getstate() == state
        assert series(mlflow.MlflowClient(server.uri), run_id_of(prof)) == stored(prof.run_dir)
        assert len(stored(prof.run_dir)) == 13
    finally:
        server.kill()
    assert len(warnings_of()) == len(warnings_of("mlflow failed")) == 1


@pytest.mark.parametrize("fault", ["down", "never answers"])
def test_the_end_gives_up_and_push_delivers(fault, mlflow_server, clock, warnings_of, rlprof, monkeypatch):
    monkeypatch.setattr("rlprof_tracking.live.publisher.END_WAIT_S", 1.0)
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", port := free_port()))
        if fault == "never answers":
            silent.listen()
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://user:secret@127.0.0.1:{port}")
        with Profiler(trackers="mlflow", run_name="my run", interval_s=1, verbose=0) as prof:
            windows(clock, prof, 3)
            clock.spend("", 5)
        assert warnings_of(f"rlprof push '{prof.run_dir}' --tracker mlflow")
    status, _, error = rlprof("push", prof.run_dir, "--tracker", "mlflow")
    assert (status, error.count("\n")) == (2, 1)
    assert "secret" not in (prof.run_dir / "run.json").read_text() + error + "".join(warnings_of())

    monkeypatch.setenv("MLFLOW_TRACKING_URI", mlflow_server.uri)
    for _ in range(2):
        assert rlprof("push", prof.run_dir, "--tracker", "mlflow")[0] == 0
    client = mlflow.MlflowClient(mlflow_server.uri)
    assert series(client, run_id_of(prof)) == stored(prof.run_dir)
    assert client.get_run(run_id_of(prof)).info.status == "FINISHED"


def test_auto_joins_a_run_that_is_opened_after_the_start(mlflow_client, clock):
    with Profiler(interval_s=1, verbose=0) as prof:
        clock.spend("", 1000)
        clock.window(prof)
        run_id = mlflow.start_run().info.run_id
        windows(clock, prof, 3)
    assert series(mlflow_client, run_id) == stored(prof.run_dir)


def test_our_steps_follow_sb3s_back_and_the_runs_figures_stay_the_latest(mlflow_client):
    model, profiled = small_ppo("CartPole-v1", n_steps=8, batch_size=8), ProfilerCallback(verbose=0)
    with mlflow.start_run() as run:
        model.learn(32, callback=profiled).learn(8, callback=profiled)
    assert [row[1] for row in series(mlflow_client, run.info.run_id)] == [32, 8]
    assert mlflow_client.get_run(run.info.run_id).data.metrics["rlprof/run/env_steps"] == 40

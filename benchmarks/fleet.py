"""How long `rlprof usage --top 10` takes for 200 runs: from folders, from MLflow's database, and from its server.

    python benchmarks/fleet.py [--runs 200]

One real run is profiled, and the others are copies of it under other names. Each time includes Python's start.
"""

import argparse
import json
import os
import resource
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import gymnasium as gym
import offline  # noqa: F401
import psutil
from mlflow import MlflowClient
from mlflow.entities import Metric, Param, RunTag

from rlprof_tracking import Profiler
from rlprof_tracking.trackers import MlflowTracker


class Slow(gym.Wrapper):
    def step(self, action):
        time.sleep(0.001)
        return self.env.step(action)


def profile_one(uri: str) -> Path:
    tracker = MlflowTracker(tracking_uri=uri, experiment="lab")
    with Profiler(trackers=tracker, run_name="run0", interval_s=0.05, price_per_hour=2, verbose=0) as prof:
        env = prof.watch_env(Slow(gym.make("CartPole-v1")))
        env.reset(seed=0)
        for step in range(3000):
            if any(env.step(step % 2)[2:4]):
                env.reset()
            with prof.phase("update"):
                pass
    return prof.run_dir


def copy_run(run_dir: Path, client: MlflowClient, count: int) -> None:
    (first,) = client.search_runs([client.get_experiment_by_name("lab").experiment_id])
    metrics = [Metric(key, value, 0, 0) for key, value in first.data.metrics.items()]
    tags = [RunTag(key, value) for key, value in first.data.tags.items() if key != "mlflow.runName"]
    meta = json.loads((run_dir / "run.json").read_text())
    for number in range(1, count):
        name = f"run{number}"
        copy = shutil.copytree(run_dir, run_dir.with_name(name))
        (copy / "run.json").write_text(json.dumps({**meta, "name": name}))
        params = [Param(key, value.replace("run0", name)) for key, value in first.data.params.items()]
        client.log_batch(client.create_run(first.info.experiment_id, run_name=name).info.run_id, metrics, params, tags)


def time_usage(what: str, count: int, *words: str) -> None:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    began_s = time.perf_counter()
    command = [sys.executable, "-m", "rlprof_tracking", "usage", *words, "--top", "10", "--json"]
    result = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    wall_s = time.perf_counter() - began_s
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    cpu_s = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    assert result["total"]["runs"] == count
    assert result["top"][0]["recoverable_hours"] > 0
    print(f"{count} runs from {what}: {wall_s:.1f} s, with {cpu_s:.1f} s of the command's own CPU time", flush=True)


def time_server(uri: str, count: int) -> None:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    words = ["server", "--host", "127.0.0.1", "--port", str(port), "--workers", "1", "--backend-store-uri", uri]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    env = {**os.environ, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    server = psutil.Popen([sys.executable, "-m", "mlflow", *words], env=env, **quiet)
    try:
        address = f"http://127.0.0.1:{port}"
        MlflowClient(address).search_experiments()  # it tries again until the server is up
        time_usage("MLflow's server", count, "--experiment", "lab", "--tracking-uri", address)
    finally:
        for process in (*server.children(recursive=True), server):
            process.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=200)
    count = parser.parse_args().runs
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        uri = f"sqlite:///{folder}/mlflow.db"
        client = MlflowClient(uri)
        client.create_experiment("lab")
        copy_run(profile_one(uri), client, count)
        time_usage("folders", count, "rlprof_runs")
        time_usage("MLflow's database", count, "--experiment", "lab", "--tracking-uri", uri)
        time_server(uri, count)


if __name__ == "__main__":
    main()

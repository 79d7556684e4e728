"""Starts two nodes that know nothing of the profiler, and then sends them verl jobs, each from a folder of its own."""

import json
import os
import subprocess
import sys
from pathlib import Path

import ray
from ray.cluster_utils import Cluster
from verl_job import Worker

HERE = Path(__file__).parent
NODE = {"num_cpus": 3, "num_gpus": 3, "object_store_memory": 200_000_000}
#: The profiler's flags, and the job's
JOBS = {
    "whole": (
        ["--interval-s", "1", "--alert", "gpu_idle_fraction_pct > 20"],
        ["--beat-s", "0.7", "--logger", "console", "mlflow", "wandb", "tensorboard"],
    ),
    "budget": (["--budget-gpu-hours", "0.0005"], ["--steps", "500", "--save-freq", "400"]),
}


def send(name, address):
    flags, arguments = JOBS[name]
    folder = Path(name).absolute()
    folder.mkdir()
    command = [sys.executable, "-m", "rlprof_tracking", "run", *flags, HERE / "verl_job.py", "--address", address]
    variables = {**os.environ, "MLFLOW_TRACKING_URI": f"sqlite:///{folder}/mlflow.db", "WANDB_DIR": str(folder)}
    if name == "budget":  # this is how `ray job submit` hands a job its runtime env
        variables["RAY_JOB_CONFIG_JSON_ENV_VAR"] = json.dumps({"runtime_env": {"env_vars": {"SUBMITTED": "1"}}})
    with open(folder / "console.log", "w") as log:
        return subprocess.run([*command, *arguments], cwd=folder, env=variables, stdout=log, stderr=log).returncode


def main():
    os.environ["CARDS"] = os.getcwd()
    os.environ["PYTHONPATH"] = os.pathsep.join([str(HERE / "stand_in"), str(HERE), os.environ["PYTHONPATH"]])
    os.environ["CUDA_VISIBLE_DEVICES"] = "0,1,2"
    head = {"include_dashboard": False, "resources": {"TPU": 0, "first": 1}, **NODE}
    cluster = Cluster(initialize_head=True, head_node_args=head)
    try:
        os.environ["CUDA_VISIBLE_DEVICES"] = "3,4,5"
        cluster.add_node(resources={"TPU": 0, "second": 1}, **NODE)
        del os.environ["CUDA_VISIBLE_DEVICES"]
        # Another job keeps a GPU of each node busy.
        ray.init(address=cluster.address)
        worker = ray.remote(Worker)
        neighbours = [worker.options(num_gpus=1, resources={node: 0.01}).remote() for node in ("first", "second")]
        taken = ray.get([neighbour.work.remote(100) for neighbour in neighbours])
        statuses = {name: send(name, cluster.address) for name in JOBS}
        Path("result.json").write_text(json.dumps({"taken": taken, "statuses": statuses}))
    finally:
        ray.shutdown()
        cluster.shutdown()


if __name__ == "__main__":
    main()

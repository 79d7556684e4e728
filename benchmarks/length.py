"""What long runs and many runs cost, what starting and finishing cost, and how fast the array functions are."""

from __future__ import annotations

import itertools
import json
import multiprocessing
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import offline  # noqa: F401

# isort: split
import gymnasium as gym
import numpy as np

from rlprof_tracking import Budget, Profiler, track_gpu_utilization

WEEK_WINDOWS = 60_000
HOUR_WINDOWS = 360
COMPARED_RUNS = 500
TRAINING_S = 80


def in_own_process(function: Callable[..., Any], *arguments: object) -> Any:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, arguments)


def megabytes(usage: resource.struct_rusage) -> float:
    return usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def rlprof(*arguments: object) -> tuple[float, float]:
    """The command's CPU seconds, with its start, and its peak MB."""
    command = [sys.executable, "-m", "rlprof_tracking", *map(str, arguments)]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"{command} failed")
    return usage.ru_utime + usage.ru_stime, megabytes(usage)


def loop(steps: int) -> tuple[float, float]:
    """CPU µs a step and peak MB."""
    env = gym.make("CartPole-v1")
    with Profiler(trackers="tensorboard", verbose=0, interval_s=1) as prof:
        prof.watch_env(env).reset(seed=0)
        began = time.process_time()
        for step in range(steps):
            with prof.phase("inference"):
                action = step % 2
            if any(env.step(action)[2:4]):
                env.reset()
        cost_us = (time.process_time() - began) / steps * 1e6
    return cost_us, megabytes(resource.getrusage(resource.RUSAGE_SELF))


def train() -> Path:
    """The folder of a short, real training, with the sampler on."""
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env

    from rlprof_tracking.sb3 import ProfilerCallback

    budget = Budget(wall_hours=TRAINING_S / 3600)
    callback = ProfilerCallback(trackers=[], verbose=0, budget=budget, interval_s=2)
    model = PPO("MlpPolicy", make_vec_env("CartPole-v1", 8, 0), n_steps=128, n_epochs=4, seed=0, device="cpu")
    model.learn(10**9, callback=callback)
    return callback.run_dir.resolve()


def lengthen(real: Path, path: Path, count: int) -> None:
    """Writes `count` windows: those of the real run's second half, over and over, with a return that keeps rising.

    A run's first and last windows hold more of the sampler's lines than all the others do.
    """
    stored = [json.loads(line) for line in (real / "windows.jsonl").read_text().splitlines()]
    usual = stored[len(stored) // 2 : -1]
    step = 0
    unix_ms = stored[0]["unix_ms"]
    with path.open("w") as file:
        for index, window in zip(range(count), itertools.cycle(usual)):
            step += window["env_steps"]
            unix_ms += window["wall_ns"] // 10**6
            returns = [[*point[:3], point[3] + index / 100] for point in window["returns"]]
            moved = {**window, "step": step, "unix_ms": unix_ms, "returns": returns, "alerts": []}
            print(json.dumps(moved, separators=(",", ":")), file=file)


def week(real: Path) -> str:
    folder = Path("week")
    folder.mkdir()
    os.link(real / "run.json", folder / "run.json")
    windows = folder / "windows.jsonl"
    lengthen(real, windows, WEEK_WINDOWS)
    seconds, _ = rlprof("report", folder)
    report_kb = (folder / "report.html").stat().st_size / 1e3
    return f"{seconds:.1f} s of CPU time, from {windows.stat().st_size / 1e6:.0f} MB to a report of {report_kb:.0f} kB"


def many_runs(real: Path) -> str:
    """A hundred settings of five seeds each."""
    windows = Path("hour.jsonl")
    lengthen(real, windows, HOUR_WINDOWS)
    meta = json.loads((real / "run.json").read_text())
    for index in range(COMPARED_RUNS):
        folder = Path("many", f"run-{index}")
        folder.mkdir(parents=True)
        settings = {**meta["settings"], "n_epochs": index // 5, "seed": index % 5}
        (folder / "run.json").write_text(json.dumps({**meta, "name": folder.name, "settings": settings}))
        os.link(windows, folder / "windows.jsonl")
    seconds, peak_mb = rlprof("compare", "many", "--target-return", 100, "--html", "comparison.html")
    return f"{seconds:.0f} s of CPU time, peak {peak_mb:.0f} MB"


def start_and_finish(tracker: str) -> str:
    """The first run pays for the tracker's imports and, with MLflow, for its new database."""
    times = []
    for _ in range(4):
        began = time.perf_counter()
        with Profiler(trackers=tracker, verbose=0) as prof, prof.phase("update"):
            prof.step()
        times.append(time.perf_counter() - began)
    return f"{statistics.median(times[1:]):.2f} s ({times[0]:.1f} s the first time)"


def million_intervals() -> str:
    random = np.random.default_rng(0)
    labels = random.choice(["env", "act", "learn"], 10**6).tolist()
    times_ms = np.arange(10**6 + 1.0).tolist()
    utils_pct = random.uniform(0, 100, 10**6).tolist()
    began = time.perf_counter()
    track_gpu_utilization(times_ms, utils_pct, labels)
    return f"{time.perf_counter() - began:.2f} s"


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["WANDB_DATA_DIR"] = folder
        print("| what | result |\n|---|---|")
        for steps in (200_000, 2_000_000):
            cost_us, peak_mb = in_own_process(loop, steps)
            print(f"| {steps:,} bare CartPole steps | {cost_us:.1f} µs a step, peak {peak_mb:.0f} MB |")
        real = in_own_process(train)
        print(f"| `rlprof report` on {WEEK_WINDOWS:,} windows | {week(real)} |")
        print(f"| `rlprof compare` on {COMPARED_RUNS} runs of {HOUR_WINDOWS} windows | {many_runs(real)} |")
        for tracker in ("tensorboard", "mlflow", "wandb"):
            print(f"| start and finish, {tracker} | {start_and_finish(tracker)} |")
        print(f"| `track_gpu_utilization`, a million intervals as lists | {million_intervals()} |")


if __name__ == "__main__":
    main()

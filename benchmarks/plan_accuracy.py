"""A plan from a short Stable-Baselines3 pilot, beside the real time of a run ten times as long.

    python benchmarks/plan_accuracy.py [--pilot-steps 6144] [--algorithms PPO DQN]

Run it on a quiet machine; it takes about two minutes. Each run is a process of its own. The real time is that of
`learn()`, by a clock outside the profiler.
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import platform
import subprocess
import sys
import tempfile
import time
from pathlib import Path

LENGTH_FACTOR = 10


def train(algorithm: str, run_dir: Path, steps: int) -> tuple[int, float]:
    """Returns the steps made and the seconds that they took."""
    import stable_baselines3
    import torch

    from rlprof_tracking.sb3 import ProfilerCallback

    torch.set_num_threads(1)
    model = getattr(stable_baselines3, algorithm)("MlpPolicy", "CartPole-v1", seed=0, device="cpu")
    callback = ProfilerCallback(log_dir=run_dir.parent, run_name=run_dir.name, trackers=[], verbose=0)
    start_s = time.perf_counter()
    model.learn(steps, callback=callback)
    return model.num_timesteps, time.perf_counter() - start_s


def in_new_process(algorithm: str, run_dir: Path, steps: int) -> tuple[int, float]:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(train, (algorithm, run_dir, steps))


def measure(algorithm: str, pilot_steps: int, folder: Path) -> str:
    pilot = folder / f"{algorithm}-pilot"
    full = folder / f"{algorithm}-full"
    steps, pilot_s = in_new_process(algorithm, pilot, pilot_steps)
    command = [sys.executable, "-m", "rlprof_tracking", "plan", str(pilot), "--steps", str(steps * LENGTH_FACTOR)]
    plan = json.loads(subprocess.run([*command, "--json"], check=True, capture_output=True).stdout)
    full_steps, real_s = in_new_process(algorithm, full, plan["steps"])
    ideal_s = plan["ideal_hours_per_run"] * 3600
    low_s = plan["hours_per_run"]["low"] * 3600
    high_s = plan["hours_per_run"]["high"] * 3600
    return (
        f"| {algorithm}, CartPole | {steps:,} steps, {pilot_s:.1f} s | {full_steps:,} | {ideal_s:.1f} s "
        f"| {low_s:.1f} to {high_s:.1f} s | {real_s:.1f} s | {real_s / ideal_s:.2f} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--pilot-steps", type=int, default=6144, help="PPO rounds it up to a multiple of 2048")
    parser.add_argument("--algorithms", nargs="+", choices=("PPO", "A2C", "DQN"), default=["PPO", "DQN"])
    args = parser.parse_args()
    print(f"{platform.machine()}, Python {platform.python_version()}, one torch thread\n")
    print("| training | pilot | steps planned | ideal time | planned range | real time | real / ideal |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        for algorithm in args.algorithms:
            print(measure(algorithm, args.pilot_steps, Path(folder)), flush=True)


if __name__ == "__main__":
    main()

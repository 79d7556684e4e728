"""Trains PPO with a slow line, then with its fix, compares the two, and reads a verl log. All of it is local."""

from __future__ import annotations

import argparse
import bisect
import os
import shlex
import sys
import time
from pathlib import Path
from typing import Any

os.environ.update(
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    WANDB__DISABLE_STATS="true",
    MLFLOW_DISABLE_TELEMETRY="true",
    MLFLOW_MODEL_CATALOG_URI="",
    HF_HUB_OFFLINE="1",
)

import gymnasium as gym
import mlflow
import torch
import wandb
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env

from rlprof_tracking import load_run
from rlprof_tracking.cli import main as rlprof
from rlprof_tracking.sb3 import ProfilerCallback

VERL_LOG = Path(__file__).resolve().with_name("verl_logs") / "before.log"
PENALTIES = [(position / 16_000, abs(position) / 160_000) for position in range(-38_400, 38_401)]


class StayCentred(gym.Wrapper):
    """Takes a little off the reward, by a table of the cart's positions."""

    def penalty(self, position: float) -> float:
        return next((penalty for edge, penalty in PENALTIES if edge >= position), 0.25)

    def step(self, action: Any) -> Any:
        observation, reward, *rest = self.env.step(action)
        return observation, reward - self.penalty(float(observation[0])), *rest


class StayCentredFixed(StayCentred):
    def penalty(self, position: float) -> float:
        index = bisect.bisect_left(PENALTIES, (position,))
        return PENALTIES[index][1] if index < len(PENALTIES) else 0.25


def train(name: str, wrapper: type[gym.Wrapper], steps: int) -> Path:
    env = make_vec_env("CartPole-v1", 4, seed=0, wrapper_class=wrapper)
    model = PPO("MlpPolicy", env, n_steps=64, batch_size=128, n_epochs=4, seed=0, device="cpu", tensorboard_log="tb")
    # This is an ordinary script that uses three trackers. The callback joins them all.
    with mlflow.start_run(run_name=name), wandb.init(project="rlprof-demo", name=name, sync_tensorboard=True):
        callback = ProfilerCallback(
            run_name=f"{name}-{time.strftime('%H%M%S')}",
            interval_s=0.5,  # for charts within seconds; it costs several times what the default of 10 does
            alerts=["max_speedup > 2"],
            target_return=50,
        )
        model.learn(steps, callback=callback, tb_log_name=name)
    return callback.run_dir


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=16_384)
    parser.add_argument("--output", type=Path, default=Path("demo_output"))
    args = parser.parse_args()
    folder = args.output.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    os.chdir(folder)
    os.environ.update(WANDB_SILENT="true", WANDB_CONSOLE="off", WANDB_DIR=str(folder), WANDB_DATA_DIR=str(folder))
    mlflow.set_tracking_uri(f"sqlite:///{folder.as_posix()}/mlflow.db")

    torch.set_num_threads(1)
    print("1. A wrapper scans a table at each step. The profiler names the line.")
    runs = [train("slow", StayCentred, args.steps)]
    print("\n2. The same run, with a binary search in that line's place.")
    runs.append(train("fixed", StayCentredFixed, args.steps))
    print("\n3. What the fix has gained.\n")
    rlprof(["compare", *map(str, runs)])
    print("\n4. A run that was never profiled: a console log in verl's form, with made-up times.")
    rlprof(["report", str(VERL_LOG), "--html", str(folder / "verl.html")])

    def command(program: str, *arguments: object) -> str:
        return shlex.join([str(Path(sys.executable).with_name(program)), *map(str, arguments)])

    slow, fixed = (load_run(run).summary() for run in runs)
    gain = fixed["steady_steps_per_s"] / slow["steady_steps_per_s"]
    print(f"""
The estimate was {slow["findings"][0]["max_speedup"]:.1f}x, and the fix gave {gain:.1f}x.
An estimate counts only the line's own time. As the first table shows, other phases may gain too.
Open the two runs, and chart the pace, rlprof/steps_per_s. Both keep one core busy, so their idle fractions are alike.
  MLflow       {command("mlflow", "ui", "--backend-store-uri", mlflow.get_tracking_uri())}
               then http://127.0.0.1:5000/#/experiments/0/runs
  TensorBoard  {command("tensorboard", "--logdir", folder / "tb")}
               then http://127.0.0.1:6006/#rlprof
  W&B          {command("wandb", "leet", folder / "wandb")}
  Report       {(runs[0] / "report.html").as_uri()}""")


if __name__ == "__main__":
    main()

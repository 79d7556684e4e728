"""Measure PPO's inference and update on each device and in each precision, choose, and train that way.

python examples/placement.py
"""

import json
import subprocess
import sys

from stable_baselines3 import PPO

from rlprof_tracking.placement import measure_costs, placed

model = PPO("MlpPolicy", "CartPole-v1", seed=0)
model.learn(2048)  # fills the rollout buffer, so that the errors are measured on real observations
measure_costs(model, "costs.json")

rlprof_place = [sys.executable, "-m", "rlprof_tracking", "place", "costs.json"]
subprocess.run(rlprof_place, check=True)
result = json.loads(subprocess.check_output([*rlprof_place, "--json"]))

with placed(model, result["assignment"]):
    model.learn(4096, reset_num_timesteps=False)

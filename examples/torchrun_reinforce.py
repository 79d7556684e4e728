"""REINFORCE on CartPole over several ranks, each with its own env.

    torchrun --nproc-per-node 2 examples/torchrun_reinforce.py --slow-rank 1

`--slow-rank` gives that rank a slow simulator; the profile names the rank and the phase.
"""

from __future__ import annotations

import argparse
import time
from typing import Any

import gymnasium as gym
import torch
import torch.distributed as dist
from torch import nn
from torch.distributions import Categorical

from rlprof_tracking import Profiler

ROLLOUT = 64


def slowly(observation: Any) -> Any:
    time.sleep(0.002)
    return observation


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--updates", type=int, default=100)
    parser.add_argument("--slow-rank", type=int)
    args = parser.parse_args()
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    torch.manual_seed(rank)
    env = gym.make("CartPole-v1")
    if rank == args.slow_rank:
        env = gym.wrappers.TransformObservation(env, slowly, env.observation_space)
    policy = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 2)))
    optimizer = torch.optim.Adam(policy.parameters(), 3e-3)

    with Profiler() as prof:
        observation, _ = prof.watch_env(env).reset(seed=rank)
        for _ in range(args.updates):
            if prof.should_stop:  # true on all ranks at the same iteration
                break
            observations, actions, ends = [], [], []
            for _ in range(ROLLOUT):
                with prof.phase("inference"), torch.no_grad():
                    observations.append(torch.as_tensor(observation))
                    actions.append(Categorical(logits=policy.module(observations[-1])).sample())
                observation, _, terminated, truncated, _ = env.step(int(actions[-1]))
                ends.append(terminated or truncated)
                if ends[-1]:
                    observation, _ = env.reset()
            with prof.phase("update"):
                returns = torch.zeros(ROLLOUT + 1)
                for t in reversed(range(ROLLOUT)):
                    returns[t] = 1 + 0.99 * returns[t + 1] * (not ends[t])
                log_probs = Categorical(logits=policy(torch.stack(observations))).log_prob(torch.stack(actions))
                optimizer.zero_grad()
                (-log_probs * (returns[:-1] - returns[:-1].mean())).mean().backward()
                optimizer.step()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

"""Actors feed a learner through a queue. The script knows nothing of the profiler:

    rlprof run --tracker mlflow examples/actor_learner.py --slow env
    rlprof run --tracker mlflow examples/actor_learner.py --slow learner

The verdict says which role the others wait for, and names the line inside it.
"""

from __future__ import annotations

import argparse
import multiprocessing as mp
import queue
import time
from typing import Any

import gymnasium as gym
import numpy as np
import torch

STEPS_IN_BATCH = 128
DISCOUNT = 0.99


class Smoothed(gym.ObservationWrapper):
    """Averages the recent observations, in a needlessly slow way."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.history = [[0.0] * 4] * 5000

    def observation(self, observation: np.ndarray) -> np.ndarray:
        self.history = [*self.history[1:], observation.tolist()]
        mean = [sum(row[column] for row in self.history) / len(self.history) for column in range(4)]
        return observation + 0.01 * np.float32(mean)


def act(policy: torch.nn.Module, batches: Any, count: int, is_slow: bool, seed: int) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    env = gym.make("CartPole-v1")
    env = Smoothed(env) if is_slow else env
    observation, _ = env.reset(seed=seed)
    for _ in range(count):
        rows = []
        for _ in range(STEPS_IN_BATCH):
            with torch.no_grad():
                action = int(torch.multinomial(policy(torch.from_numpy(observation)).softmax(-1), 1))
            following, _, terminated, truncated, _ = env.step(action)
            rows.append((*observation, action, terminated or truncated))
            observation = env.reset()[0] if terminated or truncated else following
        batches.put(np.array(rows, np.float32))


def returns_to_go(has_ended: torch.Tensor) -> torch.Tensor:
    """Each step of CartPole gives a reward of 1."""
    returns = []
    total = 0.0
    for ended in reversed(has_ended.tolist()):
        total = 1 + DISCOUNT * total * (not ended)
        returns.append(total)
    return torch.tensor(returns[::-1])


def learn(policy: torch.nn.Module, optimizer: torch.optim.Optimizer, batch: torch.Tensor, is_slow: bool) -> None:
    """One step of REINFORCE."""
    observations = batch[:, :4]
    advantages = returns_to_go(batch[:, 5])
    advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-6)
    if is_slow:
        rows = observations.tolist() * 2
        spread = max(sum(abs(a - b) for a, b in zip(one, two, strict=True)) for one in rows for two in rows)
        advantages = advantages / (1 + 0.01 * spread)
    losses = torch.nn.functional.cross_entropy(policy(observations), batch[:, 4].long(), reduction="none")
    optimizer.zero_grad()
    (losses * advantages).mean().backward()
    optimizer.step()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--slow", choices=("env", "learner", "nothing"), default="env")
    parser.add_argument("--actors", type=int, default=2)
    parser.add_argument("--batches", type=int, default=100, help="of each actor")
    parser.add_argument("--start-method", choices=mp.get_all_start_methods())
    args = parser.parse_args()

    torch.set_num_threads(1)
    torch.manual_seed(0)
    policy = torch.nn.Sequential(torch.nn.Linear(4, 64), torch.nn.Tanh(), torch.nn.Linear(64, 2)).share_memory()
    optimizer = torch.optim.Adam(policy.parameters(), 3e-3)
    context: Any = torch.multiprocessing.get_context(args.start_method)
    batches: queue.Queue[np.ndarray] = context.Queue(args.actors)
    shared = (policy, batches, args.batches, args.slow == "env")
    actors = [context.Process(target=act, args=(*shared, seed), daemon=True) for seed in range(args.actors)]

    began = time.perf_counter()
    for actor in actors:
        actor.start()
    for _ in range(args.actors * args.batches):
        learn(policy, optimizer, torch.from_numpy(batches.get()), args.slow == "learner")
    for actor in actors:
        actor.join()
    print(f"{args.actors * args.batches * STEPS_IN_BATCH} steps in {time.perf_counter() - began:.3f} s")


if __name__ == "__main__":
    main()

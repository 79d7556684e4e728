"""Slow trainings, each with the remedy that its finding advises. `gains.py` runs them, and so do the tests.

    python benchmarks/slow_scripts.py NAME SECONDS [--fixed]

It prints its pace after warm-up, as JSON.
"""

from __future__ import annotations

import copy
import json
import math
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from torch import nn
from torch.distributions import Categorical, Distribution


class Pace:
    """Told of each iteration's start. The first iteration is warm-up."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._marks: list[tuple[int, float, float]] = []

    def goes_on(self, steps: int) -> bool:
        self._marks.append((steps, time.perf_counter(), time.process_time()))
        return len(self._marks) < 3 or self._marks[-1][1] - self._marks[1][1] < self._seconds

    def result(self) -> dict[str, float]:
        steps, wall_s, cpu_s = np.subtract(self._marks[-1], self._marks[1])
        return {"steps_per_s": steps / wall_s, "steps_per_cpu_s": steps / cpu_s}


def sb3(pace: Pace, algorithm: str = "PPO", env: Any = "CartPole-v1", n_envs: int = 1, **settings: Any) -> None:
    import stable_baselines3
    from stable_baselines3.common.callbacks import BaseCallback
    from stable_baselines3.common.env_util import make_vec_env

    class Stop(BaseCallback):
        goes_on = True

        def _on_rollout_start(self) -> None:
            if self.model._n_updates:
                self.goes_on = pace.goes_on(self.model.num_timesteps)

        def _on_step(self) -> bool:
            return self.goes_on

    pace.goes_on(0)
    Distribution.set_default_validate_args(settings.pop("checks", True))
    callbacks = [Stop(), *settings.pop("callbacks", ())]
    if algorithm == "DQN":
        settings["exploration_initial_eps"] = 0.05  # as for most of a training
    model = getattr(stable_baselines3, algorithm)("MlpPolicy", make_vec_env(env, n_envs), device="cpu", **settings)
    model.learn(10**9, callback=callbacks)


class Agent(nn.Module):
    def __init__(self, width: int, shares_torso: bool) -> None:
        super().__init__()
        self.shares_torso = shares_torso
        self.torso = nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh())
        self.actor = nn.Linear(width, 2)
        self.critic = nn.Linear(width, 1)

    def forward(self, observations: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        hidden = self.torso(observations)
        again = hidden if self.shares_torso else self.torso(observations)  # the same input twice
        return self.actor(hidden), self.critic(again)[:, 0]


def loop(
    pace: Pace,
    n_envs: int = 16,
    horizon: int = 64,
    batch: int = 256,
    epochs: int = 4,
    width: int = 64,
    shares_torso: bool = True,
    acts_in_batches: bool = True,
    learns_in_batches: bool = True,
) -> None:
    """A policy gradient, written by hand. As it stands it is set up well."""
    Distribution.set_default_validate_args(False)
    envs = gym.make_vec("CartPole-v1", n_envs, vectorization_mode="sync")
    agent = Agent(width, shares_torso)
    optimizer = torch.optim.Adam(agent.parameters(), 1e-4)
    observations = torch.from_numpy(envs.reset(seed=0)[0])
    steps = 0
    while pace.goes_on(steps):
        rollout = []
        for _ in range(horizon):
            with torch.no_grad():
                groups = [observations] if acts_in_batches else observations.split(1)
                actions = torch.cat([Categorical(logits=agent(group)[0]).sample() for group in groups])  # env by env
            after, rewards, *_ = envs.step(actions.numpy())
            rollout.append((observations, actions, torch.from_numpy(rewards)))
            observations = torch.from_numpy(after)
        steps += n_envs * horizon
        seen, taken, earned = map(torch.cat, zip(*rollout, strict=True))
        for _ in range(epochs):
            for rows in torch.randperm(len(seen)).split(batch):
                outputs = [agent(part) for part in seen[rows].split(batch if learns_in_batches else 1)]  # one by one
                logits, values = map(torch.cat, zip(*outputs, strict=True))
                advantages = earned[rows] - values
                loss = advantages.square() - Categorical(logits=logits).log_prob(taken[rows]) * advantages.detach()
                optimizer.zero_grad()
                loss.mean().backward()
                nn.utils.clip_grad_norm_(agent.parameters(), 0.5)
                optimizer.step()


class Writer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(64, 64)
        self.memory = nn.GRU(64, 64, batch_first=True)
        self.head = nn.Linear(64, 64)

    def forward(self, tokens: torch.Tensor, state: torch.Tensor | None = None) -> tuple[torch.Tensor, torch.Tensor]:
        hidden, state = self.memory(self.embedding(tokens), state)
        return self.head(hidden), state


@torch.no_grad()
def write(writer: Writer, keeps_state: bool) -> torch.Tensor:
    tokens = torch.zeros(16, 1, dtype=torch.long)
    state = None
    for _ in range(48):
        logits, state = writer(tokens[:, -1:], state) if keeps_state else writer(tokens)  # all of it again
        tokens = torch.cat([tokens, torch.multinomial(logits[:, -1].softmax(-1), 1)], 1)
    return tokens


def language_model(pace: Pace, keeps_state: bool) -> None:
    writer = Writer()
    optimizer = torch.optim.Adam(writer.parameters(), 1e-4)
    steps = 0
    while pace.goes_on(steps):
        tokens = write(writer, keeps_state)
        rewards = (tokens == 7).float().mean(1, keepdim=True)
        log_probs = writer(tokens[:, :-1])[0].log_softmax(-1).gather(2, tokens[:, 1:, None])[..., 0]
        optimizer.zero_grad()
        (-log_probs * rewards).mean().backward()
        optimizer.step()
        steps += tokens.numel()


def jax_replay(pace: Pace, donates: bool) -> None:
    import jax
    import jax.numpy as jnp

    insert = jax.jit(lambda table, at, row: table.at[at].set(row), donate_argnums=0 if donates else ())
    gradient = jax.grad(lambda weights, rows: jnp.square(jnp.tanh(rows @ weights).sum(1) - 1).mean())
    update = jax.jit(lambda weights, table, chosen: weights - 1e-3 * gradient(weights, table[chosen]))
    env = gym.make("CartPole-v1")
    chance = np.random.default_rng(0)
    replay = jnp.zeros((500_000, 4))
    weights = jnp.ones((4, 256))
    env.reset(seed=0)
    steps = 0
    while pace.goes_on(steps):
        observation, _, terminated, truncated, _ = env.step(steps % 2)
        replay = insert(replay, steps % len(replay), observation).block_until_ready()  # the copy
        steps += 1
        weights = update(weights, replay, chance.integers(steps, size=256)).block_until_ready()
        if terminated or truncated:
            env.reset()


class Scenery(gym.Wrapper):
    """Moves leaves that nobody sees, or keeps a copy of them at each step."""

    def __init__(self, moves: bool = False, copies: bool = False) -> None:
        super().__init__(gym.make("CartPole-v1"))
        self.leaves = [[0.1 * index, 5.0] for index in range(400)] if moves else []
        self.map = [[0.0] * 20 for _ in range(20)] if copies else None

    def drift(self, leaf: list[float]) -> None:
        wind = math.sin(leaf[1]) * math.cos(leaf[0])
        lift = math.exp(-abs(wind)) * math.hypot(wind, 1)
        leaf[0] = math.fmod(leaf[0] + 0.01 * wind, 40)
        leaf[1] = math.fmod(leaf[1] - 0.01 * lift, 5)

    def step(self, action: Any) -> Any:
        for leaf in self.leaves:
            self.drift(leaf)  # for show
        self.last_map = copy.deepcopy(self.map)
        return self.env.step(action)


class Case(NamedTuple):
    finding: str
    train: Callable[..., None]
    slow: dict[str, Any]
    remedy: dict[str, Any]  #: changes to `slow`


_TUNED = {"n_envs": 16, "n_steps": 128, "batch_size": 512}
CASES = {
    "ppo_one_env": Case("few_envs", sb3, {}, {"n_envs": 16, "n_steps": 128}),
    "ppo_minibatches": Case("small_batches", sb3, {"n_envs": 16, "n_steps": 128}, {"batch_size": 512}),
    "ppo_checks": Case("distribution_checks", sb3, {"batch_size": 512}, {"checks": False}),
    "a2c_one_env": Case("few_envs", sb3, {"algorithm": "A2C", "n_steps": 32}, {"n_envs": 16}),
    "dqn_batches": Case("small_batches", sb3, {"algorithm": "DQN"}, {"batch_size": 128, "train_freq": 16}),
    "dqn_one_env": Case(
        "few_envs", sb3, {"algorithm": "DQN", "batch_size": 128, "train_freq": 16}, {"n_envs": 16, "gradient_steps": 16}
    ),
    "loop_one_env": Case("few_envs", loop, {"n_envs": 1, "horizon": 1024}, {"n_envs": 16, "horizon": 64}),
    "loop_minibatches": Case("small_batches", loop, {"batch": 16}, {"batch": 256}),
    "loop_step_a_sample": Case("small_batches", loop, {"horizon": 8, "batch": 1, "epochs": 1}, {"batch": 32}),
    "loop_env_by_env": Case("unbatched_inference", loop, {"acts_in_batches": False}, {"acts_in_batches": True}),
    "loop_sample_by_sample": Case(
        "unbatched_inference", loop, {"learns_in_batches": False, "horizon": 16}, {"learns_in_batches": True}
    ),
    "loop_torso_twice": Case("repeated_forward", loop, {"width": 512, "shares_torso": False}, {"shares_torso": True}),
    "rereads": Case("rereads_sequence", language_model, {"keeps_state": False}, {"keeps_state": True}),
    "jax_copies": Case("copied_argument", jax_replay, {"donates": False}, {"donates": True}),
    "unseen_leaves": Case("slow_wrapper", sb3, {**_TUNED, "env": partial(Scenery, moves=True)}, {"env": Scenery}),
    "deep_copies": Case("slow_wrapper", sb3, {**_TUNED, "env": partial(Scenery, copies=True)}, {"env": Scenery}),
}


def main() -> None:
    name, seconds, *flags = sys.argv[1:]
    torch.set_num_threads(1)
    torch.manual_seed(0)
    case = CASES[name]
    pace = Pace(float(seconds))
    case.train(pace, **case.slow | (case.remedy if "--fixed" in flags else {}))
    print(json.dumps(pace.result()))


if __name__ == "__main__":
    main()

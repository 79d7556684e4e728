"""Multi-agent discrete soft actor-critic on the RWARE warehouse, profiled through `Profiler`.

    pip install rware torch
    python examples/masac_rware.py --num-envs 8 --vector async --episodes 16

Each agent has an actor that sees its own observation. Twin critics see the whole team and learn its summed reward.
Updates are tied to env steps, so runs with the same `--episodes` do the same work whatever `--num-envs` is.
RWARE's reward is sparse: learning to deliver takes millions of steps, and the defaults only show the profile.
"""

from __future__ import annotations

import argparse
import copy
import math
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Categorical

from rlprof_tracking import Profiler

GAMMA, TAU, LEARNING_RATE = 0.99, 0.005, 3e-4
HIDDEN, REPLAY_SIZE = 64, 100_000
TARGET_ENTROPY_SHARE = 0.7  # of a uniform policy's entropy


class Team(gym.Wrapper):
    """One row of observations and one action for each agent, and one reward: vector envs cannot hold a list of them."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        shape = (len(env.observation_space), *env.observation_space[0].shape)
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, shape, np.float32)
        self.action_space = gym.spaces.MultiDiscrete([space.n for space in env.action_space])

    def reset(self, **options: Any) -> tuple[np.ndarray, dict[str, Any]]:
        observations, info = self.env.reset(**options)
        return np.asarray(observations, np.float32), info

    def step(self, actions: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        observations, rewards, terminated, truncated, info = self.env.step(actions.tolist())
        return np.asarray(observations, np.float32), float(sum(rewards)), terminated, truncated, info


def make_env(env_id: str, episode_steps: int) -> gym.Env:
    # RWARE reports its own step limit as termination, which would stop the critics from looking past it.
    return Team(gym.make(f"rware:{env_id}", max_steps=None, max_episode_steps=episode_steps, disable_env_checker=True))


class Batch(NamedTuple):
    observations: Any  # (batch, agent, feature)
    actions: Any  # (batch, agent)
    rewards: Any
    next_observations: Any
    terminated: Any


class Replay:
    def __init__(self, shape: tuple[int, ...], seed: int) -> None:
        shapes = (shape, shape[:1], (), shape, ())
        self.columns = Batch(*(np.zeros((REPLAY_SIZE, *each), np.float32) for each in shapes))
        self.added = 0
        self.rng = np.random.default_rng(seed)

    def add(self, batch: Batch, keep: np.ndarray) -> None:
        rows = (self.added + np.arange(keep.sum())) % REPLAY_SIZE
        for column, values in zip(self.columns, batch, strict=True):
            column[rows] = values[keep]
        self.added += len(rows)

    def sample(self, size: int, device: torch.device) -> Batch:
        rows = self.rng.integers(min(self.added, REPLAY_SIZE), size=size)
        return Batch(*(torch.as_tensor(column[rows], device=device) for column in self.columns))


def mlp(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(inputs, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, outputs)
    )


class TwinCritics(nn.Module):
    """For each agent, the value of each of its actions, given all observations and the other agents' actions."""

    def __init__(self, agents: int, features: int, choices: int) -> None:
        super().__init__()
        self.choices = choices
        self.twins = nn.ModuleList(mlp(agents * (features + choices + 1), choices) for _ in range(2))

    def forward(self, observations: Tensor, actions: Tensor) -> Tensor:
        """Returns (twin, batch, agent, action)."""
        batch, agents = actions.shape
        own = torch.eye(agents, device=actions.device)
        others = nn.functional.one_hot(actions, self.choices)[:, None] * (1 - own)[None, :, :, None]
        state = observations.flatten(1)[:, None].expand(-1, agents, -1)
        inputs = torch.cat([state, others.flatten(2), own.expand(batch, -1, -1)], dim=-1)
        return torch.stack([twin(inputs) for twin in self.twins])


class Masac:
    def __init__(self, agents: int, features: int, choices: int, device: torch.device) -> None:
        self.device = device
        self.actors = nn.ModuleList(mlp(features, choices) for _ in range(agents)).to(device)
        self.critics = TwinCritics(agents, features, choices).to(device)
        self.targets = copy.deepcopy(self.critics).requires_grad_(False)
        self.log_temperature = torch.full((agents,), math.log(0.05), device=device, requires_grad=True)
        self.target_entropy = TARGET_ENTROPY_SHARE * math.log(choices)
        self.critic_optimizer = torch.optim.Adam(self.critics.parameters(), LEARNING_RATE)
        self.actor_optimizer = torch.optim.Adam([*self.actors.parameters(), self.log_temperature], LEARNING_RATE)

    def policy(self, observations: Tensor) -> Categorical:
        logits = torch.stack([actor(observations[:, agent]) for agent, actor in enumerate(self.actors)], dim=1)
        return Categorical(logits=logits, validate_args=False)

    @torch.no_grad()
    def act(self, observations: np.ndarray) -> np.ndarray:
        return self.policy(torch.as_tensor(observations, device=self.device)).sample().cpu().numpy()

    def update(self, batch: Batch) -> None:
        temperature, actions = self.log_temperature.detach().exp(), batch.actions.long()
        with torch.no_grad():
            # The expectation is exact over an agent's own action and sampled over the others'.
            policy = self.policy(batch.next_observations)
            values = self.targets(batch.next_observations, policy.sample()).amin(0)
            soft_value = (policy.probs * values).sum(-1).mean(-1) + (temperature * policy.entropy()).sum(-1)
            target = batch.rewards + GAMMA * (1 - batch.terminated) * soft_value
        taken = self.critics(batch.observations, actions).take_along_dim(actions[None, :, :, None], -1).squeeze(-1)
        descend(self.critic_optimizer, (taken - target[:, None]).square().mean())

        policy = self.policy(batch.observations)
        entropy = policy.entropy()
        with torch.no_grad():
            values = self.critics(batch.observations, policy.sample()).amin(0)
        actor_loss = -((policy.probs * values).sum(-1) + temperature * entropy).mean()
        temperature_loss = (self.log_temperature * (entropy.detach() - self.target_entropy)).mean()
        descend(self.actor_optimizer, actor_loss + temperature_loss)

        with torch.no_grad():
            for slow, fast in zip(self.targets.parameters(), self.critics.parameters(), strict=True):
                slow.lerp_(fast, TAU)


def descend(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def train(envs: gym.vector.VectorEnv, agent: Masac, replay: Replay, prof: Profiler, args: argparse.Namespace) -> None:
    observations, _ = envs.reset(seed=args.seed)
    ended = np.zeros(envs.num_envs, bool)
    episodes, updates, reward = 0, 0, 0.0
    while episodes < args.episodes and not prof.should_stop:
        with prof.phase("inference"):
            actions = agent.act(observations)
        next_observations, rewards, terminated, truncated, _ = envs.step(actions)
        with prof.phase("buffer_add"):
            # An env that ended on the last step has only been reset on this one, which is no transition.
            replay.add(Batch(observations, actions, rewards, next_observations, terminated), keep=~ended)
        observations, ended = next_observations, terminated | truncated
        episodes, reward = episodes + int(ended.sum()), reward + rewards.sum()
        while updates < (replay.added - args.batch_size) // args.steps_per_update:
            with prof.phase("buffer_sample"):
                batch = replay.sample(args.batch_size, agent.device)
            with prof.phase("update"):
                agent.update(batch)
            updates += 1
    print(f"{episodes} episodes, {replay.added} transitions, {updates} updates, total reward {reward:g}")


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__.splitlines()[0], formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--env-id", default="rware-tiny-2ag-v2", help="which warehouse")
    add("--num-envs", type=count, default=1, help="envs stepped together")
    add("--vector", choices=("sync", "async"), default="sync", help="step them in turn, or in a process each")
    add("--device", default="cpu", help="cpu, cuda or cuda:N")
    add("--episodes", type=count, default=16, help="of all envs together, rounded up to a multiple of --num-envs")
    add("--episode-steps", type=count, default=500, help="length of an episode")
    add("--batch-size", type=count, default=128, help="also the transitions collected before updates start")
    add("--steps-per-update", type=count, default=16, help="transitions for each update")
    add("--seed", type=int, default=0, help="of the networks, the envs and the replay")
    args = parser.parse_args(argv)
    if args.device.startswith("cuda") and not torch.cuda.is_available():
        parser.error(f"--device {args.device}: torch finds no CUDA device")
    return args


def main(argv: list[str] | None = None) -> None:
    args = parse_arguments(argv)
    prof = Profiler(device=args.device)
    prof.describe(algorithm="MASAC", seed=args.seed, precision="fp32", batch_size=args.batch_size)
    torch.manual_seed(args.seed)
    torch.set_num_threads(1)  # networks this small gain nothing from threads, which would crowd the env workers
    vector = gym.vector.AsyncVectorEnv if args.vector == "async" else gym.vector.SyncVectorEnv
    envs = vector([partial(make_env, args.env_id, args.episode_steps)] * args.num_envs)
    try:
        shape, choices = envs.single_observation_space.shape, int(envs.single_action_space.nvec[0])
        agent, replay = Masac(*shape, choices, torch.device(args.device)), Replay(shape, args.seed)
        with prof:
            train(prof.watch_env(envs), agent, replay, prof, args)
    finally:
        envs.close()


if __name__ == "__main__":
    main()

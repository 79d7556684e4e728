"""PPO on CartPole as one hand-written loop, in the manner of CleanRL, profiled with `Profiler`."""

from __future__ import annotations

import argparse

import gymnasium as gym
import torch
from torch import nn
from torch.distributions import Categorical

from rlprof_tracking import Profiler

N_ENVS, N_STEPS, EPOCHS, MINIBATCHES, GAMMA, LAMBDA, CLIP = 4, 128, 4, 4, 0.99, 0.95, 0.2


def network(outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs))


def advantages_of(rewards: torch.Tensor, values: torch.Tensor, dones: torch.Tensor) -> torch.Tensor:
    """`values` has one row more than the others. For brevity, a time limit counts as the episode's end."""
    advantages = torch.zeros_like(values)
    for t in reversed(range(N_STEPS)):
        future = GAMMA * (1 - dones[t]) * (values[t + 1] + LAMBDA * advantages[t + 1])
        advantages[t] = rewards[t] + future - values[t]
    return advantages[:-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=30_000)
    args = parser.parse_args()
    torch.manual_seed(0)
    envs = gym.vector.SyncVectorEnv(
        [lambda: gym.make("CartPole-v1")] * N_ENVS, autoreset_mode=gym.vector.AutoresetMode.SAME_STEP
    )
    actor, critic = network(2), network(1)
    optimizer = torch.optim.Adam([*actor.parameters(), *critic.parameters()], 1e-3)

    with Profiler() as prof:
        prof.describe(algorithm="PPO", seed=0)
        envs = prof.watch_env(envs)
        observation = torch.as_tensor(envs.reset(seed=0)[0])
        for _ in range(args.steps // (N_ENVS * N_STEPS)):
            if prof.should_stop:
                break
            rollout = []
            for _ in range(N_STEPS):
                with prof.phase("inference"), torch.no_grad():
                    policy = Categorical(logits=actor(observation))
                    action = policy.sample()
                    log_prob = policy.log_prob(action)
                after, reward, terminated, truncated, _ = envs.step(action.numpy())
                with prof.phase("buffer_add"):
                    outcome = torch.tensor(reward).float(), torch.tensor(terminated | truncated).float()
                    rollout.append((observation, action, log_prob, *outcome))
                    observation = torch.as_tensor(after)

            with prof.phase("buffer_add"), torch.no_grad():
                observations, actions, log_probs, rewards, dones = map(torch.stack, zip(*rollout, strict=True))
                values = critic(torch.cat([observations, observation[None]]))[..., 0]
                advantages = advantages_of(rewards, values, dones)
                data = [
                    x.flatten(0, 1) for x in (observations, actions, log_probs, advantages, advantages + values[:-1])
                ]

            with prof.phase("update"):
                for _ in range(EPOCHS):
                    for rows in torch.randperm(N_ENVS * N_STEPS).chunk(MINIBATCHES):
                        seen, taken, old_log_prob, advantage, target = (x[rows] for x in data)
                        advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
                        ratio = (Categorical(logits=actor(seen)).log_prob(taken) - old_log_prob).exp()
                        gain = torch.min(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage).mean()
                        optimizer.zero_grad()
                        (0.5 * (critic(seen)[:, 0] - target).square().mean() - gain).backward()
                        optimizer.step()
    envs.close()


if __name__ == "__main__":
    main()

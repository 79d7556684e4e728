"""DQN on CartPole in Lightning. The callback finds the env that the agent holds."""

from __future__ import annotations

import argparse
import copy
import random
from collections import deque
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

import rlprof_tracking
from rlprof_tracking.lightning import ProfilerCallback


class Agent:
    def __init__(self, seed: int) -> None:
        self.env = gym.make("CartPole-v1")
        self.observation, _ = self.env.reset(seed=seed)
        self.replay: deque[tuple[Any, ...]] = deque(maxlen=20_000)

    @torch.no_grad()
    def play(self, network: nn.Module, epsilon: float, device: torch.device) -> None:
        with rlprof_tracking.phase("inference"):
            greedy = int(network(torch.as_tensor(self.observation, device=device)).argmax())
        action = random.randrange(2) if random.random() < epsilon else greedy
        after, reward, terminated, truncated, _ = self.env.step(action)
        with rlprof_tracking.phase("buffer_add"):
            self.replay.append((self.observation, action, float(reward), after, terminated))
        self.observation = self.env.reset()[0] if terminated or truncated else after


class Replay(IterableDataset[tuple[Any, ...]]):
    def __init__(self, agent: Agent) -> None:
        self.agent = agent

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        while True:
            yield random.choice(self.agent.replay)


class DQN(pl.LightningModule):
    def __init__(self, seed: int) -> None:
        super().__init__()
        self.q = nn.Sequential(nn.Linear(4, 128), nn.ReLU(), nn.Linear(128, 2))
        self.target = copy.deepcopy(self.q).requires_grad_(False)
        self.agent = Agent(seed)
        for _ in range(200):
            self.agent.play(self.q, 1.0, self.device)

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        self.agent.play(self.q, max(0.05, 1 - self.global_step / 2000), self.device)
        observations, actions, rewards, afters, terminated = batch
        target = rewards.float() + 0.99 * ~terminated * self.target(afters).amax(1)
        loss = nn.functional.smooth_l1_loss(self.q(observations).gather(1, actions[:, None])[:, 0], target)
        if self.global_step % 100 == 0:
            self.target.load_state_dict(self.q.state_dict())
        self.log("loss", loss)
        return loss

    def train_dataloader(self) -> DataLoader[tuple[Any, ...]]:
        return DataLoader(Replay(self.agent), batch_size=32)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.q.parameters(), 1e-3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3000)
    args = parser.parse_args()
    pl.seed_everything(0)
    trainer = pl.Trainer(max_steps=args.steps, callbacks=[ProfilerCallback()], enable_progress_bar=False)
    trainer.fit(DQN(seed=0))


if __name__ == "__main__":
    main()

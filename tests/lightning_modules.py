"""Small modules with planted costs, for either of Lightning's two packages."""

import lightning.pytorch
import torch
from torch.utils.data import DataLoader, Dataset

from tests.planted import Stopwatch

QUIET = {"enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
BARE = {**QUIET, "logger": False, "enable_checkpointing": False}


class Data(Dataset):
    def __init__(self, size, timer=None, ms=0):
        self.size, self.timer, self.ms = size, timer or Stopwatch(), ms

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.timer.spend("data_wait", self.ms)
        return torch.full((4,), index / self.size)


class Steps:
    def __init__(self, timer=None, size=40, data_ms=0, step_ms=0, eval_ms=0, manual=False, slow_rank=None):
        super().__init__()
        self.timer, self.size, self.slow_rank = timer or Stopwatch(), size, slow_rank
        self.data_ms, self.step_ms, self.eval_ms = data_ms, step_ms, eval_ms
        self.first, self.second = torch.nn.Linear(4, 8), torch.nn.Linear(8, 1)
        self.automatic_optimization = not manual

    def loss(self, batch):
        return self.second(torch.dropout(self.first(batch), 0.2, self.training)).square().mean()

    def training_step(self, batch, index):
        self.timer.spend("update", self.step_ms)
        self.log("index", float(index))
        if self.automatic_optimization:
            return self.loss(batch)
        for optimizer in self.optimizers():
            optimizer.zero_grad()
            self.manual_backward(self.loss(batch))
            optimizer.step()
        return None

    def validation_step(self, batch, index):
        self.timer.spend("eval", self.eval_ms)

    def train_dataloader(self):
        ms = self.data_ms if self.slow_rank in (None, self.global_rank) else 0
        return DataLoader(Data(self.size, self.timer, ms))

    def val_dataloader(self):
        return DataLoader(Data(4))

    def configure_optimizers(self):
        if self.automatic_optimization:
            return torch.optim.SGD(self.parameters(), 0.01)
        return [torch.optim.SGD(layer.parameters(), 0.01) for layer in (self.first, self.second)]


class Module(Steps, lightning.pytorch.LightningModule):
    pass

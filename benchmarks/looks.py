"""What the looks at the shape of the work cost in SB3's PPO on CartPole.

    python benchmarks/looks.py [SECONDS]

A difference between two runs would drown in noise. So this makes looks follow each other without a gap in every other
rollout, which gives the cost of one look, and then counts how many an ordinary run takes.
"""

from __future__ import annotations

import statistics
import sys
import tempfile
import time
from typing import Any
from unittest import mock

import torch
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback

from rlprof_tracking.measure.shape.looks import Shape
from rlprof_tracking.sb3 import ProfilerCallback


class Turns(BaseCallback):
    """Notes the CPU time and the looks of each iteration."""

    def __init__(self, seconds: float, alternates: bool) -> None:
        super().__init__()
        self.looks = 0
        self.marks: list[tuple[float, int]] = []
        self._ends_s = time.perf_counter() + seconds
        self._alternates = alternates
        self._shape: Shape | None = None

    def rest(self, shape: Shape) -> None:
        _REST(shape)
        self.looks += 1
        self._shape = shape
        if self._alternates and len(self.marks) % 2:
            self._look_again()

    def _look_again(self) -> None:
        if self._shape is not None:
            self._shape.hurry()
            self._shape._stopwatch.hurry_tasks()

    def _on_rollout_start(self) -> None:
        self.marks.append((time.thread_time(), self.looks))
        if self._alternates and len(self.marks) % 2:
            self._look_again()

    def _on_step(self) -> bool:
        return time.perf_counter() < self._ends_s


_REST = Shape._rest


def iterations(seconds: float, **settings: Any) -> list[tuple[float, int]]:
    turns = Turns(seconds, **settings)
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(Shape, "_rest", lambda shape: turns.rest(shape)):
        profiler = ProfilerCallback(log_dir=folder, trackers=[], verbose=0)
        PPO("MlpPolicy", "CartPole-v1", n_steps=256, device="cpu").learn(10**9, [turns, profiler])
    pairs = zip(turns.marks[2:], turns.marks[3:], strict=False)
    return [(after[0] - before[0], after[1] - before[1]) for before, after in pairs]


def main() -> None:
    seconds = float(sys.argv[1]) if sys.argv[1:] else 30
    torch.set_num_threads(1)
    timed = iterations(seconds, alternates=True)
    pairs = zip(timed[::2], timed[1::2], strict=False)
    look_s = statistics.median((one[0] - other[0]) / (one[1] - other[1]) for one, other in pairs)
    cpu_s, looks = map(sum, zip(*iterations(seconds, alternates=False), strict=True))
    share_pct = 100 * looks * look_s / cpu_s
    print(f"A look takes {1000 * look_s:.2f} ms; {looks} in {cpu_s:.0f} s of CPU time are {share_pct:.2f} %.")


if __name__ == "__main__":
    main()

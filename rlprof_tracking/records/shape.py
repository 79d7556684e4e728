"""The shape of the work, as `Window.shape` holds it: how often networks are called, and on how much at a time.

A round is what a loop does up to its next env step (`ACTING`) or its next gradient step (`LEARNING`). Only a few
rounds are looked at, so their amounts mean something only when divided by each other.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

ACTING = "acting"
LEARNING = "learning"

#: These two are counted throughout the run. A rollout is a stretch of env steps that an update follows.
GRADIENT_STEPS = "gradient_steps"
ROLLOUTS = "rollouts"

# What a line may do with a network.
LOOPED = "looped"  #: it calls it several times in a round, on different inputs
REPEATED = "repeated"  #: it computes what has just been computed
REREAD = "reread"  #: it passes the sequence of the call before, with one item more


class Rounds(NamedTuple):
    """The sums over some rounds of one stage."""

    rounds: int = 0
    batches: int = 0  #: the rounds that called a network; in learning, with gradients
    batch_rows: int = 0  #: what went through one network in those rounds
    calls: int = 0  #: of the network that each round called most often
    rows: int = 0  #: in these calls
    network_ns: int = 0  #: in all networks
    multiplies: int = 0  #: in all their linear and convolutional layers
    outputs: int = 0  #: the numbers that came out of those layers
    copied_bytes: int = 0  #: of large JAX arrays that were replaced by new ones

    def to_shape(self, stage: str) -> dict[str, int]:
        return {f"{stage}/{name}": amount for name, amount in self._asdict().items() if amount}

    @classmethod
    def from_shape(cls, shape: Mapping[str, int], stage: str) -> Rounds:
        return cls(*(shape.get(f"{stage}/{name}", 0) for name in cls._fields))


def line_key(stage: str, habit: str, where: str) -> str:
    """For the time, in ns, of the calls that the line at `where` makes in that way."""
    return f"{stage}/{habit}@{where}"


def lines_with(shape: Mapping[str, int], stage: str, habit: str) -> dict[str, int]:
    prefix = line_key(stage, habit, "")
    return {key.removeprefix(prefix): time_ns for key, time_ns in shape.items() if key.startswith(prefix)}

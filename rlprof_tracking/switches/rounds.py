"""Decides which switches are on in which turn.

One switch at a time would give each only a few of a slow script's iterations. So within a round, each safe switch is
on in half of the turns, and any two of them are on together in a quarter. Every turn then tells of every switch.
"""

from __future__ import annotations

import random
from collections.abc import Sequence

from rlprof_tracking.analysis.findings.effects import CHANGES_LEARNING
from rlprof_tracking.switches.table import BY_NAME


def plan_round(names: Sequence[str], chance: random.Random) -> list[list[str]]:
    """The switches of each turn, in random order. One turn is the control, which has none."""
    # One that changes learning also changes what the others are worth, so it has a turn to itself.
    alone = [name for name in names if BY_NAME[name].effect == CHANGES_LEARNING]
    mixed = [name for name in names if name not in alone]
    size = 2 ** len(mixed).bit_length()
    columns = dict(zip(mixed, chance.sample(range(1, size), len(mixed)), strict=True))
    # These are the rows of a Hadamard matrix.
    turns = [[name for name in mixed if (row & columns[name]).bit_count() % 2] for row in range(size)]
    turns = [without_replaced(turn) for turn in turns] + [[name] for name in alone]
    chance.shuffle(turns)
    return turns


def without_replaced(names: Sequence[str]) -> list[str]:
    replaced = {BY_NAME[name].replaces for name in names}
    return [name for name in names if name not in replaced]

"""What a timer stands for, and the rules that say where its time is booked."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from rlprof_tracking.records.keys import safe_name

ENV_PHASES = ("env_step", "env_reset")
#: What an evaluation is made of. Within `eval`, these stay `eval`.
_PART_OF_EVALUATION = (*ENV_PHASES, "inference")


@dataclass(frozen=True, eq=False)
class Span:
    """What a piece of code is, such as `Span("update", "backward")`."""

    phase: str
    part: str | None = None
    within: tuple[str, ...] | None = None  #: the only phases that it takes time from
    updates: int = 0  #: how many updates one call is
    counted: bool = True  #: whether entering it is a call of its phase
    layer: str | None = None  #: for the `step` of an env or a wrapper
    is_inner: bool = False  #: such a layer is not the outermost
    pool: int = 0  #: for the outermost layer of an env with workers: which of the run's pools that is, from 1

    def __post_init__(self) -> None:
        if self.part is not None:  # it is often the name of a class or a function of the user's
            object.__setattr__(self, "part", safe_name(self.part))


class Place(NamedTuple):
    """Where time is booked, with as much of the way there as the rules need."""

    phase: str = "other"
    part: str | None = None
    layer: str | None = None
    pool: int = 0
    in_evaluation: bool = False
    in_reset: bool = False
    in_step: bool = False


def place_of(span: Span, outer: Place) -> Place:
    """Where the time goes when `span` is entered from `outer`. The innermost span wins, with a few exceptions."""
    if span.within is not None and outer.phase not in span.within:
        return outer
    if span.layer is not None and span.is_inner != outer.in_step:
        return outer  # inner layers count only during a step, and an outermost layer only outside one
    if outer.in_reset and span.phase in ENV_PHASES:
        return outer
    inner = outer._replace(
        in_evaluation=outer.in_evaluation or span.phase == "eval",
        in_reset=outer.in_reset or span.phase == "env_reset",
        in_step=outer.in_step or span.layer is not None,
    )
    if outer.in_evaluation and span.phase in _PART_OF_EVALUATION:
        return inner
    return inner._replace(phase=span.phase, part=span.part, layer=span.layer, pool=outer.pool or span.pool)


def is_call(span: Span, outer: Place, inner: Place) -> bool:
    """Whether going from `outer` to `inner` counts as a call of the phase."""
    return span.counted and not span.is_inner and inner.phase != outer.phase


def updates_made(span: Span, outer: Place, inner: Place) -> int:
    """A job's driver that only polls never leaves `wait`, so there a change of the part is enough."""
    is_new_wait = span.phase == "wait" and inner != outer
    return span.updates if is_new_wait or is_call(span, outer, inner) else 0

"""What the sampler stores: the code in which time went, and the stalls."""

from __future__ import annotations

from typing import Annotated, NamedTuple

import msgspec

_Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]

#: Ends a trail's calls where a line is compiled for the third time or more.
COMPILING_AGAIN = "compiling again"
#: Ends them where Python began a full garbage collection by itself.
COLLECTING = "garbage collection"
#: Ends them where torch checks the arguments or the samples of a distribution.
CHECKING = "checking a distribution"


class Caller(NamedTuple):
    """A line of the user's that calls a function of the user's."""

    file: str
    line: _Count
    function: str
    source: str
    repeats: bool  #: it makes that call in a short loop


class Trail(NamedTuple):
    """A sampled stack as it is stored: from the phase to the line that is blamed, and on into the libraries."""

    phase: str
    part: str  #: the env layer, or the part of the phase; empty for neither
    callers: tuple[str, ...]  #: the functions that lead to the line, outermost first
    file: str  #: relative to the script or the package
    line: _Count
    function: str
    source: str
    is_own: bool  #: in the user's own code, not in an installed package
    calls: tuple[str, ...]  #: what the line called, then the first function of each further library
    waiting: bool  #: the thread was blocked
    via: tuple[Caller, ...] = ()  #: the lines that lead straight to it and could be to blame instead, innermost first


class Stall(NamedTuple):
    """One that is still going on is stored again in the next window, with the same `began_ns`."""

    duration_ns: _Count
    began_ns: _Count
    steps_ago: _Count  #: env steps between its start and the end of the window
    phase: str
    stack: tuple[str, ...]  #: outermost first


def longest(stalls: list[Stall], count: int = 20) -> list[Stall]:
    """Longest first. Of a stall that was stored several times, only its whole length counts."""
    whole = {stall.began_ns: stall for stall in sorted(stalls)}
    return sorted(whole.values(), reverse=True)[:count]

"""The clocks that measuring reads, in one place so that tests can replace them."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Clock:
    now_ns: Callable[[], int] = time.perf_counter_ns  #: never steps, and is the same in every process of a machine
    now: Callable[[], float] = time.perf_counter  #: the same in seconds, which is cheaper to read and to add up
    cpu_ns: Callable[[], int] = time.process_time_ns  #: a system call, so it is read rarely
    unix_ns: Callable[[], int] = time.time_ns  #: only labels windows, since it may step

    @property
    def is_real(self) -> bool:
        """Instruments that ask the operating system for times fit no other clock."""
        return self == Clock()

"""The CPU cost of one `with prof.phase(...)`, its later accounting included, beside Lightning's `SimpleProfiler`."""

from __future__ import annotations

import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import offline  # noqa: F401

# isort: split
from lightning.pytorch.profilers import SimpleProfiler

import rlprof_tracking

SPANS, ROUNDS = 200_000, 31


def cost_us(span: Callable[[str], AbstractContextManager[Any]]) -> float:
    """The profiler sums its log whenever that is full, some twenty times in this loop."""
    began = time.process_time()
    for _ in range(SPANS):
        with span("work"):
            pass
    return (time.process_time() - began) / SPANS * 1e6


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, rlprof_tracking.Profiler(log_dir=folder, verbose=0) as prof:
        # In turns, so that the machine's noise strikes all alike.
        rounds = [
            (cost_us(SimpleProfiler().profile), cost_us(prof.phase), cost_us(rlprof_tracking.phase))
            for _ in range(ROUNDS)
        ]
    print("| span | cost | against SimpleProfiler |\n|---|--:|--:|")
    for index, name in enumerate(("SimpleProfiler.profile", "prof.phase", "rlprof_tracking.phase")):
        ratio = statistics.median(costs[index] / costs[0] for costs in rounds)
        print(f"| `{name}` | {statistics.median(costs[index] for costs in rounds):.2f} µs | {ratio:.2f} × |")


if __name__ == "__main__":
    main()

"""Reads the activity of a card's streaming multiprocessors (SMs) through NVML."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import pynvml

_GPM_GAP_NS = 100_000_000  # two samples must be further apart than this


class SmActivity:
    """How much of the time a card's SMs had work, by the counters (GPM) of Hopper and later cards.

    Utilisation only says that some kernel was running, be it one that waits for another rank.
    """

    def __init__(self, take_sample: Callable[[Any], object]) -> None:
        self._take_sample = take_sample
        self._samples = [pynvml.nvmlGpmSampleAlloc(), pynvml.nvmlGpmSampleAlloc()]  # the last one, and a spare
        self._sampled_ns: int | None = None

    def read(self, now_ns: int) -> tuple[int, float] | None:
        """When it was last read, and the active share since then."""
        since_ns = self._sampled_ns
        if since_ns is not None and now_ns - since_ns <= _GPM_GAP_NS:
            return None
        earlier, later = self._samples
        self._sampled_ns = None
        with contextlib.suppress(pynvml.NVMLError):
            self._take_sample(later)
            self._samples.reverse()
            self._sampled_ns = now_ns
            if since_ns is not None and (share := _sm_share(earlier, later)) is not None:
                return since_ns, share
        return None

    def close(self) -> None:
        with contextlib.suppress(pynvml.NVMLError):
            while self._samples:
                pynvml.nvmlGpmSampleFree(self._samples.pop())


def _sm_share(earlier: Any, later: Any) -> float | None:
    query = pynvml.c_nvmlGpmMetricsGet_t()
    query.version = pynvml.NVML_GPM_METRICS_GET_VERSION
    query.numMetrics = 1
    query.sample1 = earlier
    query.sample2 = later
    metric = query.metrics[0]
    metric.metricId = pynvml.NVML_GPM_METRIC_SM_UTIL
    pynvml.nvmlGpmMetricsGet(query)
    is_valid = metric.nvmlReturn == pynvml.NVML_SUCCESS and metric.value >= 0  # it may also be NaN
    return min(float(metric.value) / 100, 1.0) if is_valid else None

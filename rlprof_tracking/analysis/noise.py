"""How far a run's cost per step is uncertain, judged by its own windows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from rlprof_tracking.records.window import Window, add_windows

#: With fewer windows the noise is unknown.
MIN_WINDOWS = 5
CONFIDENCE = 0.95
_MAX_BATCHES = 16


@dataclass(frozen=True)
class Noise:
    error: float  #: the standard error
    freedom: float  #: the degrees of freedom behind it

    def relative_to(self, value: float) -> Noise:
        return Noise(self.error / value, self.freedom)


def whole_windows(series: Sequence[Window]) -> list[Window]:
    """`series` with each scrap, as at the end of a run, joined to its neighbour: a scrap is no sample of its own."""
    total = sum(window.wall_ns for window in series)
    # Weighted by time, so that many scraps do not set the standard.
    usual = sum(window.wall_ns**2 for window in series) / total if total else 0
    joined: list[Window] = []
    for window in series:
        if joined and min(window.wall_ns, joined[-1].wall_ns) < usual / 2:
            joined[-1] = add_windows([joined[-1], window])
        elif window.wall_ns:
            joined.append(window)
    return joined


def batches(windows: Sequence[Window]) -> list[Window]:
    """Neighbouring windows are alike, or alternate between rollout and update. Long batches of them do neither."""
    count = min(len(windows), _MAX_BATCHES)
    edges = [index * len(windows) // count for index in range(count + 1)] if count else []
    return [add_windows(windows[start:end]) for start, end in pairwise(edges)]


def ratio_noise(amounts: Sequence[float], steps: Sequence[float]) -> Noise | None:
    """The noise of `sum(amounts) / sum(steps)`, from one pair for each batch."""
    count, total = len(steps), sum(steps)
    if count < MIN_WINDOWS or not total:
        return None
    ratio = sum(amounts) / total
    residuals = [amount - ratio * done for amount, done in zip(amounts, steps, strict=True)]
    squares = sum(residual**2 for residual in residuals)
    # A run that drifts holds fewer independent samples than batches.
    likeness = max(sum(a * b for a, b in pairwise(residuals)) / squares, 0.0) if squares else 0.0
    independent = max(count * (1 - likeness) / (1 + likeness), 2.0)
    return Noise(math.sqrt(squares * count / (independent - 1)) / total, independent - 1)


def margin(*noises: Noise) -> float:
    """Half the confidence interval of one figure, or of the difference of two (Welch's method)."""
    from scipy.special import stdtrit

    variance = sum(noise.error**2 for noise in noises)
    if not variance:
        return 0.0
    freedom = 1 / sum((noise.error**2 / variance) ** 2 / noise.freedom for noise in noises)
    return float(stdtrit(freedom, (1 + CONFIDENCE) / 2)) * math.sqrt(variance)

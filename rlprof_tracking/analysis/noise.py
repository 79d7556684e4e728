"""Whether a difference is more than noise: by the spread between runs, or else between the windows of each."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean
from typing import NamedTuple

from rlprof_tracking.records.window import Window, add_windows

#: With fewer windows the noise is unknown.
MIN_WINDOWS = 5
CONFIDENCE = 0.95
_MAX_BATCHES = 16
#: Figures that differ by less than this share are equal but for rounding.
ROUNDING = 1e-9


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
    if not windows:
        return []
    count = min(len(windows), _MAX_BATCHES)
    edges = [index * len(windows) // count for index in range(count + 1)]
    return [add_windows(windows[start:end]) for start, end in pairwise(edges)]


def ratio_noise(amounts: Sequence[float], steps: Sequence[float]) -> Noise | None:
    """The noise of `sum(amounts) / sum(steps)`, from one pair for each batch."""
    count = len(steps)
    total = sum(steps)
    if count < MIN_WINDOWS or not total:
        return None
    ratio = sum(amounts) / total
    residuals = [amount - ratio * done for amount, done in zip(amounts, steps, strict=True)]
    squares = sum(residual**2 for residual in residuals)
    # A run that drifts holds fewer independent samples than batches.
    neighbour_products = sum(a * b for a, b in pairwise(residuals))
    correlation = max(neighbour_products / squares, 0.0) if squares else 0.0
    independent = max(count * (1 - correlation) / (1 + correlation), 2.0)
    freedom = independent - 1
    error = math.sqrt(squares * count / freedom) / total
    return Noise(error, freedom)


def margin(*noises: Noise, comparisons: int = 1) -> float:
    """Half the confidence interval of one figure, or of the difference of two (Welch's method).

    The intervals of so many `comparisons` hold all together (Bonferroni's method).
    """
    from scipy.special import stdtrit

    variance = sum(noise.error**2 for noise in noises)
    if not variance:
        return 0.0
    freedom = 1 / sum((noise.error**2 / variance) ** 2 / noise.freedom for noise in noises)
    tail = (1 - CONFIDENCE) / 2 / comparisons
    quantile = float(stdtrit(freedom, 1 - tail))
    return quantile * math.sqrt(variance)


@dataclass(frozen=True)
class Scatter:
    """One figure of some runs that share their settings."""

    centre: float
    deviations: Sequence[float]  #: of each run from the centre
    within: Noise | None = None  #: of a single run, by its windows

    @classmethod
    def of(cls, values: Sequence[float], within: Noise | None = None) -> Scatter:
        centre = fmean(values)
        return cls(centre, [value - centre for value in values], within)


def run_to_run(samples: Iterable[Scatter]) -> Noise | None:
    """The noise of one run, from the samples that have several."""
    repeated = [sample.deviations for sample in samples if len(sample.deviations) > 1]
    freedom = sum(len(deviations) - 1 for deviations in repeated)
    squares = sum(deviation**2 for deviations in repeated for deviation in deviations)
    return Noise(math.sqrt(squares / freedom), freedom) if freedom else None


class Gap(NamedTuple):
    size: float
    margin: float | None
    between_runs: bool  #: whether the margin comes from repeats; otherwise it misses whatever lasts a whole run

    def exceeds_noise(self, least: float = ROUNDING) -> bool | None:
        return None if self.margin is None else abs(self.size) > max(self.margin, least)


def gap(sample: Scatter, baseline: Scatter, comparisons: int = 1, elsewhere: Noise | None = None) -> Gap:
    """How far `sample` lies above `baseline`. Two single runs are judged by the `run_to_run` noise seen `elsewhere`."""
    size = sample.centre - baseline.centre
    pair = (sample, baseline)
    pooled = run_to_run(pair) or elsewhere
    if pooled is None:
        if sample.within is None or baseline.within is None:
            return Gap(size, None, False)
        return Gap(size, margin(sample.within, baseline.within, comparisons=comparisons), False)
    # Student's interval is too narrow if the settings scatter unlike, and Welch's if one has very few runs.
    scale = math.sqrt(sum(1 / len(each.deviations) for each in pair))
    student = margin(Noise(pooled.error * scale, pooled.freedom), comparisons=comparisons)
    noise_of_means = []
    for runs in pair:
        if noise := run_to_run([runs]):
            noise_of_means.append(noise.relative_to(math.sqrt(len(runs.deviations))))
    welch = margin(*noise_of_means, comparisons=comparisons) if len(noise_of_means) == 2 else 0.0
    return Gap(size, max(student, welch), True)

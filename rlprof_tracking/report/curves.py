"""The geometry of charts of return against what was spent, in percent of their width and height."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from rlprof_tracking.analysis.compare.runs import ReturnCurve
from rlprof_tracking.analysis.history import History
from rlprof_tracking.analysis.returns import spent_in_all
from rlprof_tracking.report.charts import Tick, even_ticks, time_ticks
from rlprof_tracking.report.page import clip
from rlprof_tracking.report.text import SPENDING_HEADINGS, exact, number, spent_phrase

_RUN_COLOUR = "#3b82e0"
_LONGEST_PLAIN = 1e12


class Curve(NamedTuple):
    """One run."""

    name: str
    colour: str
    points: Sequence[tuple[float, float]]  #: what was spent, and the return
    dashes: str = "none"  #: as SVG gives them


class Stroke(NamedTuple):
    name: str
    colour: str
    path: list[str]  #: SVG path commands
    dashes: str


@dataclass(frozen=True)
class ReturnChart:
    heading: str
    strokes: list[Stroke]
    scale: list[str]  #: the labels of the returns, from the top
    ticks: list[Tick]
    target_y: float | None


class ReturnAxes:
    """Axes that hold all of `curves` and the target. At least one curve must have a point."""

    def __init__(self, curves: Sequence[Curve], measure: str, currency: str | None, target: float | None) -> None:
        self._target = target
        self._span = max(spent for curve in curves for spent, _ in curve.points) or 1.0
        means = [mean for curve in curves for _, mean in curve.points]
        self._low, self._high = _round_range(means if target is None else [*means, target])
        self._ticks = time_ticks(self._span * 3_600_000) if measure == "wall_hours" else even_ticks(self._span)
        unit = f" in {clip(currency)}" if measure == "cost" and currency else ""
        self.heading = f"Return against {SPENDING_HEADINGS[measure]}{unit}"

    def chart(self, curves: Sequence[Curve], heading: str = "") -> ReturnChart:
        strokes = [
            Stroke(curve.name, curve.colour, self._path(curve), curve.dashes) for curve in curves if curve.points
        ]
        middle = (self._low + self._high) / 2
        scale = [
            exact(float(f"{value:.7g}")) if abs(value) < _LONGEST_PLAIN else f"{value:.3g}"
            for value in (self._high, middle, self._low)
        ]
        target_y = None if self._target is None else self._y(self._target)
        return ReturnChart(heading or self.heading, strokes, scale, self._ticks, target_y)

    def _y(self, mean: float) -> float:
        return 100 * (self._high - mean) / (self._high - self._low)

    def _path(self, curve: Curve) -> list[str]:
        places = [f"{100 * spent / self._span:.1f} {self._y(mean):.1f}" for spent, mean in curve.points]
        # The first place stands twice, so that a single point is drawn as a dot.
        return [f"M{places[0]}", *(f"L{place}" for place in places)]


def _round_range(values: Sequence[float]) -> tuple[float, float]:
    """Round ends for an axis that holds the values."""
    low = min(values)
    high = max(values)
    size = max(abs(low), abs(high))
    if high - low <= max(size * 1e-5, 1e-30):  # a flat line
        padding = max(size / 10, 1)
        low -= padding
        high += padding
    step = 10.0 ** math.floor(math.log10((high - low) / 2))
    first = math.floor(low / step)
    last = math.ceil(high / step)
    if (last - first) % 2:  # so that the middle is round too
        if first:
            first -= 1
        else:
            last += 1
    return first * step, last * step


def run_charts(summary: Mapping[str, Any], history: History) -> list[ReturnChart]:
    """Against time, and against the run's cost, or else its GPU hours or its steps. Empty without returns."""
    compute = summary["compute"]
    target = summary.get("to_target", {}).get("target_return")
    ranks = history.totals()
    curve = ReturnCurve.of(history.curve, ranks)
    spent = spent_in_all(ranks)
    known = [measure for measure in ("cost", "gpu_hours", "env_steps") if spent[measure] and compute.get(measure)]
    charts = []
    for measure in ("wall_hours", *known[:1]):
        if points := curve.against(measure):
            curves = [Curve("return", _RUN_COLOUR, points)]
            axes = ReturnAxes(curves, measure, compute.get("currency"), target)
            charts.append(axes.chart(curves))
    return charts


def run_caption(summary: Mapping[str, Any]) -> str:
    """What stands under `run_charts`."""
    if summary["episode_return"] is None:
        return ""
    caption = f"The mean return of the latest episodes, up to 100, ends at {number(summary['episode_return'])}."
    result = summary.get("to_target")
    if result is None:
        return caption
    goal = f"the target of {exact(result['target_return'])} (dashed)"
    if not result["reached"]:
        return f"{caption} It did not reach {goal}."
    spent = {**result, "currency": summary["compute"].get("currency")}
    amounts = [spent_phrase(spent, measure) for measure in SPENDING_HEADINGS if result[measure] is not None]
    return f"{caption} It first reached {goal} after {', '.join(amounts)}."

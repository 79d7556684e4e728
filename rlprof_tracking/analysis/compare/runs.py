"""What a comparison keeps of each run.

A run's history takes megabytes, and hundreds of runs may be compared. So each is cut down as soon as it is read.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from rlprof_tracking.analysis.compare.grouping import seed_of, settings_of
from rlprof_tracking.analysis.compare.learning import Attempt
from rlprof_tracking.analysis.figures import figures
from rlprof_tracking.analysis.history import History
from rlprof_tracking.analysis.hotspots import hotspots
from rlprof_tracking.analysis.noise import batches, whole_windows
from rlprof_tracking.analysis.returns import SPENDING, LearningCurve, episode_return, spent_at, spent_in_all, to_target
from rlprof_tracking.records.meta import RunMeta
from rlprof_tracking.records.returns import LEAST_EPISODES
from rlprof_tracking.records.window import Window, add_windows

_FIGURES = ("steps_per_s", "updates_per_s", "idle_fraction_pct", "bottleneck_phase")
_CURVE_POINTS = 120


class Amounts(NamedTuple):
    """The fields of a window by which speeds are compared."""

    wall_ns: int
    env_steps: int
    updates: int
    phase_ns: Mapping[str, int]
    layer_ns: Mapping[str, int]

    @classmethod
    def of(cls, window: Window) -> Amounts:
        return cls(window.wall_ns, window.env_steps, window.updates, window.phase_ns, window.layer_ns)


@dataclass(frozen=True)
class RunPart:
    """A run's steady state, or all of the run."""

    wall_ns: int
    figures: Mapping[str, Any]
    job: Amounts  #: the sum of all ranks
    layers: Sequence[str]  #: outermost first
    hotspots: Sequence[Mapping[str, Any]]
    window_count: int
    batches: Sequence[Amounts]  #: of rank 0's windows

    @classmethod
    def of(cls, meta: RunMeta, ranks: Sequence[Window], series: Sequence[Window]) -> RunPart:
        all_figures = figures(ranks, meta)
        wrappers = all_figures.get("env", {}).get("wrappers", ())
        job = add_windows(ranks)
        # A trainer's windows are whole steps, however much their lengths differ.
        windows = series if meta.timed_by_trainer else whole_windows(series)
        return cls(
            wall_ns=ranks[0].wall_ns,
            figures={key: all_figures[key] for key in _FIGURES},
            job=Amounts.of(job),
            layers=[wrapper["name"] for wrapper in wrappers],
            hotspots=hotspots(job),
            window_count=len(windows),
            batches=[Amounts.of(batch) for batch in batches(windows)],
        )


class ReturnCurve(NamedTuple):
    """Enough of a learning curve to draw it."""

    means: Sequence[float]
    spent: Mapping[str, Sequence[float | None]]  #: by the keys of `SPENDING`: what the job had spent at each mean

    @classmethod
    def of(cls, curve: LearningCurve, ranks: Sequence[Window]) -> ReturnCurve:
        """The means of a run's first few episodes swing widely and reach no target, so they are left out."""
        outline = [point for point in curve.outline(_CURVE_POINTS) if point.episodes]
        points = [point for point in outline if point.episodes >= LEAST_EPISODES] or outline
        spent = [spent_at(point, ranks) for point in points]
        by_measure = {measure: [amounts[measure] for amounts in spent] for measure in SPENDING}
        return cls([point.mean for point in points], by_measure)

    def against(self, measure: str) -> list[tuple[float, float]]:
        """Pairs of what was spent and the return."""
        pairs = zip(self.spent[measure], self.means, strict=True)
        return [(spent, mean) for spent, mean in pairs if spent is not None]


class ComparedRun:
    """A run as it is compared. `target` must be the comparison's, if that has one."""

    def __init__(self, name: str, meta: RunMeta, history: History, target: float | None) -> None:
        ranks = history.totals()
        self.name = name
        self.meta = meta
        self.settings = settings_of(meta, ranks)
        #: Equal for a run and its copy.
        self.identity = hash(str((meta.name, meta.started_unix_ms, meta.settings, meta.tags, ranks)))

        self.whole = RunPart.of(meta, ranks, history.series())
        self.steady: RunPart | None = None
        if steady_ranks := history.steady_totals(meta.framework):
            self.steady = RunPart.of(meta, steady_ranks, history.steady_series(meta.framework))

        self.has_returns = bool(history.curve.points)
        self.episode_return = episode_return(ranks)
        self.curve = ReturnCurve.of(history.curve, ranks)
        self.spent = spent_in_all(ranks)
        self.currency = next(iter(ranks[0].cost), None)

        self.target = target
        self.to_target: dict[str, Any] | None = None
        self.attempt = Attempt(None, self.spent, self.currency)
        if target is not None:
            self.to_target = to_target(history.curve, ranks, target)
            self.attempt = Attempt.of(history.curve, ranks, target, seed_of(meta))

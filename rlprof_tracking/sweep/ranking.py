"""The comparison that ends a sweep: a row for each combination, and which was best."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rlprof_tracking.analysis.compare import compare_groups
from rlprof_tracking.analysis.compare.grouping import is_seed
from rlprof_tracking.analysis.compare.groups import RunGroup, Yardstick, typical
from rlprof_tracking.analysis.compare.learning import shared_target
from rlprof_tracking.analysis.compare.pace import Pace, common_unit
from rlprof_tracking.analysis.compare.runs import ComparedRun
from rlprof_tracking.analysis.history import History
from rlprof_tracking.records.meta import RunMeta
from rlprof_tracking.report.comparison_verdict import verdict
from rlprof_tracking.sweep.grid import Combination, label_of

_BASES = {"env_step": "steps_per_s", "update": "updates_per_s", "run": "time"}
#: Combinations whose step counts are within this ratio did the same work.
_SAME_WORK = 1.1


@dataclass(frozen=True)
class Trial:
    """One repeat of a combination."""

    combination: Combination
    repeat: int
    status: str  #: "finished", "failed" or "timed_out"
    reason: str | None
    run_dir: str
    log: str  #: the command's stderr
    run: tuple[RunMeta, History] | None = None  #: if it finished
    reused: bool = False  #: whether an earlier start of the sweep ran it

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("combination", "run")}


def compare_sweep(trials: Sequence[Trial], target: float | None = None) -> dict[str, Any]:
    """The first combination that finished is the baseline. Combinations that differ only in a seed are one group.

    The best is the one that reaches the target cheapest, or else the fastest.
    """
    if target is None:
        target = shared_target(trial.run[0] for trial in trials if trial.run)
    combinations = _by_combination(trials)
    unit, repeats = _measure(combinations, target)
    finished = [group for group in repeats if group.paces]
    yardstick = Yardstick(finished, max(len(finished) - 1, 1))
    rows = [_row(own_trials) for own_trials in combinations]
    paces_by_group: dict[str, list[Pace]] = {}
    for row, own_repeats in zip(rows, repeats, strict=True):
        if own_repeats.paces:
            row.update(_figures(own_repeats, finished[0], yardstick))
            row["group"] = _group_name(row["settings"])
            paces_by_group.setdefault(row["group"], []).extend(own_repeats.paces)
    groups = [RunGroup(name, paces) for name, paces in paces_by_group.items()]
    comparison = compare_groups(groups, unit, target)
    done = [row for row in rows if row["status"] == "finished"]
    return {
        **comparison,
        "verdict": verdict(comparison) if groups else "No run finished.",
        "basis": _BASES[unit],
        "combinations": rows,
        "baseline": done[0]["settings"] if done else None,
        **_best(comparison, done),
        "notes": [*_notes(done, _BASES[unit]), *_gpus_not_used(trials), *comparison["notes"]],
    }


def _by_combination(trials: Sequence[Trial]) -> list[list[Trial]]:
    by_values: dict[tuple[str, ...], list[Trial]] = {}
    for trial in trials:
        values = tuple(trial.combination.settings.values())
        by_values.setdefault(values, []).append(trial)
    return list(by_values.values())


def _best(comparison: Mapping[str, Any], rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """The fastest combination of the group that won."""
    winner = comparison["cheapest"] or comparison["fastest"]
    if winner is None:
        return {"best": None, "best_by": None, "best_beyond_noise": None}
    members = [row for row in rows if row["group"] == winner["name"]]
    best = max(members, key=lambda row: row["speedup"])
    return {
        "best": best["settings"],
        "best_by": "target" if comparison["cheapest"] else "speed",
        "best_beyond_noise": winner["ahead_of_all"],
    }


def _group_name(settings: Mapping[str, str]) -> str:
    return label_of({name: value for name, value in settings.items() if not is_seed(name)}) or "one setting"


def _measure(combinations: Sequence[Sequence[Trial]], target: float | None) -> tuple[str, list[RunGroup]]:
    """What the speeds count, and each combination's finished repeats. If some run has no steps, whole runs count."""
    runs_by_combination = [
        [ComparedRun(trial.run_dir, *trial.run, target) for trial in trials if trial.run] for trials in combinations
    ]
    all_runs = [run for runs in runs_by_combination for run in runs]
    unit = common_unit(all_runs)
    if not all_runs or not all(Pace(run, unit).rate for run in all_runs):
        unit = "run"
    groups = []
    for trials, runs in zip(combinations, runs_by_combination, strict=True):
        name = label_of(trials[0].combination.settings)
        groups.append(RunGroup(name, [Pace(run, unit) for run in runs]))
    return unit, groups


def _row(trials: Sequence[Trial]) -> dict[str, Any]:
    finished = sum(trial.run is not None for trial in trials)
    return {
        "settings": dict(trials[0].combination.settings),
        "status": "finished" if finished else trials[-1].status,
        "reason": None if finished else trials[-1].reason,
        "finished_repeats": finished,
        "runs": [trial.to_json() for trial in trials],
    }


def _figures(repeats: RunGroup, baseline: RunGroup, yardstick: Yardstick) -> dict[str, Any]:
    """The folder and the steps are those of the median repeat; of an even number, the slower of the middle two."""
    by_speed = sorted(repeats.paces, key=lambda pace: pace.rate or 0)
    median = by_speed[(len(by_speed) - 1) // 2]
    figures = repeats.figures()
    speed = yardstick.speed(repeats, baseline)
    return {
        "run_dir": median.name,
        "total_time_ms": typical(pace.run.whole.wall_ns / 1e6 for pace in repeats.paces),
        "env_steps": median.run.whole.job.env_steps,
        "is_steady": all(pace.is_steady for pace in repeats.paces),
        "speedup": speed["speedup"],
        "speedup_range": speed["speedup_range"] if speed["noise_from"] == "runs" else None,
        **{key: figures[key] for key in ("steps_per_s", "updates_per_s", "idle_fraction_pct", "bottleneck_phase")},
    }


def _gpus_not_used(trials: Sequence[Trial]) -> list[str]:
    """SB3 falls back to the CPU without a word."""
    notes = []
    for trial in trials:
        if trial.run and not trial.run[0].on_gpu:
            for name, value in trial.combination.settings.items():
                if value.partition(":")[0] == "cuda":
                    notes.append(f"runs with {name}={value} used no GPU")
    return list(dict.fromkeys(notes))


def _notes(rows: Sequence[dict[str, Any]], basis: str) -> Iterator[str]:
    if rows and basis == "time":
        yield "some runs counted no steps, so speed-ups compare whole times"
        return
    steps = [row["env_steps"] for row in rows]
    if steps and max(steps) > _SAME_WORK * min(steps):
        yield f"the runs made from {min(steps):,} to {max(steps):,} steps, so compare their rates, not their times"
    for row in rows:
        if not row["is_steady"]:
            yield f"{label_of(row['settings'])} ended during warm-up, so its rate is not that of training"

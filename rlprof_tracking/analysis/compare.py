"""Runs beside the first of them: speed, cost per step, settings and noise."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rlprof_tracking.analysis.compute import compute_report
from rlprof_tracking.analysis.figures import figures
from rlprof_tracking.analysis.history import History
from rlprof_tracking.analysis.metrics import run_params
from rlprof_tracking.analysis.noise import MIN_WINDOWS, Noise, batches, margin, ratio_noise, whole_windows
from rlprof_tracking.records.keys import PREFIX
from rlprof_tracking.records.meta import RunMeta
from rlprof_tracking.records.window import Window, add_windows

#: Figures that differ by less than this share are equal but for rounding.
_ROUNDING = 1e-9
_MAX_LOG_MARGIN = 20.0


@dataclass(frozen=True)
class _Cost:
    ms: float  #: of wall time, per step of the job
    noise: Noise | None


class _Judged:
    """The part of a run that is compared: its steady state, or all of it if that has no steps."""

    def __init__(self, name: str, meta: RunMeta, history: History, counter: str) -> None:
        self.name, self.meta = name, meta
        steady = history.steady_totals(meta.framework)
        self.is_steady = any(getattr(rank, counter) for rank in steady)
        self.ranks = steady if self.is_steady else history.totals()
        self.figures = figures(self.ranks, meta)
        self.rate: float | None = self.figures["steps_per_s" if counter == "env_steps" else "updates_per_s"]
        self.windows = whole_windows(history.steady_series(meta.framework) if self.is_steady else history.series())
        self._batches, self._job = batches(self.windows), add_windows(self.ranks)
        self._steps = [getattr(batch, counter) for batch in self._batches]
        self.total = self._cost(lambda window: window.wall_ns)
        self.phases = self._costs("phase_ns", sorted(self._job.phase_ns))
        self.layers = self._costs("layer_ns", [row["name"] for row in self.figures.get("env", {}).get("wrappers", ())])

    def _cost(self, amount_ns: Callable[[Window], int]) -> _Cost | None:
        if not self.rate:
            return None
        ms = amount_ns(self._job) / self._job.wall_ns * 1000 / self.rate
        amounts = [amount_ns(batch) for batch in self._batches]
        noise = ratio_noise(amounts, self._steps)
        if noise is None or not sum(amounts):
            return _Cost(ms, None)
        # The windows are rank 0's alone; their relative noise stands for the job's.
        return _Cost(ms, Noise(noise.error * sum(self._steps) / sum(amounts) * ms, noise.freedom))

    def _costs(self, table: str, names: Sequence[str]) -> dict[str, _Cost]:
        def cost_of(name: str) -> _Cost | None:
            return self._cost(lambda window: getattr(window, table).get(name, 0))

        return {name: cost for name in names if (cost := cost_of(name))}


def compare_runs(runs: Sequence[tuple[str, RunMeta, History]]) -> dict[str, Any]:
    """The result of `rlprof compare --json`, from each run's name, metadata and history. The first is the baseline.

    A step is an env step, or an update if no run has env steps. What cannot be known is `None`.
    """
    if not runs:
        raise ValueError("there is no run to compare")
    totals = [rank for _, _, history in runs for rank in history.totals()]
    by_update = not any(rank.env_steps for rank in totals) and any(rank.updates for rank in totals)
    judged = [_Judged(name, meta, history, "updates" if by_update else "env_steps") for name, meta, history in runs]
    return {
        "unit": "update" if by_update else "env_step",
        "runs": [_entry(run, judged[0]) for run in judged],
        "settings": _differing([_settings(run) for run in judged]),
        "notes": list(_notes(judged, "updates" if by_update else "env steps")),
    }


def _entry(run: _Judged, first: _Judged) -> dict[str, Any]:
    def against_first(costs: Mapping[str, _Cost], baseline: Mapping[str, _Cost]) -> dict[str, Any]:
        return {
            name: {"ms_per_step": cost.ms, "beyond_noise": None if run is first else _differ(cost, baseline.get(name))}
            for name, cost in costs.items()
        }

    speedup = run.rate / first.rate if first.rate and run.rate is not None else None
    noise, first_noise = _relative_noise(run), _relative_noise(first)
    bounds = beyond = None
    if run is not first and speedup and noise and first_noise:
        spread = math.exp(min(margin(noise, first_noise), _MAX_LOG_MARGIN))
        bounds = [speedup / spread, speedup * spread]
        beyond = bounds[0] > 1 + _ROUNDING or bounds[1] < 1 - _ROUNDING
    return {
        "name": run.name,
        "steps_per_s": run.figures["steps_per_s"],
        "speedup": speedup,
        "speedup_range": bounds,
        "beyond_noise": beyond,
        "noise_pct": 100 * margin(noise) if noise else None,
        "windows": len(run.windows),
        "basis": "steady" if run.is_steady else "whole_run",
        "status": run.meta.status,
        "device": run.meta.device,
        "ms_per_step": run.total.ms if run.total else None,
        **{key: run.figures[key] for key in ("updates_per_s", "idle_fraction_pct", "bottleneck_phase")},
        "phases": against_first(run.phases, first.phases),
        "layers": against_first(run.layers, first.layers),
    }


def _relative_noise(run: _Judged) -> Noise | None:
    return run.total.noise.relative_to(run.total.ms) if run.total and run.total.noise else None


def _differ(cost: _Cost, baseline: _Cost | None) -> bool | None:
    if baseline is None or cost.noise is None or baseline.noise is None:
        return None
    return abs(cost.ms - baseline.ms) > max(margin(cost.noise, baseline.noise), baseline.ms * _ROUNDING)


def _settings(run: _Judged) -> dict[str, Any]:
    settings = {key.removeprefix(PREFIX): value for key, value in run_params(run.meta).items()}
    settings["gpu_model"] = compute_report(run.ranks, run.meta).get("gpu_model")
    settings["env_layers"] = ", ".join(map(str, run.meta.env.get("layers", ()))) or None
    settings.update({f"tag/{name}": value for name, value in run.meta.tags.items()})
    # These name a run, so they always differ.
    return {key: value for key, value in settings.items() if key != "run_name" and not key.startswith("slurm/")}


def _differing(settings: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    columns = {key: [run.get(key) for run in settings] for key in sorted({key for run in settings for key in run})}
    return {key: values for key, values in columns.items() if any(value != values[0] for value in values)}


def _notes(runs: Sequence[_Judged], steps: str) -> Iterator[str]:
    for run in runs:
        if not run.rate:
            yield f"{run.name} has no {steps}"
        elif not run.is_steady:
            yield f"{run.name} has no steady state, so its figures are those of its warm-up"
        if run.meta.status not in ("finished", "stopped"):
            yield f"{run.name} has the status {run.meta.status}"
    if short := [run.name for run in runs if run.rate and len(run.windows) < MIN_WINDOWS]:
        yield (
            f"the noise of {', '.join(short)} is unknown: it takes {MIN_WINDOWS} windows after warm-up; "
            "run longer or lower interval_s"
        )


def slower_runs(comparison: Mapping[str, Any], limit_pct: float) -> dict[str, float]:
    """By name, how many percent below the first run's rate each run is, where that is more than `limit_pct`.

    Raises `ValueError` if a speed-up is unknown, since passing in silence would hide a broken check.
    """
    slower = {}
    for run in comparison["runs"]:
        if run["speedup"] is None:
            raise ValueError(f"cannot tell whether a run is slower: {run['name']} has no measured steps")
        if (loss_pct := 100 * (1 - run["speedup"])) > limit_pct + _ROUNDING:
            slower[run["name"]] = loss_pct
    return slower

"""Windows as trackers and alert rules see them: flat metrics under the public keys."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from rlprof_tracking.analysis.compute import compute_report, held_ns, recoverable, spending, spent_pct
from rlprof_tracking.analysis.figures import figures, steps_per_s, wasted_pct
from rlprof_tracking.analysis.findings import can_judge, find
from rlprof_tracking.analysis.findings.base import Steady
from rlprof_tracking.analysis.findings.env import slow_layers
from rlprof_tracking.analysis.history import History
from rlprof_tracking.analysis.hotspots import hotspot_text, hotspots
from rlprof_tracking.analysis.phases import percent
from rlprof_tracking.analysis.returns import episode_return, to_target
from rlprof_tracking.analysis.roles import as_job
from rlprof_tracking.analysis.verdict import verdict
from rlprof_tracking.records import keys
from rlprof_tracking.records.meta import RunMeta
from rlprof_tracking.records.update import SO_FAR, Update
from rlprof_tracking.records.window import Window, WindowSum, add_windows

#: A window is short if it has less than this share of the usual length.
_SHORT = 0.75
_MAX_JOINED = 32


def flat_metrics(ranks: Sequence[Window], result: dict[str, Any], meta: RunMeta) -> dict[str, float]:
    """`result`, the figures of `ranks`, by key without a prefix."""
    metrics = {name: result.get(name) for name in keys.WINDOW_KEYS}
    for name, stats in result["phase_stats"].items():
        metrics[f"time_fraction_pct/{name}"] = stats["time_fraction_pct"]
        metrics[f"util_pct/{name}"] = stats["avg_util_pct"]
    for name, value in wasted_pct(result, keys.UNRESOLVED).items():
        metrics[f"wasted_pct/{name}"] = value
    env = result.get("env", {})
    for layer in env.get("wrappers", ()):
        metrics[f"{keys.LAYER_FAMILY}/{layer['name']}"] = layer["overhead_ms"]
    for name, value in env.get("step_time_ms", {}).items():
        metrics[f"env_step_{name}_ms"] = value
    metrics["host_memory_mb"] = sum(window.peaks.get("host_memory_bytes", 0) for window in ranks) / 1e6 or None
    metrics["gpu_memory_mb"] = max(window.peaks.get("gpu_memory_bytes", 0) for window in ranks) / 1e6 or None
    if metered := [window for window in ranks if window.gpu_energy_mj and window.wall_ns]:
        metrics["gpu_power_w"] = sum(sum(window.gpu_energy_mj.values()) * 1e6 / held_ns(window) for window in metered)
    for role, own in result.get("roles", {}).items():
        shares = {f"time_fraction_pct/{name}": stats["time_fraction_pct"] for name, stats in own["phase_stats"].items()}
        values = {**{name: own.get(name) for name in keys.ROLE_KEYS}, **shares}
        metrics.update({f"roles/{role}/{name}": value for name, value in values.items()})
    if len(ranks) > 1:
        metrics.update(_spread([figures([window], meta) for window in ranks]))
    return {name: float(value) for name, value in metrics.items() if value is not None}


def _spread(ranks: Sequence[dict[str, Any]]) -> dict[str, float]:
    spread = {}
    for figure, key in (("idle_fraction_pct", "ranks/idle_fraction_{}_pct"), ("steps_per_s", "ranks/steps_per_s_{}")):
        if values := [rank[figure] for rank in ranks if rank[figure] is not None]:
            spread.update({key.format("min"): min(values), key.format("max"): max(values)})
    for name in sorted({name for rank in ranks for name in rank["phase_stats"]}):
        shares = [rank["phase_stats"].get(name, {}).get("time_fraction_pct", 0.0) for rank in ranks]
        spread[f"ranks/time_fraction_spread_pct/{name}"] = max(shares) - min(shares)
    return spread


def run_metrics(meta: RunMeta, history: History) -> tuple[dict[str, float], dict[str, str]]:
    """The numbers and the texts of the whole run so far, by key without a prefix."""
    ranks = history.totals()
    result = figures(ranks, meta)
    compute = compute_report(ranks, meta)
    spots = hotspots(add_windows(ranks))
    findings = find(meta, history)
    best_speedup = max([1.0, *(finding["max_speedup"] or 0 for finding in findings)])
    steady = history.steady_series(meta.framework)
    late = max(len(steady) // 4, 1)
    whole = {
        **compute,
        **recoverable(history.steady_totals(meta.framework) if can_judge(meta, history) else [], findings),
        "episode_return": episode_return(ranks),
        "slowdown_pct": _slowdown_pct(add_windows(steady[:-late]), add_windows(steady[-late:])),
        "max_speedup": best_speedup if can_judge(meta, history) else None,
        "total_time_ms": result["total_time_ms"],
        "steady_steps_per_s": steps_per_s(history.steady_totals(meta.framework)) if meta.counts_steps else None,
        "budget_spent_pct": spent_pct(meta.budget, spending(ranks))[0] if meta.budget else None,
        "alerts": history.alert_count,
    }
    if meta.target_return is not None:
        spent = to_target(history.curve, ranks, meta.target_return)
        whole.update({f"{name}_to_target": spent[name] for name in keys.TO_TARGET})
        whole["target_reached"] = spent["reached"]
    metrics = flat_metrics(ranks, result, meta)
    names = (*keys.RUN_KEYS, *SO_FAR, "slowdown_pct")
    metrics.update({name: float(whole[name]) for name in names if whole.get(name) is not None})
    texts = {
        "verdict": " ".join(verdict(result, meta.total_cores, spots, findings)) if result["phase_stats"] else None,
        "hotspot": hotspot_text(spots[0]) if spots else None,
        "bottleneck_phase": result["bottleneck_phase"],
        "bottleneck_wrapper": _slow_layer(Steady(meta, result, ranks, ())) if "env" in result else None,
        "bottleneck_role": result.get("bottleneck_role"),
        "gpu_model": compute.get("gpu_model"),
        "currency": compute.get("currency"),
    }
    return metrics, {name: text for name, text in texts.items() if text}


def _return_so_far(ranks: Sequence[Window]) -> dict[str, float]:
    value = episode_return(ranks)
    return {} if value is None else {"episode_return": value}


def _slow_layer(run: Steady) -> str:
    """Some layer is always the costliest, so one is named only if it holds the run up."""
    worst = max(slow_layers(run), key=lambda finding: finding.max_speedup or 0, default=None)
    return worst.subject if worst else "none"


def _slowdown_pct(earlier: Window, now: Window) -> float | None:
    """By how much the pace is below the earlier one: in steps, or in updates where there are none."""
    before = earlier.env_steps or earlier.updates
    after = now.env_steps if earlier.env_steps else now.updates
    if not before or not now.wall_ns or not earlier.wall_ns:
        return None
    return max(100 - percent(after / now.wall_ns, before / earlier.wall_ns), 0.0)


def run_params(meta: RunMeta) -> dict[str, Any]:
    """The run's settings, under complete keys."""
    params = {
        "run_name": meta.name,
        "framework": meta.framework,
        "script": meta.script or None,
        "git_commit": meta.git_commit or None,
        "device": meta.device,
        "cpu_cores": meta.cores or None,
        "world_size": meta.world_size,
        "gpu_count": len(meta.gpus) or None,
        "env_id": meta.env.get("id"),
        "n_envs": meta.env.get("n_envs"),
        "env_kind": meta.env.get("kind"),
        **meta.settings,
    }
    for group, values in (("version", meta.versions), ("slurm", meta.slurm), ("budget", meta.budget)):
        params.update({f"{group}/{name}": value for name, value in values.items()})
    return {keys.PREFIX + name: value for name, value in params.items() if value is not None}


class Feed:
    """Adds windows to a history, and makes an update of each one that rank 0 closed on time.

    A `brief` update leaves out the whole run's figures and findings, which take most of the time.
    """

    def __init__(self, meta: RunMeta, history: History, brief: bool = False) -> None:
        self._meta = meta
        self._history = history
        self._is_brief = brief
        self._waiting: dict[int, Window] = {}  # by rank, since the last update
        self._told: deque[dict[int, Window]] = deque(maxlen=_MAX_JOINED)  # the windows of the latest updates
        totals = history.totals()
        if len(totals) == 1 and not totals[0].roles:  # a resumed run; its history has pieces of one process only
            self._told.extend({0: piece} for piece in history.series())
        self.window_ns = 0  #: the length of the last update's window
        # Rank 0 without warm-up: before that window, in it, and since.
        self._earlier = WindowSum()
        self._recent = Window()
        self._steady_now = Window()
        for piece in history.steady_series(meta.framework):
            self._earlier.add(piece)

    def add(self, window: Window, wanted: bool = True) -> Update | None:
        self._history.add(window)
        before = self._waiting.get(window.rank)
        self._waiting[window.rank] = add_windows([before, window]) if before else window
        if window.rank == 0 and self._history.is_steady(window, self._meta.framework):
            self._steady_now = add_windows([self._steady_now, window])
        if window.rank or window.partial:
            return None
        self.window_ns = self._waiting[0].wall_ns
        self._told.append(self._waiting)
        self._waiting = {}
        slowdown_pct = self._follow_pace()
        return self._update(window, slowdown_pct) if wanted else None

    def _latest_stretch(self) -> list[Window]:
        """For each rank, the last window, joined with those before it if it is short.

        A tracker lists runs by their last point. That of a short window, as at a run's end, could be anything: it may
        hold only an update, or only a burst of steps.
        """
        longest_ns = max(windows[0].wall_ns for windows in self._told)
        least_ns = _SHORT * min(longest_ns, self._meta.interval_s * 1e9)
        by_rank: dict[int, list[Window]] = {}
        for windows in reversed(self._told):
            for rank, window in windows.items():
                by_rank.setdefault(rank, []).insert(0, window)
            if sum(window.wall_ns for window in by_rank[0]) >= least_ns:
                break
        # Ranks close their windows at slightly different times, so a rank's last one may stand in once more.
        before = self._told[-2] if len(self._told) > 1 else {}
        for rank, window in before.items():
            by_rank.setdefault(rank, [window])
        return [as_job(_joined(by_rank[rank])) for rank in sorted(by_rank)]

    def _update(self, window: Window, slowdown_pct: float | None) -> Update:
        ranks = self._latest_stretch()
        totals = self._history.totals()
        result = figures(ranks, self._meta)
        metrics = {f"time_fraction_pct/{name}": 0.0 for name in totals[0].phase_ns}
        if totals[0].tokens:  # a batch's tokens count when it is done
            metrics["tokens_per_s"] = 0.0
        metrics.update(flat_metrics(ranks, result, self._meta))
        texts: dict[str, str] = {}
        if self._is_brief:
            whole = _return_so_far(totals)
        else:
            whole, texts = run_metrics(self._meta, self._history)
        metrics.update({f"run/{name}": value for name, value in whole.items()})
        metrics.update({name: whole[name] for name in SO_FAR if name in whole})
        if slowdown_pct is not None:
            metrics["slowdown_pct"] = slowdown_pct
        update = Update(
            self._history.update_count - 1,
            sum(total.step for total in totals),
            window.unix_ms,
            {keys.PREFIX + name: value for name, value in metrics.items()},
            {keys.RUN_PREFIX + name: text for name, text in texts.items()},
            highest_step=self._history.highest_step,
        )
        return self._with_alerts(update, window.alerts)

    def _follow_pace(self) -> float | None:
        now = self._steady_now
        self._steady_now = Window()
        if now.wall_ns < self._recent.wall_ns / 4:  # too short to have a pace of its own
            now = add_windows([self._recent, now])
        else:
            self._earlier.add(replace(self._recent, trails=()))
        self._recent = now
        return _slowdown_pct(self._earlier.total(), now)

    def explain(self) -> tuple[str | None, str]:
        """For an alert: the last window's `bottleneck_phase`, and its verdict with the run's best advice."""
        if not self._recent.wall_ns:
            return None, "The run is still warming up."
        recent = as_job(self._recent)
        result = figures([recent], self._meta)
        findings = find(self._meta, self._history)
        return result["bottleneck_phase"], " ".join(verdict(result, self._meta.cores, hotspots(recent), findings))

    def add_alerts(self, update: Update, alerts: Sequence[Any]) -> Update:
        """For alerts that the update's own metrics have raised."""
        self._history.add_alerts(alerts)
        return self._with_alerts(update, alerts)

    def _with_alerts(self, update: Update, alerts: Sequence[Any]) -> Update:
        count = {
            f"{keys.PREFIX}alerts": float(len(alerts)),
            f"{keys.RUN_PREFIX}alerts": float(self._history.alert_count),
        }
        return replace(update, metrics={**update.metrics, **count}, alerts=tuple(alerts))


def _joined(windows: Sequence[Window]) -> Window:
    return windows[0] if len(windows) == 1 else add_windows(windows)


def replay(meta: RunMeta, windows: Iterable[Window], start: int = 0, brief: bool = False) -> Iterator[Update]:
    """The updates of a stored run, from index `start` on."""
    history = History()
    feed = Feed(meta, history, brief)
    for window in windows:
        if update := feed.add(window, wanted=history.update_count >= start):
            yield update

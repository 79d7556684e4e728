"""`rlprof plan`: from the rate of a short pilot run to the hours and cost of an experiment."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from rlprof_tracking.analysis.compare.groups import typical
from rlprof_tracking.analysis.compare.learning import Attempt, Attempts
from rlprof_tracking.analysis.compute import NS_PER_HOUR, compute_report
from rlprof_tracking.analysis.figures import steps_per_s
from rlprof_tracking.analysis.history import History
from rlprof_tracking.records.meta import RunMeta
from rlprof_tracking.records.window import Window, add_windows

DEFAULT_MARGIN = (1.2, 1.5)
MIN_PILOT_S = 60
MIN_PILOT_UPDATES = 10
#: The ratio between the rates of a pilot's two halves beyond which it has no one rate.
MAX_DRIFT = 1.25


@dataclass(frozen=True)
class Pilot:
    """What a plan takes from a run."""

    name: str
    steps_per_s: float | None
    gpus: int | None  #: `None` if its log does not tell
    price_per_hour: float | None
    currency: str
    doubts: tuple[str, ...]  #: reasons not to trust the rate


def read_pilot(meta: RunMeta, history: History) -> Pilot:
    totals = history.totals()
    steady = history.steady_totals(meta.framework)
    series = history.steady_series(meta.framework)
    if _counts_updates(meta):
        steady = [replace(window, env_steps=window.updates) for window in steady]
        series = [replace(window, env_steps=window.updates) for window in series]
    if not any(window.env_steps for window in steady):
        steady = []
    compute = compute_report(totals, meta)
    price, currency = _latest_price(history.series())
    doubts = (*_too_short(steady), *_drift(series), *_unseen(meta, totals[0]))
    gpus: int | None = meta.world_size if "gpu_hours" in compute else 0
    if meta.timed_by_trainer:
        gpus = None
    return Pilot(
        name=meta.name,
        steps_per_s=steps_per_s(steady or totals) or None,
        gpus=compute.get("gpu_count", gpus),
        price_per_hour=price,
        currency=currency,
        doubts=doubts,
    )


def _counts_updates(meta: RunMeta) -> bool:
    """A language model has no env steps, so it is planned in those of its trainer."""
    return meta.timed_by_trainer and not meta.counts_steps


def join_pilots(pilots: Sequence[Pilot]) -> Pilot:
    """Seeds of one setting. The hardware and the price are the first one's."""
    first = pilots[0]
    rates = [pilot.steps_per_s for pilot in pilots if pilot.steps_per_s]
    most_doubtful = max(pilots, key=lambda pilot: len(pilot.doubts))  # seeds have much the same doubts
    doubts = list(most_doubtful.doubts)
    if len({(pilot.gpus, pilot.price_per_hour, pilot.currency) for pilot in pilots}) > 1:
        doubts.append(f"the pilots differ in their GPUs or their price; the plan takes those of {first.name}")
    name = ", ".join(pilot.name for pilot in pilots)
    return replace(first, name=name, steps_per_s=typical(rates), doubts=tuple(doubts))


@dataclass(frozen=True)
class Sizing:
    """The env steps of one run, and how they follow from a target, if they do."""

    steps: int
    to_target: dict[str, Any] | None = None
    doubts: tuple[str, ...] = ()


def size_by_target(pilots: Sequence[tuple[RunMeta, History]], target: float) -> Sizing:
    """The steps that the pilots spent for each one that reached `target`. Raises `ValueError` if that is unknown."""
    if not pilots:
        raise ValueError("--target-return needs a pilot run")
    for meta, history in pilots:
        if not history.curve.points:
            raise ValueError(f"the pilot {meta.name} recorded no returns; give --steps")
    attempts = Attempts(Attempt.of(history.curve, history.totals(), target) for _, history in pilots)
    if not attempts.reached:
        highs = [history.curve.highs[-1].mean for _, history in pilots if history.curve.highs]
        best = f"the highest mean was {max(highs):.4g}" if highs else "too few episodes ended"
        raise ValueError(f"no pilot reached a return of {target:g} ({best}); run one longer, or give --steps")
    result = attempts.to_json()
    if all(_counts_updates(meta) for meta, _ in pilots) and (rate := read_pilot(*pilots[0]).steps_per_s):
        result["env_steps"] = max(round(result["wall_hours"] * 3600 * rate), 1)
    if not result["env_steps"]:
        raise ValueError("a pilot counted no env steps on its way to the target; give --steps")
    doubts = []
    if len(pilots) == 1:
        doubts.append("the steps to a target vary widely between seeds; name several pilots")
    if missed := attempts.missed:
        doubts.append(f"{missed} of {len(pilots)} pilots never reached the target; the steps allow for such runs")
    counts = {"reached_runs": attempts.reached, "runs": len(pilots), "env_steps": result["env_steps"]}
    return Sizing(result["env_steps"], {"target_return": target, **counts}, tuple(doubts))


def _latest_price(series: Sequence[Window]) -> tuple[float | None, str]:
    """A resumed run may have had several."""
    for window in reversed(series):
        if len(window.cost) == 1 and window.wall_ns:
            ((currency, cost),) = window.cost.items()
            return float(f"{cost / window.wall_ns * NS_PER_HOUR:.10g}"), currency
    return None, ""


def _too_short(steady: Sequence[Window]) -> Iterator[str]:
    short = "the pilot is too short to trust"
    if not steady:
        yield f"{short}: it ended during warm-up, so its rate is not that of training"
        return
    seconds = steady[0].wall_ns / 1e9
    updates = steady[0].updates
    if seconds < MIN_PILOT_S:
        yield f"{short}: {seconds:.1f} s after warm-up; run it for {MIN_PILOT_S} s or more"
    elif 0 < updates < MIN_PILOT_UPDATES:
        yield f"{short}: {updates} updates after warm-up; run it for {MIN_PILOT_UPDATES} or more"


def _drift(series: Sequence[Window]) -> Iterator[str]:
    if len(series) < 6:  # with fewer, the halves differ by where the updates happen to fall
        return
    middle = len(series) // 2
    early = steps_per_s([add_windows(series[:middle])]) or 0.0
    late = steps_per_s([add_windows(series[middle:])]) or 0.0
    if max(early, late) > MAX_DRIFT * min(early, late):
        change = f"{abs(late / early - 1):.0%} " if early else ""
        direction = "slower" if late < early else "faster"
        yield f"the pilot's rate is not steady: its second half was {change}{direction}"


def _unseen(meta: RunMeta, total: Window) -> Iterator[str]:
    for phase in ("eval", "checkpoint"):
        is_set_up = any(value for name, value in meta.settings.items() if name.startswith(f"{phase}_"))
        if is_set_up and not total.phase_ns.get(phase):
            yield f"the pilot ended before its first {phase}, so the plan leaves that time out"


def make_plan(
    pilot: Pilot | None,
    *,
    sizing: Sizing,
    seeds: int,
    configs: int,
    margin: tuple[float, float],
    rate: float | None,
    gpus: int | None,
    price_per_hour: float | None,
    currency: str | None,
) -> dict[str, Any]:
    """The pilot supplies what is `None`. Without a pilot a run holds one GPU. Raises `ValueError` without a rate."""
    steps = sizing.steps
    warnings = list(sizing.doubts)
    if pilot is not None:
        if rate is None:
            rate = pilot.steps_per_s
            warnings += pilot.doubts
            if gpus is not None and pilot.gpus is not None and gpus != pilot.gpus:
                warnings.append(f"the pilot's GPU count is {pilot.gpus}; its rate is not scaled to a count of {gpus}")
        if price_per_hour is None and pilot.price_per_hour is not None:
            price_per_hour = pilot.price_per_hour
            if currency and pilot.currency and currency != pilot.currency:
                raise ValueError(f"the pilot's price is in {pilot.currency}; give --price-per-hour in {currency}")
            if gpus is not None and gpus != pilot.gpus:
                warnings.append("the price is that of the pilot's whole job; give --price-per-hour for other hardware")
        currency = currency or pilot.currency
    if rate is None:
        cause = "the pilot counted no env steps;" if pilot else "name a pilot run, or"
        raise ValueError(f"{cause} give --steps-per-s")
    if gpus is None:
        gpus = pilot.gpus if pilot else 1
    if gpus is None:
        warnings.append("the pilot's log does not say how many GPUs it held; give --gpus")
    runs = seeds * configs
    ideal_hours = steps / rate / 3600

    def with_margin(amount: float) -> dict[str, float]:
        return {"low": amount * margin[0], "high": amount * margin[1]}

    return {
        "runs": runs,
        "ideal_hours_per_run": ideal_hours,
        "hours_per_run": with_margin(ideal_hours),
        "wall_hours": with_margin(runs * ideal_hours),
        "gpu_hours": with_margin(runs * ideal_hours * gpus) if gpus else None,
        "cost": None if price_per_hour is None else with_margin(runs * ideal_hours * price_per_hour),
        "currency": currency if currency and price_per_hour is not None else None,
        "pilot": pilot.name if pilot else None,
        "steps": steps,
        "to_target": sizing.to_target,
        "seeds": seeds,
        "configs": configs,
        "steps_per_s": rate,
        "gpus": gpus,
        "price_per_hour": price_per_hour,
        "margin": with_margin(1),
        "warnings": warnings,
    }

"""Follows a run's spending against its budget."""

from __future__ import annotations

from typing import Any

from rlprof_tracking.analysis.compute import budget_report, spending, spent_pct
from rlprof_tracking.analysis.history import History
from rlprof_tracking.live.sinks.alerts import Explain, make_alert
from rlprof_tracking.live.sinks.base import Alerts, Sink
from rlprof_tracking.records.faults import Faults
from rlprof_tracking.records.meta import RunMeta
from rlprof_tracking.records.update import Update
from rlprof_tracking.records.window import Window

_WARN_PCT = 80.0
_FORECAST_AFTER_UPDATES = 3


class BudgetSink(Sink):
    name = "check the budget"

    def __init__(self, meta: RunMeta, history: History, price_per_hour: float, faults: Faults) -> None:
        self._meta = meta
        self._history = history
        self._price = price_per_hour
        self._faults = faults
        self._spent = spending(history.totals())
        self._raised: Alerts = []

    def judge(self, update: Update) -> Alerts:
        raised = self._raised
        self._raised = []
        return raised

    def take(self, window: Window, update: Update | None) -> None:
        if not self._meta.budget:
            return
        meta = self._meta
        ranks = self._history.totals()
        self._spent = spending(ranks)
        steady = self._history.steady_totals(meta.framework)
        if steady and steady[0].updates >= _FORECAST_AFTER_UPDATES:
            report = budget_report(ranks, steady, meta)
            if not report.get("target_fits", True) and report["spent_pct"] < 100:
                message = f"at the steady rate, reaching the target takes {report['forecast_pct']:,.0f} % of the budget"
                self._faults.warn("forecast", message)
        if "gpu_hours" in meta.budget and steady and not meta.gpus:
            self._faults.warn("gpu budget", "the budget's gpu_hours will never be spent: this run uses no GPU")

    def check(self, open_ns: int, step: int, unix_ms: int, explain: Explain) -> dict[str, Any] | None:
        """An alert, once a limit is reached. `open_ns` is the time that is in no window yet."""
        hours = open_ns / 3.6e12
        rates = {"wall_hours": 1, "gpu_hours": len(self._meta.gpus), "cost": self._price}
        share, name = spent_pct(self._meta.budget, {key: self._spent[key] + hours * rates[key] for key in rates})
        limit = f"{name}={self._meta.budget[name]:g}"
        if share < 100:
            if share >= _WARN_PCT:
                self._faults.warn("budget", f"{_WARN_PCT:.0f} % of the budget ({limit}) is spent")
            return None
        alert = make_alert(f"budget {limit} spent (%) >= 100", share, step, unix_ms, explain, stop=True)
        alert["message"] = f"the budget ({limit}) is spent; stopping training"
        self._raised.append(alert)
        return alert

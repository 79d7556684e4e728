"""Raises alerts from a run's windows, and tells the log, `on_alert` and the webhook."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

from rlprof_tracking.analysis.metrics import Feed
from rlprof_tracking.analysis.rules import RuleState, parse_rule, why_useless
from rlprof_tracking.live.options import Options
from rlprof_tracking.live.sinks.base import Alerts, Sink, ends_by, in_background
from rlprof_tracking.live.sinks.webhook import post_alert
from rlprof_tracking.records.faults import Faults, log_warning
from rlprof_tracking.records.keys import PREFIX, RUN_PREFIX
from rlprof_tracking.records.meta import RunMeta
from rlprof_tracking.records.update import Update
from rlprof_tracking.records.window import Window

_MAX_NOTIFYING = 16

Explain = Callable[[], tuple[str | None, str]]  #: see `Feed.explain`


class AlertSink(Sink):
    name = "check the alerts"

    def __init__(self, options: Options, faults: Faults) -> None:
        self._options = options
        self._faults = faults
        self._rules = [(alert, RuleState(parse_rule(alert.rule), alert.for_s)) for alert in options.alerts]
        self._threads: list[threading.Thread] = []
        self._fired: Alerts = []

    def open(self, meta: RunMeta, feed: Feed) -> None:
        """An episode of breaching a rule goes on from the last time that the run was open."""
        self._meta = meta
        self._feed = feed
        self._has_judged = False

    def judge(self, update: Update) -> Alerts:
        window_s = self._feed.window_ns / 1e9
        # The scrap of a window at the end of a run says little, unless it is all there is.
        if self._has_judged and window_s < self._options.interval_s / 2:
            return []
        self._has_judged = True
        for alert, state in self._rules:
            value = update.metrics.get(PREFIX + state.rule.key)
            if state.fires(value, window_s):
                assert value is not None
                self._fired.append(
                    make_alert(state.rule.text, value, update.step, update.unix_ms, self._feed.explain, alert.stop)
                )
        return self._fired

    def take(self, window: Window, update: Update | None) -> None:
        fired = self._fired
        self._fired = []
        for alert in fired:
            self.notify(alert)
        if update is not None and not self._meta.on_gpu and not window.warmup:
            self._warn_of_idle_rules(only_gpu=True)
        if update is not None and not window.warmup:
            for _, state in self._rules:
                if reason := why_useless(state.rule, self._meta, update.metrics.get(f"{RUN_PREFIX}cpu_util_pct")):
                    self._faults.warn(f"useless {state.rule.text}", f"the alert {state.rule.text!r} {reason}")

    def finish(self, deadline: float) -> None:
        self._warn_of_idle_rules(only_gpu=False)
        for thread in self._threads:
            ends_by(thread, deadline)

    def _warn_of_idle_rules(self, only_gpu: bool) -> None:
        for _, state in self._rules:
            if not state.measured and (not only_gpu or "gpu" in state.rule.key):
                message = f"the alert {state.rule.text!r} cannot fire: this run does not measure {state.rule.key}"
                self._faults.warn(message, message)

    def notify(self, alert: dict[str, Any]) -> None:
        log_warning(alert["message"])
        on_alert = self._options.on_alert
        url = self._options.alert_webhook
        if on_alert is not None:
            self._in_background("call on_alert", lambda: on_alert(dict(alert)))
        if url is not None:
            self._in_background("post to alert_webhook", lambda: post_alert(url, alert, self._meta.name))

    def _in_background(self, action: str, work: Callable[[], object]) -> None:
        def guarded() -> None:
            with self._faults.guard(action, ours=False):
                work()

        self._threads = [thread for thread in self._threads if thread.is_alive()]
        if len(self._threads) >= _MAX_NOTIFYING:
            self._faults.warn("notify", f"could not {action}: earlier calls have not returned")
        else:
            self._threads.append(in_background("alert", guarded))


def make_alert(rule: str, value: float, step: int, unix_ms: int, explain: Explain, stop: bool) -> dict[str, Any]:
    bottleneck, why = explain()
    return {
        "rule": rule,
        "value": value,
        "step": step,
        "unix_ms": unix_ms,
        "bottleneck_phase": bottleneck,
        "stop": bool(stop),
        "message": f"alert: {rule} (it is {value:,.4g} at step {step:,}){'; stopping training' * bool(stop)}. {why}",
    }

"""The options of `Profiler` and of the callbacks, defined and checked once."""

from __future__ import annotations

import difflib
import math
import numbers
import os
import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypedDict
from urllib.parse import urlsplit

from rlprof_tracking.analysis.rules import parse_rule
from rlprof_tracking.measure.gpu.devices import parse_devices
from rlprof_tracking.records.folder import holds_run, read_meta
from rlprof_tracking.records.redaction import redact_tags
from rlprof_tracking.trackers.choose import check_choices


def _checked_number(name: str, value: object, zero_allowed: bool = False) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, got {value!r}")
    number = float(value)
    if not math.isfinite(number) or number < 0 or (number == 0 and not zero_allowed):
        raise ValueError(f"{name} must be {'0 or more' if zero_allowed else 'above 0'} and finite, got {value!r}")
    return number


@dataclass(frozen=True)
class Alert:
    """A rule such as `"gpu_idle_fraction_pct > 60"`.

    Args:
        for_s: How long it must be breached before it fires.
        stop: Whether training then ends, cleanly.
    """

    rule: str
    for_s: float = 0
    stop: bool = False

    def __post_init__(self) -> None:
        parse_rule(self.rule)
        _checked_number("for_s", self.for_s, zero_allowed=True)


@dataclass(frozen=True)
class Budget:
    """Limits on a run, resumes included. It warns at 80 % of any of them, and stops training at 100 %."""

    gpu_hours: float | None = None
    wall_hours: float | None = None
    cost: float | None = None

    def __post_init__(self) -> None:
        if not self.limits():
            raise ValueError("a Budget needs gpu_hours, wall_hours or cost")

    def limits(self) -> dict[str, float]:
        return {name: _checked_number(name, value) for name, value in vars(self).items() if value is not None}


class OptionArguments(TypedDict, total=False):
    """What the constructors accept. `docs/options.md` explains each."""

    trackers: Any
    log_dir: str | os.PathLike[str]
    run_name: str | None
    interval_s: float
    device: Any
    gpu_trace: bool
    hotspots: bool
    children: bool
    target_return: float | None
    alerts: str | Alert | Sequence[str | Alert] | None
    on_alert: Callable[[dict[str, Any]], object] | None
    alert_webhook: str | None
    budget: Budget | None
    price_per_hour: float | None
    currency: str | None
    tags: Mapping[str, object] | None
    verbose: int


#: Options given to `rlprof run`, which take precedence over those in the script.
overrides: dict[str, Any] = {}
#: From the adapters. Each is given a profiler's options, and returns them with a framework's own defaults.
framework_defaults: list[Callable[[dict[str, Any]], dict[str, Any]]] = []


@dataclass(frozen=True)
class Options:
    trackers: tuple[Any, ...]
    run_dir: Path
    is_named: bool  #: by the user
    interval_s: float
    devices: tuple[str, ...] | None  #: `None`: find them; empty: the CPU
    gpu_trace: bool
    hotspots: bool
    children: bool
    target_return: float | None
    alerts: tuple[Alert, ...]
    on_alert: Callable[[dict[str, Any]], object] | None
    alert_webhook: str | None = field(repr=False)
    budget: dict[str, float]
    enforces_budget: bool  #: it was given to `rlprof run`, so the script may know nothing of it
    price_per_hour: float | None
    currency: str
    tags: dict[str, str]
    verbose: int

    def numbered(self, number: int) -> Options:
        """For another run with the same options, in the folder `NAME-number`."""
        return replace(self, run_dir=self.run_dir.with_name(f"{self.run_dir.name}-{number}"))


def check_options(arguments: Mapping[str, Any]) -> Options:
    """Raises `TypeError`, `ValueError` or `ImportError`, naming the option."""
    for name in arguments:
        if name not in OptionArguments.__annotations__:
            nearest = difflib.get_close_matches(name, OptionArguments.__annotations__, 1, 0)[0]
            raise TypeError(f"unknown option {name!r}; did you mean {nearest!r}?")
    given = {**arguments, **overrides}
    if "tags" in overrides:
        given["tags"] = {**(arguments.get("tags") or {}), **overrides["tags"]}
    for with_defaults in framework_defaults:
        given = with_defaults(given)

    def typed(name: str, kind: Any, what: str) -> Any:
        if given.get(name) is not None and not isinstance(given[name], kind):
            raise TypeError(f"{name} must be {what}, got {type(given[name]).__name__}")
        return given.get(name)

    alerts = typed("alerts", (str, Alert, list, tuple), "a list of rules") or ()
    alerts = [alerts] if isinstance(alerts, (str, Alert)) else alerts
    budget = typed("budget", Budget, "a Budget")
    price = given.get("price_per_hour")
    if budget is not None and budget.cost is not None and not price:
        raise ValueError("a budget with a cost needs price_per_hour")
    tags = typed("tags", Mapping, "a dict") or {}
    log_dir = typed("log_dir", (str, os.PathLike), "a path") or "rlprof_runs"
    return Options(
        trackers=check_choices(given.get("trackers", "auto")),
        run_dir=_run_dir(log_dir, typed("run_name", str, "a string")),
        is_named=given.get("run_name") is not None,
        interval_s=_checked_number("interval_s", given.get("interval_s", 10)),
        devices=parse_devices(given.get("device", "auto")),
        gpu_trace=bool(typed("gpu_trace", int, "True or False")),
        hotspots=typed("hotspots", int, "True or False") != 0,
        children=typed("children", int, "True or False") != 0,
        target_return=_target(given.get("target_return")),
        alerts=tuple(alert if isinstance(alert, Alert) else Alert(alert) for alert in alerts),
        on_alert=typed("on_alert", Callable, "callable"),
        alert_webhook=_webhook(typed("alert_webhook", str, "a URL")),
        budget={} if budget is None else budget.limits(),
        enforces_budget="budget" in overrides,
        price_per_hour=None if price is None else _checked_number("price_per_hour", price, zero_allowed=True),
        currency=typed("currency", str, "a string") or "",
        tags=redact_tags({str(key): str(value) for key, value in tags.items()}),
        verbose=int(typed("verbose", int, "0 or 1") or "verbose" not in given),
    )


def _run_dir(log_dir: str | os.PathLike[str], name: str | None) -> Path:
    if name is None:
        name = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"
    elif name in ("", ".", "..") or not name.isprintable() or set(name) & set("/\\") or len(name.encode()) > 200:
        raise ValueError(f"run_name must be the name of one folder, got {name!r}; a path belongs in log_dir")
    # Absolute, since scripts change directory.
    run_dir = Path(log_dir).expanduser().absolute() / name
    for path in (run_dir, run_dir.parent):
        if os.path.isfile(path):
            raise ValueError(f"{path} is a file, so it cannot hold the run; choose another log_dir or run_name")
    if os.access(run_dir, os.R_OK | os.X_OK) and holds_run(run_dir):
        read_meta(run_dir)
    return run_dir


def _target(value: object) -> float | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"target_return must be a number, got {value!r}")
    if not abs(float(value)) < 1e50:
        raise ValueError(f"target_return must be finite, got {value!r}")
    return float(value)


def _webhook(url: str | None) -> str | None:
    if url and (urlsplit(url).scheme not in ("http", "https") or not urlsplit(url).hostname):
        raise ValueError("alert_webhook must be an http or https URL")  # it is a secret, so it is not quoted
    return url or None

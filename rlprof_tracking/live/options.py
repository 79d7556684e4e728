"""The options of `Profiler` and of the callbacks, defined and checked once.

Each comes from the last of these that has it: a lab's `defaults`, the script's arguments, the flags of `rlprof run`.
Alerts and tags add up.
"""

from __future__ import annotations

import functools
import math
import numbers
import os
import pkgutil
import secrets
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypedDict
from urllib.parse import urlsplit

from rlprof_tracking.analysis.rules import parse_rule
from rlprof_tracking.job.mailbox import Mailbox
from rlprof_tracking.live.defaults import DEFAULT_LOG_DIR, Default, Defaults, nearest, read_defaults
from rlprof_tracking.measure.gpu.devices import parse_devices
from rlprof_tracking.records.faults import Faults
from rlprof_tracking.records.folder import holds_run, read_meta
from rlprof_tracking.records.redaction import redact, redact_tags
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
    """What the constructors accept. `docs/reference.md` explains each."""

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


#: Options given to `rlprof run`, which take precedence over those in the script. `None` turns an option off.
overrides: dict[str, Any] = {}
#: Among the options that go to a process which starts elsewhere, this key has the defaults that were read here.
CARRIED_DEFAULTS = "_defaults"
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
    enforces_budget: bool  #: it is a flag or a lab's default, so the script may know nothing of it
    price_per_hour: float | None
    currency: str
    tags: dict[str, str]
    verbose: int

    def numbered(self, number: int) -> Options:
        """For another run with the same options, in the folder `NAME-number`."""
        return replace(self, run_dir=self.run_dir.with_name(f"{self.run_dir.name}-{number}"))


_NAMES = tuple(OptionArguments.__annotations__)
_defaults_faults = Faults()  # each is told once in a process


def check_options(arguments: Mapping[str, Any], with_labs_defaults: bool = True) -> Options:
    """Raises `TypeError`, `ValueError` or `ImportError`, naming the option, and for a default, where it stands."""
    for name in arguments:
        if name not in _NAMES and name != CARRIED_DEFAULTS:
            raise TypeError(f"unknown option {name!r}; did you mean {nearest(name, _NAMES)!r}?")
    own = _merged([*arguments.items(), *overrides.items()])
    defaults = _usable_defaults(own) if with_labs_defaults else []
    given = _merged([*((default.name, default.value) for default in defaults), *own.items()])
    given.update({name: None for name, value in overrides.items() if value is None})
    given = _with_framework_defaults(given)
    values = {name: check(given[name]) for name, check in _CHECKS.items() if given.get(name) is not None}
    budget = values["budget"].limits() if "budget" in values else {}
    if "cost" in budget and not values.get("price_per_hour"):
        raise ValueError("a budget with a cost needs price_per_hour")
    return Options(
        trackers=values.get("trackers", () if "trackers" in given else ("auto",)),
        run_dir=_run_dir(values.get("log_dir") or DEFAULT_LOG_DIR, values.get("run_name")),
        is_named="run_name" in values,
        interval_s=values.get("interval_s", 10.0),
        devices=values.get("device"),
        gpu_trace=bool(values.get("gpu_trace", False)),
        hotspots=bool(values.get("hotspots", True)),
        children=bool(values.get("children", True)),
        target_return=values.get("target_return"),
        alerts=tuple(dict.fromkeys(values.get("alerts", ()))),
        on_alert=values.get("on_alert"),
        alert_webhook=values.get("alert_webhook"),
        budget=budget,
        enforces_budget=bool(budget) and ("budget" in overrides or arguments.get("budget") is None),
        price_per_hour=values.get("price_per_hour"),
        currency=values.get("currency", ""),
        tags=values.get("tags", {}),
        verbose=int(values.get("verbose", 1)),
    )


def _with_framework_defaults(given: dict[str, Any]) -> dict[str, Any]:
    for with_defaults in framework_defaults:
        given = with_defaults(given)
    return given


def _start_dir() -> Path:
    """Where the user has started the script. A framework that leaves that directory leads a relative path back."""
    return Path(_with_framework_defaults({"log_dir": os.curdir})["log_dir"])


def _merged(values: Sequence[tuple[str, Any]]) -> dict[str, Any]:
    """The last value of each option, and all the alerts and tags. `None` is no value, except that it is no tracker."""
    merged: dict[str, Any] = {}
    for name, value in values:
        if value is None and name != "trackers":
            continue
        if name == "alerts":
            merged[name] = [*merged.get(name, ()), *_alerts(value)]
        elif name == "tags":
            merged[name] = {**merged.get(name, {}), **_tags(value)}
        else:
            merged[name] = value
    return merged


def checked_defaults(replaced: Collection[str] = ()) -> Defaults:
    """The lab's defaults, as a script would give them. One that is wrong is among the errors instead.

    Args:
        replaced: The options for which no default is needed.
    """
    found = read_defaults(_NAMES, _start_dir())
    checked = Defaults([], found.errors, found.warnings)
    for name, plain, origin in found.values:
        if name not in replaced:
            try:
                value = _from_plain(name, plain)
                _CHECKS[name](value)
            except (TypeError, ValueError, ImportError, AttributeError) as error:
                checked.errors.append(f"{origin}: {error}")
            else:
                checked.values.append(Default(name, value, origin))
    return checked


def _usable_defaults(own: Mapping[str, Any]) -> list[Default]:
    """Only a script that has asked for the profiler is stopped by a wrong default. A child leaves it to its parent."""
    if CARRIED_DEFAULTS in own:
        return list(own[CARRIED_DEFAULTS])
    defaults = checked_defaults(replaced=own.keys() - {"alerts", "tags"})
    if Mailbox.inherited() is not None:
        return defaults.values
    if defaults.errors and os.environ.get("RLPROF_AUTO") != "1":
        raise ValueError(redact("; ".join(defaults.errors)))
    if problems := "; ".join([*defaults.errors, *defaults.warnings]):
        _defaults_faults.warn(problems, problems)
    return defaults.values


def _from_plain(name: str, value: Any) -> Any:
    """Makes the objects that a file or a variable cannot hold."""
    if name == "budget":
        return _from_table(Budget, _typed(name, dict, "a table such as {gpu_hours = 8}", value))
    if name == "alerts":
        rules = value if isinstance(value, list) else [value]
        return [_from_table(Alert, rule) if isinstance(rule, dict) else rule for rule in rules]
    if name == "trackers":
        return [tracker for tracker in (value if isinstance(value, list) else [value]) if tracker != "none"]
    if name == "on_alert":
        return pkgutil.resolve_name(_typed(name, str, '"module:function"', value))
    return value


def _from_table(cls: type[Alert | Budget], table: Mapping[str, Any]) -> Alert | Budget:
    keys = list(cls.__annotations__)
    for key in table.keys() - keys:
        raise ValueError(f"unknown key {key!r} of {cls.__name__}; did you mean {nearest(key, keys)!r}?")
    return cls(**table)


def _typed(name: str, kind: Any, what: str, value: Any) -> Any:
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be {what}, got {type(value).__name__}")
    return value


def _alerts(value: Any) -> list[Alert]:
    _typed("alerts", (str, Alert, list, tuple), "a list of rules", value)
    rules = [value] if isinstance(value, (str, Alert)) else value
    return [rule if isinstance(rule, Alert) else Alert(rule) for rule in rules]


def _tags(value: Any) -> dict[str, str]:
    return redact_tags({str(key): str(text) for key, text in _typed("tags", Mapping, "a dict", value).items()})


def _run_name(value: Any) -> str:
    name: str = _typed("run_name", str, "a string", value)
    if name in ("", ".", "..") or not name.isprintable() or set(name) & set("/\\") or len(name.encode()) > 200:
        raise ValueError(f"run_name must be the name of one folder, got {name!r}; a path belongs in log_dir")
    return name


def _run_dir(log_dir: str | os.PathLike[str], name: str | None) -> Path:
    if name is None:
        name = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"
    # Absolute, since scripts change directory.
    run_dir = Path(log_dir).expanduser().absolute() / name
    for path in (run_dir, run_dir.parent):
        if os.path.isfile(path):
            raise ValueError(f"{path} is a file, so it cannot hold the run; choose another log_dir or run_name")
    if os.access(run_dir, os.R_OK | os.X_OK) and holds_run(run_dir):
        read_meta(run_dir)
    return run_dir


def _target(value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"target_return must be a number, got {value!r}")
    if not abs(float(value)) < 1e50:
        raise ValueError(f"target_return must be finite, got {value!r}")
    return float(value)


def _webhook(value: Any) -> str | None:
    url: str = _typed("alert_webhook", str, "a URL", value)
    if url and (urlsplit(url).scheme not in ("http", "https") or not urlsplit(url).hostname):
        raise ValueError("alert_webhook must be an http or https URL")  # it is a secret, so it is not quoted
    return url or None


#: For each option, what checks a value and gives it in the form that `Options` holds.
_CHECKS: dict[str, Callable[[Any], Any]] = {
    "trackers": check_choices,
    "log_dir": functools.partial(_typed, "log_dir", (str, os.PathLike), "a path"),
    "run_name": _run_name,
    "interval_s": functools.partial(_checked_number, "interval_s"),
    "device": parse_devices,
    "gpu_trace": functools.partial(_typed, "gpu_trace", int, "True or False"),
    "hotspots": functools.partial(_typed, "hotspots", int, "True or False"),
    "children": functools.partial(_typed, "children", int, "True or False"),
    "target_return": _target,
    "alerts": _alerts,
    "on_alert": functools.partial(_typed, "on_alert", Callable, "callable"),
    "alert_webhook": _webhook,
    "budget": functools.partial(_typed, "budget", Budget, "a Budget"),
    "price_per_hour": functools.partial(_checked_number, "price_per_hour", zero_allowed=True),
    "currency": functools.partial(_typed, "currency", str, "a string"),
    "tags": _tags,
    "verbose": functools.partial(_typed, "verbose", int, "0, 1 or 2"),
}

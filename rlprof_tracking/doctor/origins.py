"""The value that each option has here before a script or a flag gives it one, and where that comes from."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

from rlprof_tracking.live.defaults import DEFAULT_LOG_DIR, Default
from rlprof_tracking.live.options import Alert, Budget, OptionArguments, checked_defaults
from rlprof_tracking.records.redaction import HIDDEN, redact, redact_setting

BUILT_IN = "built in"
_BUILT_IN_VALUES = {
    "trackers": "auto", "log_dir": DEFAULT_LOG_DIR, "interval_s": 10, "device": "auto", "gpu_trace": False,
    "hotspots": True, "children": True, "verbose": 1,
}  # fmt: skip


def option_origins() -> dict[str, Any]:
    """`options` has `name`, `value` and `origin`. Alerts and tags add up, so each of them has an entry."""
    defaults = checked_defaults()
    entries = []
    for name in OptionArguments.__annotations__:
        given = [default for default in defaults.values if default.name == name]
        for _, value, origin in _in_force(name, given) or [Default(name, _BUILT_IN_VALUES.get(name), BUILT_IN)]:
            entries.append({"name": name, "value": _shown(name, value), "origin": origin})
    return {
        "options": entries,
        "errors": list(map(redact, defaults.errors)),
        "warnings": list(map(redact, defaults.warnings)),
    }


def _in_force(name: str, given: list[Default]) -> list[Default]:
    if name == "alerts":
        return [Default(name, alert, origin) for _, alerts, origin in given for alert in alerts]
    if name == "tags":
        by_key = {key: Default(name, {key: text}, origin) for _, tags, origin in given for key, text in tags.items()}
        return list(by_key.values())
    return given[-1:]


def _shown(name: str, value: Any) -> Any:
    if value is None:
        return None
    if name == "alert_webhook":
        return HIDDEN
    if name == "tags":
        return {key: redact_setting(key, str(text)) for key, text in value.items()}
    if name == "on_alert":
        return f"{value.__module__}:{getattr(value, '__qualname__', type(value).__name__)}"
    if isinstance(value, Alert):
        return asdict(value)
    return value.limits() if isinstance(value, Budget) else redact_setting(name, value)

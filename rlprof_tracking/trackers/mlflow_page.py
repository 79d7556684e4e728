"""The texts on MLflow's page of a run."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping

from rlprof_tracking.records.keys import PREFIX, RUN_PREFIX
from rlprof_tracking.records.update import Snapshot, Update
from rlprof_tracking.trackers.markdown import paragraphs

#: A description that begins so is ours to replace.
HEADING = "**rlprof**"
#: The page lists each metric's last value, which for most of ours is only the last window's.
_KEY_NOTE = f"Metrics under {RUN_PREFIX} are the whole run so far. The others under {PREFIX} are one window each."
_IF_KILLED = "If the run has been killed since, this completes it:"
_FIGURES = {
    "idle_fraction_pct": "{:.0f} % idle",
    "steps_per_s": "{:,.0f} steps/s",
    "env_steps": "{:,.0f} steps",
    "wall_hours": "{:.3g} h",
}


def _utc(unix_ms: int) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(unix_ms / 1000))


def alert_tags(update: Update) -> Iterator[tuple[str, str]]:
    """A tag for each alert, numbered through the run, and one for the latest."""
    last = int(update.metrics.get(f"{RUN_PREFIX}alerts", len(update.alerts)))
    for number, alert in enumerate(update.alerts, last - len(update.alerts) + 1):
        message = str(alert.get("message", alert["rule"]))
        when = f"step {alert.get('step', update.step)}, {_utc(alert.get('unix_ms', update.unix_ms))}"
        yield f"{PREFIX}alerts/{number:04d}", f"{when}: {message}"
        yield f"{PREFIX}alert", message


def under_short_names(tags: Mapping[str, str]) -> dict[str, str]:
    """The long texts once more. Beside a long value, MLflow's page cuts a name of over 15 characters to "r..."."""
    return {PREFIX + name: tags[RUN_PREFIX + name] for name in ("verdict", "findings") if RUN_PREFIX + name in tags}


def _figures(snapshot: Snapshot) -> str:
    values = {form: snapshot.metrics.get(RUN_PREFIX + key) for key, form in _FIGURES.items()}
    known = [form.format(value) for form, value in values.items() if value is not None]
    return f"The whole run: {', '.join([*known, f'as of {_utc(snapshot.unix_ms)}'])}."


def _status_note(status: str, unix_ms: int, command: str) -> str:
    """A run that is killed can say nothing more, so one that is running says how old that news is."""
    if status != "running":
        return f"{status} at {_utc(unix_ms)}"
    return f"running as of {_utc(unix_ms)}. {_IF_KILLED} {command}"


def status_tags(status: str, unix_ms: int, command: str) -> dict[str, str]:
    """The bare word is for filters."""
    return {f"{RUN_PREFIX}status": status, f"{RUN_PREFIX}status_note": _status_note(status, unix_ms, command)}


def run_tags(snapshot: Snapshot) -> dict[str, str]:
    return {**snapshot.texts, f"{RUN_PREFIX}figures": _figures(snapshot), f"{PREFIX}about": _KEY_NOTE}


def description(snapshot: Snapshot, command: str) -> str:
    """As Markdown."""
    verdict, findings, hotspot = (snapshot.texts.get(RUN_PREFIX + key) for key in ("verdict", "findings", "hotspot"))
    roles = [f"Role {line}" for line in snapshot.texts.get(f"{RUN_PREFIX}roles", "").splitlines()]
    lines = [verdict, findings, hotspot and f"Hotspot: {hotspot}", *roles, _figures(snapshot), _KEY_NOTE]
    status = snapshot.status
    if status == "running":
        status = f"running as of {_utc(snapshot.unix_ms)}"
        lines.append(f"{_IF_KILLED} {command}")
    body = paragraphs("\n".join(line for line in lines if line))
    return f"{HEADING} ({status}): {body}"

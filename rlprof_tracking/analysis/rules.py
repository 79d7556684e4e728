"""Alert rules: parsing them, and following one over a run's windows."""

from __future__ import annotations

import difflib
import math
import operator
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rlprof_tracking.records import keys
from rlprof_tracking.records.meta import RunMeta
from rlprof_tracking.records.roles import ROLES

_COMPARISONS = {">": operator.gt, ">=": operator.ge, "<": operator.lt, "<=": operator.le}
_RULE = re.compile(r"([^<>=]+)([<>]=?)([^<>=]+)")
_MAX_LENGTH = 500
_OF_A_PROGRAM = ("busy_cores",)
_FAMILIES = (*keys.PHASE_FAMILIES, keys.LAYER_FAMILY)
_SHARES = (
    "idle_fraction_pct", "avg_util_pct", "cpu_util_pct", "gpu_idle_fraction_pct", "avg_gpu_util_pct", "waiting_pct",
    "cpu_contention_pct", "slowdown_pct", *keys.PHASE_FAMILIES,
)  # fmt: skip
#: A fired rule is armed again once its value is this far on the safe side, as a share of the threshold,
_REARM_MARGIN = 0.05
#: or on the safe side at all for this many windows in a row.
_REARM_WINDOWS = 6


@dataclass(frozen=True)
class Rule:
    text: str
    key: str  #: without "rlprof/"
    comparison: str
    threshold: float

    def is_breached(self, value: float) -> bool:
        return bool(_COMPARISONS[self.comparison](value, self.threshold))


def parse_rule(text: object) -> Rule:
    """Raises `ValueError` that names what is wrong, and the nearest valid key."""
    match = _RULE.fullmatch(text) if isinstance(text, str) and len(text) < _MAX_LENGTH else None
    if match is None:
        raise ValueError(f"the rule {text!r:.100} is not KEY, one of > >= < <=, NUMBER, like 'idle_fraction_pct > 60'")
    key, comparison, number = map(str.strip, match.groups())
    try:
        threshold = float(number.removesuffix("%"))
    except ValueError:
        threshold = math.nan
    if not math.isfinite(threshold):
        raise ValueError(f"the rule {text!r} ends in {number!r}, which is not a number")
    tidy_text = " ".join(match.string.split())
    return Rule(tidy_text, _checked_key(key.removeprefix(keys.PREFIX)), comparison, threshold)


def _checked_key(key: str) -> str:
    scope = "run/" if key.startswith("run/") or key in keys.RUN_KEYS else ""
    name = key.removeprefix("run/")
    if name in keys.WINDOW_KEYS or name in keys.RUN_KEYS:
        return scope + name
    if name.startswith("roles/"):
        role, _, inner = name.removeprefix("roles/").partition("/")
        is_known = role in ROLES or (role == keys.safe_name(role) and inner in _OF_A_PROGRAM)
        if is_known and (inner in keys.ROLE_KEYS or inner.startswith("time_fraction_pct/")):
            return scope + name
        raise ValueError(f"unknown key {key!r}; write roles/<{'|'.join(ROLES)}>/<{'|'.join(keys.ROLE_KEYS)}>")
    family, _, subject = name.rpartition("/")
    if family in _FAMILIES and subject:
        if family != keys.LAYER_FAMILY:
            _check_phase(key, family, subject)
        return scope + family + "/" + keys.safe_name(subject.strip("\"'"))
    example = subject if family else "env_step"
    known = [*keys.WINDOW_KEYS, *keys.RUN_KEYS, *(f"{each}/{example}" for each in _FAMILIES)]
    (nearest,) = difflib.get_close_matches(name, known, n=1, cutoff=0)
    raise ValueError(f"unknown key {key!r}; did you mean '{nearest}'?")


def _check_phase(key: str, family: str, phase: str) -> None:
    """Users name phases freely, so only a near miss of one of ours counts as a typo. Quotes overrule that."""
    if phase in keys.PHASES or phase[0] in "\"'":
        return
    near = difflib.get_close_matches(phase.lower(), keys.PHASES, n=1, cutoff=0.82)
    if near:
        raise ValueError(
            f"unknown key {key!r}; did you mean '{family}/{near[0]}'? "
            f'For a phase of your own, write {family}/"{phase}"'
        )


def why_useless(rule: Rule, meta: RunMeta, cpu_util_pct: float | None) -> str | None:
    """For a rule whose outcome no change to this run's code could alter. Completes "the alert ..."."""
    name = rule.key.removeprefix("run/")
    if name.partition("/")[0] in _SHARES and not rule.is_breached(0) and not rule.is_breached(100):
        return f"cannot fire: {name} lies between 0 and 100"
    if meta.on_gpu or cpu_util_pct is None or meta.env.get("kind") == "subprocess" or rule.threshold <= 0:
        return None
    most_util = 100 / meta.cores if meta.cores else 100
    best = {"idle_fraction_pct": 100 - most_util, "avg_util_pct": most_util, "cpu_util_pct": most_util}.get(name)
    fears_idleness = rule.comparison.startswith(">") == (name == "idle_fraction_pct")
    uses_one_thread = cpu_util_pct <= 1.2 * most_util
    if best is not None and fears_idleness and uses_one_thread and rule.is_breached(best):
        return (
            f"will fire however fast the code is: one thread leaves {100 - most_util:.0f} % of {meta.cores:g} cores "
            "idle. On a CPU, use 'max_speedup > 1.5' or 'slowdown_pct > 30'"
        )
    return None


def check_run(rules: Sequence[Rule], metrics: Mapping[str, float], texts: Mapping[str, str]) -> list[dict[str, Any]]:
    """Each rule against the figures of a whole run."""
    if texts:  # a run that was measured spent no time in the phases that it never entered
        no_time = {f"time_fraction_pct/{phase}": 0.0 for phase in keys.PHASES}
        metrics = {**no_time, **metrics}
    results = []
    for rule in rules:
        value = metrics.get(rule.key.removeprefix("run/"))
        if value is None:  # passing in silence would hide a broken check
            raise ValueError(f"cannot check {rule.text!r}: this run did not measure {rule.key}")
        results.append({"rule": rule.text, "value": value, "breached": rule.is_breached(value)})
    return results


class RuleState:
    """Fires once for each episode of breach."""

    def __init__(self, rule: Rule, for_s: float) -> None:
        self.rule = rule
        self.measured = False
        self._for_s = for_s
        self._breached_s = 0.0
        self._fired = False
        self._safe_windows = 0
        self._margin = _REARM_MARGIN * abs(rule.threshold)
        if "_pct" in rule.key and rule.comparison.startswith("<"):
            self._margin = min(self._margin, (100 - rule.threshold) / 2)

    def fires(self, value: float | None, window_s: float) -> bool:
        if value is None:
            return False
        self.measured = True
        if self.rule.is_breached(value):
            self._safe_windows = 0
            self._breached_s += window_s
            fires = not self._fired and self._breached_s >= self._for_s
            self._fired |= fires
            return fires
        self._breached_s = 0.0
        self._safe_windows += 1
        if abs(value - self.rule.threshold) >= self._margin or self._safe_windows >= _REARM_WINDOWS:
            self._fired = False
        return False

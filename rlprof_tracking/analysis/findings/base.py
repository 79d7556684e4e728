"""What a rule is given, and what it gives."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from string import Template
from typing import Any

from rlprof_tracking.analysis.findings.effects import EFFECTS, SENTENCES
from rlprof_tracking.analysis.phases import percent
from rlprof_tracking.records.meta import RunMeta
from rlprof_tracking.records.window import Window


@dataclass(frozen=True)
class Finding:
    id: str
    subject: str
    evidence: dict[str, float]
    seen: str
    fix: str  #: its first sentence stands alone in the verdict
    max_speedup: float | None
    scope: tuple[str, ...] = ()  #: the phase, and perhaps its layer or part, whose lines may explain it
    line: str | None = None  #: "file:number"
    at_stake_pct: float = 0.0  #: the share of the run that it is about, which ranks it if no gain can be promised
    cause: str | None = None  #: the id of the known cause whose fix it has taken

    @property
    def effect(self) -> str | None:
        return EFFECTS.get(self.cause or self.id)

    @property
    def worth(self) -> float:
        return self.max_speedup or (speedup_without(self.at_stake_pct) if self.at_stake_pct else 0.0)

    def as_dict(self) -> dict[str, Any]:
        public = {name: getattr(self, name) for name in ("id", "subject", "evidence", "max_speedup", "line", "fix")}
        sentences = (self.seen, self.fix, SENTENCES.get(self.effect or ""))
        return {**public, "effect": self.effect, "advice": " ".join(filter(None, sentences))}


def short(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def speedup_without(share_pct: float) -> float:
    """How many times faster the run would be if a cost with this share of its time vanished, and the rest stayed.

    That is an estimate and no bound. Work that follows a long wait runs from cold caches, and often gains too.
    """
    return 100 / max(100 - share_pct, 0.1)


@dataclass(frozen=True)
class Steady:
    """A run without its warm-up."""

    meta: RunMeta
    figures: dict[str, Any]
    ranks: Sequence[Window]
    series: Sequence[Window]

    def advice(self, finding: str, default: str, **values: object) -> str:
        """What to change, in the framework's own words if its adapter has given any. `$name` stands for a value."""
        return Template(self.meta.advice.get(finding, default)).safe_substitute(values)

    def phase(self, name: str) -> dict[str, Any]:
        stats: dict[str, Any] = self.figures["phase_stats"].get(name, {})
        return stats

    def share_pct(self, name: str) -> float:
        return float(self.phase(name).get("time_fraction_pct", 0.0))

    def parts_pct(self, name: str) -> dict[str, float]:
        parts = self.phase(name).get("parts", {})
        return {part: percent(ms, self.figures["total_time_ms"]) for part, ms in parts.items()}

    def trails_pct(self, time_ns: float) -> float:
        return percent(time_ns, sum(window.wall_ns for window in self.ranks))

    def call_ms(self, name: str) -> float:
        calls = sum(window.phase_calls.get(name, 0) for window in self.ranks)
        return sum(window.phase_ns.get(name, 0) for window in self.ranks) / max(calls, 1) / 1e6


def spare_cores(run: Steady) -> float:
    """Those that neither the run nor any other process uses."""
    unused = run.meta.cores * (1 - (run.figures["cpu_util_pct"] or 0) / 100)
    first = run.ranks[0]  # in a job, the driver's machine stands for all
    return float(min(unused, first.thread_ns.get("free_cores", math.inf) / first.wall_ns))

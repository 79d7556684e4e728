"""Findings about lines of code, and the lines that explain the other findings."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from rlprof_tracking.analysis.findings.base import Finding, Steady, speedup_without
from rlprof_tracking.analysis.findings.causes import Cause, cause_of
from rlprof_tracking.analysis.hotspots import Line, Trails, lines
from rlprof_tracking.records.trails import Trail

#: A line is a finding from this share of the run, if it costs this much for each call of the env.
_HOT_PCT = 20.0
_HOT_NS = 50_000
#: A cause or a line explains a finding if it has this much of its time.
_EXPLAINS = 0.4
#: What a network costs is the work itself, and an env's step has rules of its own.
_THE_WORK = re.compile(r"\.(forward|backward|step|step_wait|reset|predict|zero_grad)$|^(torch|jax)\.(compile$|[A-Z])")
#: Native functions that work on Python's own objects.
_NEVER_WAIT = ("sorted", "sort", "sum", "min", "max", "list", "tuple", "dict", "set", "index", "remove", "pop", "join")


class _Suspect(NamedTuple):
    cause: Cause | None
    line: Line  #: its largest
    trails: Trails

    @property
    def time_ns(self) -> int:
        return sum(time for _, time in self.trails)


def with_lines(run: Steady, findings: Sequence[Finding]) -> list[Finding]:
    """`findings`, each with the line that explains it, and then findings for the lines that explain none."""
    trails = [item for window in run.ranks for item in window.trails]
    told: set[Trail] = set()
    result = []
    for finding in findings:
        within = [item for item in trails if finding.scope and _is_in(item[0], finding.scope)]
        suspects = _suspects(within)
        if suspects and suspects[0].time_ns >= _EXPLAINS * sum(time for _, time in within):
            finding = _explained(run, finding, suspects[0])
            told.update(trail for trail, _ in suspects[0].trails)
        result.append(finding)
    return [*result, *_own_findings(run, _suspects([item for item in trails if item[0] not in told]))]


def _is_in(trail: Trail, scope: tuple[str, ...]) -> bool:
    return (trail.phase, trail.part)[: len(scope)] == scope


def _suspects(trails: Trails) -> list[_Suspect]:
    """Each known cause, and each line without one. Largest first."""
    groups: defaultdict[object, list[tuple[Trail, int]]] = defaultdict(list)
    for trail, time in trails:
        if time and trail.phase != "warmup":
            groups[cause_of(trail) or (trail.phase, trail.file, trail.line)].append((trail, time))
    suspects = [_Suspect(cause_of(group[0][0]), lines(group)[0], group) for group in groups.values()]
    return sorted(suspects, key=lambda suspect: -suspect.time_ns)


def _seen(run: Steady, suspect: _Suspect) -> str:
    line = suspect.line
    share = f"{run.trails_pct(suspect.time_ns):.0f} % of the run"
    if suspect.cause is not None:
        where = "at" if line.time_ns > 0.9 * suspect.time_ns else "most at"
        return f"{suspect.cause.what} takes {share}, {where} {line}."
    doing = "waiting" if line.waiting_ns > line.time_ns / 2 else ""
    inside = " ".join(filter(None, (doing, line.inside and f"in {line.inside}")))
    return f"{line} takes {share}{inside and f', {inside}'}."


def _fix(suspect: _Suspect) -> str:
    if suspect.cause is not None:
        return suspect.cause.fix
    if suspect.line.waiting_ns > suspect.line.time_ns / 2:
        return "Wait there less often, or let another thread or more envs fill the wait."
    if suspect.line.inside is None:
        return "Make that line do less, with array operations where it loops, or keep its result and run it less often."
    return f"Call {suspect.line.inside} less often or on less data, or keep its result."


def _explained(run: Steady, finding: Finding, suspect: _Suspect) -> Finding:
    fix = finding.fix
    if finding.id not in ("slowdown", "worker_threads") and suspect.cause is not None:
        fix = suspect.cause.fix
    elif finding.id in ("slow_env", "slow_wrapper") and suspect.line.trail.is_own:
        fix = _fix(suspect)
    return replace(finding, seen=f"{finding.seen} {_seen(run, suspect)}", fix=fix, line=suspect.line.where)


def _own_findings(run: Steady, suspects: Sequence[_Suspect]) -> Iterator[Finding]:
    for suspect in suspects:
        share = run.trails_pct(suspect.time_ns)
        cause = suspect.cause
        least_pct = cause.least_pct if cause else _HOT_PCT
        if share >= least_pct and (cause or _can_be_changed(run, suspect.line)):
            name = cause.id if cause else "hot_line"
            where = suspect.line.where
            evidence = {"time_fraction_pct": share}
            yield Finding(name, where, evidence, _seen(run, suspect), _fix(suspect), speedup_without(share), line=where)


def _can_be_changed(run: Steady, line: Line) -> bool:
    trail = line.trail
    if not trail.is_own or line.time_ns < _HOT_NS * sum(window.env_calls for window in run.ranks):
        return False
    if trail.phase == "compiled" or trail.part in ("backward", "optimizer"):
        return False
    # On a GPU and in JAX, the time of all that was queued lands on whichever line first needs a result.
    is_network = trail.phase in ("update", "inference", "generation")
    if is_network and run.meta.on_gpu:
        return False
    if (is_network or (trail.phase == "env_step" and not trail.part)) and _may_wait_for_jax(run, line):
        return False
    return not _THE_WORK.search(line.inside or "")


def _may_wait_for_jax(run: Steady, line: Line) -> bool:
    if line.inside is not None and line.inside.startswith(("jax.", "jaxlib.")):
        return True
    is_plain_python = line.inside is None or line.inside in _NEVER_WAIT
    return "jax_backends" in run.meta.settings and not (is_plain_python and line.waiting_ns < line.time_ns / 2)

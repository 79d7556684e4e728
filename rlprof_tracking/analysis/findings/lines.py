"""Findings about lines of code, and the lines that explain the other findings."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from rlprof_tracking.analysis.findings.base import Finding, Steady, speedup_without
from rlprof_tracking.analysis.findings.blame import THE_WORK, Blame
from rlprof_tracking.analysis.findings.causes import Cause, cause_of
from rlprof_tracking.analysis.hotspots import Line, Trails, lines, quoted
from rlprof_tracking.analysis.verdict import busy_programs
from rlprof_tracking.records.trails import Trail

#: A line is a finding from this share of the run, if it costs this much for each call of the env.
_HOT_PCT = 20.0
_HOT_NS = 50_000
#: A cause or a line explains a finding if it has this much of its time.
_EXPLAINS = 0.4
#: Calls that wait for a GPU to hand a result over, or queue work for it.
_MEETS_GPU = re.compile(r"(torch|jax|jaxlib)\..*|item|cpu|cuda|to|numpy|tolist|float|int|bool|print|numpy\.(as)?array")
#: Calls that run a JAX program on the CPU, or wait for one.
_MEETS_JAX = re.compile(r"(jax|jaxlib)\..*|block_until_ready")
#: These findings are not about what a line costs, so a line only shows where to look.
_KEEP_THEIR_FIX = ("slowdown", "worker_threads")


class _Suspect(NamedTuple):
    cause: Cause | None
    line: Line  #: the one to change; of a cause, its largest
    trails: Trails  #: as they were sampled

    @property
    def time_ns(self) -> int:
        return sum(time for _, time in self.trails)

    @property
    def is_caller(self) -> bool:
        """Whether the time went into other lines of the user's, which this one calls."""
        return self.cause is None and lines(self.trails)[0].where != self.line.where


def with_lines(run: Steady, findings: Sequence[Finding]) -> list[Finding]:
    """`findings`, each with the line that explains it, and then findings for the lines that explain none."""
    trails = [item for window in run.ranks for item in window.trails]
    blame = Blame(trails)
    told: set[Trail] = set()
    result = []
    for finding in findings:
        within = [item for item in trails if finding.scope and _is_in(item[0], finding.scope)]
        suspects = _suspects(within, blame)
        if suspects and suspects[0].time_ns >= _EXPLAINS * sum(time for _, time in within):
            finding = _explained(run, finding, suspects[0])
            told.update(trail for trail, _ in suspects[0].trails)
        result.append(finding)
    untold = _suspects([item for item in trails if item[0] not in told], blame)
    named = {finding.line for finding in findings}
    untold = [suspect for suspect in untold if suspect.cause or suspect.line.where not in named]
    return [*_without_symptoms(result), *_own_findings(run, untold)]


def _without_symptoms(findings: Sequence[Finding]) -> list[Finding]:
    """A slow phase needs no general advice if another finding knows what is wrong with the same line."""
    known = {finding.line for finding in findings if finding.line and not finding.scope}
    return [finding for finding in findings if not (finding.scope and finding.line in known)]


def _is_in(trail: Trail, scope: tuple[str, ...]) -> bool:
    return (trail.phase, trail.part)[: len(scope)] == scope


def _suspects(trails: Trails, blame: Blame) -> list[_Suspect]:
    """Each known cause, and each line without one. Largest first."""
    sampled: defaultdict[object, list[tuple[Trail, int]]] = defaultdict(list)
    blamed: defaultdict[object, list[tuple[Trail, int]]] = defaultdict(list)
    for trail, time in trails:
        if time and trail.phase not in ("warmup", "wait"):
            cause = cause_of(trail)
            to_change = trail if cause else blame.line_to_change(trail)
            key = cause or (to_change.phase, to_change.file, to_change.line)
            sampled[key].append((trail, time))
            blamed[key].append((to_change, time))
    suspects = [_Suspect(cause_of(group[0][0]), lines(blamed[key])[0], group) for key, group in sampled.items()]
    return sorted(suspects, key=lambda suspect: -suspect.time_ns)


def _seen(run: Steady, suspect: _Suspect) -> str:
    line = suspect.line
    share = f"{run.trails_pct(suspect.time_ns):.0f} % of the run"
    if suspect.cause is not None:
        where = "at" if line.time_ns > 0.9 * suspect.time_ns else "most at"
        return f"{suspect.cause.what} takes {share}, {where} {line}."
    doing = "waiting" if line.waiting_ns > line.time_ns / 2 else ""
    inside = " ".join(filter(None, (doing, line.inside and f"in {line.inside}")))
    seen = f"{line} takes {share}{inside and f', {inside}'}."
    if suspect.is_caller:
        return f"{seen} The largest part of that is {lines(suspect.trails)[0].where}."
    for caller in line.trail.via[:1]:
        seen += f" It is reached from {quoted(caller.file, caller.line, caller.source)}."
    return seen


def _fix(run: Steady, suspect: _Suspect) -> str:
    if suspect.cause is not None:
        return suspect.cause.fix
    if suspect.line.waiting_ns > suspect.line.time_ns / 2:
        for name in busy_programs(run.figures)[:1]:
            return f"Make {name} do less for each call, or run more copies of it side by side. That line waits for it."
        return "Wait there less often, or let another thread or more envs fill the wait."
    if suspect.is_caller:
        return (
            f"Leave out that call of {suspect.line.inside} where training does not need its result, or else make it "
            "less often or with array operations."
        )
    if suspect.line.inside is None or suspect.line.inside.startswith("math."):
        return "Make that line do less, with array operations where it loops, or keep its result and run it less often."
    return f"Call {suspect.line.inside} less often or on less data, or keep its result."


def _explained(run: Steady, finding: Finding, suspect: _Suspect) -> Finding:
    finding = replace(finding, seen=f"{finding.seen} {_seen(run, suspect)}", line=suspect.line.where)
    is_own_env_code = finding.id in ("slow_env", "slow_wrapper") and suspect.line.trail.is_own
    if finding.id in _KEEP_THEIR_FIX or not (suspect.cause or is_own_env_code):
        return finding
    # The advice is now about the line, so the rest of the phase is no part of its gain.
    gain = min(speedup_without(run.trails_pct(suspect.time_ns)), finding.max_speedup or math.inf)
    return replace(finding, fix=_fix(run, suspect), max_speedup=gain, cause=suspect.cause and suspect.cause.id)


def _own_findings(run: Steady, suspects: Sequence[_Suspect]) -> Iterator[Finding]:
    for suspect in suspects:
        share = run.trails_pct(suspect.time_ns)
        cause = suspect.cause
        least_pct = cause.least_pct if cause else _HOT_PCT
        if share >= least_pct and (cause or _can_be_changed(run, suspect.line)):
            name = cause.id if cause else "hot_line"
            where = suspect.line.where
            evidence = {"time_fraction_pct": share}
            yield Finding(
                name, where, evidence, _seen(run, suspect), _fix(run, suspect), speedup_without(share), line=where
            )


def _can_be_changed(run: Steady, line: Line) -> bool:
    trail = line.trail
    if not trail.is_own or line.time_ns < _HOT_NS * sum(window.env_calls for window in run.ranks):
        return False
    if trail.phase == "compiled" or trail.part in ("backward", "optimizer"):
        return False
    return not THE_WORK.search(line.inside or "") and not _may_wait_for_device(run, line)


def _may_wait_for_device(run: Steady, line: Line) -> bool:
    """On a GPU and in JAX, the time of all that was queued lands on whichever line first needs a result."""
    trail = line.trail
    is_network = trail.phase in ("update", "inference", "generation")
    is_waiting = line.waiting_ns > line.time_ns / 2
    if is_network and run.meta.on_gpu:
        # CUDA keeps a core busy while it waits, and a condition on a tensor waits without any call.
        is_plain_python = line.inside is None and not trail.source.startswith(("if ", "elif ", "while ", "assert "))
        is_on_cpu = is_plain_python or (line.inside is not None and not _MEETS_GPU.fullmatch(line.inside))
        if is_waiting or not is_on_cpu:
            return True
    if not is_network and (trail.phase != "env_step" or trail.part):
        return False
    if _MEETS_JAX.fullmatch(line.inside or ""):
        return True
    return "jax_backends" in run.meta.settings and is_waiting and line.inside != "time.sleep"

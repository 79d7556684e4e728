"""A GPU's utilisation by phase, from the best source that a window has: a trace, or else the fit of NVML's readings.

Keys of `Window.gpu_trace`: `stretches`, `discarded`, `cost_ns`, and for each phase `calls/<p>` and, in ns,
`wall/<p>`, `during/<p>` and `launched/<p>`.
"""

from __future__ import annotations

from typing import Any

from rlprof_tracking.analysis.gpu_fit import MAX_ERROR_PCT, PhaseUtil, UtilEstimate, fit_phases, with_joint
from rlprof_tracking.analysis.phases import percent
from rlprof_tracking.records.window import Window

_MAX_SLOWDOWN = 3.0
_MAX_ESTIMATED = 0.25


def gpu_phase_util(window: Window, avg_util_pct: float | None) -> PhaseUtil:
    found = {}
    if avg_util_pct is not None:
        fit = fit_phases(window.gpu_fit, window.phase_ns, avg_util_pct)
        found = {name: UtilEstimate(util, fit.error_pct[name]) for name, util in fit.util_pct.items()}
    for name in _traced_phases(window):
        if estimate := _from_trace(window, name):
            found[name] = estimate
    # The GPU's readings were matched with the timers, which saw estimated time as "other".
    for name, time in window.estimated_ns.items():
        if time > _MAX_ESTIMATED * window.phase_ns.get(name, 0):
            found.pop(name, None)
    if sum(window.estimated_ns.values()) > _MAX_ESTIMATED * window.phase_ns.get("other", 0):
        found.pop("other", None)
    if avg_util_pct is not None:
        return with_joint(found, window.phase_ns, avg_util_pct)
    utils = {name: estimate.util_pct for name, estimate in found.items()}
    errors = {name: estimate.error_pct for name, estimate in found.items()}
    return PhaseUtil(utils, errors)


def _from_trace(window: Window, phase: str) -> UtilEstimate | None:
    trace = window.gpu_trace
    busy_pct = percent(trace.get(f"during/{phase}", 0), trace[f"wall/{phase}"])
    launched_pct = percent(trace.get(f"launched/{phase}", 0), trace[f"wall/{phase}"])
    # Tracing slows the host and not the kernels, so the phase's own GPU time fills more of an untraced call.
    # How much of other phases' work would still run during it is not known.
    slowdown = _slowdown(window, phase)
    own_pct = min(busy_pct, launched_pct)
    util = min(100.0, busy_pct + own_pct * (slowdown - 1))
    most = min(100.0, busy_pct * slowdown)
    return UtilEstimate(util, most - busy_pct + 1.0) if most - util <= MAX_ERROR_PCT else None


def _traced_phases(window: Window) -> list[str]:
    return [name for name in window.phase_ns if window.gpu_trace.get(f"wall/{name}")]


def _slowdown(window: Window, phase: str) -> float:
    """How many times longer a traced call took than an untraced one."""
    calls = window.gpu_trace.get(f"calls/{phase}", 0)
    wall = window.gpu_trace[f"wall/{phase}"]
    other_calls = window.phase_calls.get(phase, 0) - calls
    other_wall = window.phase_ns[phase] - wall
    if min(calls, other_calls, other_wall) <= 0:
        return 1.0
    ratio = (wall / calls) / (other_wall / other_calls)
    return min(max(ratio, 1.0), _MAX_SLOWDOWN)


def trace_report(window: Window) -> dict[str, Any]:
    """What the traced stretches held, and what they cost."""
    trace = window.gpu_trace
    phases = _traced_phases(window)
    traced = sum(trace[f"wall/{name}"] for name in phases)
    untraced = sum(trace[f"wall/{name}"] / _slowdown(window, name) for name in phases)
    return {
        "stretches": trace.get("stretches", 0),
        "discarded": trace.get("discarded", 0),
        "traced_ms": traced / 1e6,
        "slowdown_pct": percent(traced - untraced, untraced) if phases else None,
        "cost_ms": (trace.get("cost_ns", 0) + traced - untraced) / 1e6,
        "phases": {
            name: {
                "traced_ms": trace[f"wall/{name}"] / 1e6,
                "busy_during_ms": trace.get(f"during/{name}", 0) / 1e6,
                "busy_launched_ms": trace.get(f"launched/{name}", 0) / 1e6,
            }
            for name in sorted(phases)
        },
    }

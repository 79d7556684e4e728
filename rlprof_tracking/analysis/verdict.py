"""A run's result in one or two sentences: where the time goes, what the hardware does meanwhile, and what next."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

#: Shares that are closer than this, in points, are a tie.
_TIE_PCT = 4.0
#: A line or a layer is named if it has this much of its phase.
_MOSTLY = 0.5
#: The training thread is starved from this share of the time without a core.
STARVED_PCT = 15.0
#: A run that uses this much of its cores has no room for others to starve it.
_FULL_PCT = 75.0

_LONG_LINE_PCT = 25.0
_BUSY_CORES = 0.2

Figures = Mapping[str, Any]


def device_kind(figures: Figures) -> str:
    return "GPU" if "gpu_idle_fraction_pct" in figures else "CPU"


def competes_with_itself(figures: Figures) -> bool:
    """Whether it is the run's own threads and workers for which the training thread waits."""
    return bool((figures.get("cpu_util_pct") or 0) >= _FULL_PCT)


def verdict(figures: Figures, cores: float, hotspots: Sequence[Figures], findings: Sequence[Figures]) -> list[str]:
    """`cores` are the usable ones of all the ranks that `figures` are of."""
    if (phase := figures["bottleneck_phase"]) is None:
        return ["Nothing has been measured yet."]
    where = _where(figures, phase, hotspots)
    if role := figures.get("bottleneck_role"):
        held_pct = figures["roles"][role]["held_pct"]
        where = f"{role}, which holds the job {held_pct:.0f} % of the time; the longest phase is {where}"
        where += _longest_line(where, hotspots)
    sentences = [f"Bottleneck: {where}; {_hardware(figures, cores)}{_programs(figures)}."]
    return sentences + [what_next(finding) for finding in findings[:1]]


def _longest_line(said: str, hotspots: Sequence[Figures]) -> str:
    """For a job, unless it has been named already."""
    spots = [spot for spot in hotspots[:1] if spot["phase"] != "wait" and spot["time_fraction_pct"] >= _LONG_LINE_PCT]
    places = [(f"{spot['file']}:{spot['line']}", spot["time_fraction_pct"]) for spot in spots]
    return "".join(f", and the longest line {place} ({share:.0f} %)" for place, share in places if place not in said)


def busy_programs(figures: Figures) -> list[str]:
    """Of those that cannot measure themselves, the busiest first."""
    cores = {name: role["busy_cores"] for name, role in figures.get("roles", {}).items() if role["held_pct"] is None}
    return [name for name in sorted(cores, key=cores.__getitem__, reverse=True) if cores[name] >= _BUSY_CORES]


def _programs(figures: Figures) -> str:
    names = busy_programs(figures)[:2]
    return "".join(f", {name} keeps {figures['roles'][name]['busy_cores']:.1f} cores busy" for name in names)


def what_next(finding: Figures) -> str:
    line = f" at {finding['line']}" if finding["line"] else ""
    worth = f", {gain(finding)}" if finding["max_speedup"] else ""
    worth += ", changes learning" if finding.get("effect") == "changes_learning" else ""
    return f"Next ({finding['id']}{line}{worth}): {finding['fix'].partition('. ')[0].rstrip('.')}."


def gain(finding: Figures) -> str:
    speedup = finding["max_speedup"]
    return "" if speedup is None else f"an estimated {speedup:,.{int(speedup < 10)}f}x faster"


def _where(figures: Figures, phase: str, hotspots: Sequence[Figures]) -> str:
    shares = {name: stats["time_fraction_pct"] for name, stats in figures["phase_stats"].items()}
    text = f"{phase}, {shares[phase]:.0f} % of the time"
    slowest = figures["slowest_phase"]
    if phase != slowest and shares[slowest] - shares[phase] >= _TIE_PCT:
        longest = f"{slowest} takes {shares[slowest]:.0f} % of the time"
        return f"{longest}, but the GPU waits most in {phase} ({shares[phase]:.0f} %)"
    rivals = [name for name in shares if name not in (phase, "warmup")]
    if tied := [name for name in rivals if abs(shares[name] - shares[phase]) < _TIE_PCT][:2]:
        return f"{text}, in a tie with " + " and ".join(f"{name} ({shares[name]:.0f} %)" for name in tied)
    places = []
    layers = figures.get("env", {}).get("wrappers", ()) if phase == "env_step" else ()
    if len(layers) > 1:
        places += [layer["name"] for layer in layers if layer["overhead_pct"] > 100 * _MOSTLY]
    for spot in hotspots:
        if spot["phase"] == phase and spot["time_fraction_pct"] > _MOSTLY * shares[phase]:
            places.append(f"{spot['file']}:{spot['line']}")
    if places:
        return f"{text}, mostly in {' at '.join(places)}"
    return f"{text}, which no known phase explains" if phase == "other" else text


def _hardware(figures: Figures, cores: float) -> str:
    idle = figures["idle_fraction_pct"]
    contention = figures.get("cpu_contention_pct") or 0
    if device_kind(figures) == "GPU":
        text = "the GPU's idle fraction is unknown" if idle is None else f"the GPU is idle {idle:.0f} % of the time"
    elif idle is None:
        text = "the CPU's use is unknown"
    else:
        text = f"{cores * (1 - idle / 100):.1f} of {cores:g} {'core is' if cores == 1 else 'cores are'} in use"
    if contention < STARVED_PCT:
        return text
    cause = "its own threads and processes compete" if competes_with_itself(figures) else "the run is starved"
    return f"{text}, and {cause}: it waits for a core {contention:.0f} % of the time"

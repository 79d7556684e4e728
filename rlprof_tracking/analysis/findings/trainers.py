"""Findings about a run that its trainer timed: what each phase cost, and the switch in that trainer's config."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from rlprof_tracking.analysis.compute import NS_PER_HOUR
from rlprof_tracking.analysis.findings.base import Finding, Steady, short, speedup_without
from rlprof_tracking.analysis.phases import percent

#: Work that training cannot do without does not vanish, so its gain is that of halving it.
_HALVED = 0.5


class _Cost(NamedTuple):
    id: str
    subject: str  #: a phase, or "phase/part"
    words: str
    least_pct: float  #: of the run; the bottleneck is reported with less
    saved: float  #: the part of its time that the gain assumes to go
    fix: str  #: for a trainer whose table has no advice on it


_LOG_PROBS = "update/log_probs"
_COSTS = (
    _Cost("slow_generation", "generation", "Generation", 20, _HALVED, "Give the engine more memory or more GPUs."),
    _Cost("slow_rollout", "rollout", "The rollout", 40, _HALVED, "Step more envs at once."),
    _Cost("slow_rollout", "env_step", "Stepping the envs", 40, _HALVED, "Step more envs at once."),
    _Cost("slow_update", "update", "The update", 35, _HALVED, "Use larger micro-batches, as far as memory allows."),
    _Cost("slow_log_probs", _LOG_PROBS, "Computing log-probs", 12, _HALVED, "Use larger batches for these passes."),
    _Cost("slow_reward", "reward", "The reward", 10, 1, "Score the responses in parallel, and cache what repeats."),
    _Cost("slow_weight_sync", "weight_sync", "Sending the weights", 5, 1, "Send them in larger pieces."),
    _Cost("eval_heavy", "eval", "Validation", 10, 1, "Validate less often, or on fewer samples."),
    _Cost("checkpoint_heavy", "checkpoint", "Saving checkpoints", 5, 1, "Save less often, or to a local disk."),
    _Cost("logging_heavy", "logging", "Logging", 10, 1, "Write fewer samples to the logs."),
    _Cost("data_bound", "data_wait", "Loading data", 15, 1, "Load in the background, or preprocess the data once."),
)


def costly_phases(run: Steady) -> Iterator[Finding]:
    log_probs_pct = run.parts_pct("update").get("log_probs", 0.0)
    for cost in _COSTS:
        share = log_probs_pct if cost.subject == _LOG_PROBS else run.share_pct(cost.subject)
        words = cost.words
        if cost.subject == "update" and log_probs_pct:  # they have a finding of their own
            share -= log_probs_pct
            words += ", without log-probs,"
        is_bottleneck = cost.subject == run.figures["bottleneck_phase"] and share >= run.share_pct(cost.subject) / 2
        if share >= cost.least_pct or is_bottleneck:
            evidence = _evidence(run, share)
            seen = f"{words} took {_in_words(evidence)}."
            if cost.saved == _HALVED:
                seen += " The gain is that of halving it."
            fix = run.advice(cost.id, cost.fix)
            gain = speedup_without(share * cost.saved)
            # The effect depends on which of the trainer's switches is used, so it is not that of the finding's id.
            yield Finding(cost.id, cost.subject, evidence, seen, fix, gain, cause="trainer_switch")


def long_tail(run: Steady) -> Iterator[Finding]:
    """A batch is done when its longest response is, and the places of the others stand empty until then."""
    window = run.ranks[0]
    generation_ns = window.phase_ns.get("generation", 0)
    if run.share_pct("generation") < 20 or not generation_ns / 2 <= window.tail_ns < generation_ns:
        return
    share = percent(window.tail_ns, window.wall_ns)
    longest_to_mean = generation_ns / (generation_ns - window.tail_ns)
    evidence = {**_evidence(run, share), "longest_to_mean": longest_to_mean}
    seen = (
        f"A batch's longest response is {longest_to_mean:.1f} times the mean, and the wait for it took up to "
        f"{_in_words(evidence)}. The gain is that of halving it."
    )
    fix = run.advice("long_completions", "Lower the limit on a response's length, which changes what is learnt.")
    yield Finding("long_completions", "generation", evidence, seen, fix, speedup_without(share * _HALVED))


def _evidence(run: Steady, share_pct: float) -> dict[str, float]:
    window = run.ranks[0]
    evidence = {"time_fraction_pct": share_pct, "wall_hours": share_pct / 100 * window.wall_ns / NS_PER_HOUR}
    if window.gpu_held_ns:
        evidence["gpu_hours"] = share_pct / 100 * window.gpu_held_ns / NS_PER_HOUR
    return evidence


def _in_words(evidence: dict[str, float]) -> str:
    share = f"{evidence['time_fraction_pct']:.0f} % of the run"
    return f"{share}, {short(evidence['gpu_hours'])} GPU hours" if "gpu_hours" in evidence else share


RULES = (costly_phases, long_tail)

"""Findings about the work around acting and learning."""

from __future__ import annotations

from collections.abc import Iterator

from rlprof_tracking.analysis.findings.base import Finding, Steady, short, speedup_without
from rlprof_tracking.analysis.phases import percent

# id, phase, least share of the run in %, least ms a call, what to do
_HEAVY_PHASES = (
    (
        "eval_heavy", "eval", 20, 1.0,
        "Evaluate less often or for fewer episodes, or evaluate saved checkpoints in another process.",
    ),
    (
        "checkpoint_heavy", "checkpoint", 10, 1.0,
        "Save less often, leave the replay buffer out, and write to a local disk.",
    ),
    (
        "logging_heavy", "logging", 10, 1.0,
        "Log less often, and keep videos and histograms out of routine logs.",
    ),
    (
        "slow_buffer", "buffer_sample", 20, 0.5,
        "Keep the buffer in preallocated arrays and sample with one indexing operation, not a Python loop; store "
        "images as uint8; or make fewer updates with larger batches.",
    ),
    (
        "slow_buffer", "buffer_add", 20, 0.5,
        "Write into preallocated arrays, and avoid deep copies and transfers between devices at each step.",
    ),
    (
        "data_bound", "data_wait", 25, 1.0,
        "Load in the background (num_workers, persistent_workers=True, pin_memory=True), or preprocess the data once.",
    ),
)  # fmt: skip


def heavy_phases(run: Steady) -> Iterator[Finding]:
    for name, phase, least_pct, least_ms, fix in _HEAVY_PHASES:
        share = run.share_pct(phase)
        ms = run.call_ms(phase)
        evidence = {"time_fraction_pct": share}
        cost = f"{share:.0f} % of the run"
        if run.phase(phase).get("estimated"):  # its calls were not counted, and come at most once a step
            ms = share / 100 * run.figures["total_time_ms"] / max(run.ranks[0].env_calls, 1)
        else:
            evidence["ms_per_call"] = ms
            cost = f"{short(ms)} ms a call, {cost}"
        if share >= least_pct and ms >= least_ms:
            seen = f"{phase} takes {cost}."
            yield Finding(name, phase, evidence, seen, run.advice(name, fix), speedup_without(share), (phase,))


def slow_callback(run: Steady) -> Iterator[Finding]:
    for name, share in run.parts_pct("callbacks").items():
        if share >= 15:
            seen = f"{name} takes {share:.0f} % of the run."
            fix = "Let it act only every N steps, or in another thread."
            evidence = {"time_fraction_pct": share}
            yield Finding("slow_callback", name, evidence, seen, fix, speedup_without(share), ("callbacks", name))


def long_completions(run: Steady) -> Iterator[Finding]:
    """A batch is done when its longest completion is, and the places of the others stand empty until then."""
    tokens = sum(window.tokens for window in run.ranks)
    slots = sum(window.token_slots for window in run.ranks)
    share = run.share_pct("generation") - sum(run.parts_pct("generation").values())
    if tokens and share >= 25 and slots >= 2 * tokens:
        empty_pct = 100 - percent(tokens, slots)
        seen = (
            f"Generation takes {share:.0f} % of the run, and waits for a few long completions: the longest of a batch "
            f"has {slots / tokens:.1f} times the mean length."
        )
        fix = run.advice(
            "long_completions",
            "Lower the limit on a completion's length, or penalise length in the reward. Or refill the places of "
            "finished completions, by continuous batching.",
        )
        evidence = {"time_fraction_pct": share, "longest_to_mean": slots / tokens}
        yield Finding("long_completions", "generation", evidence, seen, fix, speedup_without(share * empty_pct / 100))


def slow_reward(run: Steady) -> Iterator[Finding]:
    for name, share in run.parts_pct("reward").items():
        if share >= 20:
            seen = f"The reward {name} takes {share:.0f} % of the run."
            fix = "Score the completions at once, in a process pool or an async function, and cache what repeats."
            evidence = {"time_fraction_pct": share}
            yield Finding("slow_reward", name, evidence, seen, fix, speedup_without(share), ("reward", name))


def rank_straggler(run: Steady) -> Iterator[Finding]:
    """Ranks wait for each other in `backward`, so the slow one is the one that waits least."""
    if len(run.ranks) < 2:
        return
    shares = {}
    for window in run.ranks:
        times = {**window.phase_ns, "backward": window.part_ns.get("update/backward", 0)}
        times["update"] = times.get("update", 0) - times["backward"]
        shares[window.rank] = {name: percent(time, window.wall_ns) for name, time in times.items()}

    def excess(rank: int, phase: str) -> float:
        others = [times.get(phase, 0.0) for other, times in shares.items() if other != rank]
        return shares[rank][phase] - sum(others) / len(others)

    rank = min(shares, key=lambda rank: shares[rank]["backward"])
    if excess(rank, "backward") <= -10:
        suspects = [(rank, phase) for phase in shares[rank] if phase != "backward"]
    else:  # a loop that reduces gradients by hand waits in a place that we cannot know, but not in these
        suspects = [(rank, phase) for rank in shares for phase in shares[rank] if phase in _NEVER_WAITING]
    if suspects:
        rank, phase = max(suspects, key=lambda suspect: excess(*suspect))
        if (extra := excess(rank, phase)) >= 10:
            seen = (
                f"Rank {rank} spends {shares[rank][phase]:.0f} % of its time in {phase}, {extra:.0f} points more than "
                "the others, which wait for it."
            )
            fix = f"Check rank {rank}'s share of the data, its disk and its cores."
            evidence = {"rank": rank, "time_fraction_pct": shares[rank][phase], "excess_pct": extra}
            yield Finding("rank_straggler", f"rank {rank}", evidence, seen, fix, speedup_without(extra))


_NEVER_WAITING = ("env_step", "env_reset", "inference", "buffer_add", "buffer_sample", "data_wait")

RULES = (heavy_phases, slow_callback, long_completions, slow_reward, rank_straggler)

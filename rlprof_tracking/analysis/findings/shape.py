"""Findings about the shape of the work: networks that are called too often, on too little or for nothing.

A call of a small network costs nearly the same for one row as for a hundred. So each gain here is a cost that is paid
for each call, less the arithmetic, which stays however the rows are grouped.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator

from rlprof_tracking.analysis.findings.base import Finding, Steady, short, speedup_without
from rlprof_tracking.analysis.hotspots import lines
from rlprof_tracking.analysis.phases import percent
from rlprof_tracking.records import shape
from rlprof_tracking.records.shape import ACTING, LEARNING, Rounds

#: What one CPU core takes for a multiplication in a layer, and for a number that comes out of one and is activated.
_MULTIPLY_NS = 0.035
_OUTPUT_NS = 2.0
#: A backward pass has twice the arithmetic of a forward pass.
_WITH_BACKWARD = 3
#: Of the bookkeeping around a call, as in a buffer or a vector env, about this much does not grow with the rows.
_FIXED_SHARE = 0.8
#: The first env that is stepped after a network's call runs from cold caches, which costs up to this much.
_COLD_ENV_NS = 30_000
#: What memory takes to copy a byte, at best.
_COPY_NS = 0.2
#: Advice that changes learning must save this share of the run. Other advice must save half of it.
_LEAST_PCT = 20.0
_ENOUGH_ENVS = 8
_ADVISED_ENVS = 16
_ENOUGH_ROWS = 200
_LEAST_ROWS = 32
_FEWEST_MINIBATCHES = 4
_COUNTS = ("n_steps", "n_epochs", "train_freq", "gradient_steps")
_RETURNS_ITS_ARGUMENT = re.compile(r"([\w.]+)\b.*=.*\(.*\b\1\b")


def _rounds(run: Steady, stage: str) -> Rounds:
    """A job with roles has rules of its own."""
    return Rounds() if run.figures.get("bottleneck_role") else Rounds.from_shape(run.ranks[0].shape, stage)


def _count(run: Steady, stage: str) -> int:
    """How many rounds of that stage the whole run has made."""
    first = run.ranks[0]
    if stage == LEARNING:
        return first.shape.get(shape.GRADIENT_STEPS, 0)
    return first.env_calls or first.phase_calls.get("env_step", 0)


def _run_pct(run: Steady, stage: str, time_ns: float) -> float:
    """The share of the run of something that took so long in the rounds that were looked at."""
    each_ns = time_ns / max(_rounds(run, stage).rounds, 1)
    return percent(each_ns * _count(run, stage), run.ranks[0].wall_ns)


def _arithmetic_ns(rounds: Rounds) -> float:
    return rounds.multiplies * _MULTIPLY_NS + rounds.outputs * _OUTPUT_NS


def _arithmetic_pct(run: Steady, stage: str) -> float:
    """On a GPU, its busy time stands for the arithmetic of all stages."""
    if run.meta.on_gpu:
        phase = "update" if stage == LEARNING else "inference"
        util_pct = run.phase(phase).get("avg_util_pct") or run.figures.get("avg_gpu_util_pct")
        return run.share_pct(phase) * (100 if util_pct is None else util_pct) / 100
    passes = _WITH_BACKWARD if stage == LEARNING else 1
    with_a_core = max(1 - (run.figures["cpu_contention_pct"] or 0) / 100, 0.1)
    return _run_pct(run, stage, passes * _arithmetic_ns(_rounds(run, stage)) / with_a_core)


def _promise(run: Steady, saved_pct: float) -> float | None:
    """The costs above are those of a CPU."""
    return None if run.meta.on_gpu else speedup_without(saved_pct)


def _worst_line(run: Steady, stage: str, habit: str) -> tuple[str | None, int]:
    """The line that has most of the time of such calls, and the time of them all."""
    times = shape.lines_with(run.ranks[0].shape, stage, habit)
    return max(times, key=times.__getitem__, default="") or None, sum(times.values())


def _at(line: str | None) -> str:
    return f" at {line}" if line else ""


def few_envs(run: Steady) -> Iterator[Finding]:
    acting = _rounds(run, ACTING)
    n_envs = run.meta.env.get("n_envs") or 1
    rows = acting.rows / max(acting.calls, 1)  # more than the envs, if each has several agents
    if not acting.rounds or not _count(run, LEARNING) or max(n_envs, rows) >= _ENOUGH_ENVS:
        return
    factor = math.ceil(_ADVISED_ENVS / n_envs)
    saved_pct = _per_env_call_pct(run) * (1 - 1 / factor)
    if saved_pct < _LEAST_PCT or run.share_pct("inference") < _LEAST_PCT / 2:
        return
    envs = "1 env" if n_envs == 1 else f"{n_envs} envs"
    seen = (
        f"The policy is called for {envs} at a time, and inference takes {run.share_pct('inference'):.0f} % of the run."
    )
    n_steps = run.meta.settings.get("n_steps")
    fix = run.advice(
        "few_envs",
        "Step $more envs at once instead of $n_envs, as gymnasium.make_vec(..., num_envs=$more) does, and call the "
        "policy once on the whole batch. Keep the env steps between two updates, and the gradient steps, as they are.",
        n_envs=n_envs,
        more=n_envs * factor,
        factor=factor,
        fewer_steps=max(n_steps // factor, 1) if isinstance(n_steps, int) else "",
        **_scaled_settings(run, factor),
    )
    evidence = {"n_envs": n_envs, "time_fraction_pct": run.share_pct("inference")}
    yield Finding("few_envs", "inference", evidence, seen, fix, _promise(run, saved_pct), at_stake_pct=saved_pct)


def _per_env_call_pct(run: Steady) -> float:
    """What is paid once for each call of the env, however many envs that steps."""
    layers = run.figures.get("env", {}).get("wrappers", ())
    vector_pct = sum(layer["overhead_pct"] for layer in layers if layer["name"] == run.meta.env.get("vector_layer"))
    around_pct = run.share_pct("buffer_add") + run.share_pct("other") + run.share_pct("env_step") * vector_pct / 100
    result = run.share_pct("inference") - _arithmetic_pct(run, ACTING) + _FIXED_SHARE * around_pct
    inner_pct = run.share_pct("env_step") * (1 - vector_pct / 100)
    result += min(inner_pct / 2, percent(_COLD_ENV_NS * _count(run, ACTING), run.ranks[0].wall_ns))
    if run.meta.settings.get("algorithm") == "A2C":  # it makes one gradient step of whatever a rollout holds
        result += _per_gradient_step_pct(run)
    return result


def _per_gradient_step_pct(run: Steady) -> float:
    """What is paid once for each gradient step, however large its batch."""
    return run.share_pct("update") - _arithmetic_pct(run, LEARNING) + _FIXED_SHARE * run.share_pct("buffer_sample")


def _scaled_settings(run: Steady, factor: int) -> dict[str, int]:
    """For advice: the framework's counts, as `$name` and as `$name_scaled`."""
    counts = {name: value for name, value in run.meta.settings.items() if name in _COUNTS and type(value) is int}
    return {**counts, **{f"{name}_scaled": value * factor if value > 0 else value for name, value in counts.items()}}


def small_batches(run: Steady) -> Iterator[Finding]:
    learning = _rounds(run, LEARNING)
    first = run.ranks[0]
    steps = _count(run, LEARNING)
    if not learning.batches or not steps or not first.env_steps:
        return
    rows = _batch_size(run, learning)
    n_envs = run.meta.env.get("n_envs") or 1
    rollout = first.env_steps / max(first.shape.get(shape.ROLLOUTS, 0), 1)
    if run.meta.framework == "sb3" and {"n_epochs", "n_steps"} <= run.meta.settings.keys():
        rollout = n_envs * int(run.meta.settings["n_steps"])
    if rows >= _ENOUGH_ROWS and rows > n_envs:
        return
    factor = _batch_factor(rows, rollout)
    saved_pct = _per_gradient_step_pct(run) * (1 - 1 / factor)
    if saved_pct < _LEAST_PCT:
        return
    seen = (
        f"The update takes {run.share_pct('update'):.0f} % of the run, in {short(steps / first.env_steps)} gradient "
        f"steps for each env step, on batches of {rows:,}. At that size a step costs nearly as much as a larger one."
    )
    fix = run.advice(
        "small_batches",
        "Make the minibatches $factor times as large, $larger samples instead of $rows, and take as many times fewer "
        "gradient steps.",
        rows=rows,
        larger=rows * factor,
        factor=factor,
        **_scaled_settings(run, factor),
    )
    evidence = {
        "batch_size": rows,
        "gradient_steps_per_env_step": steps / first.env_steps,
        "time_fraction_pct": run.share_pct("update"),
    }
    yield Finding("small_batches", "update", evidence, seen, fix, _promise(run, saved_pct), at_stake_pct=saved_pct)


def _batch_size(run: Steady, learning: Rounds) -> int:
    described = run.meta.settings.get("batch_size")
    if run.meta.framework == "sb3" and isinstance(described, int):
        return described
    return max(round(learning.batch_rows / learning.batches), 1)


def _batch_factor(rows: int, rollout: float) -> int:
    """How many times larger to make a batch. A rollout is still to be cut into a few minibatches."""
    if rows < _LEAST_ROWS and rollout < _FEWEST_MINIBATCHES * _LEAST_ROWS:
        return max(math.ceil(_LEAST_ROWS / rows), 4)
    if rollout < rows * 0.9:  # so it is drawn from a replay buffer
        return 4
    most = 1.1 * rollout / rows / _FEWEST_MINIBATCHES  # a rollout that is under way blurs the mean
    return int(2 ** math.floor(math.log2(min(max(most, 1), max(16, 256 / rows)))))


def unbatched_acting(run: Steady) -> Iterator[Finding]:
    acting = _rounds(run, ACTING)
    if not acting.calls:
        return
    calls = acting.calls / acting.rounds
    rows = acting.rows / acting.calls
    n_envs = run.meta.env.get("n_envs") or 1
    is_env_by_env = calls >= 1.8 and rows * 1.8 <= n_envs
    if not is_env_by_env and not (calls >= 4 and rows == 1):
        return
    saved_pct = (run.share_pct("inference") - _arithmetic_pct(run, ACTING)) * (1 - 1 / calls)
    if saved_pct < _LEAST_PCT / 2:
        return
    line, _ = _worst_line(run, ACTING, shape.LOOPED)
    seen = f"For each step the network is called {short(calls)} times{_at(line)}, on batches of {short(rows)}."
    fix = f"Stack the observations of all {n_envs} envs into one batch, and call the network once."
    if not is_env_by_env:  # they may be those of agents, or of a search in which each depends on the last
        fix = "Stack the inputs that do not depend on each other into one batch, and call the network once."
    evidence = {"calls_per_step": calls, "batch_size": rows, "time_fraction_pct": run.share_pct("inference")}
    gain = _promise(run, saved_pct) if is_env_by_env else None
    yield Finding("unbatched_inference", "inference", evidence, seen, fix, gain, line=line, at_stake_pct=saved_pct)


def unbatched_learning(run: Steady) -> Iterator[Finding]:
    learning = _rounds(run, LEARNING)
    if learning.calls < 8 * max(learning.rounds, 1) or learning.rows > 2 * learning.calls:
        return
    line, looped_ns = _worst_line(run, LEARNING, shape.LOOPED)
    calls = learning.calls / learning.rounds
    # The loop also holds what is done with each result, and with gradients, each call has a backward pass of its own.
    parts = run.parts_pct("update")
    is_with_gradients = learning.batch_rows * 2 > learning.rows and learning.batch_rows <= 2 * learning.rows
    update_pct = (
        run.share_pct("update") - parts.get("optimizer", 0) - (0 if is_with_gradients else parts.get("backward", 0))
    )
    saved_pct = update_pct * looped_ns / max(learning.network_ns, 1) * (1 - 1 / calls)
    if min(saved_pct, 4 * _run_pct(run, LEARNING, looped_ns)) < _LEAST_PCT / 2:
        return
    rows = learning.rows / learning.calls
    seen = f"For each gradient step the network is called {short(calls)} times{_at(line)}, on batches of {short(rows)}."
    fix = "Stack the samples into one batch, and call the network once."
    evidence = {"calls_per_gradient_step": calls, "batch_size": rows, "time_fraction_pct": update_pct}
    yield Finding("unbatched_inference", "update", evidence, seen, fix, None, line=line, at_stake_pct=saved_pct)


def repeated_forward(run: Steady) -> Iterator[Finding]:
    shares = {}
    for stage in (ACTING, LEARNING):
        line, repeated_ns = _worst_line(run, stage, shape.REPEATED)
        shares[line, stage] = _run_pct(run, stage, repeated_ns)
        if stage == LEARNING and _rounds(run, stage).batches:
            part = repeated_ns / max(_rounds(run, stage).network_ns, 1)
            shares[line, stage] += part * run.parts_pct("update").get("backward", 0)
    share = min(sum(shares.values()), (run.share_pct("inference") + run.share_pct("update")) * 0.75)
    if share >= _LEAST_PCT / 2:
        line, _ = max(shares, key=shares.__getitem__)
        seen = f"A module is given the same input twice{_at(line)}, which takes {share:.0f} % of the run."
        fix = "Call it once, keep the result, and use that in both places."
        evidence = {"time_fraction_pct": share}
        gain = _promise(run, share)
        yield Finding("repeated_forward", line or "network", evidence, seen, fix, gain, line=line, at_stake_pct=share)


def rereads_sequence(run: Steady) -> Iterator[Finding]:
    phase = max(("generation", "inference"), key=run.share_pct)
    share = run.share_pct(phase)
    for stage in (ACTING, LEARNING):
        line, reread_ns = _worst_line(run, stage, shape.REREAD)
        if share >= _LEAST_PCT and reread_ns > 0.25 * _rounds(run, stage).network_ns:
            seen = f"Each new token rereads the whole sequence{_at(line)}, and {phase} takes {share:.0f} % of the run."
            fix = (
                "Pass only the newest token, with a cache of keys and values (use_cache=True and past_key_values in "
                "Transformers), or with the hidden state of a recurrent network."
            )
            evidence = {"time_fraction_pct": share}
            yield Finding("rereads_sequence", phase, evidence, seen, fix, None, line=line, at_stake_pct=share)
            return


def copied_argument(run: Steady) -> Iterator[Finding]:
    acting = _rounds(run, ACTING)
    if _run_pct(run, ACTING, acting.copied_bytes * _COPY_NS) < _LEAST_PCT / 2:
        return
    mb = acting.copied_bytes / acting.rounds / 1e6
    seen = f"At each step {short(mb)} MB of JAX arrays are replaced by new ones, so a jitted function copies them."
    fix = (
        "Donate the argument that it returns changed, with jax.jit(..., donate_argnums=...), so that it is written in "
        "place. Do not use the old value afterwards."
    )
    evidence = {"copied_mb_per_step": mb}
    # JAX does not wait for a result, so the time may well land on a later line.
    all_lines = lines(run.ranks[0].trails)
    long_lines = [line for line in all_lines if line.time_ns >= all_lines[0].time_ns / 2]
    hottest = next((line for line in long_lines if line.trail.phase != "update"), None)
    if hottest is not None and _RETURNS_ITS_ARGUMENT.match(hottest.trail.source):
        share = evidence["time_fraction_pct"] = percent(hottest.time_ns, run.ranks[0].wall_ns)
        seen += f" {hottest} takes {share:.0f} % of the run."
        yield Finding("copied_argument", hottest.where, evidence, seen, fix, speedup_without(share), line=hottest.where)
    else:
        share = min(_run_pct(run, ACTING, acting.copied_bytes * _COPY_NS), 90)
        yield Finding("copied_argument", "jax", evidence, seen, fix, None, at_stake_pct=share)


RULES = (
    few_envs, small_batches, unbatched_acting, unbatched_learning, repeated_forward, rereads_sequence, copied_argument,
)  # fmt: skip

"""Findings about how the work fits the machine."""

from __future__ import annotations

import math
from collections.abc import Iterator

from rlprof_tracking.analysis.findings.base import Finding, Steady, speedup_without
from rlprof_tracking.analysis.verdict import STARVED_PCT, competes_with_itself
from rlprof_tracking.records.shape import LEARNING

#: Below so many multiplications in a layer, handing parts of it to other threads takes as long as it saves.
_WORTH_THREADS = 4_000_000
#: The verdict mentions less than this, which any busy machine has now and then.
_STARVED_FINDING_PCT = 30.0

#: Below this activity of its SMs, a GPU that always runs a kernel is underused all the same.
_FEW_SMS_PCT = 30.0


def thread_oversubscription(run: Steady) -> Iterator[Finding]:
    yield from list(_torch_threads(run)) or list(_other_threads(run)) or _needless_threads(run)


def _needless_threads(run: Steady) -> Iterator[Finding]:
    threads = run.meta.settings.get("torch_threads")
    largest = run.ranks[0].peaks.get("layer_multiplies", 0)
    if not isinstance(threads, int) or threads < 2 or not 0 < largest < _WORTH_THREADS:
        return
    if run.meta.on_gpu or run.figures.get("bottleneck_role") or not run.ranks[0].shape.get(f"{LEARNING}/batches"):
        return
    cores_used = (run.phase("update").get("avg_util_pct") or 0) / 100 * run.meta.cores
    if cores_used >= 1.3:
        seen = (
            f"{threads} torch threads keep {cores_used:.1f} cores busy in the update, but its largest layer has only "
            f"{largest:,} multiplications, too few to share out."
        )
        fix = f"Call torch.set_num_threads(1), down from {threads}. That frees cores, and rlprof try measures the rest."
        evidence = {"torch_threads": threads, "largest_layer_multiplies": largest, "cores_used": cores_used}
        yield Finding("thread_oversubscription", "torch_threads", evidence, seen, fix, None)


def starved(run: Steady) -> Iterator[Finding]:
    contention = run.figures["cpu_contention_pct"] or 0
    if contention < _STARVED_FINDING_PCT or competes_with_itself(run.figures):
        return
    seen = f"The training thread waits for a core {contention:.0f} % of the time, as other processes have the cores."
    fix = (
        "Give the run a core of its own: start fewer jobs on this machine, pin each to its cores with taskset, or ask "
        "the scheduler for more (--cpus-per-task)."
    )
    yield Finding("starved", "cpu", {"cpu_contention_pct": contention}, seen, fix, speedup_without(contention))


def _other_threads(run: Steady) -> Iterator[Finding]:
    """Those of a BLAS or OpenMP pool, which torch's setting does not govern."""
    threads = run.ranks[0].peaks.get("busy_threads", 0)
    cores = run.meta.cores
    contention = run.figures["cpu_contention_pct"] or 0
    if threads <= math.ceil(cores) or contention < STARVED_PCT or not competes_with_itself(run.figures):
        return
    seen = (
        f"The process keeps {threads} threads busy on {cores:g} usable {'core' if cores == 1 else 'cores'}, as a BLAS "
        f"or OpenMP pool does, so the training thread waits for a core {contention:.0f} % of the time."
    )
    count = max(1, int(cores))
    fix = (
        f"Limit the pools: set OMP_NUM_THREADS={count}, OPENBLAS_NUM_THREADS={count} and MKL_NUM_THREADS={count} "
        f"before Python starts, or call threadpoolctl.threadpool_limits({count})."
    )
    evidence = {"busy_threads": threads, "usable_cores": cores, "cpu_contention_pct": contention}
    yield Finding("thread_oversubscription", "blas_threads", evidence, seen, fix, None)


def _torch_threads(run: Steady) -> Iterator[Finding]:
    threads = run.meta.settings.get("torch_threads")
    cores = run.meta.cores
    util = run.figures["cpu_util_pct"] or 0.0
    workers = run.meta.env.get("n_envs", 0) if run.meta.env.get("kind") == "subprocess" else 0
    if not isinstance(threads, int) or threads < 2 or run.figures.get("bottleneck_role"):
        return
    # On cores that others use too, each parallel operation waits for its last thread to get one.
    is_starved = (run.figures["cpu_contention_pct"] or 0) >= 40 and run.share_pct("update") >= 60
    if is_starved and not workers and not run.meta.on_gpu and util < 70:
        seen = f"{threads} torch threads wait for each other, as other processes have much of the {cores:g} cores."
        evidence = {"torch_threads": threads, "cpu_contention_pct": run.figures["cpu_contention_pct"]}
        yield Finding(
            "thread_oversubscription", "torch_threads", evidence, seen, "Call torch.set_num_threads(1).", None
        )
    elif (threads > math.ceil(cores) and util >= 35) or (workers >= cores and threads >= cores and util >= 85):
        rivals = f"{threads} torch threads{f' and {workers} env workers' if workers else ''}"
        seen = f"{rivals} compete for {cores:g} usable cores."
        fix = f"Call torch.set_num_threads({max(1, int(cores) - workers)}), and set OMP_NUM_THREADS=1 for workers."
        evidence = {"torch_threads": threads, "env_workers": workers, "usable_cores": cores, "cpu_util_pct": util}
        yield Finding("thread_oversubscription", "torch_threads", evidence, seen, fix, None)


def worker_threads(run: Steady) -> Iterator[Finding]:
    threads = run.ranks[0].peaks.get("worker_threads", 0)
    workers = run.meta.env.get("n_envs") or 1
    share = run.share_pct("env_step")
    cores = run.meta.cores
    if threads > 1 and threads * workers >= 2 * cores and share >= 25:
        seen = (
            f"Each of {workers} env workers keeps {threads} threads busy, on {cores:g} usable cores, as a BLAS or "
            f"OpenMP pool does. env_step takes {share:.0f} % of the run."
        )
        fix = (
            "Give each worker one thread: set OMP_NUM_THREADS=1, OPENBLAS_NUM_THREADS=1 and MKL_NUM_THREADS=1 before "
            "Python starts, or call threadpoolctl.threadpool_limits(1) where the env is made."
        )
        evidence = {
            "worker_threads": threads,
            "env_workers": workers,
            "usable_cores": cores,
            "time_fraction_pct": share,
        }
        # Threads that spin while they wait for each other lose nearly all that exceeds the cores.
        gain = speedup_without(share * (1 - 1 / threads))
        yield Finding("worker_threads", "env_step", evidence, seen, fix, gain, ("env_step",))


def gpu_underused(run: Steady) -> Iterator[Finding]:
    util = run.figures.get("avg_gpu_util_pct")
    phase = run.figures["bottleneck_phase"]
    active = run.figures.get("gpu_sm_active_pct")
    if util is None or phase is None:
        return
    share = run.share_pct(phase)
    if util >= 55:
        if active is not None and active < _FEW_SMS_PCT:
            seen = f"After warm-up a kernel runs {util:.0f} % of the time, but the GPU's SMs are {active:.0f} % active."
            fix = "Its kernels are small, or only wait for other ranks: use larger batches, and even out the ranks."
            evidence = {"avg_gpu_util_pct": util, "gpu_sm_active_pct": active, "time_fraction_pct": share}
            yield Finding("gpu_underused", phase, evidence, seen, fix, None)
        return
    if phase in ("update", "inference"):
        fix = "Its kernels are too small to fill the time between launches: use more envs or larger batches."
    else:
        fix = f"Shorten {phase} first."
    if util < 20:
        fix += ' With a small network, also try device="cpu": it is often as fast, and frees the GPU.'
    seen = (
        f"After warm-up the GPU works {util:.0f} % of the time, so a bigger one will not help. "
        f"What holds it back is {phase}, at {share:.0f} % of the run."
    )
    yield Finding("gpu_underused", phase, {"avg_gpu_util_pct": util, "time_fraction_pct": share}, seen, fix, None)


RULES = (thread_oversubscription, starved, worker_threads, gpu_underused)

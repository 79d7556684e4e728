"""Findings about how the work fits the machine."""

from __future__ import annotations

import math
from collections.abc import Iterator

from rlprof_tracking.analysis.findings.base import Finding, Steady


def thread_oversubscription(run: Steady) -> Iterator[Finding]:
    threads, cores = run.meta.settings.get("torch_threads"), run.meta.cores
    util = run.figures["cpu_util_pct"] or 0.0
    workers = run.meta.env.get("n_envs", 0) if run.meta.env.get("kind") == "subprocess" else 0
    if not isinstance(threads, int) or threads < 2:
        return
    if (threads > math.ceil(cores) and util >= 35) or (workers >= cores and threads >= cores and util >= 85):
        advice = (
            f"{threads} torch threads{f' and {workers} env workers' if workers else ''} compete for {cores:g} usable "
            f"cores. Call torch.set_num_threads({max(1, int(cores) - workers)}), and set OMP_NUM_THREADS=1 for workers."
        )
        evidence = {"torch_threads": threads, "env_workers": workers, "usable_cores": cores, "cpu_util_pct": util}
        yield Finding("thread_oversubscription", "torch_threads", evidence, advice, None)


def gpu_underused(run: Steady) -> Iterator[Finding]:
    util, phase = run.figures.get("avg_gpu_util_pct"), run.figures["bottleneck_phase"]
    if util is None or util >= 55 or phase is None:
        return
    share = run.share_pct(phase)
    if phase in ("update", "inference"):
        fix = "Its kernels are too small to fill the time between launches: use more envs or larger batches."
    else:
        fix = f"Shorten {phase} first."
    if util < 20:
        fix += ' With a small network, also try device="cpu": it is often as fast, and frees the GPU.'
    advice = (
        f"After warm-up the GPU works {util:.0f} % of the time, so a bigger one will not help. "
        f"What holds it back is {phase}, at {share:.0f} % of the run. {fix}"
    )
    yield Finding("gpu_underused", phase, {"avg_gpu_util_pct": util, "time_fraction_pct": share}, advice, None)


RULES = (thread_oversubscription, gpu_underused)

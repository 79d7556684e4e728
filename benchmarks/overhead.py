"""The CPU cost of profiling, in a run's first seconds and later on, against the same seeded run without it. Linux only.

The two runs of a pair go at once, pinned to one core, so that the machine's noise strikes both alike. Each reports the
CPU time of its process and its workers over the same updates. The table gives the median of the pairs.
The workloads take turns, each time in a fresh interpreter, so that a row's pairs share neither a memory layout nor a
few minutes of the machine's load.
The tracker is MLflow on SQLite, the costliest, since it runs in the training process.
"""

from __future__ import annotations

import argparse
import contextlib
import cProfile
import ctypes
import functools
import itertools
import logging
import math
import multiprocessing
import os
import queue
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import offline  # noqa: F401

# isort: split
import mlflow
import psutil
import pyinstrument
import torch
import workloads
from stable_baselines3.common.callbacks import BaseCallback

from rlprof_tracking import lightning, sb3
from rlprof_tracking.records.folder import read_windows

#: Two windows: they have more samples than later ones, and the first report.
WARM_UP_S = 22.0
#: The first figure covers this long, from the start of training and of the profiler.
EARLY_S = 40.0
#: What else is measured on a workload, beside this package.
OTHERS = {
    "ppo": ("nothing", "empty callback", "py-spy", "cProfile", "pyinstrument", "torch.profiler"),
    "lightning": ("nothing", "empty callback", "SimpleProfiler"),
}
FORK, SPAWN = multiprocessing.get_context("fork"), multiprocessing.get_context("spawn")


class Empty(BaseCallback):
    def _on_step(self) -> bool:
        return True


def py_spy() -> subprocess.Popen[bytes]:
    """A child on the same core, so its CPU time counts. It needs the right to trace its parent."""
    command = [Path(sys.executable).with_name("py-spy"), "record", "--pid", str(os.getpid()), "--output", "flame.svg"]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL)


@dataclass(frozen=True)
class Job:
    workload: str
    core: int
    database: Path


def train(job: Job, tool: str, on_update: Callable[[], None], on_start: Callable[[], None] = lambda: None) -> None:
    """In a child process. Never returns."""
    os.setpgid(0, 0)
    os.sched_setaffinity(0, {job.core})
    os.chdir(tempfile.mkdtemp(dir=job.database.parent))
    # Both runs of a pair have the tracker open, as a user's would; setting it up alone shifts the heap's layout.
    mlflow.set_tracking_uri(f"sqlite:///{shutil.copy(job.database, Path.cwd())}")
    mlflow.start_run(run_name="run")
    mlflow.log_metric("reward", 0.0)
    is_sb3 = job.workload != "lightning"
    empty = Empty if is_sb3 else workloads.pl.Callback
    callbacks: list[Any] = [empty()]  # real runs have one of their own, which the profiler then times
    setattr(callbacks[0], "_init_callback" if is_sb3 else "setup", lambda *_, **__: on_start())
    if tool == "rlprof":
        callbacks.append((sb3 if is_sb3 else lightning).ProfilerCallback(run_name="run"))
    elif tool == "empty callback":
        callbacks.append(empty())
    others = {
        "py-spy": py_spy,
        "cProfile": cProfile.Profile,
        "pyinstrument": pyinstrument.Profiler,
        "torch.profiler": torch.profiler.profile,
    }
    with others.get(tool, contextlib.nullcontext)():
        if is_sb3:
            workloads.run_sb3(job.workload, callbacks, on_update)
        else:
            workloads.run_lightning(callbacks, "simple" if tool == "SimpleProfiler" else None, on_update)


def cpu_s() -> float:
    # The clock of another process's CPU time, which is finer than the ticks that psutil reads.
    return time.process_time() + sum(time.clock_gettime((~child.pid << 3) | 2) for child in psutil.Process().children())


def run_until_answered(targets: list[Callable[[Any], None]]) -> list[Any]:
    """Each target gets a pipe for its one answer. They all go on training until the last has answered."""
    pipes = [FORK.Pipe(duplex=False) for _ in targets]
    processes = [FORK.Process(target=target, args=(pipe[1],)) for target, pipe in zip(targets, pipes, strict=True)]
    for process in processes:
        process.start()
    try:
        for (receiver, _), process in zip(pipes, processes, strict=True):
            while not receiver.poll(1):
                if not process.is_alive():
                    raise RuntimeError("a training process ended early")
        return [receiver.recv() for receiver, _ in pipes]
    finally:
        for process in processes:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, 9)
            process.join()


def pilot(job: Job) -> float:
    """Updates a second, alone on its core."""

    def target(pipe: Any) -> None:
        times: list[float] = []

        def on_update() -> None:
            times.append(time.monotonic())
            if times[-1] - times[0] > 10:
                pipe.send(len(times) / (times[-1] - times[0]))
                time.sleep(60)

        train(job, "nothing", on_update)

    return run_until_answered([target])[0]  # type: ignore[no-any-return]


def own_figure_pct() -> float:
    """`profiler_overhead_pct` after the first two windows. As a pair shares a core, it is of CPU time here."""
    windows = [item for item in read_windows(Path("rlprof_runs/run")) if not item.partial][2:]
    used_ns = sum(sum(window.phase_cpu_ns.values()) for window in windows)
    return 100 * sum(window.overhead_ns for window in windows) / used_ns if used_ns else math.nan


class Cost(NamedTuple):
    """In per cent."""

    early: float
    steady: float
    own_figure: float


class Marks(NamedTuple):
    """Numbers of updates."""

    early: int  #: the end of the first stretch
    first: int  #: the start of the steady one
    last: int


def pair(job: Job, tool: str, marks: Marks, swapped: bool) -> Cost:
    barrier = FORK.Barrier(2)

    def target_for(tool: str) -> Callable[[Any], None]:
        def target(pipe: Any) -> None:
            count = 0
            used_s: dict[int, float] = {}

            def on_start() -> None:
                barrier.wait()
                used_s[0] = cpu_s()

            def on_update() -> None:
                nonlocal count
                count += 1
                if count == marks.first:
                    barrier.wait()
                if count in marks:
                    used_s[count] = cpu_s()
                if count == max(marks):
                    early_s = used_s[marks.early] - used_s[0]
                    steady_s = used_s[marks.last] - used_s[marks.first]
                    pipe.send((early_s, steady_s, own_figure_pct() if tool == "rlprof" else math.nan))

            train(job, tool, on_update, on_start)

        return target

    order = -1 if swapped else 1
    bare, profiled = run_until_answered([target_for("nothing"), target_for(tool)][::order])[::order]
    return Cost(100 * (profiled[0] / bare[0] - 1), 100 * (profiled[1] / bare[1] - 1), profiled[2])


def one_round(job: Job, tools: list[str], rate: float, seconds: float, swapped: bool) -> dict[str, Cost]:
    """One pair for each tool."""
    results = {}
    for tool in tools:
        # The general profilers' costs are large, and their memory grows, so a short stretch serves.
        warm_up_s, length_s = (WARM_UP_S, seconds) if tool == "rlprof" else (2, seconds / (4 if tool in _SMALL else 12))
        first = 2 + round(warm_up_s * rate / 2)
        early = round(EARLY_S * rate / 2) if tool == "rlprof" else first
        results[tool] = pair(job, tool, Marks(early, first, first + max(1, round(length_s * rate / 2))), swapped)
    return results


_SMALL = ("nothing", "empty callback", "SimpleProfiler", "py-spy")


def steady_malloc() -> None:
    """Whether glibc hands a CNN's buffers back to the system after each update is luck, worth 10 % either way."""
    trim_threshold, mmap_threshold = -1, -3
    for parameter, value in ((trim_threshold, 2**30), (mmap_threshold, 2**25)):
        ctypes.CDLL(None).mallopt(parameter, value)


def set_up() -> None:
    steady_malloc()
    for name in ("lightning.pytorch", "pytorch_lightning", "mlflow"):
        logging.getLogger(name).setLevel(logging.ERROR)
    torch.optim.Adam([torch.zeros(1, requires_grad=True)])  # its imports are slow; the children inherit them


def row(workload: str, tool: str, pairs: list[Cost]) -> str:
    earlies, costs, owns = zip(*pairs, strict=True)
    early = f"{statistics.median(earlies):+.2f} %" if tool == "rlprof" else ""
    own = "" if any(map(math.isnan, owns)) else f"{statistics.median(owns):.2f} %"
    each = ", ".join(f"{cost:+.2f}" for cost in sorted(costs))
    return f"| {workload} | {tool} | {early} | {statistics.median(costs):+.2f} % | {each} | {own} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=workloads.WORKLOADS, help=", ".join(workloads.WORKLOADS))
    parser.add_argument("--pairs", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=40, help="of wall time that a pair measures")
    parser.add_argument("--only-ours", action="store_true", help="leave out the noise, the floor and other profilers")
    parser.add_argument("--cores", type=int, default=1, help="measure this many pairs at once, each on its own core")
    args = parser.parse_args()
    if unknown := set(args.workloads) - set(workloads.WORKLOADS):
        parser.error(f"no such workload: {', '.join(sorted(unknown))}")
    set_up()

    free: queue.SimpleQueue[int] = queue.SimpleQueue()
    for core in sorted(os.sched_getaffinity(0))[-args.cores :]:
        free.put(core)
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(free.qsize()) as threads:
        database = Path(folder, "empty.db")
        os.chdir(folder)
        mlflow.MlflowClient(f"sqlite:///{database}").search_experiments()

        def in_fresh_interpreter(function: Callable[..., Any], workload: str, *arguments: Any) -> Any:
            core = free.get()
            try:
                with ProcessPoolExecutor(1, SPAWN, initializer=set_up) as process:
                    return process.submit(function, Job(workload, core, database), *arguments).result()
            finally:
                free.put(core)

        def measure(task: tuple[int, str]) -> Any:
            index, workload = task
            tools = ["rlprof", *(() if args.only_ours else OTHERS.get(workload, ()))]
            return in_fresh_interpreter(one_round, workload, tools, rates[workload], args.seconds, bool(index % 2))

        pilots = threads.map(functools.partial(in_fresh_interpreter, pilot), args.workloads)
        rates = dict(zip(args.workloads, pilots, strict=True))
        tasks = list(itertools.product(range(args.pairs), args.workloads))
        pairs = defaultdict(list)
        for (index, workload), results in zip(tasks, threads.map(measure, tasks), strict=True):
            print(f"round {index + 1} of {args.pairs}, {workload}: {results['rlprof']}", file=sys.stderr)
            for tool, result in results.items():
                pairs[workload, tool].append(result)

    print("| workload | with | first 40 s | later | each pair | its own figure |\n|---|---|--:|--:|---|--:|")
    for (workload, tool), results in pairs.items():
        print(row(workload, tool, results))


if __name__ == "__main__":
    main()

"""What following a job's children costs: the whole job, its parent, and a child that does no RL work. Linux only.

The two runs of a pair go at once on the same cores, so that the machine's noise strikes both alike.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import offline  # noqa: F401

ROOT = Path(__file__).parents[1]
EXAMPLE = ROOT / "examples" / "actor_learner.py"
UNDER_RLPROF = ("-m", "rlprof_tracking", "run", "--quiet", "--tracker", "none")
FORK = multiprocessing.get_context("fork")
SECONDS = 40


def actor_learner() -> float:
    """The CPU time of all its processes, without the imports."""
    import torch

    main = runpy.run_path(str(EXAMPLE))["main"]
    torch.optim.Adam([torch.zeros(1, requires_grad=True)])
    sys.argv[1:] = ["--slow", "nothing", "--batches", "1500", "--start-method", "fork"]
    before_s = sum(os.times()[:4])
    main()
    return sum(os.times()[:4]) - before_s


def play(steps: int, pause_s: float) -> None:
    import gymnasium as gym

    env = gym.make("CartPole-v1")
    env.reset()
    for _ in range(steps):
        if any(env.step(0)[2:4]):
            env.reset()
        time.sleep(pause_s)


def short_lived() -> float:
    """The parent's share of a core in per cent, while it starts 1,000 children of 20 steps, one every 40 ms."""
    play(0, 0)
    began_s = time.perf_counter()
    before_s = time.process_time()
    for number in range(1000):
        FORK.Process(target=play, args=(20, 0)).start()
        time.sleep(max(began_s + number * SECONDS / 1000 - time.perf_counter(), 0))
    return 100 * (time.process_time() - before_s) / (time.perf_counter() - began_s)


def long_lived() -> float:
    """The same while 64 children each make 50 steps a second."""
    play(0, 0)
    children = [FORK.Process(target=play, args=(10**9, 0.02), daemon=True) for _ in range(64)]
    for child in children:
        child.start()
    time.sleep(12)
    before_s = time.process_time()
    time.sleep(SECONDS)
    return 100 * (time.process_time() - before_s) / SECONDS


def idle_child() -> float:
    """The time in ms that `python -c pass` takes."""
    times_ms = []
    for _ in range(200):
        began_s = time.perf_counter()
        subprocess.run([sys.executable, "-c", "pass"], check=True)
        times_ms.append(1000 * (time.perf_counter() - began_s))
    return statistics.median(times_ms)


def startup_hook_ms() -> float:
    """What any Python spends at its start on our `.pth` file, outside a job and without RLPROF_AUTO."""
    timing = f"began_s = time.perf_counter(); site.addpackage({str(ROOT)!r}, 'rlprof_tracking.pth', set())"
    command = [sys.executable, "-c", f"import site, time; {timing}; print(time.perf_counter() - began_s)"]
    return 1000 * statistics.median(float(subprocess.check_output(command)) for _ in range(50))


def pair(job: str) -> tuple[float, float]:
    """Without the profiler, and with it."""
    with tempfile.TemporaryDirectory() as folder:
        commands = [[sys.executable, *under, __file__, "--job", job] for under in ((), UNDER_RLPROF)]
        runs = [subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) for command in commands]
        bare, profiled = (float(run.communicate()[0].split()[-1]) for run in runs)
    return bare, profiled


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=3)
    parser.add_argument("--job", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.job:
        print(globals()[args.job]())
        return
    costs = sorted(100 * (profiled / bare - 1) for bare, profiled in map(pair, ["actor_learner"] * args.pairs))
    each = ", ".join(f"{cost:+.1f}" for cost in costs)
    print(f"| two actors and a learner on CartPole | {statistics.median(costs):+.1f} % of their CPU time ({each}) |")
    for job, title, unit in (
        ("short_lived", "1,000 children in 40 s", "% of a core in the parent"),
        ("long_lived", "64 children", "% of a core in the parent"),
        ("idle_child", "the start of a child that does no RL work", "ms"),
    ):
        bare, profiled = pair(job)
        print(f"| {title} | {profiled - bare:+.1f} {unit} |", flush=True)
    print(f"| the start of any other Python | {startup_hook_ms():+.2f} ms |")


if __name__ == "__main__":
    main()

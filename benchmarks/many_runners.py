"""What a job's driver spends on its runners' reports, from unpickling them to storing the job's windows.

The reports are real ones, of a CartPole loop. Ray's own cost of carrying them is not included.
"""

from __future__ import annotations

import gc
import json
import os
import pickle
import tempfile
import time
from dataclasses import replace

import offline  # noqa: F401

# isort: split
import gymnasium as gym

from rlprof_tracking.job.member import Briefing, Member, News, Report, Transport
from rlprof_tracking.job.ray_actors import SECONDS_AN_ACTOR
from rlprof_tracking.live.for_adapters import Hooks, Loop, Span
from rlprof_tracking.measure.returns import Episodes

INTERVAL_S, MEASURED_S = 10, 40


def one_report() -> Report:
    hooks, env = Hooks({"trackers": []}), gym.make("CartPole-v1")
    with hooks.start(Loop(is_member=True, warmup_needs_update=False), provisional=True):
        hooks.watch_env(env)
    env.reset(seed=0)
    for _ in range(2):  # the first has the warm-up
        until = time.monotonic() + INTERVAL_S
        while time.monotonic() < until:
            with hooks.phase(Span("inference")):
                action = env.action_space.sample()
            if any(env.step(action)[2:4]):
                env.reset()
        report = hooks.report()
    hooks.end()
    episodes = tuple(Episodes(-index * 500_000_000, 0, 1, 1, 20.0) for index in range(20))
    return replace(report, episodes=episodes)


class Runners(Transport):
    """They report as often as RLlib's are asked, and 16 of them share a machine."""

    def __init__(self, report: Report, count: int) -> None:
        machines = [replace(report.hardware, machine=f"node-{index // 16}", pid=index) for index in range(count)]
        self._sent = [pickle.dumps(replace(report, hardware=hardware)) for hardware in machines]
        self._members = [Member("env_runner", str(index)) for index in range(count)]
        self._reports_per_s = count / max(INTERVAL_S / 2, count * SECONDS_AN_ACTOR)
        self._served = 0

    def open(self, briefing: Briefing) -> None:
        self._began_s = time.monotonic()

    def fetch(self, is_last: bool) -> News:
        news: dict[Member, Report | None] = dict.fromkeys(self._members)
        while self._served < (time.monotonic() - self._began_s) * self._reports_per_s:
            index = self._served % len(self._members)
            news[self._members[index]] = pickle.loads(self._sent[index])
            self._served += 1
        return news


def drive(report: Report, runners: int) -> str:
    hooks = Hooks({"trackers": [], "verbose": 0, "interval_s": INTERVAL_S})
    with hooks.start(Loop(members=Runners(report, runners), warmup_needs_update=False)):
        pass

    def wait(seconds: int) -> None:
        for _ in range(seconds):
            with hooks.phase(Span("wait", "env_runner", updates=1)):
                time.sleep(1)

    wait(INTERVAL_S + 2)
    gc.collect()  # or the set-up's objects bring on a full collection in some rows only
    cpu_s = time.process_time()
    wait(MEASURED_S)
    cost_pct = 100 * (time.process_time() - cpu_s) / MEASURED_S
    hooks.end()
    line = (hooks.run.run_dir / "windows.jsonl").read_text().splitlines()[-2]
    assert json.loads(line)["roles"]["env_runner"]["peaks"]["processes"] == runners
    return f"| {runners:,} | {cost_pct:.2f} % | {len(line) / 1000:.0f} kB |"


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        report = one_report()
        print("| runners | of one core | one window |\n|--:|--:|--:|")
        for runners in (1, 100, 1000):
            print(drive(report, runners))


if __name__ == "__main__":
    main()

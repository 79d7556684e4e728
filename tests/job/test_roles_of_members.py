import json
from dataclasses import replace

import pytest

from rlprof_tracking.job.member import Hardware, Member, Report, Transport
from rlprof_tracking.job.roles import Roles
from rlprof_tracking.live.for_adapters import Hooks, Loop, Span
from rlprof_tracking.records.window import Window

SECOND = 10**9


def report(machine, pid, busy=None):
    """Ten seconds on a machine of 8 cores, half of them in the env on one core. With `busy`, on the machine's GPU."""
    gpus = {} if busy is None else {f"GPU-{machine}": {"device": "cuda:0", "name": "H100"}}
    seen = {"gpu_seen_ns": {"cuda:0": 10 * SECOND}, "gpu_busy_ns": {"cuda:0": int(busy * 10 * SECOND)}} if gpus else {}
    phases = {"phase_ns": {"env_step": 5 * SECOND, "wait": 5 * SECOND}, "phase_cpu_ns": {"env_step": 5 * SECOND}}
    window = Window(wall_ns=10 * SECOND, env_steps=100, **phases, **seen)
    return Report((window,), Hardware(machine, pid, 8, gpus), {}, [])


class ReportsAtTheEnd(Transport):
    def __init__(self, reports):
        self.reports = {Member(*member): report for member, report in reports.items()}

    def fetch(self, is_last):
        return self.reports if is_last else {}


def drive(clock, members, name="job"):
    hooks = Hooks({"trackers": [], "verbose": 0, "run_name": name, "interval_s": 60})
    with hooks.start(Loop("toy", members=ReportsAtTheEnd(members))):
        pass
    with hooks.phase(Span("wait", "env_runner", updates=1)):
        clock.spend("wait", 10_000)
    hooks.end()
    return hooks.run


def test_cores_and_gpus_that_actors_share_count_once(clock):
    members = {("env_runner", str(pid)): report("a", pid, 0.2) for pid in range(4)}
    members["learner", "0"] = report("b", 0, 0.6)
    summary = drive(clock, members).summary()
    compute = summary["compute"]
    assert (compute["cpu_cores"], compute["gpu_count"]) == (2 + 8 + 8, 2)
    assert compute["gpu_hours"] == pytest.approx(2 * 10 / 3600)
    assert summary["avg_gpu_util_pct"] == pytest.approx(40)
    assert summary["cpu_util_pct"] == pytest.approx(100 * 5 * 0.5 / 18, abs=0.01)


def test_what_is_stored_does_not_grow_with_the_actors(clock):
    def stored(count):
        run = drive(clock, {("env_runner", str(pid)): report("a", pid) for pid in range(count)}, str(count))
        assert run.summary()["roles"]["env_runner"]["processes"] == count
        return json.dumps([json.loads(line) for line in (run.run_dir / "windows.jsonl").read_text().splitlines()])

    assert stored(1000).count(":") == stored(10).count(":")


@pytest.mark.parametrize(("ends_s", "processes"), [([50, 51], 2), ([10, 20, 30, 40, 50], 1), ([10, 15, 40, 41, 42], 3)])
def test_members_that_have_ended_count_by_how_many_worked_at_once(ends_s, processes):
    roles = Roles(has_driver=False)
    for pid, end_s in enumerate(ends_s, 1):
        roles.add(Member("env_runner", str(pid)), replace(report("a", pid), unix_ns=end_s * SECOND))
    window = roles.add_to(Window(wall_ns=60 * SECOND), Hardware("a", 0, 8, {}))
    assert window.roles["env_runner"].peaks["processes"] == processes

"""Lines, estimated phases and stalls on the real clock, against times that the scripts measure themselves."""

import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import gymnasium as gym
import pytest

from rlprof_tracking import Profiler, load_run
from rlprof_tracking.measure.clock import Clock
from rlprof_tracking.measure.sampler.sampling import Sampler, ThreadState
from rlprof_tracking.measure.timing.stopwatch import Stopwatch
from tests.planted import PlantedEnv, Slow, faults, findings, layers, only_run, python, python_env, real_clock, shares

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the sampler needs Linux")


def profile(source, *flags):
    """The summary, and what the script printed last."""
    Path("train.py").write_text(source)
    output = python("-m", "rlprof_tracking", "run", "--quiet", *flags, "train.py").stdout
    return only_run().summary(), json.loads(output.splitlines()[-1])


def line_of(source, mark):
    return next(number for number, line in enumerate(source.splitlines(), 1) if line.endswith(mark))


NO_ENV = """
import json, random, time
def waited_for_a_core():
    with open("/proc/thread-self/schedstat") as file:
        return int(file.read().split()[1]) / 1e9

numbers = [random.random() for _ in range(20_000)]
start, waited, sorting = time.perf_counter(), waited_for_a_core(), 0
while time.perf_counter() - start < 4:
    began = time.thread_time()
    sorted(numbers)  # sorts
    sorting += time.thread_time() - began
    time.sleep(0.002)  # sleeps
sorting += waited_for_a_core() - waited  # which belongs to the line that computes
share = 100 * sorting / (time.perf_counter() - start)
print(json.dumps({"sorts": share, "sleeps": 100 - share}))
"""


@real_clock
def test_a_script_without_an_env_gets_its_lines_on_a_cpu_and_waiting():
    summary, truth = profile(NO_ENV)
    spots = {spot["line"]: spot for spot in summary["hotspots"]}
    sorts, sleeps = (spots[line_of(NO_ENV, name)] for name in ("# sorts", "# sleeps"))
    assert (sorts["file"], sorts["function"], sorts["source"]) == ("train.py", "<module>", "sorted(numbers)")
    assert sorts["time_fraction_pct"] == pytest.approx(truth["sorts"], abs=5)
    assert sleeps["time_fraction_pct"] == pytest.approx(truth["sleeps"], abs=5)
    assert (sorts["waiting_pct"] < 10, sleeps["waiting_pct"] > 80) == (True, True)
    assert findings(summary)["hot_line"]["line"] == f"train.py:{sorts['line']}"
    assert summary["steps_per_s"] is None
    assert "no framework or env was recognised" in summary["notes"][0]
    assert str(Path.cwd()) not in (only_run().run_dir / "windows.jsonl").read_text()


CLASSES = """
import collections, json, random, time
import gymnasium as gym, numpy as np, torch

spent = collections.Counter()

class Memory:
    def __init__(self):
        self.items = []
    def push(self, item):
        self.items.append(item)
    def sample(self):
        return torch.from_numpy(np.stack(random.choices(self.items, k=256)))

class Agent:
    def __init__(self):
        self.net = torch.nn.Sequential(torch.nn.Linear(4, 64), torch.nn.ReLU(), torch.nn.Linear(64, 2))
        self.optimizer, self.memory = torch.optim.Adam(self.net.parameters()), Memory()
    def choose(self, obs):
        return torch.distributions.Categorical(logits=self.net(torch.from_numpy(obs))).sample().item()
    def improve(self):
        began = time.perf_counter()
        batch = self.memory.sample()
        spent["buffer_sample"] += time.perf_counter() - began
        began = time.perf_counter()
        loss = sum(self.net(batch + shift).square().mean() for shift in range(3))
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        spent["update"] += time.perf_counter() - began

agent, env = Agent(), gym.make("CartPole-v1")
obs, _ = env.reset(seed=0)
start, step = time.perf_counter(), 0
while time.perf_counter() - start < 4:
    began = time.perf_counter()
    action = agent.choose(obs)
    spent["inference"] += time.perf_counter() - began
    obs, reward, terminated, truncated, _ = env.step(action)
    agent.memory.push(obs)
    if terminated or truncated:
        obs, _ = env.reset()
    step += 1
    if step % 4 == 0:
        agent.improve()
print(json.dumps({name: 100 * value / (time.perf_counter() - start) for name, value in spent.items()}))
"""


@real_clock
def test_a_loop_of_classes_gets_its_phases_and_no_finding():
    summary, truth = profile(CLASSES)
    assert {name: shares(summary)[name] for name in truth} == pytest.approx(truth, abs=8)
    assert shares(summary)["other"] < 15
    assert all(summary["phase_stats"][name]["estimated"] for name in truth)
    assert "estimated" not in summary["phase_stats"]["env_step"]
    assert "forward" in summary["phase_stats"]["update"]["parts"]
    assert faults(summary) == {}


def test_a_marked_phase_is_not_estimated():
    with Profiler(trackers=[], verbose=0) as prof:
        with prof.phase("logging"):
            pass
        with open("log.txt", "w") as log:
            until = time.perf_counter() + 0.5
            while time.perf_counter() < until:
                print("x" * 100, file=log, flush=True)
    assert "estimated" not in prof.summary()["phase_stats"]["logging"]
    assert shares(prof.summary())["other"] > 90


def test_without_the_sampler_there_are_only_timers():
    with Profiler(trackers=[], verbose=0, hotspots=False) as prof:
        assert signal.getsignal(signal.SIGURG) == signal.SIG_DFL
        time.sleep(0.3)
    assert prof.summary()["hotspots"] == prof.summary()["stalls"] == []


@real_clock
def test_a_rare_stall_is_stored_and_charged_to_its_wrapper():
    base = PlantedEnv(step_ms=0.02, cores=1)
    env = gym.wrappers.TimeLimit(Slow(base, lambda count: 800 * (count % 30_000 == 0)), 1000)
    with Profiler(trackers=[], verbose=0) as prof:
        prof.watch_env(env).reset()
        for _ in range(95_000):
            env.step(0)
    summary = prof.summary()
    assert layers(summary)["Slow"] * 95_000 == pytest.approx(base.timer.ms["wrapper"], rel=0.25)
    stalls = [stall for stall in summary["stalls"] if any("in spend" in frame for frame in stall["stack"][-1:])][:3]
    assert sorted(stall["step"] for stall in stalls) == pytest.approx([30_000, 60_000, 90_000], abs=500)
    assert all(stall["phase"] == "env_step" and stall["duration_ms"] >= 800 for stall in stalls)


HANGS = """
import threading
import gymnasium as gym
from rlprof_tracking import Profiler

class Stuck(gym.RewardWrapper):
    steps = 0
    def reward(self, reward):
        self.steps += 1
        if self.steps == 50:
            threading.Event().wait()  # hangs
        return reward

with Profiler(trackers=[], interval_s=0.5, run_name="run") as prof:
    env = prof.watch_env(Stuck(gym.make("Pendulum-v1")))
    env.reset()
    while True:
        env.step([0.0])
"""


def test_a_killed_run_shows_where_it_hung():
    Path("train.py").write_text(HANGS)
    windows, deadline = Path("rlprof_runs/run/windows.jsonl"), time.monotonic() + 90
    with subprocess.Popen([sys.executable, "train.py"], env=python_env()) as process:
        while time.monotonic() < deadline and not (windows.exists() and windows.read_text().count('"stalls"') > 2):
            time.sleep(0.1)
        process.kill()
    summary, line = load_run(windows.parent).summary(), line_of(HANGS, "# hangs")
    assert f"train.py:{line} in reward" in summary["stalls"][0]["stack"]
    assert summary["stalls"][0]["phase"] == "env_step"
    assert (summary["hotspots"][0]["line"], summary["hotspots"][0]["phase"]) == (line, "env_step")


WORKERS = """
import json, time
import gymnasium as gym

class Busy(gym.RewardWrapper):
    def reward(self, reward):
        sum(range(100_000))  # busy
        return reward

if __name__ == "__main__":
    envs = gym.vector.AsyncVectorEnv([lambda: Busy(gym.make("CartPole-v1"))], context="CONTEXT")
    envs.reset()
    start = time.perf_counter()
    while time.perf_counter() - start < 2:
        envs.step([0])
    envs.close()
    print("{}")
"""


@real_clock
@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_a_line_in_an_env_worker_is_named(context):
    summary, _ = profile(WORKERS.replace("CONTEXT", context))
    spot = next(spot for spot in summary["hotspots"] if spot["function"] == "reward")
    assert (spot["file"], spot["line"], spot["phase"]) == ("train.py", line_of(WORKERS, "# busy"), "env_step")
    assert findings(summary)["slow_wrapper"]["line"] == f"train.py:{spot['line']}"


LOOP = """
import copy, gc, time
import gymnasium as gym, numpy as np
{setup}
env = gym.make("CartPole-v1", render_mode="rgb_array")
env.reset()
start, steps = time.perf_counter(), 0
while time.perf_counter() - start < 2 or steps < 20:
    steps += 1
    {line}  # the cause
    if env.step(0)[2]:
        env.reset()
print("{{}}")
"""
JAX = "import jax, jax.numpy as jnp\n"


@real_clock
@pytest.mark.parametrize(
    ("name", "setup", "line"),
    [
        ("garbage_collection", "", "gc.collect()"),
        ("deep_copies", "state = [[0.0] * 50 for _ in range(50)]", "copy.deepcopy(state)"),
        ("tensor_from_lists", "import torch; rows = [np.zeros(50)] * 200", "torch.tensor(rows)"),
        ("pandas_in_loop", "import pandas; data = pandas.DataFrame(dict(a=range(999)))", "data[data.a > 5].a.sum()"),
        (
            "anomaly_mode",
            "import torch; torch.autograd.set_detect_anomaly(True); w = torch.ones(3, requires_grad=True)",
            "(w * 2 + 1).tanh().sum().backward()",
        ),
        ("recompiling", JAX + "f = jax.jit(jnp.tanh); f(1.0); n = 0", "f(np.ones(n := n + 1))"),
        ("jax_not_jitted", JAX + "g = jax.grad(lambda x: jnp.tanh(x * x).sum()); g(jnp.ones(3))", "g(np.ones(3))"),
        (
            "socket_wait",
            "import socket, threading; ours, theirs = socket.socketpair()\n"
            "def serve():\n    while not time.sleep(0.003): theirs.send(b'x')\n"
            "threading.Thread(target=serve, daemon=True).start()",
            "ours.recv(1)",
        ),
    ],
    ids=lambda value: value if value.isidentifier() else "",
)
def test_a_known_cause_is_named(name, setup, line):
    summary, _ = profile(LOOP.format(setup=setup, line=line))
    assert list(faults(summary))[:1] == [name]
    assert faults(summary)[name]["line"].startswith("train.py:")
    assert summary["findings"][0]["id"] in summary["verdict"]


@real_clock
@pytest.mark.parametrize(("peers", "most_samples"), [(1, 26), (4, 14)])
def test_an_old_run_is_sampled_seldom_and_its_waits_still_add_up(peers, most_samples):
    sampler = Sampler(Stopwatch(Clock()), peers)
    sampler.start(age_s=3600)
    time.sleep(3)
    sampler.stop()
    waits_ns = [sample.weight_ns for sample in sampler.take() if sample.state is ThreadState.WAITING]
    assert len(waits_ns) <= most_samples
    assert sum(waits_ns) == pytest.approx(3e9, rel=0.1)


@real_clock
def test_a_phase_that_no_sample_meets_in_a_window_keeps_its_lines(monkeypatch):
    monkeypatch.setattr(Sampler, "gap_s", lambda self: 0.4)
    numbers = list(range(20_000))
    with Profiler(trackers=[], verbose=0, interval_s=0.05) as prof:
        until = time.perf_counter() + 6
        while time.perf_counter() < until:
            for phase in ("inference", "update"):
                with prof.phase(phase):
                    sum(numbers)
    assert sum(spot["time_fraction_pct"] for spot in prof.summary()["hotspots"]) > 75


@pytest.mark.parametrize(("calls", "found"), [(1, False), (8, True)])
def test_recompiling_is_seen_though_no_sample_falls_between_two_compilations(calls, found):
    setup = JAX + "f = jax.jit(lambda x, n: time.sleep(0.3) or x, static_argnums=1); x = jnp.ones(3)"
    script = LOOP.format(setup=setup, line=f"f(x, steps % {calls})")
    summary, _ = profile(script.replace("time.perf_counter() - start < 2 or steps < 20", "steps < 8"))
    assert ("recompiling" in findings(summary)) == found

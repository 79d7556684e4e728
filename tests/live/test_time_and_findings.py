"""Scripts under `rlprof run` whose time or whose findings are easy to get wrong."""

import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.planted import findings, only_run, python, python_env, real_clock

RUN = ("-m", "rlprof_tracking", "run", "--quiet", "--interval-s", "0.3")
LOOP = """
import time
import gymnasium as gym
from rlprof_tracking import phase
{imports}
env = gym.make("CartPole-v1")
env.reset()
{set_up}
print("ready", flush=True)
began, steps = time.process_time(), 0
while time.process_time() - began < {seconds}:
    if any(env.step(0)[2:4]):
        env.reset()
    {line}
    steps += 1
"""


def write(line="pass", imports="", set_up="", seconds=1.5):
    Path("train.py").write_text(LOOP.format(line=line, imports=imports, set_up=set_up, seconds=seconds))


def summary_of(**script):
    write(**script)
    python(*RUN, "train.py")
    return only_run().summary()


def start(*flags):
    process = subprocess.Popen([sys.executable, *RUN, *flags, "train.py"], stdout=subprocess.PIPE, env=python_env())
    assert process.stdout.readline() == b"ready\n"
    return process


@pytest.mark.skipif(sys.platform != "linux", reason="needs the scheduler's figures")
@real_clock
@pytest.mark.parametrize("line", ["pass", "time.sleep(0.002); sum(range(20_000))"], ids=["busy", "with the GIL free"])
def test_time_in_which_the_process_is_stopped_is_shown_apart_and_still_billed(line):
    write(line=line, seconds=1)
    with start("--price-per-hour", "3600") as process:
        began = time.perf_counter()
        time.sleep(0.5)
        process.send_signal(signal.SIGSTOP)
        time.sleep(2.5)
        process.send_signal(signal.SIGCONT)
    held_s = time.perf_counter() - began
    summary = only_run().summary()
    assert summary["suspended_ms"] == pytest.approx(2500, abs=400)
    assert (summary["total_time_ms"] < (held_s - 2) * 1000, summary["stalls"]) == (True, [])
    assert summary["compute"]["cost"] == pytest.approx((summary["total_time_ms"] + summary["suspended_ms"]) / 1000)


STOPS_ITSELF = """
import os, signal, subprocess, threading, time
import gymnasium as gym

def collect():
    env = gym.make("CartPole-v1")
    for _ in range(100):
        env.reset()
        env.step(0)
        time.sleep(0.01)
    subprocess.Popen(["sh", "-c", f"sleep 3; kill -CONT {os.getpid()}"])
    os.kill(os.getpid(), signal.SIGSTOP)
    for _ in range(50):
        env.reset()
        env.step(0)
        time.sleep(0.01)

began = time.perf_counter()
thread = threading.Thread(target=collect)
thread.start()
thread.join()
print(time.perf_counter() - began)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs SIGSTOP")
@real_clock
def test_a_stop_is_left_out_of_a_side_threads_phases():
    Path("train.py").write_text(STOPS_ITSELF)
    held_s = float(python(*RUN, "train.py").stdout)
    summary = only_run().summary()
    assert summary["suspended_ms"] == pytest.approx(3000, abs=600)
    assert summary["roles"]["env_runner"]["total_time_ms"] < (held_s - 2.4) * 1000
    assert summary["hotspots"][0]["source"] == "time.sleep(0.01)"


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the two cannot be told apart")
def test_a_simulator_that_blocks_without_letting_go_of_the_gil_is_no_stop():
    blocks = "ctypes.PyDLL(None).usleep(1_200_000 * (steps in (0, 2000)))"
    summary = summary_of(imports="import ctypes", line=blocks, seconds=1)
    assert "suspended_ms" not in summary
    assert summary["total_time_ms"] > 2400


def test_set_up_after_the_first_reset_is_not_training():
    summary = summary_of(set_up="time.sleep(3)", seconds=0.2)
    assert "time.sleep" not in str(summary["hotspots"])
    assert summary["total_time_ms"] < 2500


def test_an_unused_jax_hides_no_hot_line():
    summary = summary_of(
        imports="import jax, random; numbers = random.sample(range(10**6), 20_000)", line="sorted(numbers)"
    )
    assert findings(summary)["hot_line"]["line"] == "train.py:14"


def test_a_script_that_is_edited_after_its_launch_is_quoted_as_it_runs():
    write(line="sum(range(100_000))")
    with start():
        Path("train.py").write_text("edited = 1\n" * 30)
    assert only_run().summary()["hotspots"][0]["source"] == "sum(range(100_000))"


@pytest.mark.parametrize(("keeper", "leaks"), [("collections.deque(maxlen=10**6)", False), ("[]", True)])
def test_a_buffer_that_is_filling_is_no_leak(keeper, leaks):
    line = "with phase('work'): remember(b'x' * (50_000 + steps % 2)); sum(range(20_000))"
    summary = summary_of(
        imports="import collections", set_up=f"kept = {keeper}; remember = kept.append", line=line, seconds=2.5
    )
    assert ("memory_growth" in findings(summary)) == leaks

"""What the package does as Python starts: nothing, unless a variable asks for it."""

import sys
from pathlib import Path

import pytest

from rlprof_tracking import Profiler, load_run
from tests.planted import only_run, python

LOADED = "import sys; print(sorted(name for name in sys.modules if name.startswith(('rlprof', 'numpy'))))"
LOOP = """
import gymnasium as gym
env = gym.make("CartPole-v1")
env.reset()
for _ in range(5):
    env.step(0)
"""


def test_without_a_variable_nothing_is_imported():
    assert python("-c", LOADED).stdout == "[]\n"


def test_a_child_that_does_no_rl_work_loads_next_to_nothing():
    with Profiler(verbose=0):
        assert python("-c", LOADED).stdout == "['rlprof_tracking', 'rlprof_tracking.startup']\n"
        assert "rlprof_tracking.live" not in python("-c", f"import gymnasium; {LOADED}").stdout


def test_a_child_of_a_profiler_gives_its_steps():
    with Profiler(verbose=0) as prof:
        python("-c", LOOP)
    assert prof.summary()["env_steps"] == 5


def test_a_child_of_a_job_that_has_ended_runs_as_ever():
    done = python("-c", LOOP, RLPROF_JOB=str(Path("gone").absolute()))
    assert (done.stdout, done.stderr, list(Path().iterdir())) == ("", "", [])


@pytest.mark.parametrize(("ending", "status"), [("", "finished"), ("1 / 0", "failed")])
def test_any_script_that_does_rl_is_profiled_with_no_launcher(ending, status):
    python("-c", LOOP + ending, check=False, RLPROF_AUTO="1")
    summary = only_run().summary()
    assert (summary["env_steps"], summary["status"]) == (5, status)


def test_a_frameworks_training_is_profiled_with_no_launcher():
    script = "from stable_baselines3 import PPO; PPO('MlpPolicy', 'CartPole-v1', n_steps=64, n_epochs=1).learn(64)"
    python("-c", script, RLPROF_AUTO="1")
    assert (only_run().meta.framework, only_run().summary()["env_steps"]) == ("sb3", 64)


def test_other_programs_store_nothing():
    script = """
import time, torch
net = torch.nn.Linear(2, 1)
net(torch.ones(2)).backward()
time.sleep(1.1)
"""
    done = python("-c", script, RLPROF_AUTO="1")
    assert (done.stdout, done.stderr, list(Path().iterdir())) == ("", "", [])


def test_a_script_with_its_own_profiler_gets_one_run():
    script = f"from rlprof_tracking import Profiler\nwith Profiler(run_name='own'): exec({LOOP!r})"
    python("-c", script, RLPROF_AUTO="1")
    assert [load_run(path).meta.name for path in Path("rlprof_runs").iterdir()] == ["own"]


@pytest.mark.skipif(sys.version_info < (3, 12), reason="earlier ones never warn")
def test_our_threads_bring_no_warning_at_a_fork():
    script = "import os\nfrom rlprof_tracking import Profiler\nwith Profiler(verbose=0):\n    os.fork() or os._exit(0)"
    assert python("-W", "always", "-c", script, OPENBLAS_NUM_THREADS="1").stderr == ""

"""`rlprof run`, on scripts that know nothing of the profiler."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from rlprof_tracking import load_run
from tests.planted import ROOT, layers, only_run, python, python_env, shares


def run(*arguments, check=True):
    return python("-m", "rlprof_tracking", "run", *arguments, check=check)


def script(text):
    Path("train.py").write_text(text)
    return "train.py"


SB3 = """
import sys
assert "torch" not in sys.modules and sys.argv[1:] == ["--tracker", "theirs", "-m"]
import gymnasium as gym
from stable_baselines3 import PPO
from stable_baselines3.common.env_checker import check_env

env = gym.make("CartPole-v1")
check_env(env)
model = PPO("MlpPolicy", env, n_steps=64, n_epochs=1)
model.learn(64, callback=lambda *_: True)
model.learn(64)
env.reset()
env.step(0)
sys.exit(7)
"""


def test_an_sb3_script_is_one_run_and_keeps_its_arguments_and_exit_code():
    done = run("--tag", "user=me", script(SB3), "--tracker", "theirs", "-m", check=False)
    assert done.returncode == 7, done.stderr
    summary = only_run().summary()
    assert (summary["env_steps"], summary["status"], summary["tags"]) == (128, "finished", {"user": "me"})


def test_a_callback_that_is_there_is_not_doubled_and_takes_the_flags():
    text = """
from stable_baselines3 import A2C
from rlprof_tracking.sb3 import ProfilerCallback
A2C("MlpPolicy", "CartPole-v1").learn(20, callback=[ProfilerCallback(run_name="theirs", tags={"a": 1})])
"""
    assert run("--run-name", "ours", "--tag", "b=2", script(text)).stdout.count("Bottleneck:") == 1
    summary = only_run().summary()
    assert (summary["name"], summary["tags"], summary["env_steps"]) == ("ours", {"a": "1", "b": "2"}, 20)


PLAIN = """
import gymnasium as gym, torch
from torch.utils.tensorboard import SummaryWriter

def main():
    envs = gym.wrappers.vector.NormalizeReward(gym.make_vec("CartPole-v1", 2, vectorization_mode="{mode}"))
    observation, _ = envs.reset(seed=0)
    writer = SummaryWriter("tb")
    net = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(net.parameters(), 0.01)
    for step in range(100):
        observation, *_ = envs.step(envs.action_space.sample())
        if step % 10 == 9:
            net(torch.as_tensor(observation)).sum().backward()
            optimizer.step()
    raise ValueError("theirs")

if __name__ == "__main__":
    main()
"""


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_a_plain_gymnasium_and_torch_module_that_fails(mode):
    script(PLAIN.format(mode=mode))
    done = run("-m", "train", check=False)
    assert done.returncode == 1
    assert done.stderr.rstrip().endswith("ValueError: theirs")
    assert "rlprof_tracking" not in done.stderr
    summary = only_run().summary()
    assert (summary["env_steps"], summary["updates"], summary["status"]) == (200, 10, "failed")
    assert (next(iter(layers(summary))), list(layers(summary))[-1]) == ("NormalizeReward", "CartPoleEnv")
    update = summary["phase_stats"]["update"]
    assert list(update["parts"])[-2:] == ["backward", "optimizer"]
    assert "forward" not in update["parts"] or update["estimated"], "nothing marks the forward pass"
    assert Path("tb/rlprof/report.html").is_file()


WAITS = """
import time, gymnasium as gym
env = gym.make("CartPole-v1")
env.reset()
env.step(0)
print("ready", flush=True)
time.sleep(200)
"""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_signals_are_passed_on(number):
    command = [sys.executable, "-m", "rlprof_tracking", "run", script(WAITS)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, env=python_env()) as process:
        process.stdout.readline()
        process.send_signal(number)
        process.communicate(timeout=60)
    assert process.returncode == -number
    summary = json.loads((only_run().run_dir / "summary.json").read_text())
    assert (summary["status"], summary["env_steps"]) == ("interrupted", 1)


def test_a_script_with_nothing_to_profile_says_so():
    assert "found no framework or env" in run(script("print(1)")).stderr
    assert not Path("rlprof_runs").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name a script"),
        (["python", "train.py"], "without the interpreter"),
        (["-m", "no_such_module"], "no module 'no_such_module'"),
        (["--alert", "idle > 3", "train.py"], "did you mean"),
        (["--tag", "x", "train.py"], "KEY=VALUE"),
    ],
)
def test_bad_input(arguments, message):
    script("raise SystemExit(9)")
    done = run(*arguments, check=False)
    assert (done.returncode, done.stderr.count("\n"), message in done.stderr) == (2, 1, True)


ZOO = ["-m", "rl_zoo3.train", "--algo", "a2c", "--env", "CartPole-v1", "-n", "400", "--eval-freq", "200"]


@pytest.mark.parametrize("way", ["command", "yaml"])
def test_rl_zoos_trainer(way):
    if way == "command":
        run(*ZOO, "--eval-episodes", "1")
    else:
        python(*ZOO, "--eval-episodes", "1", "--conf-file", ROOT / "examples/zoo_a2c.yml")
    summary = only_run().summary()
    assert (summary["env_steps"], summary["status"], summary["phase_stats"]["eval"]["calls"]) == (400, "finished", 2)


@pytest.mark.parametrize(
    ("example", "steps", "phases"),
    [
        ("lightning_dqn.py", 60, {"data_wait", "inference", "buffer_add", "logging"}),
        ("ppo_loop.py", 1024, {"inference", "buffer_add"}),
    ],
)
def test_examples(example, steps, phases):
    assert "Bottleneck:" in python(ROOT / "examples" / example, "--steps", steps).stdout
    summary = only_run().summary()
    assert summary["env_steps"] == steps
    assert {"env_step", "env_reset", "update", *phases} <= shares(summary).keys()
    assert list(layers(summary))[-1] == "CartPoleEnv"


def test_the_script_stays_main_for_its_exit_handlers():
    text = """
import atexit, os, pickle
class Agent: pass
assert os.path.isabs(__file__)
atexit.register(lambda: print("saved", len(pickle.dumps(Agent())) > 0))
"""
    assert run(script(text)).stdout == "saved True\n"


TURNS = """
from stable_baselines3 import A2C
models = [A2C("MlpPolicy", "CartPole-v1") for _ in range(2)]
for _ in range(5):
    for steps, model in zip((5, 10), models):
        model.learn(steps, reset_num_timesteps=False)
"""


def test_models_that_train_in_turns_are_one_run_each():
    run("--run-name", "duel", script(TURNS))
    steps = {path.name: load_run(path).summary()["env_steps"] for path in Path("rlprof_runs").iterdir()}
    assert steps == {"duel": 25, "duel-2": 50}


ENDLESS = """
import contextlib, gymnasium as gym
from rlprof_tracking import Profiler
from rlprof_tracking.live import stopping
stopping.GRACE_S = 0.3
env = gym.make("Pendulum-v1")
with {context} as prof:
    prof and prof.watch_env(env)
    env.reset()
    try:
        while {condition}:
            env.step([0.0])
        print("left the loop")
    finally:
        env.step([0.0])
        print("cleaned up")
"""


@pytest.mark.parametrize(
    ("context", "condition", "printed"),
    [
        ("contextlib.nullcontext()", "True", "cleaned up\n"),
        ("Profiler()", "True", "cleaned up\n"),
        ("Profiler()", "not prof.should_stop", "left the loop\ncleaned up\n"),
    ],
)
def test_a_budget_ends_a_loop_that_cannot_hear_it(context, condition, printed):
    done = run(
        "--quiet", "--budget-wall-hours", 0.3 / 3600, script(ENDLESS.format(context=context, condition=condition))
    )
    assert (done.stdout, only_run().summary()["status"]) == (printed, "stopped")
    assert "as by sys.exit()" in done.stderr.splitlines()[0]

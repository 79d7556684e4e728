"""`rlprof try` on real scripts."""

import json
import re
from pathlib import Path

import psutil
import pytest

from tests.planted import ROOT


@pytest.fixture
def trial(rlprof, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))

    def run(source, *flags):
        Path("train.py").write_text(source)
        return rlprof("try", *flags, "train.py")

    return run


def files():
    return sorted(str(path) for path in Path().rglob("*") if path.is_file())


# Its iterations take a planted time, which dwarfs the real work. The trial's clock is the real one.
PLANTED = """
import os, subprocess, sys, time
import gymnasium as gym, torch

def main():
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"], start_new_session=True)
    open("child.txt", "a").write(str(child.pid))
    env = gym.make("CartPole-v1")
    net = torch.nn.Linear(4, 2)
    complex_weights = torch.ones(2, dtype=torch.cfloat, requires_grad=True)  # which a fused optimizer refuses
    optimizer = torch.optim.Adam([*net.parameters(), complex_weights])
    try:
        for _ in range(56):
            observation = torch.from_numpy(env.reset()[0])
            env.step(torch.distributions.Categorical(logits=net(observation)).sample().item())
            time.sleep(0.26 if torch.distributions.Distribution._validate_args else 0.13)
            (net(observation).sum() + complex_weights.abs().sum()).backward()
            optimizer.step()
            torch.save(net.state_dict(), "model.tmp")
            os.replace("model.tmp", "model.pt")
            with open("model.pt", "wb") as file:
                torch.save(net.state_dict(), file)
            net.load_state_dict(torch.load("model.pt"))
        open("after.txt", "w")
    finally:
        open("finally.txt", "w")

main()
"""


def test_a_trial_measures_a_planted_gain_and_leaves_the_real_model(trial):
    Path("model.pt").write_text("the real one")
    status, out, _ = trial(PLANTED, "--json")
    result = json.loads(out)
    switches = {switch["name"]: switch for switch in result["switches"]}
    assert status == 0
    assert switches["validate_args"]["speedup"] == pytest.approx(2, rel=0.2)
    assert (switches["validate_args"]["beyond_noise"], switches["validate_args"]["effect"]) == (True, "same_weights")
    assert result["together"]["names"][0] == "validate_args"
    assert (switches["fused"]["speedup"], "fused" in switches["fused"]["error"]) == (None, True)
    assert Path("model.pt").read_text() == "the real one"
    assert files() == ["child.txt", "model.pt", "train.py"]
    assert not psutil.pid_exists(int(Path("child.txt").read_text()))


HOUSEKEEPING = """
import glob, os, shutil, torch
from pathlib import Path
from stable_baselines3 import PPO

for count in range(3):
    with Path("by_path.pt").open("wb") as file:
        torch.save(count, file)
    with open("pickled.pkl", "wb") as file:
        torch.save(count, file)
    with open("partial", "wb") as file:
        torch.save(count, file)
    os.replace("partial", "renamed.pt")
    os.replace("backed_up.pt", "backup.pt")
    torch.save(count, "backed_up.pt")
    torch.save(count, f"step_{count}.pt")
    assert os.path.getsize(f"step_{count}.pt") > 100
    shutil.copy(f"step_{count}.pt", "best")
    shutil.copy2(f"step_{count}.pt", "kept")
    Path("latest.pt").unlink()
    os.symlink(f"step_{count}.pt", "latest.pt")
    for name in ("by_path.pt", "pickled.pkl", "renamed.pt", "best", f"kept/step_{count}.pt", "latest.pt"):
        assert torch.load(name) == count
    os.remove(f"step_{count}.pt")
    for name in glob.glob("step_*.pt"):
        os.remove(name)
    shutil.rmtree("kept")
    os.makedirs("kept")
PPO("MlpPolicy", "CartPole-v1").save("agent")
PPO.load("agent")
os.remove("notes.txt")
"""


EDITS = """
from pathlib import Path

for name, mode in (("appended.pkl", "a"), ("edited.pt", "r+"), ("new.pt", "x"), ("new.pkl", "a")):
    with open(name, mode) as file:
        file.write("trial")
with open("appended.pkl", "a") as file:
    file.write(" again")
assert Path("appended.pkl").read_text() == "real modeltrial again"
assert Path("edited.pt").read_text() == "trialmodel"
assert Path("new.pt").read_text() == Path("new.pkl").read_text() == "trial"
"""


def test_a_script_that_edits_its_checkpoints_in_place_edits_copies(trial):
    real = ["appended.pkl", "edited.pt"]
    for name in real:
        Path(name).write_text("real model")
    status, _, err = trial(EDITS)
    assert status == 0, err
    assert [Path(name).read_text() for name in real] == ["real model"] * 2
    assert files() == [*real, "train.py"]


def test_a_script_that_copies_and_deletes_its_checkpoints_leaves_the_real_ones(trial):
    real = ["by_path.pt", "pickled.pkl", "renamed.pt", "backed_up.pt", "backup.pt", "best", "latest.pt", "agent.zip"]
    real += ["step_0.pt", "step_9.pt", "kept/model.safetensors", "kept/config.json"]
    Path("kept").mkdir()
    for name in [*real, "notes.txt"]:
        Path(name).write_text(name)
    status, _, err = trial(HOUSEKEEPING)
    assert status == 0, err
    assert [Path(name).read_text() for name in real] == real
    assert files() == sorted(str(Path(name)) for name in [*real, "train.py"])


SHORT = """
import mlflow, wandb
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import CheckpointCallback
from rlprof_tracking.sb3 import ProfilerCallback

assert wandb.init(mode="offline").disabled
mlflow.set_tracking_uri("sqlite:///real.db")
mlflow.log_text("text", "artifact.txt")
model = PPO("MlpPolicy", "CartPole-v1", n_steps=64, tensorboard_log="board")
model.learn(256, callback=[CheckpointCallback(64, "checkpoints"), ProfilerCallback()])
open("after.txt", "w")
"""


def test_a_short_script_is_told_so_and_neither_tracks_nor_saves(trial):
    status, out, _ = trial(SHORT)
    assert status == 0
    assert re.search(r"validate_args +not judged +same weights", out)
    assert "too short to judge" in out
    assert files() == ["train.py"]


# There is no env, and a target from `no_grad` is part of the loss, which `inference_mode` forbids.
NO_ENV = """
import time, torch
net = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(net.parameters(), 0.01)
while True:
    with torch.no_grad():
        target = net(torch.ones(8, 4))
    torch.nn.functional.mse_loss(net(torch.zeros(8, 4)), target).backward()
    optimizer.step()
    time.sleep(0.03)
"""


def test_a_switch_that_ends_the_script_is_not_usable_and_the_others_are_still_judged(trial):
    status, out, _ = trial(NO_ENV, "--seconds", "20")
    assert status == 0
    assert "inference_mode is not usable here: RuntimeError: Inference tensors" in out
    assert re.search(r"gc +\w[\w ]+ +same weights +\d\.\d\dx +\d\.\d\d to \d\.\d\d", out)
    assert "gc.freeze()" in out


def test_a_script_that_never_trains_is_ended_in_time(trial):
    status, out, _ = trial("import time\ntry:\n    time.sleep(600)\nfinally:\n    open('x', 'w')", "--seconds", "0.5")
    assert (status, files()) == (0, ["train.py"])
    assert "does not train with torch" in out


def test_the_scripts_own_error_is_shown(trial):
    status, out, err = trial("import sys\nraise KeyError(sys.argv)")
    assert (status, out) == (2, "")
    assert "line 2" in err
    assert "the script failed: KeyError: ['train.py']" in err


@pytest.mark.parametrize(
    ("words", "message"), [(["absent.py"], "no script"), ([], "name a script"), (["--seconds", "0", "x.py"], "above 0")]
)
def test_bad_input(rlprof, words, message):
    status, _, err = rlprof("try", *words)
    assert (status, message in err) == (2, True)

"""Each trial of Optuna and each job of Hydra is one run."""

from pathlib import Path

import optuna
import pytest
from mlflow import MlflowClient

from rlprof_tracking import Profiler, load_run
from rlprof_tracking.sb3 import ProfilerCallback
from tests.planted import PlantedEnv, python, small_ppo

LOOP = """
import gymnasium as gym

def train(steps):
    env = gym.make("CartPole-v1")
    env.reset(seed=0)
    for step in range(steps):
        if any(env.step(step % 2)[2:4]):
            env.reset()
"""
STUDY = f"""{LOOP}
import sys, optuna

def objective(trial):
    steps = trial.suggest_categorical("steps", [100, 200, 300, 400])
    train(steps)
    if steps == 200:
        raise optuna.TrialPruned
    if steps == 400:
        raise KeyError
    return steps

study = optuna.create_study(study_name="maze")
for steps in (100, 200, 300, 400):
    study.enqueue_trial({{"steps": steps}})
study.optimize(objective, n_trials=4, catch=KeyError, n_jobs=int(sys.argv[1]))
"""
APP = f"""{LOOP}
import contextlib, hydra

@hydra.main(version_base=None)
def main(cfg):
    with PROFILER:
        train(cfg.loop.steps)

main()
"""
RUN = ("-m", "rlprof_tracking", "run")


def stored():
    return {path.name: load_run(path).summary() for path in sorted(Path("rlprof_runs").iterdir())}


def optimize(objective, **queued):
    study = optuna.create_study(pruner=optuna.pruners.ThresholdPruner(lower=0))
    ((name, values),) = queued.items()
    for value in values:
        study.enqueue_trial({name: value})
    study.optimize(objective, n_trials=len(values))


@pytest.mark.parametrize("threads", [1, 2])
def test_the_trials_of_a_hand_written_loop_are_kept_apart(threads):
    Path("study.py").write_text(STUDY)
    out = python(*RUN, "study.py", threads).stdout
    runs = {run["env_steps"]: run for run in stored().values()}
    statuses = {steps: run["status"] for steps, run in runs.items()}
    assert statuses == {100: "finished", 200: "stopped", 300: "finished", 400: "failed"}
    assert [run["name"] == f"maze-trial{run['tags']['trial']}-steps={steps}" for steps, run in runs.items()] == [
        True
    ] * 4
    assert (runs[200]["tags"]["trial_state"], runs[200]["tags"]["steps"]) == ("pruned", "200")
    assert "trial_state" not in runs[100]["tags"]
    assert out.count("the study pruned this trial") == 1
    assert len(out.splitlines()) <= 4 * 10


def test_the_script_continues_as_a_run_after_its_study_and_a_name_begins_each_trials():
    Path("study.py").write_text(f"{STUDY}\ntrain(50)")
    python(*RUN, "--run-name", "x", "study.py", 1)
    steps = {name: run["env_steps"] for name, run in stored().items()}
    assert steps == {"x": 50, **{f"x-trial{n}-steps={100 * n + 100}": 100 * n + 100 for n in range(4)}}


@pytest.mark.parametrize("is_shared", [False, True], ids=["a callback each", "one callback"])
def test_sb3_trials_are_named_and_compared_by_their_parameters(is_shared, rlprof):
    shared = ProfilerCallback(verbose=0)

    def objective(trial):
        rate = trial.suggest_float("lr", 1e-5, 1e-1, log=True)
        model = small_ppo(PlantedEnv(), learning_rate=rate)
        for _ in range(4):  # in chunks, the last of which only pause the run
            model.learn(64, callback=shared if is_shared else ProfilerCallback(verbose=0), reset_num_timesteps=False)
        steps.append(model.num_timesteps)
        return 0

    steps = []
    optimize(objective, lr=[0.001, 0.0123456])
    runs = stored()
    assert list(runs) == ["trial0-lr=0.001", "trial1-lr=0.0123"]
    assert [(run["env_steps"], run["status"]) for run in runs.values()] == [(count, "finished") for count in steps]
    assert runs["trial1-lr=0.0123"]["tags"]["lr"] == "0.0123456"
    assert "No settings to compare" not in rlprof("compare", "rlprof_runs")[1]


@pytest.mark.parametrize("way", ["inside", "afterwards", "advised", "advice ignored"])
def test_a_pruned_trial_says_so_in_its_folder_and_its_tracker(way, mlflow_client: MlflowClient):
    def objective(trial):
        trial.suggest_int("width", 1, 9)
        with Profiler(trackers="mlflow", verbose=0) as prof:
            prof.step(5)
            if way.startswith("advi"):
                trial.report(-1, 0)
                assert trial.should_prune()
            if way == "inside":
                raise optuna.TrialPruned
        if way != "advice ignored":
            raise optuna.TrialPruned
        return 0

    optimize(objective, width=[3])
    run = stored()["trial0-width=3"]
    (sent,) = mlflow_client.search_runs("0")
    expected = ("finished", "complete") if way == "advice ignored" else ("stopped", "pruned")
    assert (run["status"], run["tags"]["trial_state"]) == expected
    assert (sent.data.tags["rlprof/run/status"], sent.data.tags["rlprof/tag/trial_state"]) == expected
    assert (run["env_steps"], sent.info.status) == (5, "FINISHED")


def test_a_study_that_is_run_again_resumes_nothing_and_a_secret_is_in_no_name():
    def objective(trial):
        trial.suggest_categorical("api_key", ["hunter2"])
        with Profiler(verbose=0) as prof:
            prof.step(5)
        return 0

    for _ in range(2):
        optimize(objective, api_key=["hunter2"])
    assert {name: run["env_steps"] for name, run in stored().items()} == {"trial0": 5, "trial0-2": 5}
    assert "hunter2" not in Path("rlprof_runs/trial0/run.json").read_text()


def test_a_name_that_the_script_gives_is_kept_unless_trials_would_share_it():
    study = optuna.create_study()
    for name in ("own", "same", "same"):
        trial = study.ask()
        with Profiler(run_name=name, verbose=0):
            pass
        study.tell(trial, 0)
    assert list(stored()) == ["own", "same", "same-trial2"]


@pytest.mark.parametrize("library", ["optuna", "hydra"])
def test_the_children_that_a_trial_forks_are_members_of_its_run(library):
    in_child = """
import multiprocessing
def train_in_child(steps):
    child = multiprocessing.get_context("fork").Process(target=train, args=(steps,))
    child.start()
    child.join()
"""
    script = STUDY if library == "optuna" else APP.replace("PROFILER", "contextlib.nullcontext()")
    Path("study.py").write_text(in_child + script.replace("    train(", "    train_in_child("))
    python(*RUN, "study.py", *([1] if library == "optuna" else ["--multirun", "+loop.steps=100,200,300,400"]))
    assert [run["env_steps"] for run in stored().values()] == [100, 200, 300, 400]


@pytest.mark.parametrize("way", ["launcher", "profiler", "variable"])
def test_each_hydra_job_is_a_run_in_one_folder(way):
    profiler = (
        "__import__('rlprof_tracking').Profiler(tags={'seed': 9})" if way == "profiler" else "contextlib.nullcontext()"
    )
    # What the installed package does as Python starts.
    start = "import rlprof_tracking.startup; rlprof_tracking.startup.arm()\n" if way == "variable" else ""
    Path("app.py").write_text(start + APP.replace("PROFILER", profiler))
    words = ["app.py", "--multirun", "+loop.steps=100,200", "+seed=1", "hydra.job.chdir=true"]
    python(*RUN * (way == "launcher"), *words, RLPROF_AUTO=str(int(way == "variable")))
    runs = stored()
    assert list(runs) == ["app-job0-steps=100-seed=1", "app-job1-steps=200-seed=1"]
    seed = "9" if way == "profiler" else "1"
    assert runs["app-job1-steps=200-seed=1"]["tags"] == {"loop.steps": "200", "seed": seed, "hydra_job": "1"}
    assert way == "profiler" or [run["env_steps"] for run in runs.values()] == [100, 200]


@pytest.mark.parametrize("way", ["launcher", "profiler"])
def test_a_hydra_job_takes_its_defaults_from_where_it_was_started(way, tmp_path_factory):
    profiler = "__import__('rlprof_tracking').Profiler()" if way == "profiler" else "contextlib.nullcontext()"
    Path("app.py").write_text(APP.replace("PROFILER", profiler))
    Path("lab.toml").write_text("tags = {lab = 'robotics'}")
    Path("pyproject.toml").write_text("[tool.rlprof]\ntags = {project = 'maze'}")
    words = ["app.py", "+loop.steps=100", "hydra.job.chdir=true", f"hydra.run.dir={tmp_path_factory.mktemp('job')}"]
    python(*RUN * (way == "launcher"), *words, RLPROF_CONFIG="lab.toml", RLPROF_LOG_DIR="profiles")
    assert load_run("profiles/app-steps=100").meta.tags == {"lab": "robotics", "project": "maze", "loop.steps": "100"}

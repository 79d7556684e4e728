"""The benchmark's slow scripts get their findings, and with the remedy, get them no more."""

import functools
import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from stable_baselines3.common.callbacks import CheckpointCallback

import rlprof_tracking.adapters  # noqa: F401  (which registers them)
from benchmarks import slow_scripts
from benchmarks.slow_scripts import CASES, Pace
from rlprof_tracking.live.launch import Launch
from rlprof_tracking.live.options import overrides
from tests.planted import ROOT, findings, only_run, python, real_clock, same_weights, shares, small_ppo

SHAPE = {
    "few_envs", "small_batches", "unbatched_inference", "distribution_checks", "repeated_forward", "rereads_sequence",
    "copied_argument",
}  # fmt: skip


@pytest.fixture(autouse=True)
def _checks_as_they_were(monkeypatch):
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)


def profiled(train, seconds=1.0, **settings):
    """As `rlprof run` does, without the seconds that a new process takes to import torch."""
    launch = Launch({"trackers": [], "verbose": 0, "interval_s": 0.3})
    launch.install()
    try:
        train(Pace(seconds), **settings)
    finally:
        launch.end(None)
        overrides.clear()
    summary = only_run().summary()
    shutil.rmtree("rlprof_runs")
    return summary


def line_with(mark):
    lines = Path(slow_scripts.__file__).read_text().splitlines()
    return next(f"slow_scripts.py:{number}" for number, line in enumerate(lines, 1) if line.endswith(f"# {mark}"))


@real_clock
@pytest.mark.parametrize(
    ("name", "words", "mark"),
    [
        ("dqn_batches", "batch_size=128 instead of 32, with train_freq=16 instead of 4", None),
        ("loop_one_env", "16 envs at once instead of 1", None),
        ("loop_step_a_sample", "32 samples instead of 1", None),
        ("loop_env_by_env", "all 16 envs into one batch", "env by env"),
        ("loop_sample_by_sample", "one batch", "one by one"),
        ("loop_torso_twice", "keep the result", "the same input twice"),
        ("rereads", "only the newest token", "all of it again"),
    ],
)
def test_a_slow_script_is_told_what_to_change(name, words, mark):
    case = CASES[name]
    summary = profiled(case.train, **case.slow)
    finding = findings(summary)[case.finding]
    assert words in finding["fix"]
    assert not mark or finding["line"].endswith(line_with(mark))
    assert name != "rereads" or shares(summary)["generation"] > 2 * shares(summary)["update"]


@real_clock
def test_the_call_that_simulates_for_show_is_blamed():
    case = CASES["unseen_leaves"]
    summary = profiled(case.train, **case.slow | {"n_steps": 32})
    (finding,) = (finding for finding in summary["findings"] if "call of drift" in finding["fix"])
    assert finding["line"].endswith(line_with("for show"))


@pytest.mark.parametrize(
    "train",
    [
        functools.partial(slow_scripts.sb3, n_envs=8, n_steps=128, batch_size=256, checks=False),
        functools.partial(slow_scripts.sb3, algorithm="SAC", env="Pendulum-v1", n_envs=8, checks=False),
        functools.partial(slow_scripts.sb3, algorithm="A2C", n_envs=16, checks=False),
        slow_scripts.loop,
        functools.partial(slow_scripts.loop, horizon=32, batch=128),
        functools.partial(slow_scripts.language_model, keeps_state=True),
    ],
)
def test_a_run_that_is_set_up_well_gets_none_of_them(train):
    summary = profiled(train)
    assert summary["warmup_ms"] < summary["total_time_ms"] - 500
    assert SHAPE.isdisjoint(findings(summary))


def test_saving_and_logging_less_often_leave_the_same_weights():
    often = small_ppo("CartPole-v1", tensorboard_log="board").learn(192, CheckpointCallback(16, "saved"))
    assert same_weights(often.policy, small_ppo("CartPole-v1").learn(192, log_interval=None).policy)


# In a process of its own, since JAX's threads would make every later fork unsafe.
IN_JAX = """
import functools, json, jax
from benchmarks import slow_scripts
from tests.analysis.test_advice_of_real_runs import profiled

def filled(**options):
    insert = jax.jit(lambda table, at: table.at[at].set(jax.numpy.sin(table.sum() + at)), **options)
    return functools.reduce(insert, range(20), jax.numpy.zeros(8)).tolist()

# Long enough that compiling is a small part, also on a busy machine.
summaries = [profiled(slow_scripts.jax_replay, 2.5, donates=donates) for donates in (False, True)]
print(json.dumps([*summaries, filled(), filled(donate_argnums=0)]))
"""


@real_clock
def test_a_copied_jax_buffer_is_found_and_donating_it_leaves_the_same_numbers():
    copying, donating, copied_numbers, donated_numbers = json.loads(python("-c", IN_JAX).stdout)
    assert findings(copying)["copied_argument"]["line"].endswith(line_with("the copy"))
    phases = {spot["source"].partition(" ")[0]: spot["phase"] for spot in reversed(copying["hotspots"])}
    assert (phases["replay"], phases["weights"]) == ("buffer_add", "update")
    assert SHAPE.isdisjoint(findings(donating))
    assert copied_numbers == donated_numbers


@real_clock
def test_the_example_of_the_manual_gets_the_advice_that_it_shows():
    page = (ROOT / "docs/faster.md").read_text()
    script = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1].replace("10_000", "4096")
    found = findings(profiled(lambda pace: exec(script, {})))
    assert {"few_envs", "small_batches", "distribution_checks"} <= found.keys()
    assert "n_envs=16) instead of 1, with n_steps=128 instead of 2048" in found["few_envs"]["fix"]
    assert "batch_size=512 instead of 64" in found["small_batches"]["fix"]

"""A new framework is one small file, written against `Hooks` alone."""

from pathlib import Path

import pytest

from rlprof_tracking.live.hooks import Hooks
from tests.planted import PlantedEnv, Slow, layers, only_run, python

FRAMEWORK = """
class Trainer:
    def __init__(self, env, spend=lambda name, ms: None):
        self.env, self.spend, self.frames = env, spend, 0

    def act(self):
        self.spend("", 2)

    def learn(self):
        self.spend("", 5)

    def train(self, frames):
        while self.frames < frames:
            self.env.step(self.act())
            self.frames += 4
            self.learn()
"""

ADAPTER = """
from rlprof_tracking.live.for_adapters import Adapter, Library, Loop, Span, Training, register

PHASES = {"act": Span("inference"), "learn": Span("update", updates=1), "save": Span("checkpoint")}


def attach(host, toy):
    host.follow_calls(toy.Trainer.train, begin, is_fresh=lambda trainer: not trainer.frames)


def begin(hooks, trainer, frames):
    training = Training(hooks)
    with hooks.start(Loop("toy")):
        hooks.watch_env(trainer.env)
        hooks.time(trainer, PHASES)
        hooks.after(trainer, "act", lambda action: hooks.add("env_steps", 4), "count the steps")
        hooks.after(trainer, "learn", training.break_off_if_asked, "stop the training")
    return training


register(Adapter(Library("toy"), wakes_on=("toy",), attach=attach, in_profiler=True))
"""


def test_the_adapter_gives_phases_layers_and_counts(clock, monkeypatch):
    monkeypatch.setattr("rlprof_tracking.live.for_adapters.register", lambda adapter: None)
    toy, adapter = {}, {}
    exec(FRAMEWORK, toy)
    exec(ADAPTER, adapter)
    trainer, hooks = toy["Trainer"](Slow(PlantedEnv(clock, step_ms=1), 3), clock.spend), Hooks({"verbose": 0})
    adapter["begin"](hooks, trainer, 40).run(lambda: trainer.train(40))
    summary = hooks.run.summary()
    times = {name: stats["total_time_ms"] for name, stats in summary["phase_stats"].items()}
    assert (times, layers(summary)) == ({"env_step": 40, "inference": 20, "update": 50}, {"Slow": 3, "PlantedEnv": 1})
    assert (summary["env_steps"], summary["updates"]) == (40, 10)
    assert only_run().summary()["phase_stats"] == summary["phase_stats"]
    assert summary["notes"] == ["this version of Trainer has no save, so that part of checkpoint is not timed"]


RUN = """
import sys
import toy_adapter
from rlprof_tracking import Budget, Profiler, cli
"""
UNDER_THE_COMMAND = 'sys.exit(cli.main(["run", "--quiet", "--budget-wall-hours", "0.00005", "train.py"]))'
IN_A_PROFILER = "with Profiler(verbose=0, budget=Budget(wall_hours=0.00005)): import train"
TRAIN = """
import toy
from tests.planted import PlantedEnv
trainer = toy.Trainer(PlantedEnv())
trainer.train(10**12)
print(trainer.frames)
"""


@pytest.mark.parametrize("way", [UNDER_THE_COMMAND, IN_A_PROFILER], ids=["rlprof run", "Profiler"])
def test_a_budget_makes_the_training_return(way):
    Path("toy.py").write_text(FRAMEWORK)
    Path("toy_adapter.py").write_text(ADAPTER)
    Path("train.py").write_text(TRAIN)
    frames, summary = int(python("-c", RUN + way).stdout), only_run().summary()
    assert (only_run().meta.framework, summary["status"], summary["env_steps"]) == ("toy", "stopped", frames)


def test_a_trainer_on_another_thread_than_the_import_is_profiled():
    Path("toy.py").write_text(FRAMEWORK)
    Path("toy_adapter.py").write_text(ADAPTER)
    on_a_thread = "from concurrent import futures; futures.ThreadPoolExecutor().submit(trainer.train, 40).result()"
    Path("train.py").write_text(TRAIN.replace("trainer.train(10**12)", on_a_thread))
    python("-c", RUN + 'cli.main(["run", "--quiet", "train.py"])')
    assert (only_run().meta.framework, only_run().summary()["env_steps"]) == ("toy", 40)

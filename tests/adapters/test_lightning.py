import importlib
import signal
import time
from pathlib import Path
from types import SimpleNamespace

import lightning.pytorch as pl
import pytest
import torch
import wandb
from lightning.pytorch.loggers import CSVLogger, MLFlowLogger, TensorBoardLogger, WandbLogger
from lightning.pytorch.profilers import SimpleProfiler
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.data import DataLoader, IterableDataset

import rlprof_tracking
from rlprof_tracking import Budget, load_run
from rlprof_tracking.lightning import ProfilerCallback
from tests.lightning_modules import BARE, QUIET, Module, Steps
from tests.planted import PlantedEnv, Slow, Stopwatch, findings, layers, real_clock, same_weights, share_of, shares

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


def callback(**options):
    return ProfilerCallback(**{"trackers": [], "verbose": 0, **options})


def times(summary):
    return {name: stats["total_time_ms"] for name, stats in summary["phase_stats"].items()}


class SlowLogger(CSVLogger):
    def __init__(self, timer, ms):
        super().__init__("csv")
        self.timer, self.ms = timer, ms

    def log_metrics(self, metrics, step=None):
        self.timer.spend("logging", self.ms)


class SlowCallback(pl.Callback):
    def __init__(self, action):
        self.action = action

    def on_train_batch_end(self, *_):
        self.action()


@real_clock
def test_planted_delays_come_back_within_two_points():
    class Timed(Module):
        def optimizer_step(self, *arguments):
            """It runs `training_step` and the backward pass, whose real work counts beside the planted delay."""
            began = time.perf_counter()
            before_ms = watch.ms["update"]
            super().optimizer_step(*arguments)
            watch.ms["update"] = before_ms + 1000 * (time.perf_counter() - began)

    pl.Trainer(max_steps=1, **BARE).fit(Module())  # a process's first backward pass imports much
    watch, profiled = Stopwatch(), callback()
    module = Timed(watch, size=4, data_ms=200, step_ms=120, eval_ms=100)
    logger = SlowLogger(watch, 150)
    trainer = pl.Trainer(
        max_epochs=2, logger=logger, log_every_n_steps=1, num_sanity_val_steps=0, callbacks=profiled, **QUIET
    )
    trainer.fit(module)
    summary = profiled.summary()
    for phase in ("data_wait", "update", "eval", "logging"):
        assert shares(summary)[phase] == pytest.approx(share_of(summary, watch.ms[phase]), abs=2), phase
    assert (summary["env_steps"], summary["updates"], summary["phase_stats"]["checkpoint"]["calls"]) == (8, 8, 2)
    assert "data_bound" in findings(summary)
    (checkpoint,) = Path("csv").rglob("*.ckpt")
    assert b"rlprof" not in checkpoint.read_bytes().replace(str(Path.cwd()).encode(), b"")


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
@pytest.mark.parametrize(("manual", "accumulate", "optimizer_steps"), [(False, 1, 8), (False, 4, 2), (True, 1, 16)])
def test_exact_parts_and_identical_weights(clock, package, manual, accumulate, optimizer_steps):
    lightning = importlib.import_module(package)

    class Planted(Steps, lightning.LightningModule):
        def loss(self, batch):
            loss = super().loss(batch)
            if self.training:
                loss.register_hook(lambda _: clock.spend("backward", 7))
            return loss

        def on_train_start(self):
            for optimizer in self.trainer.optimizers:
                optimizer.register_step_post_hook(lambda *_: clock.spend("optimizer", 11))

    def train(callbacks):
        lightning.seed_everything(3, verbose=False)
        clock.ms.clear()
        module = Planted(clock, size=8, data_ms=2, step_ms=3, eval_ms=5, manual=manual)
        lightning.Trainer(max_epochs=1, accumulate_grad_batches=accumulate, callbacks=callbacks, **BARE).fit(module)
        return module

    profiled = callback()
    assert same_weights(train(None), train(profiled))
    summary = profiled.summary()
    parts = {"forward": 24, "backward": clock.ms["backward"], "optimizer": 11 * optimizer_steps}
    assert summary["phase_stats"]["update"]["parts"] == parts
    assert times(summary) == {"data_wait": 16, "eval": 30, "update": sum(parts.values())}
    assert (summary["env_steps"], summary["updates"], summary["compute"]["seed"]) == (8, optimizer_steps, 3)


def test_the_users_profiler_still_works_and_callbacks_have_parts(clock):
    theirs, profiled = SimpleProfiler(), callback()
    slow = SlowCallback(lambda: clock.spend("", 4))
    trainer = pl.Trainer(max_epochs=1, profiler=theirs, callbacks=[profiled, slow], **BARE)
    trainer.fit(Module(clock, size=5, data_ms=1))
    assert trainer.profiler is theirs
    assert len(theirs.recorded_durations["run_training_batch"]) == 5
    assert len(theirs.recorded_durations["[_TrainingEpochLoop].train_dataloader_next"]) == 5
    assert profiled.summary()["phase_stats"]["callbacks"]["parts"] == {"SlowCallback": 20}


@pytest.mark.parametrize("how", ["agent", "dataset", "named", "path"])
def test_an_rl_module_gets_env_phases_and_layers(clock, how):
    env, spare = Slow(PlantedEnv(clock, step_ms=1, reset_ms=10, length=3), 2), PlantedEnv(clock, step_ms=100)

    def play(env):
        with rlprof_tracking.phase("inference"):
            clock.spend("", 0.5)
        for _ in range(2):
            if env.step(0)[3]:
                env.reset()

    class Experience(IterableDataset):
        def __init__(self):
            self.env = env

        def __iter__(self):
            for _ in range(6):
                play(self.env)
                yield torch.zeros(4)

    class Agent(Module):
        def training_step(self, batch, index):
            if how != "dataset":
                play(env)
            return super().training_step(batch, index)

        def train_dataloader(self):
            return DataLoader(Experience()) if how == "dataset" else super().train_dataloader()

    module = Agent(clock, size=6)
    if how != "dataset":
        module.agent = SimpleNamespace(env=env, spare=None if how == "agent" else spare)
    profiled = callback(env={"named": env, "path": "agent.env"}.get(how))
    pl.Trainer(max_epochs=1, callbacks=profiled, **BARE).fit(module)
    summary = profiled.summary()
    assert times(summary) == {"env_step": 36, "env_reset": 40, "inference": 3}
    assert (layers(summary), summary["env_steps"]) == ({"Slow": 2, "PlantedEnv": 1}, 12)


def test_auto_joins_the_trainers_loggers(mlflow_client):
    loggers = [TensorBoardLogger("tb"), MLFlowLogger(tracking_uri=mlflow_client.tracking_uri), WandbLogger()]
    profiled = ProfilerCallback(verbose=0)
    try:
        pl.Trainer(max_epochs=1, logger=loggers, log_every_n_steps=1, callbacks=profiled, **QUIET).fit(Module(size=5))
        assert wandb.run.summary["rlprof/run/env_steps"] == 5
    finally:
        wandb.finish()
        wandb.teardown()
    run = mlflow_client.get_run(loggers[1].run_id)
    assert (run.data.metrics["rlprof/run/env_steps"], run.info.status) == (5, "FINISHED")
    assert len(mlflow_client.get_metric_history(run.info.run_id, "index")) == 5
    board = EventAccumulator(loggers[0].log_dir).Reload()
    assert [event.step for event in board.Scalars("index")] == [0, 1, 2, 3, 4]
    assert board.Scalars("rlprof/run/env_steps")[-1].value == 5
    assert len(list(Path("tb").rglob("*tfevents*"))) == 1


@pytest.mark.parametrize(("error", "status"), [(KeyError, "failed"), (KeyboardInterrupt, "interrupted")])
def test_an_exception_ends_the_run(error, status):
    def fail():
        raise error

    profiled, handler = callback(), signal.getsignal(signal.SIGINT)
    trainer = pl.Trainer(max_epochs=1, callbacks=[SlowCallback(fail), profiled], **BARE)
    theirs = trainer.profiler
    with pytest.raises((error, SystemExit)):
        trainer.fit(Module())
    signal.signal(signal.SIGINT, handler)
    assert (load_run(profiled.run_dir).summary()["status"], trainer.profiler) == (status, theirs)


def test_a_budget_stops_fit_and_carries_over_a_resume(clock, warnings_of):
    def fit(cost, checkpoint=None):
        profiled = callback(run_name="run", budget=Budget(cost=cost), price_per_hour=3600, interval_s=1)
        look = SlowCallback(lambda: clock.window(profiled))
        trainer = pl.Trainer(min_epochs=5, max_epochs=10, callbacks=[look, profiled], **BARE)
        trainer.fit(Module(clock, size=5, step_ms=1000), ckpt_path=checkpoint)
        trainer.save_checkpoint("last.ckpt")
        return trainer.global_step, profiled.summary()

    steps, summary = fit(9.9)
    assert (steps, summary["status"], summary["budget"]["target_fits"]) == (10, "stopped", False)
    assert warnings_of("reaching the target takes 505 %")
    steps, summary = fit(12.9, "last.ckpt")
    assert (steps, summary["env_steps"], summary["compute"]["cost"]) == (13, 13, pytest.approx(13))

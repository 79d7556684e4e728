"""RSL-RL, skrl, Tianshou and TorchRL: what holds for each, and then what is peculiar to one."""

import functools
from pathlib import Path

import pytest
import torch
import wandb
from torch.overrides import TorchFunctionMode

from rlprof_tracking import Alert, Budget, Profiler, load_run
from rlprof_tracking.live.exits import end_open_runs
from rlprof_tracking.live.launch import Launch
from tests.frameworks.loops import with_rsl_rl, with_skrl, with_tianshou, with_torchrl
from tests.frameworks.loops.batched import NUM_ENVS
from tests.frameworks.scripts import (
    SMALL_BUDGET,
    check_counts,
    check_shares,
    profiled,
    scalars,
    times_ms,
    under_rlprof_run,
)
from tests.planted import Stopwatch, layers, only_run, real_clock, shares

BATCHED = {"rsl_rl": with_rsl_rl, "skrl": with_skrl}
SCRIPTS = {**BATCHED, "tianshou": with_tianshou, "torchrl": with_torchrl}
each = pytest.mark.parametrize("script", SCRIPTS.values(), ids=list(SCRIPTS))
each_batched = pytest.mark.parametrize("script", BATCHED.values(), ids=list(BATCHED))


@pytest.fixture
def launch():
    """As `rlprof run`, in this process."""
    launch = Launch({})
    launch.install(any_script=False)
    yield launch
    launch.end(None)


@real_clock
@pytest.mark.parametrize(
    ("script", "costs"),
    [
        (with_rsl_rl, {"step_ms": 40, "inference_ms": 20}),
        (with_skrl, {"step_ms": 40, "inference_ms": 20}),
        (with_tianshou, {"step_ms": 8, "update_ms": 80}),
        (with_torchrl, {"step_ms": 8, "update_ms": 150}),
    ],
    ids=list(SCRIPTS),
)
def test_an_unmodified_script(script, costs):
    result, summary = under_rlprof_run(script, "--quiet", **costs)
    check_shares(result, summary)
    check_counts(result, summary)
    logged = scalars("logs")
    assert logged["rlprof/steps_per_s"][-1][0] == result["steps"]
    assert [tag for tag in logged if not tag.startswith("rlprof/")]
    assert (summary["status"], summary["notes"], summary["warmup_ms"] < summary["total_time_ms"]) == (
        "finished",
        [],
        True,
    )
    assert (
        result["weights"] == script.train(Stopwatch())["weights"] != script.train(Stopwatch(), iterations=1)["weights"]
    )


@each
def test_inside_a_profiler_each_cost_is_in_its_phase(script, clock):
    costs = {"reset_ms": 2, "inference_ms": 3} if script in BATCHED.values() else {"eval_ms": 2}
    result, summary = profiled(lambda: script.train(clock, step_ms=1, update_ms=5, **costs))
    assert dict(clock.ms) == times_ms(summary)
    assert len(clock.ms) == len(costs) + 2
    check_counts(result, summary)
    assert (SCRIPTS[only_run().meta.framework], summary["notes"]) == (script, [])


@each
@pytest.mark.parametrize(
    "options",
    [{"budget": Budget(wall_hours=SMALL_BUDGET)}, {"alerts": Alert("steps_per_s > 0", stop=True), "interval_s": 0.2}],
    ids=["budget", "alert"],
)
def test_the_script_goes_on_after_a_stop(script, options):
    result, summary = profiled(lambda: script.train(Stopwatch(), iterations=10**6), **options)
    assert (summary["status"], summary["env_steps"]) == ("stopped", result["steps"])


@each
def test_an_error_reaches_the_script_and_fails_the_run(script):
    class Failing(Stopwatch):
        def spend(self, name, ms):
            if name == "update" and ms:
                raise ZeroDivisionError

    launch = Launch({})
    launch.install(any_script=False)
    with pytest.raises(ZeroDivisionError) as raised:
        script.train(Failing(), update_ms=1)
    launch.end(raised.value)
    assert only_run().summary()["status"] == "failed"


# Batched envs


class Reads(TorchFunctionMode):
    """Counts the calls that would wait for a GPU."""

    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += function.__name__ in ("item", "tolist", "cpu", "numpy", "nonzero", "__float__", "__bool__")
        return function(*args, **kwargs or {})


@each_batched
def test_returns_that_cannot_be_read_come_from_the_framework_without_a_wait(script):
    train = functools.partial(script.train, Stopwatch(), is_readable=False)
    with Reads() as without:
        train()
    with Reads() as within:
        result, summary = profiled(train)
    check_counts(result, summary)
    assert within.count == without.count > 0


def test_on_a_gpu_a_note_says_whose_times_these_are():
    runner = with_rsl_rl.make_runner(Stopwatch())
    runner.device = "meta"
    runner.env.get_observations = lambda: 1 / 0
    with Profiler(verbose=0) as prof, pytest.raises(ZeroDivisionError):
        runner.learn(1)
    assert [note[:20] for note in prof.summary()["notes"]] == ["times are the host's"]


# RSL-RL


def test_rsl_rl_without_a_log_folder_in_several_calls(launch):
    runner = with_rsl_rl.make_runner(Stopwatch(), log_dir=None)
    for _ in range(2):
        runner.learn(2)
    summary = only_run().summary()
    assert (summary["env_steps"], summary["updates"]) == (4 * with_rsl_rl.STEPS_PER_ITERATION, 4)


def test_rsl_rls_sac():
    result, summary = profiled(lambda: with_rsl_rl.train(Stopwatch(), is_sac=True))
    check_counts(result, summary)
    assert ("buffer_sample" in shares(summary), summary["notes"]) == (True, [])


def test_rsl_rl_stops_with_its_last_save_and_a_finished_wandb_run(launch, monkeypatch, warnings_of):
    rows, ends, log, finish = [], [], wandb.Run.log, wandb.finish

    def note_row(run, data, step=None, commit=None):
        rows.append((step, commit, *data))
        log(run, data, step=step, commit=commit)

    monkeypatch.setattr(wandb.Run, "log", note_row)
    monkeypatch.setattr(wandb, "finish", lambda **end: ends.append((end, dict(wandb.run.summary))) or finish(**end))
    monkeypatch.setattr("rlprof_tracking.live.options.overrides", {"budget": Budget(wall_hours=SMALL_BUDGET)})
    runner = with_rsl_rl.make_runner(Stopwatch(), logger={"class_name": "WandbLogWriter", "project_name": "test"})
    runner.learn(10**6)
    ((how, figures),) = ends
    assert (how, figures["rlprof/run/env_steps"], figures["rlprof/run/status"]) == ({}, runner.env.steps, "stopped")
    assert Path(f"logs/model_{runner.current_learning_iteration}.pt").is_file()
    assert {row[:2] for row in rows if row[2].startswith("rlprof/")} == {(None, False)}
    assert "rlprof/steps_per_s" in scalars("logs")
    assert warnings_of("wandb") == []


def test_wandb_that_rsl_rl_ends_inside_a_profiler_gets_the_run(monkeypatch, warnings_of):
    runner = with_rsl_rl.make_runner(Stopwatch(), logger={"class_name": "WandbLogWriter", "project_name": "test"})
    figures, finish = {}, wandb.Run._finish
    monkeypatch.setattr(wandb.Run, "_finish", lambda run, *code: figures.update(run.summary) or finish(run, *code))
    profiled(lambda: runner.learn(2))
    assert (figures["rlprof/run/env_steps"], figures["rlprof/run/status"]) == (runner.env.steps, "finished")
    assert warnings_of() == []


def test_a_method_that_has_moved_costs_a_note_and_its_phase(clock, monkeypatch):
    runner = with_rsl_rl.make_runner(clock, log_dir=None, step_ms=1)
    monkeypatch.delattr(type(runner), "save")
    _, summary = profiled(lambda: runner.learn(1))
    assert summary["notes"] == ["this version of OnPolicyRunner has no save, so that part of checkpoint is not timed"]
    assert times_ms(summary) == {"env_step": 8}


# skrl


def test_skrls_evaluation_is_not_training(clock):
    trainer = with_skrl.make_trainer(clock, 16, step_ms=1)
    _, summary = profiled(lambda: (trainer.train(), trainer.eval()))
    assert times_ms(summary) == {"env_step": 16, "eval": 16}
    assert summary["env_steps"] == 16 * NUM_ENVS


def test_skrl_on_jax():
    import gymnasium as gym
    from flax import linen
    from skrl.agents.jax.ppo import PPO
    from skrl.envs.wrappers.jax import wrap_env
    from skrl.memories.jax import RandomMemory
    from skrl.models.jax import CategoricalMixin, DeterministicMixin, Model
    from skrl.trainers.jax import SequentialTrainer

    env = wrap_env(gym.make_vec("CartPole-v1", 4, vectorization_mode="sync"), verbose=False)
    spaces = {"observation_space": env.observation_space, "action_space": env.action_space, "device": env.device}

    def make_model(mixin, outputs, role):
        class Linear(mixin, Model):
            def __init__(self, **settings):
                Model.__init__(self, **settings)
                mixin.__init__(self)

            @linen.compact
            def __call__(self, inputs, role):
                return linen.Dense(outputs)(inputs["observations"]), {}

        model = Linear(**spaces)
        model.init_state_dict(role=role)
        return model

    models = {"policy": make_model(CategoricalMixin, 2, "policy"), "value": make_model(DeterministicMixin, 1, "value")}
    memory = RandomMemory(memory_size=16, num_envs=4, device=env.device)
    agent = PPO(models=models, memory=memory, cfg={"rollouts": 16, "learning_epochs": 1}, **spaces)
    config = {"timesteps": 32, "headless": True, "close_environment_at_exit": False}
    _, summary = profiled(SequentialTrainer(env=env, agents=agent, cfg=config).train)
    assert (summary["env_steps"], summary["updates"], summary["notes"]) == (128, 2, [])
    assert {"inference", "env_step", "buffer_add", "buffer_sample", "update"} <= shares(summary).keys()


def test_skrls_step_trainer_is_ended_as_by_exit(monkeypatch):
    monkeypatch.setattr("rlprof_tracking.live.stopping.GRACE_S", 0)
    trainer = with_skrl.make_trainer(Stopwatch(), 10**6, kind="Step")
    with pytest.raises(SystemExit):
        profiled(lambda: [trainer.train() for _ in range(10**6)], budget=Budget(wall_hours=SMALL_BUDGET))
    summary = only_run().summary()
    assert (summary["status"], summary["env_steps"]) == ("stopped", trainer.env.steps)


# Tianshou


def test_tianshous_layers_and_epochs_that_the_script_runs(clock):
    trainer, _ = with_tianshou.make_trainer(clock, step_ms=1)
    trainer.reset()
    _, summary = profiled(lambda: [trainer.execute_epoch() for _ in range(2)])
    assert (summary["env_steps"], summary["updates"], summary["env"]["n_envs"]) == (384, 24, 4)
    assert layers(summary)["Costly"] == pytest.approx(4)


def test_each_trainer_of_a_loop_over_seeds_is_a_run(launch):
    for _ in range(2):
        trainer, _ = with_tianshou.make_trainer(Stopwatch())
        trainer.reset()
        trainer.execute_epoch()
    end_open_runs("finished")
    assert [load_run(path).summary()["env_steps"] for path in Path("rlprof_runs").iterdir()] == [192, 192]


def test_a_loop_over_tianshous_epochs_is_ended_as_by_exit(monkeypatch):
    monkeypatch.setattr("rlprof_tracking.live.stopping.GRACE_S", 0)
    trainer, _ = with_tianshou.make_trainer(Stopwatch())
    trainer.reset()
    with pytest.raises(SystemExit):
        profiled(lambda: [trainer.execute_epoch() for _ in range(300)], budget=Budget(wall_hours=SMALL_BUDGET))
    assert only_run().summary()["status"] == "stopped"


def test_tianshous_subprocess_envs_are_members_and_count_once(launch):
    from tianshou.env import SubprocVectorEnv

    vector = functools.partial(SubprocVectorEnv, context="fork")
    trainer, _ = with_tianshou.make_trainer(Stopwatch(), vector=vector, step_ms=30)
    result = trainer.run()
    trainer.params.training_collector.env.close()
    summary = only_run().summary()
    assert (summary["env_steps"], summary["episodes"]) == (result.train_step, result.train_episode)
    assert (summary["bottleneck_role"], summary["roles"]["env_runner"]["processes"]) == ("env_runner", 4)
    assert "Costly" in layers(summary)


# TorchRL


def cartpole(timer=None, returns=None):
    from torchrl.envs import GymWrapper

    return GymWrapper(with_torchrl.Costly(timer or Stopwatch(), "env_step", 1, [] if returns is None else returns))


def test_torchrls_collector_for_evaluation_is_kept_apart(clock):
    from torchrl.envs import ExplorationType

    actor, sizes = with_torchrl.make_actor(), {"frames_per_batch": 10, "total_frames": -1}
    training = with_torchrl.Collector(cartpole(clock), actor, **sizes)
    testing = with_torchrl.Collector(cartpole(clock), actor, exploration_type=ExplorationType.MODE, **sizes)
    _, summary = profiled(lambda: [collector.next() for collector in (training, testing, training, testing, testing)])
    assert times_ms(summary) == {"env_step": 20, "eval": 30}
    assert summary["env_steps"] == 20


def test_torchrls_collector_that_fills_a_buffer_itself(launch):
    returns, buffer = [], with_torchrl.ReplayBuffer(storage=with_torchrl.LazyTensorStorage(500))
    collector = with_torchrl.Collector(cartpole(None, returns), frames_per_batch=50, replay_buffer=buffer)
    for _ in collector:
        if len(buffer) == 200:
            break
    collector.shutdown()
    check_counts({"steps": 200, "returns": returns}, only_run().summary())


def test_a_loop_over_a_collector_may_begin_after_the_profiler_has_ended():
    collector = with_torchrl.Collector(cartpole(), frames_per_batch=10, total_frames=20)
    batches, _ = profiled(lambda: iter(collector))
    assert [len(batch) for batch in batches] == [10, 10]


def test_torchrls_own_trainer_and_its_logger():
    from torchrl.trainers import Trainer

    actor = with_torchrl.make_actor()
    loss = with_torchrl.ClipPPOLoss(actor, with_torchrl.ValueOperator(torch.nn.Linear(4, 1), ["observation"]))
    trainer = Trainer(
        collector=with_torchrl.Collector(cartpole(), actor, frames_per_batch=20),
        total_frames=60,
        frame_skip=1,
        optim_steps_per_batch=2,
        loss_module=loss,
        optimizer=torch.optim.Adam(loss.parameters()),
        logger=with_torchrl.TensorboardLogger("ppo", "logs"),
        progress_bar=False,
    )
    _, summary = profiled(trainer.train)
    assert (summary["env_steps"], summary["updates"], scalars("logs")["rlprof/steps_per_s"][-1][0]) == (60, 6, 60)


def test_torchrls_collector_with_workers(launch):
    from torchrl.collectors import MultiSyncCollector

    collector = MultiSyncCollector([cartpole], frames_per_batch=100, total_frames=200, cat_results="stack")
    batches = [batch.clone() for batch in collector]
    collector.shutdown()
    summary = only_run().summary()
    assert (summary["env_steps"], summary["episodes"]) == (200, sum(batch["next", "done"].sum() for batch in batches))
    assert (summary["bottleneck_role"], summary["notes"]) == ("env_runner", [])
    assert summary["roles"]["env_runner"]["phase_stats"]["env_step"]["calls"] >= 200

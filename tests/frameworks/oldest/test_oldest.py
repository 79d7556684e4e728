"""The oldest version of each framework that the manual names, in a run that stops, and against its own figures."""

import gymnasium as gym
import numpy as np
import pytest
import torch

from rlprof_tracking import Budget
from rlprof_tracking.live.launch import Launch
from tests.frameworks.loops import with_tianshou, with_torchrl
from tests.frameworks.loops.batched import NUM_ENVS, Batched
from tests.frameworks.scripts import SMALL_BUDGET, check_counts, profiled
from tests.planted import Stopwatch, only_run, shares, small_ppo


class RslEnv(Batched):
    def get_observations(self):
        return self.position, {"observations": {}}

    def step(self, actions):
        rewards, dones = self.advance(actions)
        return self.position, rewards, dones, {"observations": {}}


def rsl_rl(timer, iterations=6, **settings):
    from rsl_rl.runners import OnPolicyRunner

    config = {
        "num_steps_per_env": 8,
        "save_interval": 1000,
        "empirical_normalization": False,
        "algorithm": {"class_name": "PPO", "num_learning_epochs": 1, "num_mini_batches": 2},
        "policy": {"class_name": "ActorCritic", "actor_hidden_dims": [16], "critic_hidden_dims": [16]},
    }
    runner = OnPolicyRunner(RslEnv(timer, **settings), config, "logs")
    runner.git_status_repos = []
    runner.learn(iterations)
    return {"steps": runner.env.steps, "returns": runner.env.returns}


def skrl(timer, iterations=6, **settings):
    from skrl.agents.torch.ppo import PPO
    from skrl.envs.wrappers.torch import wrap_env
    from skrl.memories.torch import RandomMemory
    from skrl.trainers.torch import SequentialTrainer
    from skrl.utils.model_instantiators.torch import deterministic_model, gaussian_model

    from tests.frameworks.loops.with_skrl import Env

    env = wrap_env(Env(timer, **settings), wrapper="isaaclab", verbose=False)
    spaces = {"observation_space": env.observation_space, "action_space": env.action_space, "device": "cpu"}
    network = [{"name": "net", "input": "STATES", "layers": [8], "activations": "elu"}]
    models = {
        "policy": gaussian_model(**spaces, network=network, output="ACTIONS"),
        "value": deterministic_model(**spaces, network=network, output="ONE"),
    }
    experiment = {"directory": "logs", "write_interval": 16, "checkpoint_interval": 0}
    config = {"rollouts": 8, "learning_epochs": 1, "mini_batches": 2, "experiment": experiment}
    agent = PPO(models, RandomMemory(8, NUM_ENVS, "cpu"), cfg=config, **spaces)
    config = {"timesteps": 8 * iterations, "headless": True, "close_environment_at_exit": False}
    SequentialTrainer(env, agent, cfg={**config, "disable_progressbar": True}).train()
    agent.writer.close()
    return {"steps": env.steps, "returns": env.returns}


TRAININGS = {"rsl_rl": rsl_rl, "skrl": skrl, "tianshou": with_tianshou.train, "torchrl": with_torchrl.train}
each = pytest.mark.parametrize("train", TRAININGS.values(), ids=list(TRAININGS))


@each
def test_steps_returns_and_phases(train):
    result, summary = profiled(lambda: train(Stopwatch()))
    check_counts(result, summary)
    assert {"env_step", "inference", "update"} <= shares(summary).keys()
    assert summary["notes"] == []


@each
def test_a_budget_stops_the_training(train):
    result, summary = profiled(lambda: train(Stopwatch(), iterations=10**6), budget=Budget(wall_hours=SMALL_BUDGET))
    assert (summary["status"], summary["env_steps"]) == ("stopped", result["steps"])


def test_returns_that_cannot_be_read_come_from_the_framework():
    result, summary = profiled(lambda: rsl_rl(Stopwatch(), is_readable=False))
    assert summary["episodes"] == len(result["returns"])
    assert summary["episode_return"] == pytest.approx(np.mean(result["returns"]), rel=1e-5)


def test_the_wrong_returns_that_skrl_logs_for_a_few_envs_are_not_repeated():
    result, summary = profiled(lambda: skrl(Stopwatch(), is_readable=False))
    assert result["returns"]
    assert summary["episode_return"] is None


def test_envpool():
    import envpool

    def play():
        envs.reset()
        for _ in range(10):
            envs.step(np.zeros(4, int))

    envs = envpool.make_gymnasium("MountainCar-v0", num_envs=4, max_episode_steps=10)
    _, summary = profiled(play)
    assert (summary["env_steps"], summary["episodes"], summary["episode_return"]) == (40, 4, -10)


@pytest.fixture
def launch():
    launch = Launch({"verbose": 0})
    launch.install(any_script=False)
    yield
    launch.end(None)


def test_stable_baselines3(launch):
    small_ppo(gym.make("MountainCar-v0", max_episode_steps=16)).learn(128)
    summary = only_run().summary()
    assert (summary["env_steps"], summary["episodes"], summary["episode_return"], summary["notes"]) == (128, 8, -16, [])
    assert {"env_step", "inference", "buffer_add", "update"} <= shares(summary).keys()


def test_lightning(launch):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = torch.nn.Linear(2, 1)

        def training_step(self, batch):
            return self.net(batch).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    trainer = lightning.Trainer(max_epochs=2, logger=False, enable_checkpointing=False, enable_progress_bar=False)
    trainer.fit(Module(), torch.utils.data.DataLoader(torch.ones(6, 2), batch_size=2))
    summary = only_run().summary()
    assert (summary["updates"], summary["notes"]) == (6, [])
    assert {"data_wait", "update"} <= shares(summary).keys()

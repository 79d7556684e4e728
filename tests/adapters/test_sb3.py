import gc
import os
import threading
import time
import weakref
from pathlib import Path

import gymnasium as gym
import psutil
import pytest
import sb3_contrib
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.callbacks import BaseCallback, CheckpointCallback, EvalCallback
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

from rlprof_tracking import Budget, load_run
from rlprof_tracking.measure import host
from rlprof_tracking.measure.patch import patching
from rlprof_tracking.sb3 import ProfilerCallback
from tests.planted import (
    PlantedEnv,
    Slow,
    Stopwatch,
    layers,
    python,
    real_clock,
    same_weights,
    share_of,
    shares,
    small_ppo,
)
from tests.servers import wait_until


def callback(**options):
    return ProfilerCallback(**{"trackers": [], "verbose": 0, **options})


class Planted(BaseCallback):
    def __init__(self, action):
        super().__init__()
        self.action = action

    def _on_step(self):
        self.action(self)
        return True


class TimedEval(EvalCallback):
    ms = 0.0

    def _on_step(self):
        began = time.perf_counter()
        result = super()._on_step()
        self.ms += (time.perf_counter() - began) * 1000
        return result


@pytest.mark.parametrize("position", [0, 3])
@real_clock
def test_planted_delays_come_back_within_two_points(position):
    watch = Stopwatch()

    class TimesItself(DummyVecEnv):
        def step(self, actions):
            began = time.perf_counter()
            result = super().step(actions)
            watch.ms["steps and their resets"] += (time.perf_counter() - began) * 1000
            return result

    model = small_ppo(TimesItself([lambda: Slow(PlantedEnv(watch, step_ms=2, reset_ms=20), 3)]))
    evaluation = TimedEval(Monitor(PlantedEnv(step_ms=2)), eval_freq=100, n_eval_episodes=2, verbose=0)
    callbacks = [Planted(lambda _: watch.spend("callback", 2)), evaluation, CheckpointCallback(100, "saved")]
    callbacks.insert(position, profiled := callback(interval_s=0.5))
    callbacks[int(position == 0)]._on_training_start = watch.ms.clear  # the first reset comes before any callback
    model.learn(320, callback=callbacks)

    summary = profiled.summary()
    found, steps = shares(summary), summary["env_steps"]
    env_ms = watch.ms["steps and their resets"] - watch.ms["env_reset"]
    assert found["env_step"] == pytest.approx(share_of(summary, env_ms), abs=2)
    assert found["env_reset"] == pytest.approx(share_of(summary, watch.ms["env_reset"]), abs=2)
    assert found["eval"] == pytest.approx(share_of(summary, evaluation.ms), abs=2)
    for measured_ms, planted in (
        (layers(summary)["Slow"] * steps, "wrapper"),
        (layers(summary)["PlantedEnv"] * steps, "env"),
        (summary["phase_stats"]["callbacks"]["parts"]["Planted"], "callback"),
    ):
        assert share_of(summary, measured_ms) == pytest.approx(share_of(summary, watch.ms[planted]), abs=2)
    assert [summary["phase_stats"][name]["calls"] for name in ("env_step", "eval", "checkpoint")] == [320, 3, 3]
    assert summary["compute"]["eval_freq"] == summary["compute"]["checkpoint_freq"] == 100


@real_clock
def test_a_cost_at_every_hundredth_step_of_a_fast_env():
    watch = Stopwatch()
    model = small_ppo(Slow(PlantedEnv(watch), lambda step: 0 if step % 100 else 20), n_steps=512, batch_size=512)
    model.learn(4096, callback=(profiled := callback()))
    summary = profiled.summary()
    measured = share_of(summary, layers(summary)["Slow"] * 4096)
    assert measured == pytest.approx(share_of(summary, watch.ms["wrapper"]), abs=2)


@real_clock
def test_cpu_use_of_a_sleeping_and_a_spinning_phase():
    spun = [0.0, 0.0]

    def spin(_):
        before = time.process_time(), time.perf_counter()
        Stopwatch().spend("", 5, cores=1)
        spun[0] += time.process_time() - before[0]
        spun[1] += time.perf_counter() - before[1]

    small_ppo(PlantedEnv(step_ms=8)).learn(128, callback=[profiled := callback(), Planted(spin)])
    stats = profiled.summary()["phase_stats"]
    assert stats["env_step"]["avg_util_pct"] < stats["callbacks"]["avg_util_pct"] / 4
    assert stats["callbacks"]["avg_util_pct"] == pytest.approx(100 * spun[0] / spun[1] / host.usable_cores(), abs=4)


@real_clock
def test_the_emulator_carries_the_skipped_frames():
    import ale_py

    gym.register_envs(ale_py)
    env = VecFrameStack(make_atari_env("BreakoutNoFrameskip-v4", 2, seed=0), 4)
    model = sb3.DQN("CnnPolicy", env, buffer_size=100, learning_starts=10_000, seed=0, device="cpu")
    model.learn(600, callback=(profiled := callback()))
    summary = profiled.summary()
    found = layers(summary)
    assert list(found)[:3] == ["VecTransposeImage", "VecFrameStack", "DummyVecEnv"]
    assert summary["env"]["bottleneck"] == list(found)[-1] == "AtariEnv"
    assert found["AtariEnv"] > 3 * found["MaxAndSkipEnv"] > 0
    assert min(found.values()) >= 0
    assert summary["findings"] == [], "the run never left its warm-up"


def _maskable():
    from sb3_contrib.common.envs import InvalidActionEnvDiscrete

    return InvalidActionEnvDiscrete(dim=6, n_invalid_actions=2, ep_length=20)


_ON = {"n_steps": 32, "batch_size": 32}
_OFF = {"learning_starts": 32, "batch_size": 16, "buffer_size": 500, "train_freq": 4}
_HER = {**_OFF, "replay_buffer_class": sb3.HerReplayBuffer}
ALGORITHMS = {
    "PPO": lambda: sb3.PPO("MlpPolicy", "CartPole-v1", n_epochs=2, seed=1, **_ON),
    "A2C": lambda: sb3.A2C("MlpPolicy", "CartPole-v1", seed=1),
    "DQN": lambda: sb3.DQN("MlpPolicy", "CartPole-v1", seed=1, **_OFF),
    "SAC": lambda: sb3.SAC("MlpPolicy", "Pendulum-v1", seed=1, **_OFF),
    "TD3": lambda: sb3.TD3("MlpPolicy", "Pendulum-v1", seed=1, **_OFF),
    "HER": lambda: sb3.DQN("MultiInputPolicy", BitFlippingEnv(4, max_steps=4), seed=1, **_HER),
    "TQC": lambda: sb3_contrib.TQC("MlpPolicy", "Pendulum-v1", seed=1, **_OFF),
    "CrossQ": lambda: sb3_contrib.CrossQ("MlpPolicy", "Pendulum-v1", seed=1, **_OFF),
    "QRDQN": lambda: sb3_contrib.QRDQN("MlpPolicy", "CartPole-v1", seed=1, **_OFF),
    "TRPO": lambda: sb3_contrib.TRPO("MlpPolicy", "CartPole-v1", n_critic_updates=2, seed=1, **_ON),
    "MaskablePPO": lambda: sb3_contrib.MaskablePPO("MlpPolicy", _maskable(), n_epochs=2, seed=1, **_ON),
    "RecurrentPPO": lambda: sb3_contrib.RecurrentPPO(
        "MlpLstmPolicy", "CartPole-v1", n_epochs=1, seed=1, policy_kwargs={"lstm_hidden_size": 8}, **_ON
    ),
    "ARS": lambda: sb3_contrib.ARS("LinearPolicy", "CartPole-v1", n_delta=2, seed=1),
}


@pytest.mark.parametrize("name", ALGORITHMS)
def test_weights_are_bit_identical_and_the_phases_are_found(name):
    bare = ALGORITHMS[name]().learn(96)
    model = ALGORITHMS[name]().learn(96, callback=(profiled := callback(interval_s=0.05)))
    assert same_weights(bare.policy, model.policy)
    summary = profiled.summary()
    expected = {"env_step", "inference", "update"} | (set() if name == "ARS" else {"buffer_add", "buffer_sample"})
    assert expected <= summary["phase_stats"].keys() - {"eval"}
    assert "eval" not in summary["phase_stats"]
    if name != "ARS":
        assert list(summary["phase_stats"]["update"]["parts"]) == ["forward", "backward", "optimizer"]
    assert (summary["env_steps"], summary["updates"]) == (model.num_timesteps, model._n_updates)


def test_a_compiled_policy_gets_no_more_graphs():
    def train(callbacks):
        graphs = []
        torch._dynamo.reset()
        model = small_ppo("CartPole-v1")
        model.policy = torch.compile(model.policy, backend=lambda graph, _: graphs.append(graph) or graph.forward)
        model.learn(128, callback=callbacks)
        return len(graphs)

    assert train(profiled := callback()) == train(None)
    assert profiled.summary()["phase_stats"]["inference"]["calls"] > 100


SAVES = """
import gymnasium as gym, torch
from stable_baselines3 import DQN
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback, CheckpointCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from rlprof_tracking.sb3 import ProfilerCallback
import cloudpickle

class Buffer(ReplayBuffer):
    def sample(self, *args, **kwargs):
        return super().sample(*args, **kwargs)

class Own(gym.Wrapper):
    def step(self, action):
        return super().step(action)

class Pickles(BaseCallback):
    def _on_step(self):
        if self.n_calls == 20:
            assert Buffer.sample.__code__.co_filename == "<rlprof_tracking>", "saved while patched"
            torch.save(self.model.policy, "policy.pt")
            open("env.pkl", "wb").write(cloudpickle.dumps(self.training_env.venv.envs[0]))
        return True

def make(**more):
    env = VecNormalize(make_vec_env("CartPole-v1", wrapper_class=Own))
    return DQN("MlpPolicy", env, learning_starts=8, buffer_size=100, **more)

save = lambda name: CheckpointCallback(20, ".", name, save_replay_buffer=name == "plain", save_vecnormalize=True)
make().learn(24, callback=[ProfilerCallback(), save("plain")])
make(replay_buffer_class=Buffer).learn(24, callback=[ProfilerCallback(), save("main"), Pickles()])
"""
LOADS = """
import pickle, sys, torch
sys.modules["rlprof_tracking"] = None
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
for name in ("plain", "main"):
    env = VecNormalize.load(f"{name}_vecnormalize_20_steps.pkl", make_vec_env("CartPole-v1"))
    model = DQN.load(f"{name}_20_steps", env)
    if name == "plain":
        model.load_replay_buffer("plain_replay_buffer_20_steps.pkl")
    model.learn(24).save("again")
torch.load("policy.pt", weights_only=False)
env = pickle.load(open("env.pkl", "rb"))
env.reset()
print(len(env.step(0)))
"""


def test_what_is_saved_mid_run_loads_without_this_package():
    assert "Bottleneck:" in python("-c", SAVES).stdout
    assert python("-W", "error::UserWarning", "-c", LOADS).stdout.strip() == "5"


def test_a_second_learn_and_a_loaded_model_continue_the_run():
    model, profiled = small_ppo(VecNormalize(make_vec_env("CartPole-v1"))), callback(run_name="same")
    model.learn(128, callback=profiled)
    model.learn(64, callback=profiled).save("model")
    loaded = sb3.PPO.load("model", model.get_env())
    loaded.learn(64, callback=callback(run_name="same"), reset_num_timesteps=False)
    loaded.learn(64, callback=(fresh := callback()), reset_num_timesteps=False)
    run = load_run(profiled.run_dir)
    summary = run.summary()
    assert (summary["env_steps"], summary["updates"]) == (256, 4)
    assert summary["steps_per_s"] == pytest.approx(256_000 / summary["total_time_ms"])
    assert [update.step for update in run.updates()] == [128, 64, 128], "as SB3 counts"
    assert (fresh.summary()["env_steps"], next(load_run(fresh.run_dir).updates()).step) == (64, 192)


def _raise(error):
    raise error


@pytest.mark.parametrize(("error", "status"), [(RuntimeError, "failed"), (KeyboardInterrupt, "interrupted")])
@pytest.mark.parametrize("where", ["env", "callback", "start", "update"])
def test_an_exception_completes_the_folder_and_undoes_the_patches(error, status, where):
    model = small_ppo(PlantedEnv(step_ms=lambda step: _raise(error) if where == "env" and step > 70 else 0))

    class Fails(Planted):
        def _on_training_start(self):
            if where == "start":
                raise error

    if where == "update":
        model.policy.optimizer.register_step_pre_hook(lambda *_: _raise(error))
    profiled = callback()
    with pytest.raises(error):
        model.learn(256, callback=[profiled, Fails(lambda _: where == "callback" and _raise(error))])
    assert not patching._patches
    assert load_run(profiled.run_dir).summary()["status"] == status
    assert {"summary.json", "report.html", "intervals.csv", "trace.json.gz"} <= set(os.listdir(profiled.run_dir))


def test_an_exception_between_the_timed_calls_is_noticed_too():
    model, profiled = small_ppo("CartPole-v1"), callback()
    model._update_current_progress_remaining = lambda *_: _raise(KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt):
        model.learn(128, callback=profiled)
    wait_until(lambda: "rlprof-monitor" not in [thread.name for thread in threading.enumerate()], "the run to end")
    assert (profiled.summary()["status"], profiled.summary()["env_steps"]) == ("interrupted", 64)


def test_a_budget_stops_learn_and_carries_over_a_resume(clock, warnings_of):
    def learn(hours):
        profiled = callback(run_name="run", budget=Budget(wall_hours=hours), interval_s=600)
        model = small_ppo(PlantedEnv(clock, step_ms=9000), n_steps=8, batch_size=8)
        model.learn(4000, callback=[profiled, Planted(lambda _: clock.window(profiled))])
        return model.num_timesteps, profiled.summary()

    steps, summary = learn(0.25)
    assert (summary["status"], steps) == ("stopped", 101)
    assert summary["budget"]["forecast_pct"] == pytest.approx(4000, rel=0.02)
    assert [len(warnings_of(text)) for text in ("80 %", "reaching the target", "is spent; stopping")] == [1, 1, 1]
    assert summary["alerts"][0]["stop"]
    assert learn(0.25)[0] == 1
    assert learn(0.5)[0] == 99


def test_a_hundred_learn_calls_leave_nothing_behind():
    model, profiled = small_ppo("CartPole-v1", n_steps=4, batch_size=4), callback(trackers="tensorboard")
    model.learn(4, callback=profiled)
    before = threading.active_count(), psutil.Process().num_fds()
    for _ in range(99):
        model.learn(4, callback=profiled, reset_num_timesteps=False)
    assert load_run(profiled.run_dir).summary()["env_steps"] == 400
    wait_until(lambda: threading.active_count() <= before[0], "our threads to end")
    assert (psutil.Process().num_fds() <= before[1], patching._patches) == (True, {})


SBX = """
from sbx import PPO, SAC
from rlprof_tracking.sb3 import ProfilerCallback
SAC("MlpPolicy", "Pendulum-v1", learning_starts=20, batch_size=16, policy_kwargs={"net_arch": [16]}).learn(
    80, callback=ProfilerCallback(run_name="sac"))
PPO("MlpPolicy", "CartPole-v1", n_steps=32, batch_size=32, n_epochs=1).learn(
    96, callback=ProfilerCallback(run_name="ppo"))
"""


def test_sbx_keeps_its_compilation_apart():
    python("-c", SBX)
    for path in Path("rlprof_runs").iterdir():
        summary = load_run(path).summary()
        stats = summary["phase_stats"]
        assert stats["warmup"]["calls"] == 1
        assert stats["update"]["calls"] == {"sac": 59, "ppo": 2}[path.name]
        assert summary["warmup_ms"] >= stats["warmup"]["total_time_ms"]
        assert "inference" in stats
        assert "parts" not in stats["update"]


def test_an_env_that_a_callback_swaps_in_is_followed(clock):
    def swap(user):
        if user.num_timesteps == 8:
            user.model.set_env(Slow(PlantedEnv(clock, step_ms=1), 2), force_reset=False)

    model = small_ppo(PlantedEnv(clock, step_ms=1), n_steps=8, batch_size=8)
    model.set_env = lambda env, force_reset, real=model.set_env: (real(env, force_reset), model.env.reset())
    model.learn(32, callback=[profiled := callback(), Planted(swap)])
    summary = profiled.summary()
    assert (summary["phase_stats"]["env_step"]["total_time_ms"], layers(summary)["Slow"]) == (8 + 24 * 3, 1.5)


def test_one_callback_on_two_tasks_makes_two_runs(warnings_of):
    profiled, models = (
        callback(run_name="run"),
        [small_ppo(name, n_steps=8, batch_size=8) for name in ("CartPole-v1", "Acrobot-v1")],
    )
    for model, steps in [(models[0], 8), (models[1], 16)] * 2:
        model.learn(steps, callback=profiled, reset_num_timesteps=False)
    runs = {path.name: load_run(path).summary()["compute"] for path in Path("rlprof_runs").iterdir()}
    assert {name: (run["env_id"], run["env_steps"]) for name, run in runs.items()} == {
        "run": ("CartPole-v1", 16),
        "run-2": ("Acrobot-v1", 32),
    }
    assert len(warnings_of("that is a new run")) == 1


def test_one_model_that_goes_on_with_another_env_stays_one_run_with_a_note():
    model = small_ppo("CartPole-v1", n_steps=8, batch_size=8).learn(8, callback=(profiled := callback()))
    model.set_env(gym.make("CartPole-v0"))
    summary = model.learn(8, callback=profiled).num_timesteps and profiled.summary()
    assert summary["env_steps"] == 16
    assert summary["notes"] == ["this run began on CartPole-v1 and went on with CartPole-v0; its figures mix the two"]


def test_a_model_is_let_go_when_its_run_has_ended():
    profiled = callback()
    alive = weakref.ref(small_ppo("CartPole-v1", n_steps=8, batch_size=8).learn(8, callback=profiled))
    hooks = profiled._hooks
    del profiled
    gc.collect()
    assert (alive(), hooks.run.summary()["env_steps"]) == (None, 8)

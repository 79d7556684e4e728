"""Ray jobs with planted costs. Each cost measures itself, in whatever process it runs."""

import contextlib
import gc
import hashlib
import json
import os
import queue
import runpy
import sys
import time
import weakref
from pathlib import Path

import gymnasium as gym
import ray
from ray import tune
from ray.rllib.algorithms.appo import APPOConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.algorithms.ppo.torch.ppo_torch_learner import PPOTorchLearner
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig

HERE = Path.cwd()
ROOT = str(Path(__file__).parents[3])
NODE = {"num_gpus": 0, "resources": {"TPU": 0}, "object_store_memory": 200_000_000}


def start_ray(**settings):
    ray.init(include_dashboard=False, num_cpus=4, **NODE, **settings)


def spend(name, ms):
    began = time.time()
    time.sleep(ms / 1000)  # planted
    with open(HERE / f"{name}.{os.getpid()}.planted", "a") as file:
        print(1000 * (time.time() - began), file=file)


def planted(name):
    """The milliseconds of each call, in all processes."""
    return [float(line) for path in HERE.glob(f"{name}.*.planted") for line in path.read_text().splitlines()]


class Slow(gym.Wrapper):
    def __init__(self, env, ms):
        super().__init__(env)
        self.ms = ms

    def step(self, action):
        if self.ms:
            spend("env", self.ms)
        return super().step(action)


class SlowLearner(PPOTorchLearner):
    def compute_gradients(self, *args, **kwargs):
        spend("learner", 2500)
        return super().compute_gradients(*args, **kwargs)


def configured(config, step_ms=0, runners=2):
    """`step_ms` may be a function of the runner's index."""

    def make_env(context):
        ms = context.get("step_ms", step_ms)
        return Slow(gym.make("CartPole-v1"), ms(context.worker_index) if callable(ms) else ms)

    tune.register_env("slow", make_env)
    config = config.environment("slow").env_runners(num_env_runners=runners).debugging(seed=0)
    return config.rl_module(model_config=DefaultModelConfig(fcnet_hiddens=[16]))


def ppo(**settings):
    config = configured(PPOConfig(), **settings)
    return config.training(train_batch_size_per_learner=100, minibatch_size=100, num_epochs=1)


def train(algorithm, iterations):
    for _ in range(iterations):
        result = algorithm.train()
    sampled = result["env_runners"]
    return {
        "steps": sampled["num_env_steps_sampled_lifetime"],
        "episodes": sampled["num_episodes_lifetime"],
        "env_ms": sum(planted("env")),
        "env_calls": len(planted("env")),
        "learner_ms": sum(planted("learner")),
    }


def callback(**options):
    from rlprof_tracking.rllib import ProfilerCallback

    return ProfilerCallback(**{"trackers": [], "run_name": "job", "interval_s": 2, **options})


def slow_runners():
    start_ray()
    algorithm = ppo(step_ms=30).callbacks(callback(trackers="mlflow", price_per_hour=36)).build_algo()
    result = train(algorithm, 10)
    algorithm.save_to_path(HERE / "checkpoint")
    algorithm.stop()
    return result


def load_without_us():
    sys.path = [path for path in sys.path if path != ROOT]
    from ray.rllib.algorithms.algorithm import Algorithm

    start_ray()
    ppo()  # which registers the env
    algorithm = Algorithm.from_checkpoint(os.environ["CHECKPOINT"])
    algorithm.train()
    algorithm.stop()
    return {"iteration": algorithm.iteration, "ours": [name for name in sys.modules if "rlprof" in name]}


def slow_learner():
    start_ray()
    config = ppo().learners(num_learners=1, learner_class=SlowLearner)
    algorithm = config.build_algo()
    result = train(algorithm, 6)
    algorithm.stop()
    return result


def all_in_the_driver():
    import torch

    start_ray()
    torch.set_num_threads(1)
    result, profiler = {}, callback(on_alert=queue.Queue().put)  # which cannot be pickled
    for name, config in {"plain": ppo(runners=0), "profiled": ppo(runners=0).callbacks(profiler)}.items():
        algorithm = config.build_algo()
        result.update(train(algorithm, 25))
        weights = algorithm.learner_group.get_weights()["default_policy"]
        result[name] = hashlib.sha256(b"".join(array.tobytes() for array in weights.values())).hexdigest()
        algorithm.stop()
    return {**result, **_drop_one_and_fail_another()}


def _drop_one_and_fail_another():
    algorithm = ppo(runners=0).callbacks(callback(run_name="dropped")).build_algo()
    algorithm.train()
    dropped = weakref.ref(algorithm)
    algorithm = ppo(runners=0).callbacks(callback(run_name="failing")).build_algo()
    gc.collect()
    is_freed = dropped() is None
    algorithm.train()
    algorithm.training_step = lambda: 1 / 0
    with contextlib.suppress(ZeroDivisionError):
        algorithm.train()
    algorithm.stop()
    return {"is_freed": is_freed}


def appo_until_stopped():
    from rlprof_tracking import Budget

    start_ray()
    config = configured(APPOConfig(), step_ms=30).training(train_batch_size_per_learner=50)
    config = config.env_runners(rollout_fragment_length=25).reporting(min_time_s_per_iteration=2)
    algorithm = config.callbacks(callback(budget=Budget(wall_hours=20 / 3600))).build_algo()
    ray.get(algorithm._env_runner_state_server.__ray_ready__.remote())  # or the budget goes to its imports
    for _ in range(100):
        if (result := algorithm.train())["done"]:
            break
    algorithm.stop()
    steps = result["env_runners"]["num_env_steps_sampled_lifetime"]
    return {"done": result["done"], "steps": steps, "env_ms": sum(planted("env"))}


def two_nodes_and_a_death():
    """The head has no core for a runner. Runner 1 is slow, and runner 2 is killed."""
    from ray.cluster_utils import Cluster

    cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 0, "include_dashboard": False, **NODE})
    try:
        cluster.add_node(num_cpus=2, **NODE)
        ray.init(address=cluster.address)
        algorithm = ppo(step_ms=lambda runner: 30 if runner == 1 else 2).callbacks(callback()).build_algo()
        train(algorithm, 6)
        nodes = algorithm.env_runner_group.foreach_env_runner(lambda _: ray.get_runtime_context().get_node_id())
        os.kill(algorithm.env_runner_group.foreach_env_runner(lambda _: os.getpid())[2], 9)
        result = train(algorithm, 6)
        algorithm.stop()
        return {**result, "nodes": len(set(nodes))}
    finally:
        ray.shutdown()
        cluster.shutdown()


def runner_without_us():
    def forget_us():
        sys.path[:] = [path for path in sys.path if path != ROOT]
        sys.path_importer_cache.clear()

    start_ray(runtime_env={"worker_process_setup_hook": forget_us})
    algorithm = ppo(runners=1, step_ms=5).callbacks(callback()).build_algo()
    result = train(algorithm, 4)
    algorithm.stop()
    return result


def _fit(trainable, space, **settings):
    from ray.air.integrations.mlflow import MLflowLoggerCallback

    start_ray()
    logger = MLflowLoggerCallback(f"sqlite:///{HERE}/mlflow.db", experiment_name="tuning")
    settings = tune.RunConfig(name="tuning", storage_path=str(HERE / "ray"), callbacks=[logger], verbose=0, **settings)
    results = tune.Tuner(trainable, param_space=space, run_config=settings).fit()
    assert not results.errors
    steps = ("steps", "num_env_steps_sampled_lifetime")
    return {result.metrics["trial_id"]: sum(result.metrics.get(key, 0) for key in steps) for result in results}


def rllib_trials():
    config = ppo(runners=0).callbacks(callback(trackers="auto", run_name=None, interval_s=1))
    config.environment(env_config={"step_ms": tune.grid_search([2, 20])})
    return _fit("PPO", config, stop={"training_iteration": 4})


def sb3_trials():
    from stable_baselines3 import PPO

    def trainable(config):
        model = PPO("MlpPolicy", Slow(gym.make("CartPole-v1"), config["step_ms"]), n_steps=64, n_epochs=1, device="cpu")
        for _ in range(4):
            model.learn(128, reset_num_timesteps=False)
            tune.report({"steps": model.num_timesteps})

    return _fit(trainable, {"step_ms": tune.grid_search([2, 20])})


def example():
    start_ray()
    runpy.run_path(f"{ROOT}/examples/rllib_ppo.py", run_name="__main__")


if __name__ == "__main__":
    try:
        (HERE / "result.json").write_text(json.dumps(globals()[sys.argv[1]](), default=float))
    finally:
        ray.shutdown()

"""torch.compile: the same weights, graphs, graph breaks and recompiles with the profiler as without it."""

import contextlib
import copy
import json
from pathlib import Path

import gymnasium as gym
import lightning.pytorch as pl
import pytest
import torch
from stable_baselines3 import DQN
from stable_baselines3.common.callbacks import ConvertCallback
from torch._dynamo.utils import counters

from rlprof_tracking import Profiler, lightning, phase, sb3
from tests.lightning_modules import BARE, Module
from tests.planted import only_run, python, small_ppo

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")

QUIET = {"trackers": [], "verbose": 0}


def compiled(target, **options):
    return torch.compile(target, backend="eager", **options)


def outcome(train, profiler):
    """The weights that `train` gives, and what the compiler did meanwhile."""
    torch.compiler.reset()
    counters.clear()
    torch.manual_seed(0)
    weights = [item.tolist() for item in train(profiler).parameters()]
    compilations = sum(torch._dynamo.convert_frame.FRAME_COMPILE_COUNTER.values())
    return weights, counters["stats"]["unique_graphs"], sum(counters["graph_break"].values()), compilations


def assert_unharmed(train, profiler):
    (weights, graphs, *bare), (profiled_weights, profiled_graphs, *profiled) = (
        outcome(train, item) for item in (None, profiler)
    )
    assert (profiled_weights, profiled_graphs) == (weights, graphs)
    assert graphs > 0
    assert all(ours <= theirs for ours, theirs in zip(profiled, bare, strict=True)), (profiled, bare)


def _rollout_in_graph(model):
    act = compiled(lambda observation: model.policy(observation, deterministic=True)[0], fullgraph=True)
    act(torch.ones(1, 4))
    return lambda *_: act(torch.ones(1, 4)) is not None


def _opponent(model):
    opponent = compiled(copy.deepcopy(model.policy))
    return lambda *_: opponent(torch.ones(1, 4)) is not None


FORMS = {
    "policy": lambda model: setattr(model, "policy", compiled(model.policy)),
    "in place": lambda model: model.policy.compile(backend="eager"),
    "forward": lambda model: setattr(model.policy, "forward", compiled(model.policy.forward)),
    "extractor": lambda model: model.policy.mlp_extractor.compile(backend="eager", fullgraph=True),
    "optimizer": lambda model: setattr(model.policy.optimizer, "step", compiled(model.policy.optimizer.step)),
    "update": lambda model: setattr(model, "train", compiled(model.train)),
    "opponent": _opponent,
    "warm graph around the policy": _rollout_in_graph,
}


@pytest.mark.parametrize(
    ("form", "mid_run"), [*((form, False) for form in FORMS), ("in place", True), ("policy", True)]
)
def test_sb3(form, mid_run):
    def train(profiler):
        model = small_ppo("CartPole-v1", n_steps=32, batch_size=32)
        each_step = None if mid_run else FORMS[form](model)
        if mid_run:
            each_step = lambda *_: model.num_timesteps != 40 or FORMS[form](model) or True  # noqa: E731
        model.learn(192, callback=[ConvertCallback(each_step), *filter(None, [profiler])])
        model.policy(torch.ones(1, 4))  # the end of our patches must not cost a compilation either
        return model.policy

    assert_unharmed(train, profiler := sb3.ProfilerCallback(**QUIET))
    summary = profiler.summary()
    assert summary["phase_stats"]["inference"]["calls"] > 100, summary["notes"]
    assert summary["phase_stats"]["update"]["calls"] == 6


def test_an_off_policy_model():
    def train(profiler):
        model = DQN("MlpPolicy", "CartPole-v1", learning_starts=8, buffer_size=500, seed=0)
        model.q_net.compile(backend="eager")
        step = model.policy.optimizer.step
        model.policy.optimizer.step = compiled(lambda: step())
        return model.learn(800, callback=profiler).policy

    assert_unharmed(train, profiler := sb3.ProfilerCallback(**QUIET))
    assert list(profiler.summary()["phase_stats"]["update"]["parts"]) == ["forward", "backward", "optimizer"]


@pytest.mark.parametrize("manual", [False, True])
def test_lightning(manual):
    def train(profiler):
        module = Module(size=8, manual=manual)
        module.log = lambda *_: None  # which the compiler cannot trace, with or without us
        trainer = pl.Trainer(max_epochs=1, limit_val_batches=0, callbacks=profiler, **BARE)
        trainer.fit(compiled(module))
        return module

    assert_unharmed(train, profiler := lightning.ProfilerCallback(**QUIET))
    assert profiler.summary()["phase_stats"]["update"]["calls"] == 8


class TorchEnv(gym.Env):
    def reset(self, *, seed=None, options=None):
        return torch.ones(4), {}

    def step(self, action):
        return action * 2, 0.0, False, False, {}


def test_an_env_inside_a_graph_is_left_alone_with_a_note():
    def train(profiler):
        env, net = TorchEnv(), torch.nn.Linear(4, 4)
        roll = compiled(lambda: TorchEnv.step(env, net(torch.ones(4)))[0], fullgraph=True)
        with profiler or contextlib.nullcontext():
            if profiler:
                profiler.watch_env(env)
            roll(), roll()
        roll()
        return net

    assert_unharmed(train, profiler := Profiler(**QUIET))
    assert profiler.summary()["notes"] == [
        "TorchEnv.step is part of a compiled graph, so its time counts for its caller"
    ]


def marked_functions(mark, breaks):
    """Each way of marking a phase; with `mark=None`, the same functions unmarked."""
    maybe_break = torch._dynamo.graph_break if breaks else lambda: None

    def plain(x):
        y = x * 2
        maybe_break()
        return y + 1

    def inside(x):
        with mark("inference"):
            y = x * 2
            maybe_break()
            return y + 1

    decorated = mark("inference")(plain) if mark else plain
    return {
        "with": inside if mark else plain,
        "decorated": decorated,
        "calls a decorated one": lambda x: decorated(x) * 1,
    }


@pytest.mark.parametrize("way", list(marked_functions(None, False)))
@pytest.mark.parametrize("breaks", [False, True])
@pytest.mark.parametrize(("owner", "running"), [("ambient", False), ("ambient", True), ("own", True)])
def test_phases_in_compiled_code_are_harmless(way, breaks, owner, running):
    def train(profiler):
        mark = profiler and (phase if owner == "ambient" else profiler.phase)
        function, net = compiled(marked_functions(mark, breaks)[way], fullgraph=not breaks), torch.nn.Linear(2, 1)
        with profiler if profiler and running else contextlib.nullcontext():
            net.bias.data = function(function(torch.ones(1)))
        net.bias.data = function(net.bias.data)
        return net

    assert_unharmed(train, Profiler(**QUIET))


SCRIPT = """
import json, gymnasium as gym
env = gym.make("CartPole-v1")
observation, _ = env.reset(seed=0)
import torch
torch.manual_seed(0)
net = torch.nn.Linear(4, 1)
optimizer = torch.optim.Adam(net.parameters())

@torch.compile(backend="eager")
def update(batch):
    net(batch).square().sum().backward()
    optimizer.step()
    optimizer.zero_grad()

for _ in range(8):
    update(torch.as_tensor(env.step(0)[0]))
counters = torch._dynamo.utils.counters
print(json.dumps([net.weight.tolist(), counters["stats"], sum(counters["graph_break"].values())]))
"""


def test_a_compiled_update_under_rlprof_run():
    Path("train.py").write_text(SCRIPT)
    profiled = python("-m", "rlprof_tracking", "run", "--quiet", "train.py").stdout
    assert json.loads(profiled) == json.loads(python("train.py").stdout)
    summary = only_run().summary()
    assert (summary["env_steps"], summary["updates"], summary["notes"]) == (8, 8, [])

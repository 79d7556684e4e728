"""Each switch does what its effect says, and what its lines to paste do, and leaves nothing behind."""

import gc

import pytest
import torch
from stable_baselines3 import DQN, PPO

from rlprof_tracking.switches.table import BY_NAME, SWITCHES, Found
from tests.planted import same_weights


@pytest.fixture(autouse=True)
def _checks_on(monkeypatch):
    """torch.compile turns them off for the whole process."""
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)


def ppo(**settings):
    return PPO("MlpPolicy", "CartPole-v1", n_steps=64, batch_size=16, n_epochs=2, seed=0, device="cpu", **settings)


def offer(name, model):
    return BY_NAME[name].offer(Found(torch, [model.policy.optimizer], model, True, True))


def state():
    return (
        torch.no_grad,
        torch.distributions.Distribution._validate_args,
        gc.get_threshold(),
        torch.is_anomaly_enabled(),
    )


@pytest.mark.parametrize("name", [switch.name for switch in SWITCHES if switch.effect == "same_weights"])
def test_a_switch_that_claims_the_same_weights_leaves_them(name):
    with torch.autograd.set_detect_anomaly(name == "anomaly_mode"):
        before = state()
        bare = ppo().learn(128)
        model = ppo()
        with offer(name, model).turned_on():
            assert state() != before
            model.learn(128)
        assert state() == before
    assert same_weights(model.policy, bare.policy)
    assert not same_weights(model.policy, ppo().policy)


@pytest.mark.parametrize("name", ["foreach", "fused"])
def test_an_optimizer_is_switched_in_mid_training_as_its_pasted_line_would_have_made_it(name):
    bare = ppo().learn(64).learn(64).learn(64)
    model = ppo().learn(64)
    with offer(name, model).turned_on():
        flipped = dict(model.policy.optimizer.param_groups[0])
        model.learn(64)
    model.learn(64)
    assert not model.policy.optimizer.param_groups[0][name]
    torch.testing.assert_close(model.policy.state_dict(), bare.policy.state_dict(), atol=1e-5, rtol=0)
    scope = {"PPO": lambda _, **settings: ppo(**settings)}
    exec(offer(name, model).code, scope)
    pasted = scope["model"].policy.optimizer.param_groups[0]
    assert (pasted[name], pasted["eps"]) == (flipped[name], flipped["eps"]) == (True, 1e-5)
    assert offer(name, scope["model"]) is None


def test_larger_batches_off_policy_use_each_sample_as_often():
    model = DQN("MlpPolicy", "CartPole-v1", buffer_size=100, device="cpu")
    assert offer("batch_size", model).code == "model = DQN(..., batch_size=128, train_freq=16)"
    with offer("batch_size", model).turned_on():
        assert (model.batch_size, model.train_freq.frequency) == (128, 16)
    assert (model.batch_size, model.train_freq.frequency) == (32, 4)


@pytest.mark.parametrize(("threads", "width", "expected"), [(4, 64, 1), (1, 64, None), (1, 512, 8)])
def test_more_threads_are_offered_only_to_a_large_network(monkeypatch, threads, width, expected):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    monkeypatch.setattr("rlprof_tracking.measure.host.usable_cores", lambda: 8.0)
    offered = offer("threads", ppo(policy_kwargs={"net_arch": [width, width]}))
    assert (offered and offered.code) == (expected and f"torch.set_num_threads({expected})")


def test_what_does_not_fit_is_not_offered():
    model = PPO("MlpPolicy", "CartPole-v1", n_steps=64, batch_size=32, device="cpu")
    assert [offer(name, model) for name in ("batch_size", "tf32", "cudnn_benchmark", "anomaly_mode")] == [None] * 4

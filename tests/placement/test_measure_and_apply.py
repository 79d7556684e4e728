import copy
import json
import pickle
import random
import zipfile
from contextlib import nullcontext
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3 import A2C, DQN, PPO, SAC, TD3
from stable_baselines3.common.callbacks import CheckpointCallback
from torch import nn

from rlprof_tracking.placement import Operation, measure_costs, op_costs, placed, run_placed
from rlprof_tracking.placement import apply_sb3 as placing_sb3

GPU = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else None
needs_gpu = pytest.mark.skipif(GPU is None, reason="needs a GPU")

ON = {"n_steps": 16, "batch_size": 8, "n_epochs": 3}
OFF = {"learning_starts": 12, "batch_size": 32, "buffer_size": 500}
MODELS = {  # with the calls of inference and of update in a cycle
    "ppo": (lambda: small(PPO, "CartPole-v1", **ON), [16, 6]),
    "ppo-gsde": (lambda: small(PPO, "Pendulum-v1", use_sde=True, **ON), [16, 6]),
    "a2c-dict": (lambda: small(A2C, dict_env(), "MultiInputPolicy"), [5, 1]),
    "dqn-n-step": (lambda: small(DQN, "CartPole-v1", n_steps=3, **OFF), [4, 1]),
    "sac": (lambda: small(SAC, "Pendulum-v1", train_freq=2, gradient_steps=1, **OFF), [2, 1]),
    "td3": (lambda: small(TD3, "Pendulum-v1", train_freq=2, gradient_steps=-1, **OFF), [2, 2]),
}


def small(algorithm, env, policy="MlpPolicy", **options):
    return algorithm(policy, env, policy_kwargs={"net_arch": [16]}, seed=0, device="cpu", **options)


def dict_env():
    env = gym.make("CartPole-v1")
    return gym.wrappers.TransformObservation(env, lambda obs: {"x": obs}, gym.spaces.Dict(x=env.observation_space))


def measure(subject, path=None, devices=("cpu",), **options):
    return measure_costs(subject, path, devices=devices, seconds_per_option=0, **options)


def options_of(costs, op):
    (found,) = (each for each in costs["ops"] if each["name"] == op)
    return {option["precision"]: option for option in found["options"]}


def choice(precision, unit="cpu"):
    return {"unit": unit, "precision": precision}


def frozen(value):
    """A form that is equal only if every bit is."""
    if isinstance(value, torch.Tensor):
        return frozen(value.detach().cpu().numpy()), frozen(value.grad) if value.is_leaf else None
    if isinstance(value, np.ndarray):
        return value.shape, value.dtype, value.flags.writeable, value.tobytes()
    if isinstance(value, nn.Module):
        return frozen(value.state_dict(keep_vars=True)), [
            (part.training, sorted(vars(part))) for part in value.modules()
        ]
    if isinstance(value, torch.optim.Optimizer):
        return frozen(value.state_dict())
    if isinstance(value, dict):
        return {key: frozen(item) for key, item in value.items()}
    return [frozen(item) for item in value] if isinstance(value, (list, tuple)) else value


def random_state():
    on_gpu = getattr(torch, GPU).get_rng_state() if GPU else None
    return frozen([random.getstate(), np.random.get_state(), torch.get_rng_state(), on_gpu])


def model_state(model):
    buffer = getattr(model, "rollout_buffer", None) or model.replay_buffer
    optimizers = [part.optimizer for part in model.policy.modules() if hasattr(part, "optimizer")]
    env = pickle.dumps([model.env.envs[0].unwrapped.state, model.observation_space, model.action_space])
    return frozen([vars(model), vars(buffer), optimizers, env, dict(model.logger.name_to_value)])


@pytest.mark.parametrize("name", MODELS)
def test_an_sb3_model_is_measured_and_left_as_it_was(name):
    make, calls = MODELS[name]
    model = make().learn(16)
    before = model_state(model), random_state()
    costs = measure(model)
    assert (model_state(model), random_state()) == before

    assert {op["name"]: op["calls"] for op in costs["ops"]} == dict(zip(["inference", "update"], calls, strict=True))
    assert costs["notes"] == []
    inference, update = options_of(costs, "inference"), options_of(costs, "update")
    assert inference["fp32"]["error"] == update["fp32"]["error"] == 0
    # FP16 has three more bits than BF16. Another minibatch or other noise would give errors near 1.
    assert 0 < inference["fp16"]["error"] < inference["bf16"]["error"] < 0.05
    assert 0 < update["fp16"]["gradient_error"] < 0.05
    assert "gradient_error" not in inference["fp16"]
    assert all(option["ms"] > 0 and "uses" not in option for option in (*inference.values(), *update.values()))


@pytest.mark.parametrize("name", ["a2c-dict", "sac"])
def test_an_untrained_model_is_measured_on_random_observations_and_then_trains_as_ever(name):
    plain = MODELS[name][0]().learn(16)
    model = MODELS[name][0]()
    assert "random observations" in measure(model)["notes"][0]
    assert frozen(model.learn(16).policy) == frozen(plain.policy)


def test_patched_methods_do_not_lead_back_to_the_original():
    model = MODELS["ppo"][0]().learn(16)
    calls = []
    model.train = model.policy.forward = model.rollout_buffer.get = lambda *args: calls.append(args)
    with torch.no_grad():  # as in a callback
        measure(model)
    assert calls == []


def test_fp16_is_rejected_for_an_sb3_model_whose_observations_overflow_it(rlprof):
    env = gym.wrappers.TransformObservation(gym.make("CartPole-v1"), lambda obs: obs * 1e7, None)
    measure(small(PPO, env, **ON).learn(16), "costs.json", max_error=1e9)
    rejected = json.loads(rlprof("place", "costs.json", "--json")[1])["rejected"]
    assert [(each["op"], each["precision"], each["overflow"]) for each in rejected] == [
        ("inference", "fp16", True),
        ("update", "fp16", True),
    ]


def test_fp16_is_rejected_for_a_network_whose_outputs_or_gradients_overflow_it(rlprof):
    net = nn.Linear(4, 2)
    nn.init.constant_(net.weight, 100)
    operations = {
        "outputs": Operation(net, torch.full((8, 4), 1000.0)),
        "gradients": Operation(net, torch.ones(8, 4), loss=lambda outputs: outputs.sum() * 2**14),
        "neither": Operation(net, torch.ones(8, 4), loss=torch.sum),
    }
    costs = measure(operations, "out/costs.json")
    assert json.loads(Path("out/costs.json").read_text(), parse_constant=pytest.fail) == costs
    for op in ("outputs", "gradients"):
        assert options_of(costs, op)["fp16"] == {"unit": "cpu", "precision": "fp16", "overflow": True}
        options_of(costs, op)["fp16"]["ms"] = 0  # however fast it were
    Path("costs.json").write_text(json.dumps(costs))
    result = json.loads(rlprof("place", "costs.json", "--json")[1])
    assert [(each["op"], each["precision"]) for each in result["rejected"]] == [
        ("outputs", "fp16"),
        ("gradients", "fp16"),
    ]
    assert "fp16" not in (result["assignment"]["outputs"]["precision"], result["assignment"]["gradients"]["precision"])


def test_errors_are_relative_norms_and_gradients_that_vanish_count():
    net = nn.Linear(1, 1, bias=False)
    nn.init.ones_(net.weight)
    value = 1 + 2**-10  # FP16 holds it, and BF16 rounds it to 1
    costs = measure({"op": Operation(net, torch.tensor([[value]]), loss=lambda outputs: outputs.sum() * 2**-30)})
    options = options_of(costs, "op")
    assert options["bf16"]["error"] == options["bf16"]["output_error"] == pytest.approx(2**-10 / value)
    assert (options["fp16"]["output_error"], options["fp16"]["gradient_error"], options["fp16"]["error"]) == (0, 1, 1)


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.BatchNorm1d(8), nn.Linear(8, 8), nn.Dropout(0.5))

    def forward(self, inputs, mask):
        hidden = self.layers(inputs["x"].mul_(2 + random.random() + np.random.rand()))
        return {"sample": hidden + torch.randn_like(hidden), "logits": hidden.masked_fill(mask, -torch.inf)}


def test_plain_modules_are_left_as_they_were_and_their_noise_is_no_error():
    torch.manual_seed(0)
    net = Noisy()
    critic = nn.Sequential(nn.Linear(8, 1), nn.BatchNorm1d(1, momentum=0.5))
    nn.init.ones_(critic[1].bias)
    optimizer = torch.optim.Adam(net.parameters())
    inputs = ({"x": torch.randn(64, 8)}, torch.arange(8) < 2)

    def loss(outputs):
        return critic(outputs["sample"]).square().mean() + outputs["sample"].square().mean()

    loss(net(*copy.deepcopy(inputs))).backward()
    optimizer.step()
    before = frozen([net, critic, optimizer, inputs]), random_state()
    costs = measure({"act": Operation(net, inputs), "learn": Operation(net, inputs, loss=loss, optimizer=optimizer)})
    assert (frozen([net, critic, optimizer, inputs]), random_state()) == before
    assert all(0 < options_of(costs, op)[half]["error"] < 0.02 for op in ("act", "learn") for half in ("bf16", "fp16"))


def test_times_are_per_call_and_transfers_join_the_operations_that_share_weights(monkeypatch):
    monkeypatch.setattr(op_costs, "_timed_ms", lambda function, *devices: 6.0)
    two = ["cpu", "cpu:0"]
    each_way = {"cpu>cpu:0": 6, "cpu:0>cpu": 6}
    costs = measure(MODELS["ppo"][0](), devices=two)
    assert [options_of(costs, op)["bf16"]["ms"] for op in ("inference", "update")] == [6, 3]  # two minibatches
    assert [(edge["from"], edge["ms"]) for edge in costs["edges"]] == [("inference", each_way), ("update", each_way)]

    shared, batch = nn.Linear(2, 2), torch.ones(1, 2)
    modules = {"a": shared, "alone": nn.Linear(2, 2), "b": nn.Sequential(shared, nn.Linear(2, 1))}
    costs = measure({name: Operation(module, batch) for name, module in modules.items()}, devices=two)
    assert [(edge["from"], edge["to"], edge["ms"]) for edge in costs["edges"]] == [
        ("a", "b", each_way),
        ("b", "a", each_way),
    ]


def test_a_precision_that_cannot_run_is_absent_with_a_note():
    class NoBf16(nn.Linear):
        def forward(self, inputs):
            outputs = super().forward(inputs)
            if outputs.dtype == torch.bfloat16:
                raise RuntimeError("no kernel")
            return outputs

    costs = measure({"op": Operation(NoBf16(2, 2), torch.ones(1, 2))})
    assert list(options_of(costs, "op")) == ["fp32", "fp16"]
    assert costs["notes"] == ["'op' could not run on cpu in bf16: no kernel"]


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda net: measure(net), "a dict from names to Operation"),
        (lambda net: measure({"a": Operation(net, np.ones(2))}), "hold no tensor"),
        (lambda net: measure({"a": Operation(net, torch.ones(3))}), "could not run on cpu in fp32"),
        (lambda net: measure({"a": Operation(net, torch.full((2,), torch.nan))}), "not finite even in FP32"),
        (lambda net: measure({"a": Operation(net.half(), torch.ones(2))}), "must be FP32"),
        (lambda net: measure({"a": Operation(net, torch.ones(2))}, devices=["fpga"]), "'fpga' is not a torch device"),
        (lambda net: Operation(net, torch.ones(2), calls=-1), "calls must be"),
        (lambda net: run_placed(choice("int8"), net, torch.ones(2)), "one of the precisions"),
    ],
)
def test_bad_arguments_name_the_cause(call, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        call(nn.Linear(2, 2))


def printed_code(rlprof, costs, fastest):
    """What `rlprof place` prints once the `fastest` precision of each operation is free, executed."""
    for op, precision in fastest.items():
        options_of(costs, op)[precision]["ms"] = 0
    Path("costs.json").write_text(json.dumps(costs))
    namespace = {}
    exec(rlprof("place", "costs.json", "--max-error", "10")[1].partition("To apply it:")[2], namespace)
    return namespace


@pytest.mark.parametrize("name", ["ppo-gsde", "sac"])
def test_the_printed_code_trains_an_sb3_model_in_the_chosen_precisions(rlprof, name):
    model = MODELS[name][0]()
    learn = printed_code(rlprof, measure(model), {"inference": "fp16", "update": "bf16"})["learn"]
    seen = set()
    layer = next(part for part in model.policy.modules() if isinstance(part, nn.Linear))
    layer.register_forward_hook(lambda layer, _, outputs: seen.add((layer.training, outputs.dtype)))
    weights, attributes = frozen(layer.weight), frozen(model.policy)[1]
    learn(model, 16, callback=CheckpointCallback(16, "."))

    assert seen == {(False, torch.float16), (True, torch.bfloat16)}
    assert frozen(layer.weight) != weights
    assert [names for _, names in frozen(model.policy)[1]] == [names for _, names in attributes]
    assert not vars(model).keys() & {"train", "_excluded_save_params"}
    saved = json.loads(zipfile.ZipFile("rl_model_16_steps.zip").read("data"))
    assert not saved.keys() & {"train", "_excluded_save_params"}


def test_the_printed_code_runs_a_plain_module_in_the_chosen_precision(rlprof):
    net, batch = nn.Linear(4, 2), torch.randn(8, 4)
    run = printed_code(rlprof, measure({"learn": Operation(net, batch, loss=torch.sum)}), {"learn": "bf16"})["run"]
    outputs = run("learn", net, batch)
    outputs.sum().backward()
    assert outputs.dtype == net.weight.grad.dtype == torch.float32
    assert torch.equal(outputs, outputs.bfloat16().float())
    assert not torch.equal(outputs, net(batch))


def test_placing_in_fp32_changes_no_bit_of_training():
    policies = []
    for is_placed in (False, True):
        model = MODELS["sac"][0]().learn(16)
        with placed(model, {"inference": choice("fp32"), "update": choice("fp32")}) if is_placed else nullcontext():
            model.learn(8, reset_num_timesteps=False)
        policies.append(frozen(model.policy))
    assert policies[0] == policies[1]


def test_weights_go_to_the_updates_unit_and_come_home_also_after_a_failure(monkeypatch):
    model, events = MODELS["ppo"][0](), []
    monkeypatch.setattr(placing_sb3, "parse_choice", lambda given: (given["unit"], given["precision"]))
    monkeypatch.setattr(
        placing_sb3, "move_model", lambda _, unit: events.append((str(unit), model.rollout_buffer.device))
    )
    model.train = failing = lambda: events.append("train") or 1 / 0
    placement = {"inference": choice("fp32", "here"), "update": choice("fp32", "there")}
    with pytest.raises(ZeroDivisionError), placed(model, placement):  # noqa: PT012
        events.clear()
        model.learn(16)
    assert events == [("there", "there"), "train", ("here", "there"), ("cpu", "there")]
    assert (model.train, model.rollout_buffer.device) == (failing, torch.device("cpu"))


@needs_gpu
@pytest.mark.parametrize("name", MODELS)
def test_a_gpu_is_measured_and_can_take_either_operation(name):
    model = MODELS[name][0]().learn(16)
    before = model_state(model), random_state()
    costs = measure(model, devices=["cpu", GPU])
    assert (model_state(model), random_state()) == before
    assert costs["edges"][0]["ms"].keys() == {f"cpu>{GPU}", f"{GPU}>cpu"}
    on_gpu = options_of(costs, "update")["fp16"]
    assert (on_gpu["unit"], "uses" in on_gpu) == (GPU, GPU == "cuda")
    assert 0 < on_gpu["error"] < 0.05
    for inference, update in (("cpu", GPU), (GPU, "cpu")):
        with placed(model, {"inference": choice("fp32", inference), "update": choice("fp16", update)}):
            model.learn(32, reset_num_timesteps=False)
        assert {weight.device.type for weight in model.policy.parameters()} == {"cpu"}
    model.learn(16, reset_num_timesteps=False)


@needs_gpu
def test_a_plain_module_follows_its_operations_between_devices():
    net, batch = nn.Linear(4, 2), torch.randn(8, 4)
    optimizer = torch.optim.Adam(net.parameters())
    for _ in range(2):
        run_placed(choice("fp16", GPU), net, batch).square().mean().backward()
        optimizer.step()
        assert net.weight.device.type == GPU
        assert run_placed(choice("fp32"), net, batch).device == net.weight.device == batch.device

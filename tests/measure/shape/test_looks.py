"""What the looks count, and that they do no harm. They follow each other without a gap here."""

import copy
import gc
import pickle
import weakref

import cloudpickle
import pytest
import torch
from torch import nn

from rlprof_tracking import Profiler
from rlprof_tracking.analysis.history import History
from rlprof_tracking.measure.timing.stopwatch import Stopwatch
from rlprof_tracking.records import folder, shape
from rlprof_tracking.records.shape import ACTING, LEARNING, Rounds
from tests.measure.patch.test_compile import assert_unharmed, compiled
from tests.planted import PlantedEnv, only_run, same_weights


@pytest.fixture(autouse=True)
def _always_looking(monkeypatch):
    monkeypatch.setattr("rlprof_tracking.measure.shape.looks._LOOKS_PER_AGE", 1e12)
    monkeypatch.setattr("rlprof_tracking.measure.shape.looks._EARLY_LOOKS", 1e12)
    make = Stopwatch.__init__
    monkeypatch.setattr(Stopwatch, "__init__", lambda self, clock, task_gap_s=0.0: make(self, clock, 0.0))


def profiler():
    return Profiler(trackers=[], verbose=0)


def network(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), *middle, nn.Linear(8, 2))


def train(net, prof=None, act=None, loss=None):
    """Ten rollouts of three steps, each followed by two gradient steps on batches of 16."""
    env = PlantedEnv()
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    if prof is not None:
        prof.watch_env(env)
    env.reset()
    for _ in range(10):
        for _ in range(3):
            with torch.no_grad():
                (act or net)(torch.rand(5, 4))
            env.step(0)
        for _ in range(2):
            optimizer.zero_grad()
            (loss or net)(torch.rand(16, 4)).square().mean().backward()
            optimizer.step()
    return net


def measured(net, **changes):
    with profiler() as prof:
        train(net, prof, **changes)
    return History(folder.read_windows(only_run().run_dir)).totals()[0]


def test_calls_batches_and_gradient_steps_are_counted():
    window = measured(network())
    acting = Rounds.from_shape(window.shape, ACTING)
    learning = Rounds.from_shape(window.shape, LEARNING)
    assert (window.shape["gradient_steps"], window.shape["rollouts"]) == (20, 10)
    assert acting.calls == acting.rounds > 10
    assert (acting.rows, acting.multiplies) == (5 * acting.rounds, 5 * (4 * 8 + 8 * 2) * acting.rounds)
    assert learning.batch_rows == 16 * learning.batches > 0
    assert window.peaks["layer_multiplies"] == 16 * 4 * 8
    assert window.peaks["kept_graphs"] <= 1
    assert not [key for key in window.shape if "@" in key]
    assert only_run().summary()["shape"] == {
        "network_calls_per_env_call": 1,
        "acting_batch_size": 5,
        "network_calls_per_gradient_step": 1,
        "learning_batch_size": 16,
        "gradient_steps_per_env_step": 20 / 30,
    }


@pytest.mark.parametrize(
    ("second_input", "is_repeated"), [(lambda x: x, True), (lambda x: x.clone(), True), (lambda x: x + 1, False)]
)
def test_the_same_input_twice_is_seen_at_its_line(second_input, is_repeated):
    net = network()

    def loss(x):
        return net(x) + net(second_input(x))

    lines = shape.lines_with(measured(net, loss=loss).shape, LEARNING, shape.REPEATED)
    assert [where.rpartition("/")[2] for where in lines] == [
        f"test_looks.py:{loss.__code__.co_firstlineno + 1}"
    ] * is_repeated


def test_two_draws_of_dropout_are_no_repeat():
    net = nn.Sequential(nn.Dropout(), nn.Linear(4, 2))
    assert not shape.lines_with(measured(net, loss=lambda x: net(x) + net(x)).shape, LEARNING, shape.REPEATED)


def test_a_checkpointed_layer_is_no_repeat():
    net = network()
    window = measured(net, loss=lambda x: torch.utils.checkpoint.checkpoint(net, x, use_reentrant=False))
    assert not shape.lines_with(window.shape, LEARNING, shape.REPEATED)


def test_an_unrolled_recurrent_network_is_not_looped():
    cell = nn.GRUCell(4, 4)

    def unrolled(x):
        state = None
        for row in x.split(1):
            state = cell(row, state)
        return state

    assert not shape.lines_with(measured(cell, loss=unrolled).shape, LEARNING, shape.LOOPED)


def test_graphs_that_a_running_sum_keeps_are_seen():
    net = network()
    total = torch.zeros(())

    def loss(x):
        result = net(x)
        total.add_(result.sum())
        return result

    assert measured(net, loss=loss).peaks["kept_graphs"] >= 4


def test_the_weights_stay_the_same_and_nothing_is_held_or_pickled():
    def run(prof):
        net = network(nn.Dropout(), nn.BatchNorm1d(8))

        def loss(x):
            pickled.add(len(pickle.dumps(net)) + len(cloudpickle.dumps(net)))
            inputs.append(weakref.ref(x))
            assert not any(earlier() is not None for earlier in inputs[:-1])
            return net(x) + net(x)

        return train(net, prof, loss=loss)

    pickled = set()
    inputs = []
    bare = run(None)
    largest = max(pickled)
    with profiler() as prof:
        net = run(prof)
        assert same_weights(net, bare)
        reference = weakref.ref(net)
        del net
        gc.collect()
        assert reference() is None
    assert max(pickled) < largest + 100  # the lengths of addresses vary


def test_a_network_under_vmap_trains_on():
    net = network()
    assert measured(net, loss=lambda x: torch.vmap(lambda row: net(row) + net(row))(x)).updates == 20


def _with_a_break(net):
    def call(x):
        hidden = net[0](x)
        torch._dynamo.graph_break()
        return net[1](hidden)

    return compiled(call)


def _in_place(net):
    class Own(nn.Module):
        def forward(self, x):
            return net(x)

    own = Own()
    own.compile(backend="eager")
    return own


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("form", [compiled, _in_place, _with_a_break, lambda net: compiled(lambda x: net(x) * 2)])
def test_the_compiler_does_what_it_does_without_looks(form):
    def run(prof):
        net = network()
        eager = copy.deepcopy(net)
        if prof is None:
            return train(net, act=eager, loss=form(net))
        with prof:
            return train(net, prof, act=eager, loss=form(net))

    assert_unharmed(run, profiler())

"""What the program's own signal handler raises reaches the program, whatever code of ours it interrupts."""

import contextlib
import functools
import gc
import signal
import sys

import pytest
import torch

from rlprof_tracking import Profiler
from rlprof_tracking.measure.sampler.cpu_timer import CpuTimer
from rlprof_tracking.measure.timing.stopwatch import Stopwatch
from rlprof_tracking.records.faults import Faults
from rlprof_tracking.records.interruptions import ignoring
from tests.planted import ROOT, PlantedEnv, Thin

pytestmark = pytest.mark.skipif(not hasattr(signal, "SIGUSR1"), reason="needs a signal for the program's own use")


@pytest.fixture(autouse=True)
def _as_for_a_user(monkeypatch):
    monkeypatch.delenv("RLPROF_STRICT")
    earlier = signal.getsignal(signal.SIGUSR1)
    yield
    signal.signal(signal.SIGUSR1, earlier)


def plain(number, frame):
    raise TimeoutError


def deletes_its_arguments(number, frame):
    del number, frame
    raise TimeoutError


def removes_itself(*arguments):
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    raise TimeoutError


class Deadline:
    def __call__(self, number, frame):
        self.expire("too late", number, frame)

    def expire(self, message, number, frame):
        raise TimeoutError(message)


HANDLERS = [plain, deletes_its_arguments, removes_itself, Deadline(), functools.partial(Deadline().expire, "late")]
BOUNDARIES = [lambda: Faults().guard("measure"), lambda: ignoring(OSError)]


@pytest.mark.parametrize("boundary", BOUNDARIES, ids=["guard", "ignoring"])
@pytest.mark.parametrize("handler", HANDLERS, ids=["plain", "deleting", "removed", "object", "partial"])
def test_a_boundary_stops_our_timeout_and_not_the_handlers(boundary, handler):
    def read_slow_disk(attempts, caller):
        raise TimeoutError

    signal.signal(signal.SIGUSR1, handler)
    with boundary():
        read_slow_disk(3, None)
    with pytest.raises(TimeoutError), boundary():
        signal.raise_signal(signal.SIGUSR1)


@contextlib.contextmanager
def signalled_in_a_new_function(tried):
    """The signal comes as this thread first enters a function of ours that is not among `tried`, which it joins."""

    def on_event(frame, event, _):
        code = frame.f_code
        if event == "call" and code not in tried and code.co_filename.startswith(str(ROOT / "rlprof_tracking")):
            tried.append(code)
            signal.raise_signal(signal.SIGUSR1)

    gc.disable()  # Python drops what is raised in a callback of the collector
    sys.setprofile(on_event)
    try:
        yield
    finally:
        sys.setprofile(None)
        gc.enable()


def train(prof, env, net):
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    for _ in range(4):
        env.reset()
        for _ in range(3):
            with prof.phase("inference"), torch.no_grad():
                net(torch.rand(5, 4))
            env.step(0)
        with prof.phase("update"):
            net(torch.rand(16, 4)).mean().backward()
            optimizer.step()


def times_out(tried, *arguments):
    with contextlib.suppress(TimeoutError), signalled_in_a_new_function(tried):
        train(*arguments)
        return False
    return True


def test_a_timeout_gets_through_every_function_that_training_calls(monkeypatch, warnings_of):
    make = Stopwatch.__init__
    monkeypatch.setattr(Stopwatch, "__init__", lambda self, clock, task_gap_s=0.0: make(self, clock, 0.0))
    # On this thread the sampler could begin anywhere, also within a library's own `except`.
    monkeypatch.setattr(CpuTimer, "is_possible", lambda: False)
    signal.signal(signal.SIGUSR1, plain)
    net = torch.nn.Sequential(torch.nn.Linear(4, 2), torch.nn.Tanh())
    torch.optim.SGD(net.parameters(), 0.1).step()  # which imports modules that do not survive an interruption
    tried = []
    timeouts = 0
    for _ in range(10):  # some functions are called only once in a run
        with Profiler(trackers=[], verbose=0) as prof:
            env = prof.watch_env(Thin(PlantedEnv(length=3)))
            while times_out(tried, prof, env, net):
                timeouts += 1
    assert {"take_lap", "close_window", "_count_layer"} <= {code.co_name for code in tried}
    assert timeouts == len(tried)
    assert warnings_of("could not") == []

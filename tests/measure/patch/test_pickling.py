"""What is pickled by value mid-run holds nothing of the profiler."""

import copy
import pickle
import threading

import cloudpickle
import dill
import gymnasium as gym
import pytest
import torch

from rlprof_tracking import Profiler, phase
from tests.planted import PlantedEnv, python


def local_wrapper():
    """Its class cannot be imported, like one of `__main__` or of a notebook."""

    class Local(gym.Wrapper):
        def step(self, action: int = 0, *, scale=2):
            """Its own words."""
            return super().step(action)

    return Local(PlantedEnv())


@pytest.mark.parametrize("pickler", [cloudpickle, dill])
@pytest.mark.parametrize("what", [type, lambda env: env.step.__func__], ids=["class", "function"])
@pytest.mark.filterwarnings("ignore::dill.PicklingWarning")
def test_a_patched_class_is_pickled_as_it_was(pickler, what):
    env = local_wrapper()
    bare = pickler.dumps(what(env))
    with Profiler(trackers=[], verbose=0) as prof:
        prof.watch_env(env).step(0)
        blobs = [pickler.dumps(what(env))]
        thread = threading.Thread(target=lambda: blobs.append(pickler.dumps(what(env))))
        thread.start()
        thread.join()
        env.step(0)
    assert [blob.count(b"rlprof") for blob in blobs] == [bare.count(b"rlprof")] * 2
    assert [len(blob) for blob in blobs] == pytest.approx([len(bare)] * 2, abs=100), "a stub takes a thousand bytes"
    assert prof.summary()["env_steps"] == 2


def test_three_hundred_saves_and_loads_pile_nothing_up():
    env, sizes = local_wrapper(), set()
    with Profiler(trackers=[], verbose=0) as prof:
        for _ in range(300):
            prof.watch_env(env).close()
            env = pickle.loads(blob := cloudpickle.dumps(copy.deepcopy(env)))
            sizes.add(len(blob))
    assert max(sizes) - min(sizes) < 200


def test_a_native_method_is_pickled_without_the_function_in_front_of_it():
    class Native(dict):
        step, reset = dict.get, dict.clear

    with Profiler(trackers=[], verbose=0) as prof:
        prof.watch_env(env := Native(a=1)).step("a")
        blob = cloudpickle.dumps(env)
    assert (b"rlprof_tracking" in blob, pickle.loads(blob).step("a"), prof.summary()["env_steps"]) == (False, 1, 1)


LATE = """
from rlprof_tracking import Profiler
class Env:
    def reset(self): pass
    def step(self, action): pass
with Profiler(verbose=0) as prof:
    prof.watch_env(env := Env())
    import cloudpickle
    print(b"rlprof" in cloudpickle.dumps(env))
"""


def test_a_pickler_that_is_imported_mid_run():
    assert python("-c", LATE).stdout == "False\n"


WITHOUT = """
import asyncio, pickle, sys
sys.modules["rlprof_tracking"] = None
plain, items, coroutine = pickle.load(open("functions.pkl", "rb"))
print(plain(2), list(items(2)), asyncio.run(coroutine(2)))
"""


@pytest.mark.parametrize("own", [False, True])
def test_a_decorated_function_loads_without_this_package_and_keeps_its_mark_with_it(clock, own):
    def items(count):
        yield from range(count)

    async def coroutine(value):
        return value

    with Profiler(trackers=[], verbose=0) as prof:
        mark = (prof.phase if own else phase)("marked")
        blob = cloudpickle.dumps([mark(lambda value: value), mark(items), mark(coroutine)])
        list(pickle.loads(blob)[1](0))
        pickle.loads(cloudpickle.dumps(mark(lambda spend: spend("", 3))))(clock.spend)
    with open("functions.pkl", "wb") as file:
        file.write(blob)
    assert python("-c", WITHOUT).stdout == "2 [0, 1] 2\n"
    assert [prof.summary()["phase_stats"]["marked"][key] for key in ("total_time_ms", "calls")] == [3, 2]


def test_starting_and_stopping_while_another_thread_is_inside_a_patched_function():
    inside, go_on, errors = threading.Semaphore(0), threading.Semaphore(0), []
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.1)
    optimizer.register_step_pre_hook(lambda *_: inside.release() or (go_on.acquire() and None))
    optimizer.register_step_pre_hook(lambda *_: None)

    def learn():
        try:
            optimizer.step()
            optimizer.step()
        except Exception as error:
            errors.append(error)
            inside.release()

    (thread := threading.Thread(target=learn)).start()
    inside.acquire()
    with Profiler(trackers=[], verbose=0) as prof:
        go_on.release()
        inside.acquire()
    go_on.release()
    thread.join()
    assert (errors, prof.summary()["updates"]) == ([], 1)  # the one that began within the run

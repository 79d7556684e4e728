import copy
import gc
import inspect
import pickle
import sqlite3
import sys

import cloudpickle
import pytest

from rlprof_tracking import Profiler
from rlprof_tracking.measure.patching import PatchSet
from tests.planted import PlantedEnv, Thin


class Base:
    def step(self, action, scale=2, *, offset=1):
        return action * scale + offset


class Child(Base):
    def step(self, action, scale=3):
        return super().step(action, scale)


def tagged(tag):
    return lambda original, args, kwargs: (tag, original(*args, **kwargs))


def test_only_the_named_object_is_patched_and_nothing_stays():
    target, other, patches = Child(), Child(), PatchSet()
    cached, code, signature = target.step, Child.step.__code__, inspect.signature(Child.step)
    patches.method(target, "step", tagged("seen"))
    assert (target.step(1), cached(1, scale=4), other.step(1), copy.copy(target).step(1)) == (
        ("seen", 4),
        ("seen", 5),
        4,
        4,
    )
    assert inspect.signature(Child.step) == signature
    assert vars(target) == {}
    patches.switch(False)
    assert Child.step.__code__ is code
    patches.switch(True)
    patches.undo()
    assert (Child.step.__code__, vars(Child.step), target.step(1)) == (code, {}, 4)


def test_two_sets_share_a_function_and_undo_in_any_order():
    target, first, second = Base(), PatchSet(), PatchSet()
    first.method(target, "step", tagged(1))
    second.method(target, "step", tagged(2))
    assert target.step(1) == (2, (1, 3))
    first.undo()
    assert target.step(1) == (2, 3)
    second.undo()
    assert target.step(1) == 3


def test_a_class_pickled_by_value_takes_nothing_of_ours_and_is_patched_again_after_a_load():
    class Local(Base):
        def step(self, action):
            return super().step(action)

    target, patches = Local(), PatchSet()
    patches.method(target, "step", tagged("seen"))
    blob = cloudpickle.dumps(target)
    assert b"rlprof_tracking.measure" not in blob
    loaded = pickle.loads(blob)  # rewrites the class
    assert (loaded.step(1), pickle.loads(cloudpickle.dumps(loaded)).step(1), target.step(1)) == (3, 3, 3)
    patches.follow_rewrites()
    assert target.step(1) == ("seen", 3)
    patches.undo()
    assert target.step(1) == 3


def test_compiled_methods():
    class Subclass(dict):
        pass

    target, patches = Subclass(a=1), PatchSet()
    assert patches.method(target, "get", tagged("seen"))
    assert target.get("a") == ("seen", 1)
    connection = sqlite3.connect(":memory:")
    assert not patches.method(connection, "close", tagged("seen"))
    connection.close()
    patches.undo()
    assert "get" not in vars(Subclass)


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="other versions do not show how attributes are kept")
def test_watching_an_env_leaves_its_attributes_in_their_fast_form():
    env = Thin(PlantedEnv())
    with Profiler(verbose=0) as prof:
        prof.watch_env(env).step(0)
    for layer in (env, env.env):
        assert not [
            item for item in gc.get_referents(layer) if isinstance(item, dict) and {"env", "timer"} & item.keys()
        ]
    assert vars(env) in gc.get_referents(env), "this is what the slow form looks like"

import copy
import gc
import inspect
import pickle
import sqlite3
import sys
import weakref

import cloudpickle
import pytest

from rlprof_tracking import Profiler
from rlprof_tracking.measure.patch.patching import PatchSet, lifted
from tests.planted import PlantedEnv, Thin


class Base:
    def step(self, action, scale=2, *, offset=1):
        return action * scale + offset


class Child(Base):
    def step(self, action, scale=3):
        return super().step(action, scale)


def tagged(tag):
    return lambda original, /, *args, **kwargs: (tag, original(*args, **kwargs))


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
    with lifted():
        assert Child.step.__code__ is code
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


class Signatures:
    def plain(self, shortcut, log=2):
        return shortcut, log

    def every_kind(self, a, /, b=2, *rest, c, d=4, **more):
        return a, b, rest, c, d, more

    def keywords(self, *, seed=None):
        return seed

    def starred(*args, **kwargs):
        return args[1:], kwargs

    def mangled(self, __hidden, größe=1):
        return __hidden, größe


@pytest.mark.parametrize(
    ("name", "args", "kwargs"),
    [
        ("plain", (), {"shortcut": 1}),
        ("every_kind", (1,), {"c": 3, "a": 5}),
        ("every_kind", (1, 7, 8, 9), {"c": 3, "d": 6}),
        ("keywords", (), {"seed": 3}),
        ("starred", (1, 2), {"self": 3}),
        ("mangled", (1,), {"größe": 2}),
    ],
)
def test_arguments_arrive_as_they_would_without_a_patch(name, args, kwargs):
    patched, plain, patches = Signatures(), Signatures(), PatchSet()
    expected = getattr(plain, name)(*args, **kwargs)
    patches.method(patched, name, tagged("seen"))
    try:
        assert getattr(plain, name)(*args, **kwargs) == expected
        assert getattr(patched, name)(*args, **kwargs) == ("seen", expected)
    finally:
        patches.undo()


def test_a_patch_ends_with_its_object_and_never_reaches_one_with_the_same_id():
    patches = PatchSet()
    for _ in range(100):
        target = Base()
        assert target.step(1) == 3
        patches.method(target, "step", tagged("seen"))
        gone = weakref.ref(target)
        del target
        assert gone() is None
    patches.undo()


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are evaluated lazily from Python 3.14 on")
def test_an_annotation_that_cannot_be_evaluated():
    class Lazy(Thin):
        def step(self, action: OnlyWhenTypeChecking):  # noqa: F821
            return super().step(action)

    with Profiler(verbose=0) as prof:
        prof.watch_env(Lazy(PlantedEnv())).step(0)
    assert prof.summary()["env_steps"] == 1

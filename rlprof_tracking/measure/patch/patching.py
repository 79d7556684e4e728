"""Running our code around a method without touching its object or its class.

    patches = PatchSet()
    patches.method(env, "step", around)
    patches.undo()

A patch swaps the function's `__code__` for a stub that looks `self`, or else the thread, up in a table.
The usual ways all do harm:

- An attribute on the instance is pickled with it, so checkpoints would need this package.
- An attribute on the class misses bound methods that were cached earlier, and from Python 3.13 a class that was
  changed 1000 times loses its attribute cache for good, which a loop of short trainings would reach.
- A list of hooks, such as torch's for optimizers, cannot be changed while another thread goes through it.

A call that is under way keeps the code that it began with. A patch keeps no object alive, and ends with its object.
Libraries that read a function's code are never shown a stub: see `hiding`.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import threading
import weakref
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

from rlprof_tracking.measure.patch.imports import OnImport, stop_waiting, when_imported
from rlprof_tracking.measure.patch.references import Reference, refer_to
from rlprof_tracking.measure.patch.stubs import EVERYWHERE, Around, Arounds, Original, make_stub

_CAN_BE_SUSPENDED = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class _Requests(dict["PatchSet", Around]):
    """What the patch sets want to run for one object or thread. A later set runs outside an earlier one."""

    references: tuple[Reference, ...] = ()


class _PatchedFunction:
    """One function and its stub, shared by all the patch sets that use the function."""

    def __init__(self, function: FunctionType) -> None:
        self.function = function
        self.code = function.__code__
        self.is_compiled = _is_compiled(self.code)
        self.owners: set[PatchSet] = set()
        self._requests: dict[int, _Requests] = {}
        self._arounds = Arounds()
        self._original = _copy(function, self.code)
        self._stub = make_stub(self._original, self._arounds)

    def add(self, owner: PatchSet, key: int, around: Around, target: object) -> None:
        """`target` is the object whose id is the key, or `None`."""
        if key not in self._requests:
            self._requests[key] = _Requests()
            if target is not None:
                # Another object may get the same id. The callbacks are native, so they cannot swallow a Ctrl-C.
                removals = [functools.partial(table.pop, key) for table in (self._arounds, self._requests)]
                self._requests[key].references = tuple(refer_to(target, remove) for remove in removals)
        self._requests[key][owner] = around
        self.owners.add(owner)
        self.refresh([key])

    def remove(self, owner: PatchSet, keys: Iterable[int] | None = None) -> None:
        keys = list(self._requests if keys is None else keys)
        for key in keys:
            requests = self._requests.get(key, _Requests())
            requests.pop(owner, None)
            if not requests:
                self._requests.pop(key, None)
        self.refresh(keys)

    def refresh(self, keys: Iterable[int] | None = None) -> None:
        """Make the function do what is requested."""
        for key in list(self._requests if keys is None else keys):
            requests = self._requests.get(key, _Requests())
            wanted = [around for owner, around in requests.items() if not (_lifts and owner.liftable)]
            if wanted and not self.is_compiled:
                self._arounds[key] = functools.reduce(_nest, wanted)
            else:
                self._arounds.pop(key, None)
        function = self.function
        if self._arounds and function.__code__ is self.code:
            vars(function).setdefault("__wrapped__", self._original)  # so that `inspect` finds the source
            function.__code__ = self._stub
        elif not self._arounds and function.__code__ is self._stub:
            function.__code__ = self.code
            self._unwrap(function)

    def unpatched(self) -> FunctionType:
        copy = _copy(self.function, self.code)
        self._unwrap(copy)
        return copy

    def _unwrap(self, function: FunctionType) -> None:
        if vars(function).get("__wrapped__") is self._original:
            del vars(function)["__wrapped__"]


def _copy(function: FunctionType, code: CodeType) -> FunctionType:
    copy = FunctionType(code, function.__globals__, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    # Unlike reading `__annotations__`, this evaluates none of them, which from Python 3.14 on may raise.
    for name in functools.WRAPPER_ASSIGNMENTS:
        setattr(copy, name, getattr(function, name))
    vars(copy).update(vars(function))
    return copy


def _nest(inner: Around, outer: Around) -> Around:
    def nested(original: Original, /, *args: Any, **kwargs: Any) -> Any:
        return outer(functools.partial(inner, original), *args, **kwargs)

    return nested


def _is_compiled(code: CodeType) -> bool:
    """Whether torch.compile has built `code` into a graph, and would compile again if it found other code there.

    It keeps no list of those, but sets a finalizer on each object whose identity a graph relies on.
    """
    return any(isinstance(ref.__callback__, weakref.finalize) for ref in weakref.getweakrefs(code))


# Functions belong to the whole process, so the record of their patches does too.
_patches: dict[FunctionType, _PatchedFunction] = {}
_lifts: list[None] = []  # one entry for each open `lifted()`
_lock = threading.RLock()


def unpatched(function: Any) -> Any:
    """`function`, or if it has a patch, a copy of it as it is without."""
    patch = _patches.get(function) if isinstance(function, FunctionType) else None
    return function if patch is None else patch.unpatched()


@contextlib.contextmanager
def lifted() -> Iterator[None]:
    """Within this, functions are as they were. Those that the block compiles into a graph stay so."""
    with _lock:
        _lifts.append(None)
        for patch in _patches.values():
            patch.refresh()
    try:
        yield
    finally:
        with _lock:
            _lifts.pop()
            for patch in _patches.values():
                patch.is_compiled = _is_compiled(patch.code)
                patch.refresh()


class _PatchedMethod(NamedTuple):
    target: Reference
    function: FunctionType
    around: Around


class PatchSet:
    """Patches that are undone together. A set has one patch for a method of an object: a second replaces the first.

    Args:
        liftable: Whether its patches are taken out while torch.compile reads code.
    """

    def __init__(self, liftable: bool = True) -> None:
        self.liftable = liftable
        self._patches: list[_PatchedFunction] = []
        self._methods: dict[tuple[int, str], _PatchedMethod] = {}
        self._forwarders: list[_Forwarder] = []
        self._imports: list[tuple[str, OnImport]] = []
        self._variables: list[tuple[dict[str, Any], str, object, object]] = []

    def method(self, target: object, name: str, around: Around) -> bool:
        """Run `around` for `target.name(...)`. Returns whether there is such a method that can be patched."""
        bound = getattr(target, name, None)
        if isinstance(bound, FunctionType):  # set on the instance
            return self.function(bound, around)
        if callable(bound) and not isinstance(getattr(bound, "__func__", None), FunctionType):
            bound = self._forward_native(target, name)
        if not isinstance(bound, MethodType) or not isinstance(bound.__func__, FunctionType):
            return False
        if not self._add(bound.__func__, id(bound.__self__), around, bound.__self__):
            return False
        key = (id(target), name)
        reference = refer_to(target, functools.partial(self._methods.pop, key))
        self._methods[key] = _PatchedMethod(reference, bound.__func__, around)
        return True

    def has(self, target: object, name: str) -> bool:
        return (id(target), name) in self._methods

    def function(self, function: object, around: Around) -> bool:
        """Run `around` for this thread's calls of `function`, by whatever name they reach it."""
        return self._add(function, threading.get_ident(), around)

    def everywhere(self, function: object, around: Around) -> bool:
        """The same for the calls of every thread."""
        return self._add(function, EVERYWHERE, around)

    def class_method(self, cls: type, name: str, around: Around) -> bool:
        """As `function`, for a method of `cls` itself that is a generator function, or no Python function at all."""
        forwarder = _Forwarder(cls, name, vars(cls)[name])
        self._forwarders.append(forwarder)
        return self.function(forwarder.function, around)

    def variable(self, variables: dict[str, Any], name: str, stand_in: object) -> None:
        """Replace one of a module's variables. It is put back unless it has been assigned to since."""
        self._variables.append((variables, name, variables[name], stand_in))
        variables[name] = stand_in

    def on_import(self, module: str, add_patches: OnImport) -> None:
        """Call `add_patches` with the module once it is loaded, unless this set has been undone by then."""
        self._imports.append((module, add_patches))
        when_imported(module, add_patches)

    def compiled(self) -> list[str]:
        """The functions that are left alone, because torch.compile has built them into a graph."""
        return [patch.function.__qualname__ for patch in self._patches if patch.is_compiled]

    def follow_rewrites(self) -> None:
        """Patch methods that were replaced: loading a model rewrites the classes that `__main__` defines."""
        with _lock:
            for (_, name), method in self._methods.copy().items():
                target = method.target()
                current = getattr(getattr(target, name, None), "__func__", method.function)
                if current is not method.function and current.__qualname__ == method.function.__qualname__:
                    self.method(target, name, method.around)

    def forget(self, targets: Iterable[object]) -> None:
        """Undo the patches of these objects only."""
        keys = set(map(id, targets))
        with _lock:
            for key in list(self._methods):
                if key[0] in keys:
                    self._methods.pop(key, None)
            for patch in self._patches:
                patch.remove(self, keys)

    def undo(self) -> None:
        with _lock:
            while self._patches:
                patch = self._patches[-1]
                patch.remove(self)
                patch.owners.discard(self)
                if not patch.owners:
                    _patches.pop(patch.function, None)
                self._patches.pop()  # last, so that the next call finishes one that a signal handler has cut off
            while self._forwarders:
                self._forwarders.pop().remove()
            while self._variables:
                variables, name, value, stand_in = self._variables.pop()
                if variables.get(name) is stand_in:
                    variables[name] = value
            while self._imports:
                stop_waiting(*self._imports.pop())
            self._methods.clear()

    def _add(self, function: object, key: int, around: Around, target: object = None) -> bool:
        if not isinstance(function, FunctionType) or function.__code__.co_flags & _CAN_BE_SUSPENDED:
            return False
        with _lock:
            if function not in _patches:
                _patches[function] = _PatchedFunction(function)
            patch = _patches[function]
            if self not in patch.owners:
                self._patches.append(patch)
            patch.add(self, key, around, target)
        return True

    def _forward_native(self, target: object, name: str) -> object:
        """The method with a Python function in front of it; `None` if that cannot be had."""
        native = inspect.getattr_static(type(target), name, None)
        if not hasattr(native, "__get__") or name in getattr(target, "__dict__", ()):
            return None
        try:
            self._forwarders.append(_Forwarder(type(target), name, native))
        except TypeError:  # the class cannot be changed
            return None
        return getattr(target, name)


class _Forwarder:
    """A Python function, which can be patched, in front of a method that cannot: native code, or a generator."""

    def __init__(self, cls: type, name: str, native: Any) -> None:
        def forward(self: object, *args: Any, **kwargs: Any) -> Any:
            return native.__get__(self, cls)(*args, **kwargs)

        self.function = forward
        self._cls = cls
        self._name = name
        self._native = native
        self._is_inherited = name not in vars(cls)
        setattr(cls, name, self)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self._native.__get__(None, owner) if instance is None else MethodType(self.function, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        """It is pickled as the method that it stands for."""
        return next, (iter([self._native]),)

    def remove(self) -> None:
        if self._is_inherited:
            delattr(self._cls, self._name)
        else:
            setattr(self._cls, self._name, self._native)


def _undo_in_child() -> None:
    _lock.release()
    for owner in {owner for patch in _patches.values() for owner in patch.owners}:
        owner.undo()


if hasattr(os, "register_at_fork"):
    # With the lock held over the fork, a child never inherits it from a thread that the child does not have.
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_undo_in_child)

"""gymnax's envs, and the jitted functions of the Python loop around them."""

from __future__ import annotations

import functools
import sys
from types import ModuleType
from typing import Any

from rlprof_tracking.adapters.gymnax import calls
from rlprof_tracking.adapters.gymnax.loop import JaxLoop
from rlprof_tracking.live.for_adapters import Adapter, Host, Library, Original, register, subclasses

_COMPILING = (("jax._src.pjit", "_resolve_and_lower"), ("jax._src.compiler", "compile_or_get_cached"))


def _attach(host: Host, gymnax: ModuleType) -> None:
    import jax
    from gymnax.wrappers.purerl import GymnaxWrapper

    calls.batch_around_call()  # which raises here, and not in the loop, if JAX has changed too much
    loop = JaxLoop(host)

    def method(jitted: Any, original: Original, /, *args: Any, **kwargs: Any) -> Any:
        return loop.run(jitted, args, kwargs)

    host.patches.function(calls.call, lambda original, *call: loop.run(*call))
    calls.stand_in_for_new(host.patches, jax)
    names = ", ".join(calls.stand_in_for_earlier(host.patches))
    if names and (hooks := host.hooks_for_env()):
        hooks.note(f"calls of {names} are not seen; start the profiler before jax.jit, or use rlprof run")
    for base in (gymnax.environments.environment.Environment, GymnaxWrapper):
        for cls in (base, *subclasses(base)):
            for name in vars(cls).keys() & {"step", "reset"}:
                if calls.is_jitted(jitted := getattr(cls, name)):
                    host.patches.class_method(cls, name, functools.partial(method, jitted))
    for module, name in _COMPILING:
        host.patches.function(getattr(sys.modules.get(module), name, None), loop.compile)


register(Adapter(Library(("gymnax",)), ("gymnax",), _attach, in_profiler=True))

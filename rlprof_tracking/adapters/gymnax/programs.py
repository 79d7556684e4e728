"""What a jitted function does, read from its jaxpr: Python sees nothing of it while it runs."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass
from typing import Any

_NETWORK = ("dot_general", "conv_general_dilated")


@dataclass
class Program:
    env_steps: float = 0  #: in one call; NaN where a `while_loop` decides that
    resets: bool = False
    acts: bool = False  #: it has a network
    learns: bool = False  #: it takes a gradient

    @classmethod
    def of(cls, jaxpr: Any) -> Program:
        program = cls()
        program._read(jaxpr, 1)
        return program

    @property
    def phase(self) -> str | None:
        """`compiled` stands for several that cannot be told apart."""
        if self.env_steps:
            return "compiled" if self.acts or self.learns else "env_step"
        if self.learns:
            return "update"
        return "env_reset" if self.resets else "inference" if self.acts else None

    def _read(self, jaxpr: Any, repeats: float) -> None:
        import gymnax
        from jax.extend.core import jaxprs_in_params

        name, _, source = (jaxpr.debug_info.func_src_info or "").partition(" at ")
        if name in ("step", "reset") and source.startswith(os.path.dirname(gymnax.__file__) + os.sep):
            self.resets |= name == "reset"
            self.env_steps += repeats * _batch_size(jaxpr) if name == "step" else 0
            return
        for equation in jaxpr.eqns:
            kind = equation.primitive.name
            self.acts |= kind in _NETWORK
            self.learns |= "transpose(" in str(equation.source_info.name_stack)
            times = equation.params["length"] if kind == "scan" else math.nan if kind in ("while", "cond") else 1
            for inner in jaxprs_in_params(equation.params):
                self._read(inner, repeats * times)


def _batch_size(step: Any) -> int:
    """`vmap` leaves out of the batch what is the same for all envs, which may be their key or one of their flags."""
    inputs = [variable.aval for variable in step.invars]
    keys = [item.size // (2 if item.dtype == "uint32" else 1) for item in inputs if _is_key(item)]
    flags = [variable.aval.size for variable in step.outvars if variable.aval.dtype == bool]
    return max([*keys[:1], min(flags, default=1)])


def _is_key(value: Any) -> bool:
    return str(value.dtype).startswith("key") or (value.dtype == "uint32" and value.shape[-1:] == (2,))

"""The code that stands in a patched function: it looks for a patch that fits the call, and passes the call on.

The stub is generated, because it has to have the function's own signature: a function accepts only code with as many
free variables as it has, and its defaults apply by position and by name.
"""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any, NamedTuple

#: A patched function as it is without the patch.
Original = Callable[..., Any]
#: Called as `around(original, *args, **kwargs)` in place of the function. Defaults are filled in, and every argument
#: that may be positional is.
Around = Callable[..., Any]

EVERYWHERE = 0
FILENAME = "<rlprof_tracking>"

# The stub runs with the patched function's globals, so it uses none: the texts in <> are replaced by objects.
# `$` keeps its names apart from those of the parameters.
_SOURCE = """
def enclose({cells}):
    def stub({parameters}):
        {declare_cells}
        $find = "<find>"
        $identify = "<id>"
        $thread = "<thread>"
        $original = "<original>"
        $around = $find($identify({first})) or $find($thread()) or $find({everywhere})
        if $around is None:
            return $original({arguments})
        return $around($original, {arguments})
    return stub
""".replace("$", "_rlprof_")


class Arounds(dict[int, Around]):
    """By the id of the first argument, or else by thread, or else under `EVERYWHERE`."""

    def __reduce__(self) -> tuple[Any, ...]:
        """For a pickler that `hiding` does not know: its copy of the stub only calls the original."""
        return dict, ()


class _Signature(NamedTuple):
    positional: tuple[str, ...]
    positional_only_count: int
    keyword_only: tuple[str, ...]
    star: str | None  #: the name of `*args`
    double_star: str | None
    cell_count: int

    @classmethod
    def of(cls, code: CodeType) -> _Signature:
        names, star, double_star = inspect.getargs(code)
        positional = tuple(names[: code.co_argcount])
        keyword_only = tuple(names[code.co_argcount :])
        return cls(positional, code.co_posonlyargcount, keyword_only, star, double_star, len(code.co_freevars))

    def first_argument(self) -> str:
        if self.positional:
            return self.positional[0]
        return f"({self.star}[0] if {self.star} else None)" if self.star else "_rlprof_original"


def make_stub(original: FunctionType, arounds: Arounds) -> CodeType:
    stub = _compile(_Signature.of(original.__code__))
    objects = {"<find>": arounds.get, "<id>": id, "<thread>": threading.get_ident, "<original>": original}
    constants = tuple(objects.get(constant, constant) for constant in stub.co_consts)
    return stub.replace(co_consts=constants, co_name=original.__code__.co_name)


@functools.cache
def _compile(signature: _Signature) -> CodeType:
    star = [f"*{signature.star}"] if signature.star else []
    double_star = [f"**{signature.double_star}"] if signature.double_star else []
    bare_star = ["*"] if signature.keyword_only else []
    parameters = [*signature.positional, *(star or bare_star), *signature.keyword_only, *double_star]
    if signature.positional_only_count:
        parameters.insert(signature.positional_only_count, "/")
    by_name = [f"{name}={name}" for name in signature.keyword_only]
    cells = ", ".join(f"_rlprof_cell{index}" for index in range(signature.cell_count))
    source = _SOURCE.format(
        cells=cells,
        declare_cells=f"nonlocal {cells}" if cells else "",
        parameters=", ".join(parameters),
        first=signature.first_argument(),
        everywhere=EVERYWHERE,
        arguments=", ".join([*signature.positional, *star, *by_name, *double_star]),
    )
    scope: dict[str, Any] = {}
    exec(compile(source, FILENAME, "exec"), scope)
    code: CodeType = scope["enclose"](*[None] * signature.cell_count).__code__
    return code

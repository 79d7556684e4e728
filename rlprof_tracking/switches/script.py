"""Runs a script so that it can be ended where its training loop ends, before the code that follows.

Python tells nobody that a loop is over, short of tracing every line. So the script is compiled with a call after each
statement that could hold the training.
"""

from __future__ import annotations

import ast
import builtins
import os
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

from rlprof_tracking.measure.patch.hiding import calling_frames

_HOOK = "__rlprof_passed__"
_Loop = (ast.For, ast.While)
#: In a function, only a statement with such a call gets the hook. Any other may be compiled by torch or Numba.
_TRAINS = ("step", "learn", "train", "fit", "update", "backward")


class Script:
    """`on_loop_end` is called when the statement that `note_training` has found is over."""

    def __init__(self, path: str, on_loop_end: Callable[[], object]) -> None:
        self._path = os.path.abspath(path)
        self._on_loop_end = on_loop_end
        self._hooked: list[ast.stmt] = []
        self._loops: list[ast.stmt] = []
        self._training: int | None = None  # an index of `_hooked`

    def run(self) -> None:
        tree = ast.parse(Path(self._path).read_bytes(), self._path)
        self._loops = [node for node in ast.walk(tree) if isinstance(node, _Loop)]
        self._add_hooks(tree, is_in_function=False)
        setattr(builtins, _HOOK, self._passed)
        main = sys.modules["__main__"] = ModuleType("__main__")
        main.__file__ = self._path
        exec(compile(ast.fix_missing_locations(tree), self._path, "exec", dont_inherit=True), vars(main))

    def _add_hooks(self, node: ast.AST, is_in_function: bool) -> None:
        for name in ("body", "orelse"):
            block = []
            for statement in getattr(node, name, ()):
                block.append(statement)
                if not isinstance(statement, (*_Loop, ast.Expr, ast.Assign)):
                    self._add_hooks(statement, is_in_function or isinstance(statement, ast.FunctionDef))
                elif _may_train(statement, is_in_function):
                    hook = ast.Call(ast.Name(_HOOK, ast.Load()), [ast.Constant(len(self._hooked))], [])
                    block.append(ast.copy_location(ast.Expr(hook), statement))
                    self._hooked.append(statement)
            if block:
                setattr(node, name, block)

    def note_training(self) -> None:
        """From within it. It is the script's outermost loop, or else its call into a library."""
        lines = []
        for frame in reversed(calling_frames()):
            if frame.f_code.co_filename == self._path:
                lines.append(frame.f_lineno)
            elif lines:
                break
        in_loops = [line for line in lines if any(_holds(loop, line) for loop in self._loops)]
        for line in in_loops[:1] or lines[::-1]:
            for index, statement in enumerate(self._hooked):
                if self._training is None and _holds(statement, line):
                    self._training = index

    def _passed(self, index: int) -> None:
        if index == self._training:
            self._on_loop_end()


def _holds(statement: ast.stmt, line: int) -> bool:
    return statement.lineno <= line <= (statement.end_lineno or statement.lineno)


def _may_train(statement: ast.stmt, is_in_function: bool) -> bool:
    called = [ast.unparse(node.func).rpartition(".")[2] for node in ast.walk(statement) if isinstance(node, ast.Call)]
    if not is_in_function:
        return bool(called)
    names = _TRAINS if isinstance(statement, _Loop) else ("learn", "train", "fit")
    return any(name.startswith(names) for name in called)

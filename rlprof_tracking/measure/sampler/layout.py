"""Reads the phases of a training loop from its source, given the lines that step the env and those that update.

The statements that lead to an update are `update`, those that make the action are `inference`, and those that store
something beside a step are `buffer_add`.
"""

from __future__ import annotations

import ast
import functools
import re
from collections.abc import Iterator, Sequence, Set

#: For a statement beside an update where no env step is known, which may be anything. Only tensor work is `update`.
BESIDE_UPDATE = "beside update"

_Function = (ast.FunctionDef, ast.AsyncFunctionDef)
_STORING = frozenset(("append", "add", "extend", "push", "store", "insert", "put", "remember"))
_NO_ENV = re.compile(r"optim|opt$|sched|scaler|prof|bar", re.IGNORECASE)
_UPDATING = re.compile(r"_?(update|train|learn|sgd|gradient)(_\w+)?|\w+_update|apply_(gradients|updates)")
_BUFFER = re.compile(r"buf|replay|memory|storage", re.IGNORECASE)
_OPTIMIZER = re.compile(r"optim|opt$|scaler", re.IGNORECASE)
_WITHOUT_GRADIENTS = frozenset(("no_grad", "inference_mode"))
_CHOOSING = frozenset(("multinomial", "sample", "argmax", "topk"))
#: A loop with one of these does more than choose.
_LEARNING = frozenset(("step", "backward", "loss", "update", "learn", "train_step"))
#: A loop of at most so many statements is there to repeat them, unlike a training loop.
_SHORT_LOOP = 3
_AFTER_UPDATE = re.compile(r"target|polyak|parameters|state_dict|sched", re.IGNORECASE)


def lay_out(tree: ast.Module, steps: Set[int], updates: Set[int]) -> dict[int, str]:
    """The phase of each line that has one. `steps` and `updates` are lines that samples have shown to lead there."""
    phases: dict[int, str] = {}
    loop = _Loop(tree, steps, updates)
    for scope in ast.walk(tree):
        if isinstance(scope, (ast.Module, *_Function)):
            for statement, phase in loop.divide(scope.body):
                phases.update(dict.fromkeys(_lines(statement), phase))
    return phases


def generating_lines(tree: ast.Module) -> dict[int, str]:
    """The lines that choose one thing after another without gradients: `generation` if they build a sequence."""
    phases: dict[int, str] = {}
    for node in ast.walk(tree):
        if isinstance(node, (ast.With, *_Function)) and _is_without_gradients(node):
            loops = [inner for inner in ast.walk(node) if isinstance(inner, (ast.For, ast.While))]
            if any(_CHOOSING.intersection(_words(loop)) for loop in loops):
                phases.update(dict.fromkeys(_lines(node), _generation_or_inference(node)))
        elif isinstance(node, (ast.For, ast.While)) and any(map(_is_without_gradients, node.body)):
            words = _words(node)
            if _CHOOSING.intersection(words) and _LEARNING.isdisjoint(words):
                phases.update(dict.fromkeys(_lines(node), _generation_or_inference(node)))
    return phases


def _is_without_gradients(node: ast.stmt) -> bool:
    heads = [*getattr(node, "items", ()), *getattr(node, "decorator_list", ())]
    return any(_WITHOUT_GRADIENTS.intersection(_words(head)) for head in heads)


def _generation_or_inference(node: ast.stmt) -> str:
    is_sequence = any(re.search(r"^(con)?cat|token|generat", word) for word in _words(node))
    return "generation" if is_sequence else "inference"


@functools.lru_cache(maxsize=64)
def parse(lines: Sequence[str]) -> ast.Module:
    """Empty for what is no Python, as a notebook's cell may be."""
    try:
        return ast.parse("".join(lines))
    except (SyntaxError, ValueError):
        return ast.Module([], [])


@functools.lru_cache(maxsize=64)
def lines_in_short_loops(lines: Sequence[str]) -> frozenset[int]:
    """Comprehensions too."""
    found: set[int] = set()
    for node in ast.walk(parse(lines)):
        if isinstance(node, (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)):
            found.update(_lines(node))
        elif (
            isinstance(node, ast.For)
            and sum(isinstance(inner, ast.stmt) for inner in ast.walk(node)) <= _SHORT_LOOP + 1
        ):
            found.update(_lines(node)[1:])
    return frozenset(found)


class _Loop:
    def __init__(self, tree: ast.Module, steps: Set[int], updates: Set[int]) -> None:
        nodes = list(ast.walk(tree))
        self._steps = {*steps, *(node.lineno for node in nodes if isinstance(node, ast.Call) and _is_step(node))}
        self._updates = {*updates, *(node.lineno for node in nodes if isinstance(node, ast.stmt) and _is_update(node))}

    def divide(self, block: Sequence[ast.stmt], acts: bool = False) -> Iterator[tuple[ast.stmt, str]]:
        """`acts` is whether a block around this one steps the env."""
        block = [statement for statement in block if not isinstance(statement, (*_Function, ast.ClassDef))]
        steps = [index for index, statement in enumerate(block) if not self._steps.isdisjoint(_lines(statement))]
        updates = [index for index, statement in enumerate(block) if not self._updates.isdisjoint(_lines(statement))]
        if steps or acts:
            phases = _around_steps(block, steps, [index for index in updates if index not in steps])
            yield from ((block[index], phase) for index, phase in phases.items())
        elif any(not _blocks(block[index]) for index in updates):
            yield from ((statement, BESIDE_UPDATE) for statement in block)
            yield from ((block[index], "update") for index in _up_to_optimizer(block))
        for index in steps or (() if acts else updates):
            for inner in _blocks(block[index]):
                yield from self.divide(inner, bool(steps))


def _around_steps(block: Sequence[ast.stmt], steps: list[int], updates: list[int]) -> dict[int, str]:
    phases = dict.fromkeys(updates, "update")
    if any(not isinstance(block[index], (ast.For, ast.While)) for index in steps):
        free = [index for index in range(len(block)) if index not in (*steps, *updates)]
        phases.update({index: "buffer_add" for index in free if _is_store(block[index])})
        for step in steps:
            for index in _feeding(block, step, [*steps, *updates]):
                phases.setdefault(index, "inference")
    for update in updates:
        feeding = [index for index in _feeding(block, update, steps) if phases.get(index, "update") == "update"]
        leading = range(min(feeding, default=update), update)
        phases.update({index: "update" for index in leading if phases.get(index) != "buffer_add"})
    phases.update({index: "update" for index in _up_to_optimizer(block) if index not in steps})
    for index in range(updates[-1] + 1, len(block)) if updates else ():
        if index not in steps and any(map(_AFTER_UPDATE.search, _words(block[index]))):
            phases.setdefault(index, "update")
    return phases


def _up_to_optimizer(block: Sequence[ast.stmt]) -> Iterator[int]:
    """The statements after a backward pass, up to the optimizer's step: they clip, scale or reduce gradients."""
    first = None
    for index, statement in enumerate(block):
        calls = [node for node in ast.walk(statement) if isinstance(node, ast.Call)]
        if first is not None and any(map(_is_optimizer_step, calls)):
            yield from range(first, index + 1)
            first = None
        elif first is None and "backward" in map(_called, calls) and not any(map(_is_optimizer_step, calls)):
            first = index + 1


def _feeding(block: Sequence[ast.stmt], user: int, limits: list[int]) -> Iterator[int]:
    """The statements whose results the one at `user` needs, back to the nearest of `limits`."""
    wanted = _names(block[user], ast.Load)
    for index in range(user - 1, max((limit for limit in limits if limit < user), default=-1), -1):
        if wanted & _assigned(block[index]):
            wanted |= _names(block[index], ast.Load)
            yield index


def _lines(statement: ast.stmt | ast.expr) -> range:
    return range(statement.lineno, (statement.end_lineno or statement.lineno) + 1)


def _blocks(statement: ast.stmt) -> list[list[ast.stmt]]:
    return [block for name in ("body", "orelse", "finalbody") if (block := getattr(statement, name, None))]


def _names(node: ast.AST, use: type[ast.expr_context]) -> set[str]:
    return {name.id for name in ast.walk(node) if isinstance(name, ast.Name) and isinstance(name.ctx, use)}


def _assigned(statement: ast.stmt) -> set[str]:
    items = [
        node for node in ast.walk(statement) if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store)
    ]
    if isinstance(statement, ast.Expr) and _is_store(statement):
        return _names(statement.value.func, ast.Load)  # type: ignore[attr-defined]
    return _names(statement, ast.Store).union(*(_names(item.value, ast.Load) for item in items))


def _words(node: ast.AST) -> list[str]:
    return [word for item in ast.walk(node) if (word := getattr(item, "id", None) or getattr(item, "attr", None))]


def _called(node: ast.AST | None) -> str:
    return "".join(_words(node.func)[:1]) if isinstance(node, ast.Call) else ""


def _is_step(call: ast.Call) -> bool:
    is_method = isinstance(call.func, ast.Attribute) and call.func.attr == "step"
    return is_method and bool(call.args) and not any(map(_NO_ENV.search, _words(call.func)))


def _is_optimizer_step(call: ast.Call) -> bool:
    return _called(call) == "step" and (not call.args or any(map(_OPTIMIZER.search, _words(call.func))))


def _is_update(statement: ast.stmt) -> bool:
    """JAX has no call that timers could meet, but an update returns the new state, unlike a dict's or a bar's."""
    if isinstance(statement, ast.Assign):
        return bool(_UPDATING.fullmatch(_called(_awaited(statement.value)))) and not _returns_new_buffer(statement)
    return isinstance(statement, ast.Expr) and _called(statement.value) == "backward"


def _awaited(value: ast.expr) -> ast.expr:
    """The `x` of `jax.block_until_ready(x)` or `x.block_until_ready()`, and any other value as it is."""
    if not isinstance(value, ast.Call) or _called(value) != "block_until_ready":
        return value
    return value.args[0] if value.args else getattr(value.func, "value", value)


def _returns_new_buffer(statement: ast.Assign) -> bool:
    """As `buffer = add(buffer, row)`, which is how JAX stores something."""
    target = statement.targets[0]
    if not isinstance(target, (ast.Name, ast.Attribute)) or _words(target)[0] not in _words(statement.value):
        return False
    called = [word for node in ast.walk(statement.value) for word in _called(node).split("_")]
    return bool(_BUFFER.search(_words(target)[0]) or _STORING.intersection(called))


def _is_store(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.Assign):
        targets = [item for target in statement.targets for item in getattr(target, "elts", [target])]
        return any(isinstance(target, ast.Subscript) for target in targets) or _returns_new_buffer(statement)
    return isinstance(statement, ast.Expr) and _called(statement.value).partition("_")[0] in _STORING

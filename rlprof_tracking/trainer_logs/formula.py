"""The arithmetic in a trainer's table, such as `{tokens} / ({seconds} * {gpus})`, where braces hold a logged key."""

from __future__ import annotations

import ast
import math
import operator
import re
from collections.abc import Callable, Mapping

#: A key in a formula, or a switch in a piece of advice.
IN_BRACES = re.compile(r"\{([^{}]+)\}")
_OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}

_Term = Callable[[Mapping[str, float]], float]


class Formula:
    """One or more ways to a figure. The first whose keys were all logged counts. A bare key is a formula too."""

    def __init__(self, texts: str | list[str]) -> None:
        self.keys: list[str] = []
        self._terms = [self._parse(text) for text in ([texts] if isinstance(texts, str) else texts)]

    def value(self, numbers: Mapping[str, float]) -> float | None:
        for term in self._terms:
            try:
                result = term(numbers)
            except (KeyError, ZeroDivisionError):
                continue
            if math.isfinite(result):
                return result
        return None

    def _parse(self, text: str) -> _Term:
        names: dict[str, str] = {}

        def as_name(key: re.Match[str]) -> str:
            name = f"key_{len(names)}"
            names[name] = key[1]
            return name

        source = IN_BRACES.sub(as_name, text if "{" in text else f"{{{text}}}")
        self.keys += names.values()
        try:
            return _term(ast.parse(source.strip(), mode="eval").body, names)
        except SyntaxError:
            raise ValueError(f"{text!r} is no formula; it may hold {{keys}}, numbers, + - * / and brackets") from None


def _term(node: ast.expr, names: Mapping[str, str]) -> _Term:
    match node:
        case ast.Name(id=name) if name in names:
            return operator.itemgetter(names[name])
        case ast.Constant(value=int() | float() as constant):
            return lambda numbers: constant
        case ast.BinOp() if type(node.op) in _OPERATORS:
            apply = _OPERATORS[type(node.op)]
            left = _term(node.left, names)
            right = _term(node.right, names)
            return lambda numbers: apply(left(numbers), right(numbers))
    raise SyntaxError

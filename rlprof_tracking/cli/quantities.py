"""Argument types for numbers as people write them: 50e6, 50M, 50_000_000."""

from __future__ import annotations

import math
import re
from argparse import ArgumentTypeError
from decimal import Decimal

_QUANTITY = re.compile(r"((?:\d+\.?\d*|\.\d+)(?:e[+-]?\d{1,3})?)([kmbg]?)", re.ASCII)
_SUFFIXES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9}
#: Within these, no product or ratio of a few quantities overflows.
_LEAST = Decimal("1e-12")
_MOST = Decimal("1e18")


def _parse(text: str) -> Decimal:
    match = _QUANTITY.fullmatch(text.strip().lower().replace("_", ""))
    if match is None:
        raise ArgumentTypeError(f"{text!r} is not a positive number such as 8, 2.5k, 50e6, 50M or 50_000_000")
    value = Decimal(match[1]) * _SUFFIXES[match[2]]
    if value and not _LEAST <= value <= _MOST:
        raise ArgumentTypeError(f"{text!r} is too {'large' if value > 1 else 'small'}")
    return value


def amount(text: str) -> float:
    return float(_parse(text))


def positive_amount(text: str) -> float:
    value = amount(text)
    if not value:
        raise ArgumentTypeError("must be above 0")
    return value


def count(text: str) -> int:
    value = _parse(text)
    if value != int(value):
        raise ArgumentTypeError(f"{text!r} is not a whole number")
    return int(value)


def positive_count(text: str) -> int:
    value = count(text)
    if not value:
        raise ArgumentTypeError("must be 1 or more")
    return value


def finite(text: str) -> float:
    """Of either sign."""
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not abs(value) <= float(_MOST):
        raise ArgumentTypeError(f"{text!r} is not a number such as 100 or -2.5")
    return value

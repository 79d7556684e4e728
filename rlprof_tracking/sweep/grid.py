"""The combinations of a sweep, and the command of each."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

MAX_RUNS = 10_000


@dataclass(frozen=True)
class Combination:
    settings: Mapping[str, str]
    words: tuple[str, ...]  #: the script and its arguments


def label_of(settings: Mapping[str, str]) -> str:
    return " ".join(f"{name}={value}" for name, value in settings.items())


def combine(sets: Sequence[str], template: Sequence[str], repeats: int) -> list[Combination]:
    """From texts such as "num_envs=1,8". The last one varies fastest. Raises `ValueError`, naming the text."""
    axes: dict[str, list[str]] = {}
    for text in sets:
        name, values = _parse(text)
        if name in axes:
            raise ValueError(f"--set names {name} twice; list its values together, as in {name}=a,b")
        if not any(f"{{{name}}}" in word for word in template):
            raise ValueError(f"the command has no {{{name}}}, so --set {name} would change nothing")
        axes[name] = values
    runs = math.prod(map(len, axes.values())) * repeats
    if runs > MAX_RUNS:
        raise ValueError(f"this sweep has {runs:,} runs; the most is {MAX_RUNS:,}")
    combinations = []
    for chosen in itertools.product(*axes.values()):
        settings = dict(zip(axes, chosen, strict=True))
        words = tuple(_fill(word, settings) for word in template)
        combinations.append(Combination(settings, words))
    return combinations


def _parse(text: str) -> tuple[str, list[str]]:
    name, found, listing = text.partition("=")
    if not found or not re.fullmatch(r"[^\W\d][\w.-]*", name):
        raise ValueError(f"--set takes NAME=VALUE,VALUE, got {text!r}")
    values = [value.replace("\\,", ",") for value in re.split(r"(?<!\\),", listing)]
    if "" in values:
        raise ValueError(f"--set {text} has an empty value")
    if len(set(values)) < len(values):
        raise ValueError(f"--set {text} has a value twice; for repeats use --repeats")
    return name, values


def _fill(word: str, settings: Mapping[str, str]) -> str:
    """In one pass, so that braces in a value stay text, as do braces around anything but a setting's name."""
    return re.sub(r"\{([^{}]+)\}", lambda match: settings.get(match[1], match[0]), word)

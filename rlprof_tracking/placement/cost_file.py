"""Reads a cost file, which may be written by hand, and names the place of any mistake in it."""

from __future__ import annotations

import difflib
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import inspect

from rlprof_tracking.placement.costs import PRECISIONS, Amount, Costs, Edge, Name, Op, Option
from rlprof_tracking.records.user_files import ContentError, parse_json, read_text

_PRECISION_NAMES = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}
_PRECISION_NAMES |= {name: name for name in PRECISIONS}
_OVERFLOW_HINT = '; mark an option that overflows with "overflow": true'
_OBJECTS = (inspect.StructType, inspect.DataclassType)

Units = Mapping[str, float | None]  #: each one's capacity


class _FileUnit(msgspec.Struct):
    capacity: Amount | None = None


class _FileEdge(msgspec.Struct, rename={"source": "from", "target": "to"}):
    source: Name
    target: Name
    ms: dict[str, Amount]
    calls: Amount = 1.0


class _File(msgspec.Struct):
    units: Annotated[dict[Name, _FileUnit], msgspec.Meta(min_length=1)]
    ops: Annotated[list[Op], msgspec.Meta(min_length=1)]
    edges: tuple[_FileEdge, ...] = ()
    max_error: Amount | None = None
    framework: Literal["sb3", "torch"] | None = None
    notes: tuple[str, ...] | str = ()


def read_costs(path: Path, warnings: list[str]) -> Costs:
    """Raises `ValueError` that names the file and the place in it. What was passed over is added to `warnings`."""
    try:
        # As floats, integers of any length are checked by their size alone.
        document = parse_json(read_text(path, warnings), parse_int=float, object_pairs_hook=_without_repeats)
        ignored: dict[str, str] = {}
        known = _known(document, inspect.type_info(_File), "$", ignored)
        file = msgspec.convert(known, _File)
        warnings += [f"the key {key!r:.60} of `{where}` is ignored" for key, where in ignored.items()]
        costs = _costs(file)
    except ValueError as error:
        hint = _OVERFLOW_HINT if str(error).endswith(".error`") else ""
        raise ValueError(f"{path}: {error}{hint}") from None
    warnings += dict.fromkeys(_doubts(costs))
    return costs


def _known(value: Any, shape: inspect.Type, where: str, ignored: dict[str, str]) -> Any:
    """`value` without null and unknown keys. An unknown key that looks like a slip for a missing one is refused."""
    if isinstance(value, list) and isinstance(shape, inspect.CollectionType):
        inner = shape.item_type
        return [_known(item, inner, f"{where}[{at}]", ignored) for at, item in enumerate(value)]
    if isinstance(value, dict) and isinstance(shape, inspect.DictType):
        inner = shape.value_type
        return {key: _known(value[key], inner, f"{where}.{key:.60}", ignored) for key in value}
    if not isinstance(value, dict) or not isinstance(shape, _OBJECTS):
        return value
    shapes = {field.encode_name: field.type for field in shape.fields}
    known = {}
    for key, item in value.items():
        if key not in shapes:
            if hint := _did_you_mean(key, shapes.keys() - value.keys()):
                raise ValueError(f"`{where}` has the unknown key {key!r:.60}{hint}")
            ignored.setdefault(key, where)
        elif item is not None:
            known[key] = _known(item, shapes[key], f"{where}.{key}", ignored)
    return known


def _costs(file: _File) -> Costs:
    units = {name: unit.capacity for name, unit in file.units.items()}
    names = _distinct((op.name for op in file.ops), "two operations are named")
    ops = []
    for op in file.ops:
        where = f"operation {op.name!r:.60}"
        if not op.options:
            raise ValueError(f"{where} has no options")
        options = (_option(each, units, f"{where}, options[{at}]") for at, each in enumerate(op.options))
        ops.append(replace(op, options=tuple(options)))
    edges = tuple(_edge(edge, units, names, f"edges[{at}]") for at, edge in enumerate(file.edges))
    notes = (file.notes,) if isinstance(file.notes, str) else file.notes
    return Costs(units, tuple(ops), edges, file.max_error, file.framework, notes)


def _option(option: Option, units: Units, where: str) -> Option:
    _check_listed(option.unit, units, f"{where}: unit", "units")
    if option.ms is None and not option.overflow:
        raise ValueError(f"{where} has no ms")
    precision = _PRECISION_NAMES.get(option.precision.lower(), option.precision)
    is_reference = precision == "fp32" and option.error is None
    return replace(option, precision=precision, error=0.0 if is_reference else option.error)


def _edge(edge: _FileEdge, units: Units, ops: Collection[str], where: str) -> Edge:
    _check_listed(edge.source, ops, f"{where}: from", "ops")
    _check_listed(edge.target, ops, f"{where}: to", "ops")
    pairs = [_pair(key, units, where) for key in edge.ms]
    _distinct(map(">".join, pairs), f"{where}: ms lists a pair twice:")
    ms = dict(zip(pairs, edge.ms.values(), strict=True))
    return Edge(edge.source, edge.target, edge.calls, ms)


def _pair(key: str, units: Units, where: str) -> tuple[str, str]:
    entry = f"{where}: {key!r:.60}"
    # A unit's own name may hold a ">".
    splits = [(key[:at], key[at + 1 :]) for at, char in enumerate(key[:1000]) if char == ">"]
    without_spaces = [(first.strip(), second.strip()) for first, second in splits]
    for candidates in (splits, without_spaces):
        pairs = [pair for pair in candidates if units.keys() >= set(pair)]
        if len(pairs) > 1:
            raise ValueError(f"{entry} can be read as two different pairs; rename a unit")
        if pairs:
            return pairs[0]
    raise ValueError(f"{entry} in ms must be two names from units joined by '>', such as 'cpu>cuda'")


def _doubts(costs: Costs) -> Iterable[str]:
    for op in costs.ops:
        for option in op.options:
            has_capacity = costs.units[option.unit] is not None
            if has_capacity and option.uses is None and not option.overflow:
                yield f"an option on {option.unit!r:.60} has no uses, so it takes none of that unit's capacity"
    for edge in costs.edges:
        for pair, ms in edge.ms.items():
            if pair[0] == pair[1] and ms:
                yield f"the time of {'>'.join(pair)!r:.60} is ignored: an edge within one unit is free"


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    _distinct((key for key, _ in pairs), "one object has two keys named")
    # Adding 0.0 turns -0.0 into 0.0.
    return {key: value + 0.0 if isinstance(value, float) else value for key, value in pairs}


def _distinct(names: Iterable[str], complaint: str) -> Collection[str]:
    counts = Counter(names)
    for name, count in counts.items():
        if count > 1:
            raise ContentError(f"{complaint} {name!r:.60}")
    return counts.keys()


def _check_listed(name: str, names: Collection[str], where: str, listing: str) -> None:
    if name not in names:
        hint = _did_you_mean(name, names)
        raise ValueError(f"{where} is {name!r:.60}, which is not in {listing}{hint}")


def _did_you_mean(word: str, names: Collection[str]) -> str:
    by_lower = {name.lower(): name for name in names}
    close = difflib.get_close_matches(word[:100].strip().lower(), by_lower, n=1, cutoff=0.75)
    return f"; did you mean {by_lower[close[0]]!r:.60}?" if close else ""

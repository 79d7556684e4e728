"""The content of a cost file: what each operation costs on each unit and in each precision."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Annotated, Any

import msgspec

PRECISIONS = ("fp32", "bf16", "fp16")  #: those that can be measured and applied; a file may name others

# The bound is far above any real time, count or capacity, and keeps sums of products finite.
Amount = Annotated[float, msgspec.Meta(ge=0, le=1e30)]
Name = Annotated[str, msgspec.Meta(min_length=1)]


@dataclass(frozen=True)
class Option:
    """One way to run an operation. One that overflows has neither `ms` nor `error` and is never chosen."""

    unit: Name
    precision: Name
    ms: Amount | None = None  #: of one call
    error: Amount | None = None  #: relative to FP32
    uses: Amount | None = None  #: of the unit's capacity
    overflow: bool = False
    output_error: Amount | None = None
    gradient_error: Amount | None = None


@dataclass(frozen=True)
class Op:
    name: Name
    calls: Amount = 1.0
    options: tuple[Option, ...] = ()


@dataclass(frozen=True)
class Edge:
    """Data that passes between two operations. It is free on one unit, and impossible for a pair not in `ms`."""

    source: str
    target: str
    calls: float
    ms: Mapping[tuple[str, str], float]  #: of one call, by the units of source and target

    def time_ms(self, source_unit: str, target_unit: str) -> float | None:
        if source_unit == target_unit:
            return 0.0
        ms = self.ms.get((source_unit, target_unit))
        return None if ms is None else self.calls * ms


@dataclass(frozen=True)
class Costs:
    units: Mapping[str, float | None]  #: each unit's capacity, if it has one
    ops: tuple[Op, ...]
    edges: tuple[Edge, ...] = ()
    max_error: float | None = None
    framework: str | None = None  #: "sb3" or "torch": decides which code applies a placement
    notes: tuple[str, ...] = ()  #: what could not be measured, and why

    def to_json(self) -> dict[str, Any]:
        ops = []
        for op in self.ops:
            options = [_stated(asdict(option)) for option in op.options]
            ops.append({"name": op.name, "calls": op.calls, "options": options})
        edges = [
            {
                "from": edge.source,
                "to": edge.target,
                "calls": edge.calls,
                "ms": {">".join(pair): ms for pair, ms in edge.ms.items()},
            }
            for edge in self.edges
        ]
        return {
            **_stated({"framework": self.framework, "max_error": self.max_error}),
            "units": {name: _stated({"capacity": capacity}) for name, capacity in self.units.items()},
            "ops": ops,
            "edges": edges,
            "notes": list(self.notes),
        }


def _stated(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None and value is not False}

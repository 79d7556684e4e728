"""What the reader of any store gives."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class LogRow(NamedTuple):
    """What one call of the trainer's logger wrote."""

    step: int | None
    metrics: Mapping[str, Any]  #: numbers, or as they were printed
    unix_ms: int = 0  #: 0 where the store keeps no time


@dataclass
class TrainerLog:
    """`rows` can be read once. The other fields are complete when that is done."""

    source: str  #: the argument that names it
    name: str
    rows: Iterable[LogRow] = ()  #: oldest first
    status: str = "finished"
    started_unix_ms: int = 0
    config: dict[str, Any] = field(default_factory=dict)  #: by dotted name
    gpu_readings: dict[str, list[tuple[int, float]]] = field(default_factory=dict)  #: Unix ms and percent, by GPU
    notes: list[str] = field(default_factory=list)

    def add_reading(self, gpu: str, unix_ms: int, util_pct: object) -> None:
        if isinstance(util_pct, (int, float)) and 0 <= util_pct <= 100:
            self.gpu_readings.setdefault(gpu, []).append((unix_ms, util_pct))


class LoggedScalar(NamedTuple):
    unix_ms: int
    step: int
    key: str
    value: float


def rows_of(scalars: Iterable[LoggedScalar]) -> Iterator[LogRow]:
    """For a store that keeps each number by itself: a row ends where the step changes or a key comes again."""
    metrics: dict[str, float] = {}
    last = LoggedScalar(0, 0, "", 0)
    for scalar in scalars:
        if metrics and (scalar.step != last.step or scalar.key in metrics):
            yield LogRow(last.step, metrics, last.unix_ms)
            metrics = {}
        metrics[scalar.key] = scalar.value
        last = scalar
    if metrics:
        yield LogRow(last.step, metrics, last.unix_ms)


def flattened(tree: Mapping[str, Any], separator: str) -> dict[str, Any]:
    flat = {}
    for name, value in tree.items():
        if isinstance(value, dict):
            flat.update({f"{name}{separator}{key}": leaf for key, leaf in flattened(value, separator).items()})
        else:
            flat[str(name)] = value
    return flat

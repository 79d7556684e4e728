"""What is known about a run besides its windows: the content of `run.json`."""

from __future__ import annotations

import numbers
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from types import NoneType
from typing import Any

from rlprof_tracking.records.keys import safe_name

FORMAT_VERSION = 1
STATUSES = ("running", "finished", "stopped", "interrupted", "failed")


@dataclass
class RunMeta:
    """Filled in while the run goes on. A writer replaces a field whole, since another thread may be reading it."""

    name: str = ""
    status: str = "running"
    started_unix_ms: int = 0
    framework: str = "loop"  #: "sb3", "lightning" or "loop"
    device: str = "cpu"
    cores: float = 1.0  #: usable, by affinity and cgroup quota
    world_size: int = 1
    counts_steps: bool = True  #: false for a loop that neither watches an env nor calls `step`
    gpus: list[dict[str, Any]] = field(default_factory=list)  #: index, name, uuid
    #: `n_envs`, `kind` ("single", "serial", "subprocess" or "native"), `id`, `layers` (outermost first),
    #: `vector_layer`, `base_layers` and `observation_bytes`; empty without an env
    env: dict[str, Any] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)  #: algorithm, seed, env_id, hyperparameters
    versions: dict[str, str] = field(default_factory=dict)
    slurm: dict[str, str] = field(default_factory=dict)
    tags: dict[str, str] = field(default_factory=dict)
    budget: dict[str, float] = field(default_factory=dict)
    target: dict[str, int] = field(default_factory=dict)  #: the `env_steps` or `updates` at which the run would end
    notes: list[str] = field(default_factory=list)  #: what could not be measured, and why
    trackers: dict[str, dict[str, Any]] = field(default_factory=dict)  #: where each tracker's copy of the run is

    @property
    def on_gpu(self) -> bool:
        return self.device != "cpu"

    def to_json(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **asdict(self)}

    @classmethod
    def from_json(cls, data: object) -> RunMeta:
        """The inverse of `to_json`. Raises `ValueError` for anything else."""
        if not isinstance(data, dict) or not isinstance(data.get("format_version"), int):
            raise ValueError("it has no format_version")
        if data["format_version"] > FORMAT_VERSION:
            raise ValueError(
                f"it has format {data['format_version']} and this release reads up to format {FORMAT_VERSION}; "
                "upgrade rlprof_tracking"
            )
        meta = cls()
        for name, default in vars(meta).copy().items():
            value = data.get(name, default)
            if not _fits(name, value, (int, float) if isinstance(default, float) else type(default)):
                raise ValueError(f"{name} has a wrong value")
            setattr(meta, name, value)
        if meta.status not in STATUSES:
            raise ValueError(f"its status is {meta.status!r}")
        return meta


_ITEMS: dict[str, Any] = {
    "gpus": dict, "trackers": dict, "budget": (int, float), "target": int, "notes": str, "tags": str, "versions": str,
    "slurm": str, "settings": (str, int, float),
}  # fmt: skip
_ENV: dict[str, Any] = {
    "n_envs": int, "kind": str, "id": (str, NoneType), "layers": list, "vector_layer": (str, NoneType),
    "base_layers": list, "observation_bytes": (int, NoneType),
}  # fmt: skip


def _fits(name: str, value: Any, kind: Any) -> bool:
    if not isinstance(value, kind):
        return False
    if name == "env":
        return all(_fits(key, item, _ENV.get(key, object)) for key, item in value.items())
    if isinstance(value, (list, dict)):
        items = value.values() if isinstance(value, dict) else value
        return all(_fits("", item, _ITEMS.get(name, str if name.endswith("layers") else object)) for item in items)
    return not isinstance(value, (int, float)) or abs(value) < 1e100


def plain_settings(settings: Mapping[str, object]) -> dict[str, Any]:
    """The numbers, flags and strings among `settings`, as JSON holds them, under names that trackers accept."""
    plain: dict[str, Any] = {}
    for name, value in settings.items():
        if isinstance(value, (str, bool)):
            plain[safe_name(name)] = value
        elif isinstance(value, numbers.Integral):
            plain[safe_name(name)] = int(value)
        elif isinstance(value, numbers.Real) and abs(float(value)) < 1e100:
            plain[safe_name(name)] = float(value)
    return plain

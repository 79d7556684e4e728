"""What is known about a run besides its windows: the content of `run.json`."""

from __future__ import annotations

import numbers
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, TypedDict

import msgspec

from rlprof_tracking.records.keys import safe_name
from rlprof_tracking.records.redaction import redact_setting, redact_tags

FORMAT_VERSION = 1
STATUSES = ("running", "finished", "stopped", "interrupted", "failed")
#: A run that ended so fails a check, whatever its figures.
BROKEN_STATUSES = ("interrupted", "failed")
_LARGEST = 1e100


class _EnvFacts(TypedDict, total=False):
    """The keys of `RunMeta.env`."""

    n_envs: int
    kind: str  #: "single", "serial", "subprocess" or "native"
    id: str | None
    layers: list[str]  #: outermost first
    vector_layer: str | None
    base_layers: list[str]
    observation_bytes: int | None


@dataclass
class RunMeta:
    """Filled in while the run goes on. A writer replaces a field whole, since another thread may be reading it."""

    name: str = ""
    status: str = "running"
    started_unix_ms: int = 0
    framework: str = "loop"  #: "sb3", "lightning" or "loop"
    #: Its times are those of the trainer's own timers. Nothing is known of its CPUs, and `cores` is 0.
    timed_by_trainer: bool = False
    read_from: str = ""  #: the log of a run that was never profiled
    script: str = ""  #: its file's name
    git_commit: str = ""
    device: str = "cpu"
    cores: float = 1.0  #: usable, by affinity and cgroup quota
    world_size: int = 1
    counts_steps: bool = True  #: false for a loop that neither watches an env nor calls `step`
    gpus: list[dict[str, Any]] = field(default_factory=list)  #: index, name, uuid
    env: dict[str, Any] = field(default_factory=dict)  #: see `_EnvFacts`; empty without an env
    #: algorithm, seed, env_id, hyperparameters
    settings: dict[str, str | bool | int | float] = field(default_factory=dict)
    advice: dict[str, str] = field(default_factory=dict)  #: by the id of a finding, in the framework's own words
    versions: dict[str, str] = field(default_factory=dict)
    slurm: dict[str, str] = field(default_factory=dict)
    tags: dict[str, str] = field(default_factory=dict)
    budget: dict[str, float] = field(default_factory=dict)
    target: dict[str, int] = field(default_factory=dict)  #: the `env_steps` or `updates` at which the run would end
    target_return: float | None = None
    price_per_hour: float | None = None
    interval_s: float = 10.0  #: how long a window is, unless something closes it early
    notes: list[str] = field(default_factory=list)  #: what could not be measured, and why
    trackers: dict[str, dict[str, Any]] = field(default_factory=dict)  #: where each tracker's copy of the run is

    @property
    def total_cores(self) -> float:
        """The usable ones of all ranks."""
        return self.cores * self.world_size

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
        # msgspec leaves the defaults on the class, where `vars` misses them, so the result is built anew.
        meta = replace(msgspec.convert(data, cls))
        msgspec.convert(meta.env, _EnvFacts)  # only checked, so that keys of a later release are kept
        _check_sizes(vars(meta))
        if meta.status not in STATUSES:
            raise ValueError(f"its status is {meta.status!r}")
        # Releases up to 0.2.0 stored these as they were given.
        meta.settings = {name: redact_setting(name, value) for name, value in meta.settings.items()}
        meta.tags = redact_tags(meta.tags)
        return meta


def _check_sizes(value: object) -> None:
    if isinstance(value, (dict, list)):
        for item in value.values() if isinstance(value, dict) else value:
            _check_sizes(item)
    elif isinstance(value, (int, float)) and not abs(value) < _LARGEST:
        raise ValueError(f"it holds a number beyond {_LARGEST:g}")


def plain_settings(settings: Mapping[str, object]) -> dict[str, Any]:
    """The numbers, flags and strings among `settings`, as JSON holds them, under names that trackers accept.

    Secrets are hidden.
    """
    plain: dict[str, Any] = {}
    for name, given in settings.items():
        value = redact_setting(name, given) if isinstance(given, (str, numbers.Real)) else None
        if isinstance(value, (str, bool)):
            plain[safe_name(name)] = value
        elif isinstance(value, numbers.Integral):
            plain[safe_name(name)] = int(value)
        elif isinstance(value, numbers.Real) and abs(float(value)) < _LARGEST:
            plain[safe_name(name)] = float(value)
    return plain

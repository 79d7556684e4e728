"""What trackers are told: which run it is, the figures of each window, and now and then the whole run so far."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

#: Keys of a window, without a prefix, whose figure is that of the run up to it.
SO_FAR = ("episode_return", "max_speedup")


@dataclass(frozen=True)
class RunInfo:
    """The run that a tracker is about to receive."""

    name: str
    run_dir: Path
    params: Mapping[str, Any] = field(default_factory=dict)  #: keys are complete, such as "rlprof/seed"
    tags: Mapping[str, str] = field(default_factory=dict)
    #: By tracker name, the `location` that it had for this run before, if the run is resumed or pushed.
    locations: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    id: str = ""  #: tells the run from others of the same name, and stays when it is resumed
    started_unix_ms: int = 0  #: 0 if it is not known


@dataclass(frozen=True)
class Update:
    """One window's figures, under their complete keys."""

    index: int  #: counts the run's updates from 0
    step: int
    unix_ms: int
    metrics: Mapping[str, float] = field(default_factory=dict)
    texts: Mapping[str, str] = field(default_factory=dict)
    alerts: tuple[Mapping[str, Any], ...] = ()
    highest_step: int = 0  #: so far; `step` goes back when the framework's own count does


@dataclass(frozen=True)
class Snapshot:
    """The whole run so far. Each one replaces the one before."""

    status: str
    step: int
    highest_step: int
    unix_ms: int
    metrics: Mapping[str, float]  #: of the whole run, under their complete keys
    texts: Mapping[str, str]  #: those of an update, and the findings and the status
    files: Mapping[str, str]  #: the report and the summary, by name; none at the end, when `close` brings all files
    urgent: bool = False  #: it is to be shown whole, whatever that costs
    #: The keys that the tracker was given earlier and that the run no longer has. Their old values must not show.
    withdrawn_metrics: Sequence[str] = ()
    withdrawn_texts: Sequence[str] = ()

"""The protocol that a tracker follows, and what our three trackers have in common."""

from __future__ import annotations

import importlib.util
import itertools
import shlex
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, TypeVar, runtime_checkable

from rlprof_tracking.records.keys import PREFIX
from rlprof_tracking.records.update import RunInfo, Snapshot, Update

Value = TypeVar("Value")


@runtime_checkable
class Tracker(Protocol):
    """All that a tracker of the user's needs.

    It is called from one background thread. A method that raises is called again later, with the same data.
    """

    def open(self, run: RunInfo) -> None: ...

    def send(self, updates: Sequence[Update]) -> None: ...

    def close(self, status: str, files: Sequence[Path]) -> None: ...


class FullTracker(Tracker):
    """All that the profiler asks of a tracker, with defaults. `as_full` makes one of any `Tracker`.

    The calls come in this order: `prepare`, `open`, `recall`, then any number of `describe`, `send` and
    `take_snapshot`, and `close`.
    """

    name: str
    #: Whether the user's run takes nothing more once they have ended it.
    ends_for_good = False

    @property
    def location(self) -> dict[str, Any]:
        """Where the tracker keeps this run. It is stored in `run.json`, so it holds no credential."""
        return {}

    @property
    def users_run(self) -> str | None:
        """Names the run of the user's that it joins, if any."""
        return None

    def users_ends(self) -> list[tuple[Any, object]]:
        """The functions by which the user ends their run, each with the argument that names it."""
        return []

    def carry_on(self, later: FullTracker) -> bool:
        """Whether `later`, which was chosen at a later start, leads to the same run."""
        return later is self

    def prepare(self, run: RunInfo, adopt: bool = False) -> None:
        """Find the run's place, and do the slow set-up. `adopt` is for a run that has ended and is being pushed."""

    def updates_kept(self, earlier: Mapping[str, Any]) -> int | None:
        """How many updates it has, given the location that was stored; `None` if it is now somewhere else."""
        return delivered_at(earlier, self.location)

    def recall(self, earlier: Callable[[], Iterable[Update]]) -> None:
        """Is offered a function that gives the updates which it has already."""

    def describe(self, run: RunInfo) -> None:
        """The run's params or tags have changed since `open`."""

    def take_snapshot(self, snapshot: Snapshot) -> None:
        """Show the run so far."""


class _UsersTracker(FullTracker):
    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker
        self.name = str(getattr(tracker, "name", type(tracker).__name__))

    def carry_on(self, later: FullTracker) -> bool:
        return isinstance(later, _UsersTracker) and later._tracker is self._tracker

    def open(self, run: RunInfo) -> None:
        self._tracker.open(run)

    def send(self, updates: Sequence[Update]) -> None:
        self._tracker.send(updates)

    def close(self, status: str, files: Sequence[Path]) -> None:
        self._tracker.close(status, files)


def as_full(tracker: Tracker) -> FullTracker:
    return tracker if isinstance(tracker, FullTracker) else _UsersTracker(tracker)


def name_of(tracker: Tracker) -> str:
    return as_full(tracker).name


def delivered_at(earlier: Mapping[str, Any], place: Mapping[str, Any]) -> int | None:
    """How many updates the stored location `earlier` counts, if it is at `place`."""
    delivered = earlier.get("delivered")
    is_there = all(earlier.get(key) == value for key, value in place.items())
    return delivered if is_there and isinstance(delivered, int) else None


class TrackerGone(Exception):
    """The tracker will take nothing more, so retrying is useless."""


class TrackerOff(TrackerGone):
    """The user has switched the tracker off, which is no fault."""


class NotYet(Exception):
    """The tracker waits for the user to open their run, which is no fault until our run ends."""


def prefixes() -> Iterator[str]:
    """For the keys of the first run that is profiled into a run of the user's, of the second, and so on."""
    yield PREFIX
    for number in itertools.count(2):
        yield f"{PREFIX[:-1]}-{number}/"


def under(prefix: str, values: Mapping[str, Value]) -> dict[str, Value]:
    """`values` with `prefix` in place of the usual one."""
    return {prefix + key.removeprefix(PREFIX): value for key, value in values.items()}


def params_and_tags(run: RunInfo) -> dict[str, Any]:
    return {**run.params, **{f"{PREFIX}tag/{key}": value for key, value in run.tags.items()}}


def push_command(run_dir: Path, name: str) -> str:
    return f"rlprof push {shlex.quote(str(run_dir.absolute()))} --tracker {name}"


def require(name: str) -> None:
    is_installed = sys.modules[name] is not None if name in sys.modules else importlib.util.find_spec(name) is not None
    if not is_installed:
        raise ImportError(f"the {name} tracker needs {name}: pip install {name} (or install the extra [{name}])")

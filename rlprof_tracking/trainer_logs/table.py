"""A trainer's table: what its logged keys mean. Ours lie in `tables/`, and a user's is a file of the same form."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec

from rlprof_tracking.records.keys import safe_name
from rlprof_tracking.records.user_files import read_text
from rlprof_tracking.trainer_logs.formula import Formula

_TABLES = Path(__file__).with_name("tables")
#: Trainers move these phases into the step and out of it from version to version. Where only one of the first two
#: lies inside, it is the checkpoint.
MOVABLE_PHASES = ("checkpoint", "eval", "logging", "other")
_FIGURES = ("gpus", "env_steps", "tokens", "reward", "longest_to_mean")
#: Such as `0.2`, `'0.2'`, `np.float64(0.2)` or `tensor(0.2, device='cuda:0')`.
_PRINTED_NUMBER = re.compile(r"""(?:[\w.]+\(|['"])?([-+]?\d+\.?\d*(?:[eE][-+]?\d+)?)""")
#: Beyond any real figure, and small enough that sums of them fit a window.
_LARGEST = 1e15


class Timer(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A key that holds seconds."""

    phase: str  #: or "phase/part"; it gets the time that no timer within this one claims
    within: str = ""  #: the timer that this one lies in; the step, if that one is not named or not logged
    outside: bool = False  #: never part of the step
    overlaps: bool = False  #: may run beside the step, so that it counts only as far as there is room for it
    also_within: str = ""  #: another timer that calls this one, and keeps the time of those calls
    phase_if: dict[str, str] = {}  #: another phase, by the setting that must be true for it


class _TableFile(msgspec.Struct, forbid_unknown_fields=True):
    """The TOML file. `docs/unprofiled.md` describes the fields."""

    name: str
    timers: dict[str, str | Timer]
    step: str = ""
    step_number: str = ""
    marks: list[str] = []
    aliases: dict[str, str] = {}
    per_call: bool = False
    other_process_marks: list[str] = []
    other_process_repeats: list[str] = []
    figures: dict[str, str | list[str]] = {}
    settings: list[str] = []
    advice: dict[str, str | list[str]] = {}
    notes: list[str] = []


@dataclass(frozen=True)
class TrainerTable:
    file: _TableFile
    timers: Mapping[str, Timer]  #: in the order in which they get their places
    figures: Mapping[str, Formula]
    #: Gives the table's name for a logged key, or "" if the table has no use for it.
    own_key: Callable[[str], str]

    @property
    def name(self) -> str:
        return self.file.name

    @property
    def marks(self) -> list[str]:
        """The keys by which the trainer is recognised."""
        return self.file.marks or list(self.timers)

    def pick(self, metrics: Mapping[str, object]) -> dict[str, float]:
        """The numbers that the table reads, under its own keys."""
        numbers = {}
        for logged_key in filter(self.own_key, metrics):
            if (number := as_number(metrics[logged_key])) is not None:
                numbers[self.own_key(logged_key)] = number
        if not numbers.keys().isdisjoint(self.file.other_process_marks):
            for key in self.file.other_process_repeats:
                numbers.pop(key, None)
        return numbers

    def under(self, config: Mapping[str, object]) -> TrainerTable:
        """The table for a run with these settings, which are under dotted names."""
        timers = dict(self.timers)
        for key, timer in self.timers.items():
            for setting, phase in timer.phase_if.items():
                if str(config.get(setting)).lower() == "true":
                    timers[key] = msgspec.structs.replace(timer, phase=phase)
        return replace(self, timers=timers)


def as_number(value: Any) -> float | None:
    """A logged value as a finite number, also if it was printed. A flag is 1 or 0."""
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        printed = _PRINTED_NUMBER.match(value) if isinstance(value, str) else None
        if printed is None:
            return None
        number = float(printed[1])
    return number if abs(number) < _LARGEST else None


@functools.cache
def known_tables() -> tuple[TrainerTable, ...]:
    return tuple(_read_table(path) for path in sorted(_TABLES.glob("*.toml")))


def tables_for(trainer: str | None) -> tuple[TrainerTable, ...]:
    """Those to look for in a log: that of `trainer`, or without one all that are known."""
    return (find_table(trainer),) if trainer else known_tables()


def find_table(trainer: str) -> TrainerTable:
    """`trainer` is the name of a known one, or a TOML file. Raises `ValueError` for anything else."""
    for table in known_tables():
        if _spelling(table.name) == _spelling(trainer):
            return table
    path = Path(trainer).expanduser()
    if path.suffix == ".toml" or path.is_file():
        return _read_table(path)
    names = ", ".join(table.name for table in known_tables())
    raise ValueError(f"unknown trainer {trainer!r}; choose from {names}, or name a TOML file")


def _spelling(name: str) -> str:
    return re.sub(r"[-_]", "", name).lower()


def _read_table(path: Path) -> TrainerTable:
    try:
        return _table_of(msgspec.toml.decode(read_text(path, []), type=_TableFile))
    except (ValueError, msgspec.DecodeError, re.error) as error:
        raise ValueError(f"{path} is not a trainer's table: {error}") from None


def _table_of(file: _TableFile) -> TrainerTable:
    timers = {key: Timer(timer) if isinstance(timer, str) else timer for key, timer in file.timers.items()}
    _check_timers(timers, file.step)
    for pattern, replacement in file.aliases.items():
        re.sub(pattern, replacement, "")
    if unknown := [name for name in file.figures if name not in _FIGURES]:
        raise ValueError(f"{unknown[0]!r} is no figure; choose from {', '.join(_FIGURES)}")
    figures = {name: Formula(file.figures.get(name, [])) for name in _FIGURES}
    keys = {file.step, file.step_number, *timers, *file.marks, *file.other_process_marks}
    keys.update(key for formula in figures.values() for key in formula.keys)
    in_order = dict(sorted(timers.items(), key=lambda item: _turn(item[1])))

    @functools.lru_cache(maxsize=2**14)
    def own_key(key: str) -> str:
        for pattern, replacement in file.aliases.items():
            key = re.sub(pattern, replacement, key)
        return key if key in keys else ""

    return TrainerTable(file, in_order, figures, own_key)


def _check_timers(timers: Mapping[str, Timer], step: str) -> None:
    if not timers:
        raise ValueError("it has no timers")
    if step in timers:
        raise ValueError(f"{step!r} is the step, so it cannot be among the timers too")
    for key, timer in timers.items():
        for phase in (timer.phase, *timer.phase_if.values()):
            if any(safe_name(word) != word for word in phase.split("/", 1)):
                raise ValueError(f"{phase!r} cannot name a phase; use letters, digits and underscores")
        chain = [key]
        while (outer := timers[chain[-1]].within) not in ("", step):
            if outer not in timers:
                raise ValueError(f"{chain[-1]!r} is within {outer!r}, which is not among the timers")
            if outer in chain:
                raise ValueError(f"{outer!r} lies within itself")
            chain.append(outer)


def _turn(timer: Timer) -> int:
    """Timers that surely lie inside take their room first, then those that may, then those that fill what is left."""
    if timer.overlaps:
        return len(MOVABLE_PHASES) + 1
    if timer.phase in MOVABLE_PHASES and not timer.within:
        return MOVABLE_PHASES.index(timer.phase) + 1
    return 0

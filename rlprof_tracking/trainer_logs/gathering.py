"""From a log's rows to its steps: recognises the trainer, and gathers what belongs to one step."""

from __future__ import annotations

from collections import Counter, OrderedDict, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, filterfalse, islice

from rlprof_tracking.trainer_logs.log import LogRow
from rlprof_tracking.trainer_logs.steps import is_movable
from rlprof_tracking.trainer_logs.table import TrainerTable

#: So many steps stay open, since another process may still log its part of them.
_OPEN_STEPS = 1024


class NoTimersError(ValueError):
    """The log holds no timer of any trainer that was looked for."""

    @classmethod
    def of(cls, source: str, tables: Sequence[TrainerTable]) -> NoTimersError:
        sought = ", ".join(f"{table.marks[0]} ({table.name})" for table in tables)
        return cls(
            f"{source} has no whole step with a trainer's timers; looked for {sought}. "
            "For another trainer, give its table with --trainer FILE.toml"
        )


@dataclass
class LoggedStep:
    number: int
    numbers: dict[str, float]  #: under the table's keys
    unix_ms: int
    updates: int = 1  #: 0 for an evaluation or a checkpoint that was logged by itself


def recognise(
    source: str, rows: Iterable[LogRow], tables: Sequence[TrainerTable]
) -> tuple[TrainerTable, Iterator[LogRow]]:
    """The log's trainer, and the rows again. They raise `ValueError` if a second trainer turns up in them."""
    found: dict[str, tuple[TrainerTable, str]] = {}
    seen_keys: set[str] = set()

    def watched() -> Iterator[LogRow]:
        for row in rows:
            for key in filterfalse(seen_keys.__contains__, row.metrics):
                seen_keys.add(key)
                for table in tables:
                    if table.own_key(key) in table.marks:
                        found.setdefault(table.name, (table, key))
            if len(found) > 1:
                both = " and ".join(f"{name} ({key})" for name, (_, key) in found.items())
                raise ValueError(f"{source} has the timers of {both}; choose one with --trainer")
            yield row

    remaining = watched()
    earlier: deque[LogRow] = deque(maxlen=_OPEN_STEPS)
    for row in remaining:
        earlier.append(row)
        for table, _ in found.values():
            return table, chain(earlier, remaining)
    raise NoTimersError.of(source, tables)


def whole_steps(table: TrainerTable, rows: Iterable[LogRow]) -> Iterator[LoggedStep]:
    """Each step once. One that was trained again after a restart has other times, and comes again."""
    if table.file.per_call:
        yield from _with_updates(_summed_calls(table, rows))
        return
    fingerprints: set[int] = set()
    has_step_timer = False
    for step in _joined_rows(table, rows):
        fingerprint = hash((step.number, *sorted(_times(table, step.numbers).values())))
        if fingerprint in fingerprints:
            continue
        fingerprints.add(fingerprint)
        if table.file.step in step.numbers:
            has_step_timer = True
        elif all(is_movable(table.timers[key]) for key in step.numbers if key in table.timers):
            step.updates = 0
        elif has_step_timer:  # the job ended before it had logged the rest
            continue
        yield step


def _times(table: TrainerTable, numbers: dict[str, float]) -> dict[str, float]:
    return {key: value for key, value in numbers.items() if key in table.timers or key == table.file.step}


def _joined_rows(table: TrainerTable, rows: Iterable[LogRow]) -> Iterator[LoggedStep]:
    open_steps: OrderedDict[int, LoggedStep] = OrderedDict()
    number = 0
    for row in rows:
        numbers = table.pick(row.metrics)
        if not numbers:
            continue
        number = int(numbers.get(table.file.step_number, number + 1 if row.step is None else row.step))
        if number in open_steps and _is_another_try(table, open_steps[number].numbers, numbers):
            while number in open_steps:
                yield open_steps.popitem(last=False)[1]
        step = open_steps.setdefault(number, LoggedStep(number, {}, row.unix_ms))
        step.numbers.update(numbers)
        if row.unix_ms and _times(table, numbers):
            step.unix_ms = row.unix_ms
        if len(open_steps) > _OPEN_STEPS:
            yield open_steps.popitem(last=False)[1]
    yield from open_steps.values()


def _is_another_try(table: TrainerTable, earlier: dict[str, float], later: dict[str, float]) -> bool:
    return any(earlier.get(key, seconds) != seconds for key, seconds in _times(table, later).items())


def _summed_calls(table: TrainerTable, rows: Iterable[LogRow]) -> Iterator[LoggedStep]:
    """For a trainer that logs each call as it returns. Its other figures come every few steps, and close them."""
    seconds: Counter[str] = Counter()
    unplaced: Counter[str] = Counter()  # calls that either of two timers may have made
    step: LoggedStep | None = None
    number = 0
    for row in rows:
        numbers = table.pick(row.metrics)
        logged_number = numbers.pop(table.file.step_number, row.step)
        calls = {key: numbers.pop(key) for key in list(numbers) if key in table.timers}
        if numbers and step is None and seconds:
            number = number + 1 if logged_number is None else int(logged_number)
            step = LoggedStep(number, dict(seconds), row.unix_ms)
            seconds.clear()
        if step is not None:
            step.numbers.update(numbers)
            if calls:
                yield step
                step = None
        _add_calls(table, calls, seconds, unplaced)
    if step is not None:
        yield step
    elif seconds:
        yield LoggedStep(number, dict(seconds), row.unix_ms, updates=0)


def _add_calls(table: TrainerTable, calls: dict[str, float], seconds: Counter[str], unplaced: Counter[str]) -> None:
    """An inner call returns before the outer one, so the next outer timer is the one that made it."""
    for key, value in calls.items():
        total = unplaced if table.timers[key].also_within else seconds
        total.update({key: value})
    for key in list(unplaced):
        timer = table.timers[key]
        if timer.within in calls:
            seconds[key] += unplaced.pop(key)
        elif timer.also_within in calls:
            del unplaced[key]


def _with_updates(steps: Iterator[LoggedStep]) -> Iterator[LoggedStep]:
    """Each covers the steps since the one before. After a start or a restart, that is the usual distance."""
    first = list(islice(steps, 2))
    if not first:
        return
    distance = max(first[-1].number - first[0].number, 0) or first[0].number
    earlier = max(first[0].number - distance, 0)
    for step in chain(first, steps):
        if step.updates:
            distance = step.number - earlier if step.number > earlier else distance
            step.updates = max(distance, 1)
            earlier = step.number
        yield step

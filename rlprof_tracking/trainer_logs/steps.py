"""One logged step as a window. Pure, so that a stored log and a running trainer are read alike.

window = window_of(find_table("verl"), {"timing_s/step": 30.0, "timing_s/gen": 20.0}, gpus=8)
"""

from __future__ import annotations

from collections.abc import Mapping

from rlprof_tracking.records.returns import EPISODES_IN_MEAN, ReturnPoint
from rlprof_tracking.records.window import Window
from rlprof_tracking.trainer_logs.table import MOVABLE_PHASES, Timer, TrainerTable

_NS_PER_S = 1e9
#: Printed times are rounded, so a timer fits if there is room for this much of it.
_FITS = 0.98
#: A timer beyond this, about four months, holds something other than a duration.
_LONGEST_S = 1e7
_MOST_GPUS = 2**17


def gpu_count(table: TrainerTable, numbers: Mapping[str, float]) -> int | None:
    count = table.figures["gpus"].value(numbers)
    return round(count) if count is not None and 0.5 < count < _MOST_GPUS else None


def window_of(table: TrainerTable, numbers: Mapping[str, float], gpus: int | None, updates: int = 1) -> Window | None:
    """`None` if the numbers, which are under the table's keys, hold no time.

    The step's time and the tokens are means over `updates` steps. `step` and `unix_ms` are left to the caller.
    """
    phase_ns: dict[str, int] = {}
    part_ns: dict[str, int] = {}
    for name, seconds in _own_seconds(table, numbers, updates):
        if time_ns := round(seconds * _NS_PER_S):
            phase, _, part = name.partition("/")
            phase_ns[phase] = phase_ns.get(phase, 0) + time_ns
            if part:
                part_ns[name] = part_ns.get(name, 0) + time_ns
    wall_ns = sum(phase_ns.values())
    if not wall_ns:
        return None
    figures = table.figures
    env_steps = _count(figures["env_steps"].value(numbers))
    reward = figures["reward"].value(numbers)
    longest_to_mean = max(figures["longest_to_mean"].value(numbers) or 1, 1)
    return Window(
        wall_ns=wall_ns,
        env_steps=env_steps,
        updates=updates,
        tokens=_count(figures["tokens"].value(numbers)) * updates,
        tail_ns=round(phase_ns.get("generation", 0) * (1 - 1 / longest_to_mean)),
        gpu_held_ns=wall_ns * (gpus or 0),
        phase_ns=phase_ns,
        phase_calls={phase: max(updates, 1) for phase in phase_ns if phase != "other"},
        part_ns=part_ns,
        # The trainer's mean is of a whole batch, so it weighs as much as a full mean of ours.
        returns=() if reward is None else (ReturnPoint(wall_ns, env_steps, EPISODES_IN_MEAN, reward),),
    )


def _count(value: float | None) -> int:
    return round(value) if value is not None and 0 < value < 2**48 else 0


def _own_seconds(table: TrainerTable, numbers: Mapping[str, float], updates: int) -> list[tuple[str, float]]:
    """Each timer's phase, and its time without that of the timers within it. What the step has left is `other`."""
    step = table.file.step
    logged = {key: numbers[key] for key in table.timers if key in numbers and 0 < numbers[key] < _LONGEST_S}
    left = dict(logged)
    if 0 < numbers.get(step, 0) < _LONGEST_S:
        left[step] = numbers[step] * updates
    for key, seconds in logged.items():
        timer = table.timers[key]
        outer = timer.within if timer.within in left else step
        if timer.outside or outer not in left:
            continue
        room = max(left[outer], 0)
        if timer.overlaps and seconds > room:
            left[key] -= seconds - room
            left[outer] -= room
        elif room >= _FITS * seconds or not is_movable(timer):
            left[outer] -= seconds
    return [(table.timers[key].phase if key != step else "other", max(seconds, 0)) for key, seconds in left.items()]


def is_movable(timer: Timer) -> bool:
    """Whether it lies outside a step that has no room for it."""
    return timer.outside or (timer.phase in MOVABLE_PHASES and not timer.within and not timer.overlaps)

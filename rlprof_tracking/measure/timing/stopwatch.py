"""The stopwatch of one thread: at every moment, its time runs in exactly one section.

    outer = stopwatch.section
    stopwatch.enter(span)       # books the time so far to `outer`
    ...
    stopwatch.switch_to(outer)  # books it to the span's section

Only that thread writes, and it only adds to totals, so it takes no lock. Any thread may take a lap.
"""

from __future__ import annotations

import dataclasses
import sys
import threading
from array import array
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from typing import Any

from rlprof_tracking.measure.clock import Clock
from rlprof_tracking.measure.patch.hiding import own_work
from rlprof_tracking.measure.timing.laps import Gain, Lap, LongInterval
from rlprof_tracking.measure.timing.phase_log import PhaseLog
from rlprof_tracking.measure.timing.spans import Place, Span, is_call, place_of, updates_made

#: Only an interval of this length can hold a time in which the process was suspended.
_LONG_S = 0.4


class Section:
    """The running totals of one span, as entered from one place."""

    __slots__ = ("entries", "inner", "is_call", "outer", "phase", "phase_index", "place", "seconds", "span", "updates")

    def __init__(self, span: Span, outer: Place, log: PhaseLog) -> None:
        self.span = span
        self.outer = outer
        self.place = place_of(span, outer)
        self.phase = sys.intern(self.place.phase)
        self.phase_index = float(log.index_of(self.phase))
        self.is_call = is_call(span, outer, self.place)
        self.updates = updates_made(span, outer, self.place)  #: in one entry
        self.seconds = 0.0
        self.entries = 0
        self.inner: dict[Span, Section] = {}  #: the sections that have been entered from this one


#: Work of ours that only the timed thread can do. It is given the section that is about to be entered, and returns
#: whether it wants to be called before the next one too.
Task = Callable[[Section], bool]


class Stopwatch:
    """Times the thread that makes it.

    Args:
        task_gap_s: How often `tasks` are run. They wait for the entry of a span outside any call of an env.
    """

    __slots__ = (
        "_cpu_due_s", "_lapped", "_lapped_s", "_log", "_log_change", "_long_intervals", "_now", "_own_work",
        "_reading_s", "_sections", "_task_gap_s", "_tasks_due_s", "awaiting", "env_calls", "env_steps", "has_updated",
        "open_phases", "root", "section", "since_s", "tasks", "tasks_ended_s", "thread",
    )  # fmt: skip

    def __init__(self, clock: Clock, task_gap_s: float = 0.5) -> None:
        self.thread = threading.get_ident()
        self._log = PhaseLog(clock, on_full=self.hurry_tasks)
        self.root = Section(Span("other"), Place(), self._log)
        self.section = self.root
        self.since_s = 0.0  #: when the thread last switched
        self.has_updated = False
        self.env_steps = 0  #: of training, that the thread has made in watched envs
        self.env_calls = array("d")  #: see `envs.calls`
        self.tasks: list[Task] = []
        self.tasks_ended_s = 0.0
        self.open_phases: list[Any] = []  #: the `with` blocks that are open: see `phases`
        self.awaiting: dict[object, Section] = {}  #: where suspended coroutines stand, oldest first
        self._now = clock.now
        self._task_gap_s = task_gap_s
        self._tasks_due_s = 0.0
        self._own_work = Section(Span("other"), Place(), self._log)
        self._sections: dict[object, Section] = {}
        self._log_change = self._log.changes.extend
        self._cpu_due_s = 0.0
        self._long_intervals: deque[LongInterval] = deque()
        self._lapped: dict[Section, tuple[float, int]] = {}  # the totals at the last lap
        self._lapped_s = 0.0
        self._reading_s: defaultdict[str, float] = defaultdict(float)  # by phase, since the last lap

    def start(self) -> None:
        self.since_s = self._lapped_s = self._now()
        self._log.start(self.since_s)

    # On the timed thread

    def enter(self, span: Span) -> None:
        try:
            section = self.section.inner[span]
        except KeyError:
            section = self.add_section(span)
        if self.since_s >= self._tasks_due_s:
            self._run_tasks(section)
        section.entries += 1
        self.switch_to(section)

    def switch_to(self, section: Section) -> None:
        """Book the time so far to the section that was open."""
        now = self._now  # called in place, it would be looked for among the methods first
        now_s = now()
        # Python switches threads and runs signal handlers only at calls and loops, so these lines are one step.
        left = self.section
        elapsed_s = now_s - self.since_s
        left.seconds += elapsed_s
        self.since_s = now_s
        self.section = section
        if elapsed_s > _LONG_S:
            self._long_intervals.append(LongInterval(left.place, now_s - elapsed_s, now_s))
        if section.phase is not left.phase:
            if now_s >= self._cpu_due_s:
                self._read_cpu(left.phase)
            self._log_change((left.phase_index, self.since_s))

    def _read_cpu(self, ended_phase: str) -> None:
        """On a busy machine, that system call is where the thread loses its core once it has had its turn.

        The time until it has one again belongs to the work that used up the turn, and not to what comes next.
        """
        now_s, self._cpu_due_s = self._log.read_cpu()
        self._reading_s[ended_phase] += now_s - self.since_s
        self.since_s = now_s

    @own_work
    def add_section(self, span: Span) -> Section:
        """Sections are shared by place, so that there are few however deep the spans nest."""
        key = (self.section.place, *(getattr(span, field.name) for field in dataclasses.fields(span)))
        if key not in self._sections:
            self._sections[key] = Section(span, self.section.place, self._log)
        section = self.section.inner[span] = self._sections[key]
        if section.updates and not self.has_updated:
            self.has_updated = True
            self.hurry_tasks()
        return section

    @own_work
    def _run_tasks(self, entering: Section) -> None:
        outer = self.section
        if outer.place.in_step or outer.place.in_reset:
            return
        self._tasks_due_s = self._now() + self._task_gap_s
        try:
            self.switch_to(self._own_work)
            wanted_again = [task(entering) for task in self.tasks]
            self.switch_to(outer)
        finally:
            self.section = outer
        self.tasks_ended_s = self.since_s
        if any(wanted_again):
            self.hurry_tasks()

    # On any thread

    def hurry_tasks(self) -> None:
        """Run the tasks at the next entry that allows it."""
        self._tasks_due_s = 0.0

    @property
    def needs_lap(self) -> bool:
        """Whether its log has grown large."""
        return self._log.is_full

    def calls_by_phase(self) -> Counter[str]:
        """Since the start."""
        calls: Counter[str] = Counter()
        for section in list(self._sections.values()):
            calls[section.phase] += section.entries * section.is_call
        return calls

    def lap(self) -> Lap:
        """All since the last lap, with the section that is open up to now."""
        now_s, since_s, open_section, totals = self._read()
        open_seconds, open_entries = totals[open_section]
        totals[open_section] = (open_seconds + now_s - since_s, open_entries)
        gains = {section: self._gain(section, *total) for section, total in totals.items()}
        long_intervals = [self._long_intervals.popleft() for _ in range(len(self._long_intervals))]
        long_intervals.append(LongInterval(open_section.place, since_s, now_s))
        lap = Lap(
            start_ns=round(self._lapped_s * 1e9),
            end_ns=round(now_s * 1e9),
            gains=self._with_readings([gain for gain in gains.values() if gain.wall_ns or gain.entries]),
            own_work_ns=gains[self._own_work].wall_ns,
            intervals=self._log.take(open_section.phase, now_s),
            long_intervals=long_intervals,
        )
        self._lapped_s = now_s
        return lap

    def _with_readings(self, gains: list[Gain]) -> list[Gain]:
        """Spreads the time of `_read_cpu` over the sections of each phase."""
        phase_ns: Counter[str] = Counter()
        for gain in gains:
            phase_ns[gain.place.phase] += gain.wall_ns
        scales = {phase: 1 + self._reading_s.pop(phase, 0) * 1e9 / max(time, 1) for phase, time in phase_ns.items()}
        return [gain._replace(wall_ns=round(gain.wall_ns * scales[gain.place.phase])) for gain in gains]

    def _read(self) -> tuple[float, float, Section, dict[Section, tuple[float, int]]]:
        """The time, the last switch, the open section and all totals, as they were at one moment."""
        for _ in range(10):
            since_s = self.since_s
            open_section = self.section
            # The root comes last, so that a tie goes to a phase with a name.
            sections = [*list(self._sections.values()), self._own_work, self.root]
            totals = {section: (section.seconds, section.entries) for section in sections}
            now_s = self._now()
            if self.since_s == since_s:
                break
        return now_s, since_s, open_section, totals

    def _gain(self, section: Section, seconds: float, entries: int) -> Gain:
        earlier_seconds, earlier_entries = self._lapped.get(section, (0.0, 0))
        # The last lap may have given the open section a moment more than its thread then did.
        seconds = max(seconds, earlier_seconds)
        self._lapped[section] = (seconds, entries)
        new_entries = entries - earlier_entries
        return Gain(
            place=section.place,
            outer=section.outer,
            wall_ns=round(seconds * 1e9) - round(earlier_seconds * 1e9),
            entries=new_entries,
            calls=new_entries * section.is_call,
            updates=new_entries * section.updates,
        )

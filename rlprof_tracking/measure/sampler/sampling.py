"""Takes the samples of one thread: by a CPU timer while it runs, and from a second thread while it is blocked.

A second thread alone would be wrong. It gets the GIL where the loop lets go of it, so it never sees plain Python.
A thread that can have no CPU timer is left to `outside`, which forces the GIL from it.
"""

from __future__ import annotations

import contextlib
import enum
import gc
import math
import operator
import random
import signal
import threading
import time
from collections import deque
from collections.abc import Iterable
from itertools import chain, islice
from types import FrameType
from typing import Any, NamedTuple

from rlprof_tracking.measure.sampler import outside
from rlprof_tracking.measure.sampler.cpu_timer import CpuTimer, is_in_handler
from rlprof_tracking.measure.stacks import frames_of
from rlprof_tracking.measure.thread_times import Spent, ThreadClock
from rlprof_tracking.measure.timing.spans import Place
from rlprof_tracking.measure.timing.stopwatch import Stopwatch

#: The gap between samples is this share of the run's age, which holds the standard error of a share to 2.5 points.
_GAP_PER_AGE = 1 / 200
_SHORTEST_GAP_S = 0.008
_LONGEST_GAP_S = 0.2
#: To meet stalls, the watcher looks at least this often, or later in the run, once in two gaps.
_STALL_GAP_S = 0.14
#: Below this share of the time, waits are not worth waking up for.
_LEAST_WAITING = 0.03
#: A look that is later than this has probably waited for the GIL, and so for the start of a wait. It counts for less.
_LATE_S = 0.0006
_LATE_WEIGHT = 0.05
_LONG_CALL_NS = 11_000_000  # more than the kernel's slowest tick
_MAX_SAMPLES = 20_000
_MAX_DEPTH = 256
_ALL_SIGNALS = signal.valid_signals()
_FACTS = operator.attrgetter("f_code", "f_lasti", "f_globals")

#: Code, instruction and globals of each frame in turn, innermost first. A tuple for each frame would soon make Python
#: collect the whole heap's garbage.
RawStack = list[Any]


class ThreadState(enum.Enum):
    """What the thread was doing when a sample was taken."""

    IN_PYTHON = enum.auto()  #: on a CPU; the stack is that of the next point at which Python looked for signals
    COLLECTING = enum.auto()  #: the same, after a full garbage collection
    IN_NATIVE_CODE = enum.auto()  #: on a CPU, in code that had let go of the GIL
    WAITING = enum.auto()
    WAITING_FOR_GIL = enum.auto()  #: neither computing nor blocked by its own code


_BLOCKED = (ThreadState.WAITING, ThreadState.WAITING_FOR_GIL)


class RawSample(NamedTuple):
    time_ns: int
    weight_ns: float  #: the time that it stands for
    place: Place
    state: ThreadState
    stack: RawStack


def gap_at(age_s: float) -> float:
    """The mean time between two samples of a run of this age, in seconds."""
    return min(max(age_s * _GAP_PER_AGE, _SHORTEST_GAP_S), _LONGEST_GAP_S)


def reweigh(samples: list[RawSample], spent: Spent, longest_look_gap_s: float) -> list[RawSample]:
    """Make the waits add up to the time blocked, and the other samples to the time on a CPU or ready for one."""
    waits_ns = [sample.weight_ns for sample in samples if sample.state in _BLOCKED]
    others_ns = [sample.weight_ns for sample in samples if sample.state not in _BLOCKED]
    # Time that a virtual machine loses to its host looks like waiting too, but no look meets it.
    blocked_ns = min(spent.blocked, len(waits_ns) * longest_look_gap_s * 1e9)
    wait_scale = blocked_ns / max(sum(waits_ns), 1)
    other_scale = (spent.running + spent.ready) / max(sum(others_ns), 1)
    return [
        sample._replace(weight_ns=sample.weight_ns * (wait_scale if sample.state in _BLOCKED else other_scale))
        for sample in samples
    ]


class Sampler:
    """Samples the thread that starts it, which is that of the stopwatch.

    Args:
        peers: With so many processes that do the same, each needs fewer samples.
        only_in_spans: Outside all spans no stack is read.
    """

    def __init__(
        self,
        stopwatch: Stopwatch,
        peers: int = 1,
        only_in_spans: bool = False,
    ) -> None:
        self._stopwatch = stopwatch
        self._peers = peers
        self._only_in_spans = only_in_spans
        self._samples: deque[RawSample] = deque(maxlen=_MAX_SAMPLES)
        self._random = random.Random(0)
        self._clock: ThreadClock | None = None
        self._timer: CpuTimer | None = None
        self._watcher = threading.Thread(target=self._watch, name="rlprof-sampler", daemon=True)
        self._stopped = threading.Event()
        self._sampling = threading.Lock()
        self._stopping = threading.Lock()
        self._due_ns = 0  # on the thread's CPU clock
        self._collections = 0
        self._born_s = 0.0
        self._waits_matter = True

    @property
    def _has_timer(self) -> bool:
        return self._timer is not None and self._timer.is_on

    @property
    def watcher_id(self) -> int | None:
        """The system's id of the second thread, once it has started."""
        return self._watcher.native_id if self._has_timer else outside.watcher.native_id

    def start(self, age_s: float = 0.0) -> None:
        """`age_s` is how long the loop has been sampled before."""
        self._born_s = time.perf_counter() - age_s
        if ThreadClock.exists():
            self._clock = ThreadClock()
            self._spent = self._clock.read()
        if self._clock is None or not CpuTimer.is_possible():
            outside.watcher.add(self)
            return
        self._watcher.start()
        self._timer = CpuTimer(self._clock.cpu_clock, self._watcher, self._take_due, self._lose_timer)
        self._due_ns = self._spent.running + round(self.gap_s() * 1e9 * self._random.random())
        self._timer.set(self._due_ns)

    def _lose_timer(self) -> None:
        outside.watcher.add(self)

    def hurry(self) -> None:
        """Sample as often as at the start, since the loop has changed."""
        self._born_s = time.perf_counter()

    def stop(self) -> None:
        outside.watcher.remove(self)
        if self._timer is not None:
            self._timer.close()
        with self._stopping:
            if self._watcher.is_alive() and not self._stopped.is_set() and self._timer is not None:
                signal.pthread_kill(self._watcher.ident or 0, signal.SIGURG)
            self._stopped.set()
        if self._watcher.is_alive() and self._watcher is not threading.current_thread():
            self._watcher.join(1.0)

    def take(self) -> list[RawSample]:
        samples = [self._samples.popleft() for _ in range(len(self._samples))]
        if self._clock is None:
            return samples
        if (total := self._clock.read_if_alive()) is None:
            return samples
        spent = total.since(self._spent)
        self._spent = total
        return reweigh(samples, spent, longest_look_gap_s=2 * self._stall_gap_s() if self._has_timer else 1e9)

    def gap_s(self) -> float:
        return gap_at(time.perf_counter() - self._born_s) * self._peers

    def _stall_gap_s(self) -> float:
        return max(_STALL_GAP_S, 2 * self.gap_s() / self._peers)

    def _sample(self, frames: Iterable[FrameType], weight_ns: float, state: ThreadState) -> RawSample:
        """No frame is kept, since it would keep the loop's variables alive."""
        section = self._stopwatch.section
        is_wanted = not self._only_in_spans or section is not self._stopwatch.root
        stack = list(chain.from_iterable(map(_FACTS, islice(frames, _MAX_DEPTH)))) if is_wanted else []
        return RawSample(time.perf_counter_ns(), weight_ns, section.place, state, stack)

    # When the CPU timer is due

    def _take_due(self, frames: Iterable[FrameType], state: ThreadState = ThreadState.IN_PYTHON) -> None:
        """Both threads hear of the timer, and the first one takes the sample."""
        if self._clock is None or self._timer is None or not self._sampling.acquire(blocking=False):
            return
        try:
            late_ns = time.clock_gettime_ns(self._clock.cpu_clock) - self._due_ns
            if late_ns >= 0:
                # One long call gives one sample, which stands for all that were due meanwhile.
                gap_ns = round(self.gap_s() * 1e9)
                missed_ns = late_ns - late_ns % gap_ns
                self._due_ns += missed_ns + round(gap_ns * (0.5 + self._random.random()))
                if late_ns > _LONG_CALL_NS and self._has_just_collected():
                    state = ThreadState.COLLECTING
                self._samples.append(self._sample(frames, missed_ns + gap_ns, state))
        finally:
            self._sampling.release()
            self._timer.set(self._due_ns)  # only now, or a signal that comes at once would find the lock taken

    def _has_just_collected(self) -> bool:
        """A callback of the collector would know for sure, but would swallow a Ctrl-C that came meanwhile."""
        before = self._collections
        self._collections = gc.get_stats()[-1]["collections"]
        return self._collections > before and not any(gc.get_count()[1:])

    # The second thread

    def _watch(self) -> None:
        # Leaving `sigtimedwait`, this thread would take a pending Ctrl-C, and the main thread would sleep on.
        signal.pthread_sigmask(signal.SIG_BLOCK, _ALL_SIGNALS)
        with contextlib.suppress(OSError):  # the sampled thread has ended
            self._watch_until_stopped()
        self._stopped.wait()
        with self._stopping:  # this thread must still be there while `stop` sends it a signal
            pass

    def _watch_until_stopped(self) -> None:
        looked_s = judged_s = time.perf_counter()
        judged = self._spent
        while not self._stopped.is_set() and (self._timer is None or self._has_timer):
            gap_s = min(self.gap_s() if self._waits_matter else math.inf, self._stall_gap_s())
            look_s = time.perf_counter() + gap_s * self._random.uniform(0.6, 1.4)
            if self._sleep_until(look_s):
                now_s = time.perf_counter()
                self._look(min(now_s - looked_s, gap_s), is_late=now_s - look_s > _LATE_S)
                looked_s = now_s
            if self._clock and look_s > judged_s + 1:
                total = self._clock.read()
                recent = total.since(judged)
                self._waits_matter = recent.blocked > _LEAST_WAITING * sum(recent)
                judged = total
                judged_s = look_s

    def _sleep_until(self, look_s: float) -> bool:
        """Returns whether the look is still wanted."""
        while self._has_timer and (left_s := look_s - time.perf_counter()) > 0:
            due_ns = self._due_ns
            if signal.sigtimedwait([signal.SIGURG], left_s) is None:
                return True
            if self._due_ns == due_ns:
                self._take_unanswered()
            if not self._waits_matter:
                return False
        return not self._stopped.wait(look_s - time.perf_counter())

    def _take_unanswered(self) -> None:
        """The thread is in native code, and Python would notice the signal only some lines on."""
        frames = frames_of(self._stopwatch.thread)
        if not is_in_handler(frames):
            self._take_due(frames, ThreadState.IN_NATIVE_CODE)

    def _look(self, gap_s: float, is_late: bool) -> None:
        weight_ns = gap_s * 1e9 * (_LATE_WEIGHT if is_late else 1)
        sample = self._sample(frames_of(self._stopwatch.thread), weight_ns, ThreadState.WAITING)
        if (state := self._blocked_state()) is not None:
            self._samples.append(sample._replace(state=state))

    def _blocked_state(self) -> ThreadState | None:
        if self._clock is None or not self._clock.is_blocked():
            return None
        return ThreadState.WAITING_FOR_GIL if self._clock.waits_for_gil() else ThreadState.WAITING

    # Without a timer

    def look_from_outside(self, weight_ns: float) -> None:
        sample = self._sample(frames_of(self._stopwatch.thread), weight_ns, ThreadState.IN_PYTHON)
        with contextlib.suppress(OSError):  # the thread has ended, and a later one has its id
            sample = sample._replace(state=self._blocked_state() or sample.state)
        self._samples.append(sample)

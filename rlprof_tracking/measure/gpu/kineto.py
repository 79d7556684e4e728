"""`gpu_trace`: a few short stretches under torch's profiler, for exact GPU time by phase."""

from __future__ import annotations

import sys
from collections import Counter, deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlprof_tracking.measure.clock import Clock
from rlprof_tracking.measure.gpu.devices import started_cuda
from rlprof_tracking.measure.open_window import OpenWindow
from rlprof_tracking.measure.patch.stubs import Original
from rlprof_tracking.measure.probe import Probe
from rlprof_tracking.measure.timing.cpu_use import Ints
from rlprof_tracking.measure.timing.laps import Lap
from rlprof_tracking.measure.timing.phase_log import Intervals
from rlprof_tracking.measure.timing.phases import Phase
from rlprof_tracking.measure.timing.spans import Span
from rlprof_tracking.measure.timing.stopwatch import Section, Stopwatch
from rlprof_tracking.measure.timing.timers import Timers
from rlprof_tracking.records.faults import Faults

#: `analysis.gpu_busy.busy_by_phase`
BusyByPhase = Callable[..., Mapping[str, Any]]

#: The wait before each attempt. They are few, since CUPTI may lose more kernels with every restart.
WAITS_S = (0.0, 2.0, 10.0, 30.0, 60.0)
RETRY_S = 2.0  #: after a clash with the user's profiler, which costs no attempt
STRETCHES = 3
MIN_STRETCH_S = 0.5
_MAX_STRETCH_NS = 10_000_000_000
_CLOCK_SLACK_NS = 1_000_000
_GPU_WORK = ("kernel", "gpu_memcpy", "gpu_memset")
#: Starting and reading a trace take long enough that in `other` they would pass for the user's own cost.
_OWN_WORK = Span("gpu_trace")


@dataclass(frozen=True)
class Trace:
    start_ns: int
    end_ns: int
    ops: Ints  #: rows of device, start, end and launch time, on the timers' clock
    devices: tuple[int, ...]
    calls: Counter[str]  #: by phase


def gpu_ops(events: Iterable[Any]) -> Ints:
    """Rows of device, start, end and launch time (-1: none). Raises `ValueError` if the trace is not whole."""
    launches = {}
    kernel_launches = set()
    work = []
    for event in events:
        if event.device_type().name == "CPU":
            if event.name().startswith(("cu", "hip")):
                launches[event.correlation_id()] = _span_ns(event)[0]
                if "LaunchKernel" in event.name():
                    kernel_launches.add(event.correlation_id())
        elif _is_work(event):
            work.append(event)
    if not work:
        raise ValueError("it holds no GPU work")
    if lost := len(kernel_launches - {event.correlation_id() for event in work}):
        raise ValueError(f"it lost {lost} kernels")
    ops = np.array([(op.device_index(), *_span_ns(op), launches.get(op.correlation_id(), -1)) for op in work], np.int64)
    if (ops[:, 1] < np.maximum(ops[:, 3] - _CLOCK_SLACK_NS // 10, 1)).any():
        raise ValueError("a kernel in it starts before its launch")
    return ops


def _is_work(event: Any) -> bool:
    if hasattr(event, "activity_type"):
        return event.activity_type() in _GPU_WORK
    return "Sync" not in event.name()


def _span_ns(event: Any) -> tuple[int, int]:
    if hasattr(event, "start_ns"):
        return event.start_ns(), event.start_ns() + event.duration_ns()
    return event.start_us() * 1000, (event.start_us() + event.duration_us()) * 1000  # up to torch 2.3


class Tracer(Probe):
    """A stretch starts and ends on the training thread as an update begins, so it holds whole iterations."""

    name = "GPU traces"

    def __init__(
        self,
        timers: Timers,
        stopwatch: Stopwatch,
        clock: Clock,
        faults: Faults,
        busy_by_phase: BusyByPhase,
        devices: Callable[[], list[int]],
    ) -> None:
        self._timers = timers
        self._stopwatch = stopwatch
        self._clock = clock
        self._faults = faults
        self._busy_by_phase = busy_by_phase
        self._devices = devices
        self._waits = deque(WAITS_S)
        self._kept = 0
        self._due_ns: int | None = None
        self._profile: Any = None
        self._boundary: Section | None = None
        self._calls_before: Counter[str] = Counter()
        self._start_ns = 0
        self._offset_ns = 0  # from the timers' clock to the wall clock
        self._theirs_is_ready = False
        self._their_steps: dict[str, int] = {}
        self._skips_update: bool | None = None
        self._own_phase = Phase(timers, _OWN_WORK)
        self._ended: deque[Trace | None] = deque()  # None for one that was discarded
        self._costs_ns: deque[int] = deque()
        self._intervals: list[Intervals] = []  # of the laps since a trace began
        self._has_tried = False
        timers.patches.on_import("torch", self._watch_for_theirs)

    def _watch_for_theirs(self, torch: Any) -> None:
        """Two torch profilers at once lose their events, so ours ends before the user's starts."""

        def prepare(original: Original, /, *args: Any, **kwargs: Any) -> Any:
            if self._profile is not None:
                self._waits.appendleft(RETRY_S)
                self.end("another torch profiler started")
            self._theirs_is_ready = True
            return original(*args, **kwargs)

        def stop(original: Original, /, *args: Any, **kwargs: Any) -> Any:
            self._theirs_is_ready = False
            return original(*args, **kwargs)

        self._timers.patches.function(torch.autograd.profiler.profile._prepare_trace, prepare)
        self._timers.patches.function(torch.autograd.profiler.profile.__exit__, stop)

    def _theirs_is_in_use(self, torch: Any) -> bool:
        profiler = torch.autograd.profiler
        # One that is older than this run shows, while it waits or warms up, only by its count of steps. That count
        # may stay behind when it stops.
        before = self._their_steps
        self._their_steps = dict(profiler.KinetoStepTracker._step_dict)
        is_stepping = self._their_steps and self._their_steps != before
        return bool(profiler._is_profiler_enabled or self._theirs_is_ready or is_stepping)

    def end_last(self) -> None:
        """Before the last lap."""
        self.end()
        if not self._has_tried:
            self._faults.note("gpu_trace took no trace: it needs torch on a CUDA device, and a few updates")

    def start_or_end(self, entering: Section) -> bool:
        """A task of the stopwatch."""
        with self._faults.guard("trace the GPU"):
            return self._is_tracing(entering)
        return False

    def _is_tracing(self, entering: Section) -> bool:
        """Starts or ends a trace if that is due. Also true while one is about to start."""
        now = self._clock.now_ns()
        if self._profile is not None:
            elapsed = now - self._start_ns
            if elapsed > _MAX_STRETCH_NS or (entering is self._boundary and elapsed >= MIN_STRETCH_S * 1e9):
                self.end()
            return self._profile is not None
        if self._skips_update is None:  # the first one loads its kernels, and is unlike the rest
            self._skips_update = not self._stopwatch.calls_by_phase()["update"]
        if not self._waits or self._kept >= STRETCHES or started_cuda() is None or not self._devices():
            return False
        if self._due_ns is None:
            self._due_ns = now + int(self._waits[0] * 1e9)
        if now < self._due_ns:
            return False
        begins_update = entering.updates > 0
        if begins_update and self._skips_update:
            self._skips_update = False
        elif begins_update or now > self._due_ns + _MAX_STRETCH_NS:
            self._waits.popleft()
            self._due_ns = None
            self._boundary = entering
            self._has_tried = True
            with self._faults.guard("start a GPU trace", ours=False):
                self._begin()
            self._costs_ns.append(self._clock.now_ns() - now)
            return self._profile is not None
        return True

    def _begin(self) -> None:
        torch = sys.modules["torch"]
        if self._theirs_is_in_use(torch):
            self._waits.appendleft(RETRY_S)
            self._faults.note("gpu_trace stood back while another torch profiler was in use")
            return
        with self._own_phase:
            self._profile = start_profile(torch, self._devices())
        self._calls_before = self._stopwatch.calls_by_phase()
        self._start_ns = self._clock.now_ns()
        self._offset_ns = self._clock.unix_ns() - self._start_ns

    def end(self, fault: str | None = None) -> None:
        if self._profile is None:
            return
        end_ns = self._clock.now_ns()
        devices = self._devices()
        calls = self._stopwatch.calls_by_phase() - self._calls_before
        stretch = None
        with self._faults.guard("read a GPU trace", ours=False), self._own_phase:
            if abs(self._clock.unix_ns() - end_ns - self._offset_ns) > _CLOCK_SLACK_NS:
                fault = "the wall clock stepped"
            events = stop_profile(sys.modules["torch"], self._profile, devices)
            try:
                if fault is None:
                    ops = gpu_ops(events)
                    # Kineto stamps events with the wall clock.
                    ops[:, 1:] = np.where(ops[:, 1:] < 0, -1, ops[:, 1:] - self._offset_ns)
                    stretch = Trace(self._start_ns, end_ns, ops, tuple(devices), calls)
            except ValueError as error:
                fault = str(error)
        if fault:
            self._faults.note(f"a GPU trace was discarded: {fault}")
        self._kept += stretch is not None
        self._ended.append(stretch)
        self._profile = None
        self._costs_ns.append(self._clock.now_ns() - end_ns)

    def add_lap(self, window: OpenWindow, lap: Lap) -> None:
        self._intervals.append(lap.intervals)
        while self._costs_ns:
            window.overhead_ns += self._costs_ns[0]
            window.gpu_trace["cost_ns"] += self._costs_ns.popleft()
        while self._ended:
            stretch = self._ended[0]
            if stretch is not None and stretch.end_ns > lap.end_ns:
                break
            self._ended.popleft()
            window.gpu_trace["stretches" if stretch else "discarded"] += 1
            if stretch:
                self._account(window, stretch)
        if self._profile is None and not self._ended:
            self._intervals = []

    def _account(self, window: OpenWindow, stretch: Trace) -> None:
        columns = [(lap.edges_ns[:-1], lap.edges_ns[1:], lap.phases) for lap in self._intervals]
        starts, ends, phases = np.hstack(columns)
        inside = (ends > stretch.start_ns) & (starts < stretch.end_ns)
        names = [self._intervals[-1].names[phase] for phase in phases[inside].tolist()]
        starts = starts[inside].clip(stretch.start_ns, stretch.end_ns)
        ends = ends[inside].clip(stretch.start_ns, stretch.end_ns)
        for name, count in stretch.calls.items():
            window.gpu_trace[f"calls/{name}"] += count
        for device in stretch.devices:
            _, *ops = stretch.ops[stretch.ops[:, 0] == device].T
            for name, busy in self._busy_by_phase(*ops, starts, ends, names).items():
                for kind in ("wall", "during", "launched"):
                    window.gpu_trace[f"{kind}/{name}"] += getattr(busy, f"{kind}_ns") / len(stretch.devices)


def start_profile(torch: Any, devices: list[int]) -> Any:
    for device in devices:
        torch.cuda.synchronize(device)
    # Only torch.profiler guards against CUPTI's crashes with the compiler's CUDA graphs. To find out whether there are
    # any, it imports the compiler, which takes seconds.
    if (compiler := sys.modules.get("torch._inductor.config")) and compiler.triton.cudagraphs:
        return torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]).__enter__()
    return torch.autograd.profiler.profile(use_device="cuda", use_cpu=False, use_kineto=True).__enter__()


def stop_profile(torch: Any, profile: Any, devices: list[int]) -> list[Any]:
    try:
        for device in devices:
            torch.cuda.synchronize(device)
    finally:
        with torch.cuda.device(devices[0]):  # it synchronises the current device, which must not gain a context
            profile.__exit__(None, None, None)
    return list(getattr(profile, "profiler", profile).kineto_results.events())

"""`rlprof doctor --gpu`: kernels of known duty cycle in known phases, set beside what the profiler reads."""

from __future__ import annotations

import statistics
import tempfile
import time
from typing import Any, NamedTuple

from rlprof_tracking.analysis.phases import percent
from rlprof_tracking.measure.gpu import kineto
from rlprof_tracking.profiler import Profiler

DUTY = {"env_step": 0.0, "inference": 0.3, "update": 0.9}
_SLICE_MS = 2.0
_TOLERANCE_PCT = 5.0
_SM_KERNELS = {"waiting": 1000, "multiplying": 200}
_SM_RANGES_PCT = {"waiting": (0, 10), "multiplying": (50, 100)}


class _Scenario(NamedTuple):
    title: str
    slices: int  #: in each phase
    iterations: int
    traced: bool


_SCENARIOS = (
    _Scenario("NVML, phases of 2 s", slices=1000, iterations=3, traced=False),
    _Scenario("NVML, phases of 2 ms", slices=1, iterations=1500, traced=False),
    _Scenario("trace, phases of 2 ms", slices=1, iterations=1000, traced=True),
)


class Kernels:
    """The planted work. CUDA events time each kernel; they are good to some 20 µs, a point of a slice."""

    def __init__(self, device: str) -> None:
        try:
            import torch
        except ImportError:
            raise ImportError("doctor --gpu needs torch with CUDA") from None
        if not torch.cuda.is_available():
            raise ValueError(f"doctor --gpu needs a GPU, and torch {torch.__version__} sees none")
        self._torch = torch
        self._ordinal = torch.device(device).index or 0
        if self._ordinal >= torch.cuda.device_count():
            raise ValueError(f"there is no {device}: torch sees {torch.cuda.device_count()} GPUs")
        torch.cuda.set_device(self._ordinal)
        self.name = torch.cuda.get_device_name()
        self._events = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
        self._tensor = torch.zeros(1, device=device)
        self._cycles_per_ms = 1e6
        for _ in range(10):  # also brings the clocks up
            self._cycles_per_ms *= 50 / self._spin(50)

    def _spin(self, ms: float) -> float:
        start, end = self._events
        start.record()
        self._torch.cuda._sleep(int(ms * self._cycles_per_ms))
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end))

    def slice(self, duty: float) -> tuple[float, float]:
        """Keep the GPU busy for a share of one slice. Returns the busy time and the wall time, in ms."""
        began = time.perf_counter()
        busy_ms = self._spin(duty * _SLICE_MS) if duty else 0.0
        while time.perf_counter() - began < _SLICE_MS / 1000:
            pass
        return busy_ms, (time.perf_counter() - began) * 1000

    def multiply(self) -> None:
        """Keep all the SMs busy for some milliseconds."""
        matrix = self._torch.ones(8192, 4096, device=self._tensor.device)
        matrix @ matrix.T
        self._torch.cuda.synchronize()

    def launch_us(self, traced: bool = False) -> float:
        """The host's time for one tiny kernel, which is what tracing slows down."""
        profile = kineto.start_profile(self._torch, [self._ordinal]) if traced else None
        times = []
        for _ in range(9):
            began = time.perf_counter()
            for _ in range(2000):
                self._tensor.add_(1)
            self._torch.cuda.synchronize()
            times.append((time.perf_counter() - began) / 2000 * 1e6)
        if profile is not None:
            kineto.stop_profile(self._torch, profile, [self._ordinal])
        return statistics.median(times)


def check_gpu(device: str) -> dict[str, Any]:
    """`passed` is false if a figure is wrong, or if slow phases or the trace give none."""
    kernels = Kernels(device)
    before = kernels.launch_us()
    scenarios = [_scenario(kernels, device, *scenario) for scenario in _SCENARIOS]
    sm_rows = _sm_rows(kernels, device) if scenarios[0]["has_sm_activity"] else []
    after = kernels.launch_us()
    during = kernels.launch_us(traced=True)
    return {
        "gpu": kernels.name,
        "scenarios": scenarios,
        "launch_us": before,
        "slowdown_during_trace_pct": percent(during - before, before),
        "slowdown_after_trace_pct": percent(after - before, before),
        "sm_activity": sm_rows,
        "passed": all(row["ok"] for rows in (*(each["rows"] for each in scenarios), sm_rows) for row in rows),
    }


def _sm_rows(kernels: Kernels, device: str) -> list[dict[str, Any]]:
    """The planted kernels only wait, on one SM. NVML's utilisation cannot tell that from work, and this figure must."""
    work = {"waiting": lambda: kernels.slice(0.9), "multiplying": kernels.multiply}
    with tempfile.TemporaryDirectory() as folder:
        with Profiler(trackers=[], log_dir=folder, device=device, verbose=0) as prof:
            for phase, run_kernel in work.items():
                with prof.phase(phase):
                    for _ in range(_SM_KERNELS[phase]):
                        run_kernel()
        stats = prof.summary()["phase_stats"]
    rows = []
    for phase, (least, most) in _SM_RANGES_PCT.items():
        active = stats[phase].get("gpu_sm_active_pct")
        is_ok = active is not None and least <= active <= most
        rows.append({"phase": phase, "expected_pct": [least, most], "gpu_sm_active_pct": active, "ok": is_ok})
    return rows


def _scenario(kernels: Kernels, device: str, title: str, slices: int, iterations: int, traced: bool) -> dict[str, Any]:
    busy = dict.fromkeys(DUTY, 0.0)
    wall = dict.fromkeys(DUTY, 0.0)
    with tempfile.TemporaryDirectory() as folder:
        with Profiler(trackers=[], log_dir=folder, device=device, gpu_trace=traced, verbose=0) as prof:
            for _ in range(iterations):
                for phase, duty in DUTY.items():
                    with prof.phase(phase):
                        for _ in range(slices):
                            busy_ms, wall_ms = kernels.slice(duty)
                            busy[phase] += busy_ms
                            wall[phase] += wall_ms
        summary = prof.summary()
    must_resolve = traced or slices > 1
    rows = [
        _row(phase, percent(busy[phase], wall[phase]), summary["phase_stats"][phase], must_resolve) for phase in DUTY
    ]
    if not traced:  # starting the profiler stalls the loop, which the truth leaves out
        truth_pct = percent(sum(busy.values()), sum(wall.values()))
        rows.append(_row("all", truth_pct, summary, must_resolve=True))
    return {"title": title, "rows": rows, "notes": summary["notes"], "has_sm_activity": "gpu_sm_active_pct" in summary}


def _row(phase: str, truth_pct: float, figures: dict[str, Any], must_resolve: bool) -> dict[str, Any]:
    util = figures["avg_util_pct"]
    error = figures.get("util_error_pct")
    tolerance = max(error or 0.0, _TOLERANCE_PCT)
    ok = not must_resolve if util is None else abs(util - truth_pct) <= tolerance
    return {"phase": phase, "truth_pct": truth_pct, "avg_util_pct": util, "util_error_pct": error, "ok": ok}

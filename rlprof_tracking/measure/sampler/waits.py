"""Tells when a member of a job is waiting for another one."""

from __future__ import annotations

import re
from collections.abc import Callable

from rlprof_tracking.measure.open_window import OpenWindow
from rlprof_tracking.measure.probe import Probe
from rlprof_tracking.measure.sampler.samples import Sample
from rlprof_tracking.measure.sampler.sampling import ThreadState
from rlprof_tracking.measure.thread_times import ThreadClock

#: Packages through which threads and processes hand each other work.
_PACKAGES = (
    "threading", "queue", "multiprocessing", "multiprocess", "concurrent", "subprocess", "selectors", "asyncio", "zmq",
    "faster_fifo", "signal_slot", "joblib", "loky", "mpi4py",
)  # fmt: skip
_NATIVE = re.compile(r"(.*\.)?(get|get_many|put|acquire|wait\w*|join|recv\w*|poll|select|result|read\w*|accept)")
_BLOCKING = re.compile(r"_?(wait\w*|recv|read|select|poll|acquire|join|try_wait|wait_for_tstate_lock|__enter__)")
#: What these wait for is a simulator, a device, a disk or a server.
_OWN_WAITS = ("env_step", "env_reset", "eval", "checkpoint", "logging", "warmup", "wait")


def may_wait_in(phase: str) -> bool:
    return phase not in _OWN_WAITS


def waits_for_another(sample: Sample) -> bool:
    """A `sleep` is none: it may as well stand for work."""
    innermost = sample.frames[-1]
    if sample.state is ThreadState.WAITING_FOR_GIL:
        return True
    if sample.state is ThreadState.WAITING:
        return innermost.package in _PACKAGES or bool(_NATIVE.fullmatch(innermost.native))
    # Only Linux says whether a thread is blocked. There, other time in these packages is the work of handing over.
    return innermost.package in _PACKAGES and (not ThreadClock.exists() or bool(_BLOCKING.fullmatch(innermost.name)))


class WaitsWithoutSampler(Probe):
    """Takes all the time in which the thread is blocked outside any phase for a wait."""

    name = "the waits for other members"

    def __init__(self, may_wait_in: Callable[[str], bool]) -> None:
        self._may_wait_in = may_wait_in

    def close_window(self, window: OpenWindow) -> None:
        if (other_ns := window.phase_ns.get("other")) and self._may_wait_in("other"):
            blocked_ns = window.thread_ns.get("blocked", other_ns - window.phase_cpu_ns["other"])
            if (wait_ns := min(blocked_ns, other_ns)) > 0:
                window.move("other", "wait", wait_ns, cpu_ns=0.0)
                window.estimated_ns["wait"] += wait_ns

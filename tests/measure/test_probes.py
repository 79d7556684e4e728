"""The window's other sources."""

import sys

import pytest

from rlprof_tracking import Profiler
from tests.planted import python


@pytest.mark.parametrize(
    "broken", ["memory.Memory.close_window", "envs.all_envs.Envs.close_window", "gpu.gpus.Gpus.poll"]
)
def test_a_probe_that_raises_is_dropped_and_every_window_survives(clock, broken, monkeypatch, warnings_of):
    monkeypatch.delenv("RLPROF_STRICT")
    monkeypatch.setattr(f"rlprof_tracking.measure.{broken}", lambda *_: 1 / 0)
    with Profiler(trackers=[], verbose=0, interval_s=1) as prof:
        for _ in range(3):
            clock.spend("", 1000)
            prof.step()
            clock.window(prof)
    summary = prof.summary()
    assert (summary["total_time_ms"], summary["env_steps"], len(warnings_of())) == (3000, 3, 1)
    assert [note.startswith("could not measure") for note in summary["notes"]] == [True]


PEAKS = """
import mmap
from rlprof_tracking import Profiler

def spike(megabytes):
    with mmap.mmap(-1, megabytes * 10**6) as pages:
        pages.write(b"x" * len(pages))

def peak_mb(megabytes):
    with Profiler(verbose=0) as prof:
        spike(megabytes)
    return prof.summary()["compute"]["peak_host_memory_mb"]

print(peak_mb(1), peak_mb(100), peak_mb(1))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the parent's peak hides a short spike")
def test_peak_memory_is_the_runs_own_in_millions_of_bytes():
    ballast = b"x" * 400_000_000
    small, spiked, after = map(float, python("-c", PEAKS).stdout.split())
    assert small < 200 < len(ballast)
    assert (spiked - small, after - small) == (pytest.approx(200, abs=15), pytest.approx(0, abs=15))

"""Programs that cannot measure themselves, against the CPU time that the system reports when they are reaped."""

import os
import shutil
import subprocess
import sys
import time

import psutil
import pytest

from rlprof_tracking import Profiler
from tests.planted import real_clock

SPIN = "BEGIN { for (i = 0; i < %d; i++) x += i }"
pytestmark = pytest.mark.skipif(not shutil.which("awk"), reason="needs awk")


def children_s():
    return os.times().children_user + os.times().children_system


def used_s(summary, role):
    return summary["roles"][role]["busy_cores"] * summary["total_time_ms"] / 1000


def job_s(summary):
    return summary["cpu_util_pct"] / 100 * summary["compute"]["cpu_cores"] * summary["total_time_ms"] / 1000


def cpu_s(process):
    return sum(psutil.Process(process.pid).cpu_times()[:2])


@pytest.fixture
def spinning():
    with subprocess.Popen(["awk", "BEGIN { while (1) x++ }"]) as process:
        yield process
        process.kill()


def test_a_program_that_was_started_earlier_counts_from_the_runs_start_and_is_named(spinning):
    while cpu_s(spinning) < 0.5:
        time.sleep(0.05)
    with Profiler(verbose=0, alerts=[]) as prof:
        before_s = cpu_s(spinning)
        time.sleep(1.2)
        truth_s = cpu_s(spinning) - before_s
    summary = prof.summary()
    awk = summary["roles"]["awk"]
    assert used_s(summary, "awk") == pytest.approx(truth_s, abs=0.15)
    assert (awk["processes"], awk["env_steps"], awk["held_pct"], awk["host_memory_mb"] > 0) == (1, None, None, True)
    assert (f"awk keeps {awk['busy_cores']:.1f} cores busy" in summary["verdict"]) == (awk["busy_cores"] >= 0.2)
    assert "Wait there" not in str(summary["findings"]) or awk["busy_cores"] < 0.2


@pytest.mark.parametrize(
    "command",
    [
        "for i in $(seq 40); do awk '%s'; done" % (SPIN % 500_000),
        "sh -c \"awk '%s'; true\"; true" % (SPIN % 30_000_000),
    ],
    ids=["many that come and go", "a grandchild"],
)
def test_each_second_counts_once(command):
    with Profiler(verbose=0, interval_s=0.3) as prof:
        before_s = children_s() + time.process_time()
        subprocess.run(command, shell=True, check=True)
        truth_s = children_s() + time.process_time() - before_s
    assert job_s(prof.summary()) == pytest.approx(truth_s, abs=0.1, rel=0.03)


@real_clock
def test_an_orphan_stays_with_the_job():
    with Profiler(verbose=0) as prof:
        parent = subprocess.Popen(["sh", "-c", "awk 'BEGIN { while (1) x++ }' & echo $!; sleep 1.5"], stdout=-1)
        orphan = psutil.Process(int(parent.stdout.readline()))
        try:
            parent.wait()
            time.sleep(0.7)
            summary, truth_s = prof.summary(), cpu_s(orphan)
        finally:
            orphan.kill()
            parent.stdout.close()
    assert used_s(summary, "awk") == pytest.approx(truth_s, abs=0.15)


def test_a_trackers_service_is_no_part_of_the_training():
    with (
        Profiler(verbose=0) as prof,
        subprocess.Popen([sys.executable, "-c", "while 1: pass", "wandb-core"]) as service,
    ):
        time.sleep(1.3)
        summary = prof.summary()
        service.kill()
    assert "roles" not in summary


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux says what is shared")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_memory_that_children_share_counts_once():
    shared = b"x" * 300_000_000
    own_mb = psutil.Process().memory_info().rss / 1e6
    read, write = os.pipe()
    children = []
    for _ in range(3):
        if not (child := os.fork()):
            os.read(read, 1)
            os._exit(0)
        children.append(child)
    with Profiler(verbose=0) as prof:
        pass
    os.write(write, shared[:3])
    for child in children:
        os.waitpid(child, 0)
    assert prof.summary()["compute"]["peak_host_memory_mb"] == pytest.approx(own_mb, abs=200, rel=0.3)

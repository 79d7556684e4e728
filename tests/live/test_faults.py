"""Faults around a run: training goes on, there is one clear warning, and what was measured is kept."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from rlprof_tracking import Profiler, load_run
from tests.planted import Collects, PlantedEnv, python, python_env
from tests.servers import wait_until

LOOP = """
import signal, sys, time
from rlprof_tracking import Profiler
leave = []
if sys.argv[1] == "returns":
    signal.signal(signal.SIGTERM, lambda *_: leave.append(1))
if sys.argv[1] == "exits":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(42))
theirs = signal.getsignal(signal.SIGTERM)
with Profiler(run_name="run", interval_s=float(sys.argv[2]), verbose=0) as prof:
    prof.step(1)
    print("ready", flush=True)
    while not leave:
        with prof.phase("work"):
            time.sleep(0.001)
        prof.step(1)
assert signal.getsignal(signal.SIGTERM) is theirs
"""
RUN = Path("rlprof_runs/run")


def start(*arguments):
    command = [sys.executable, "-c", LOOP, *map(str, arguments)]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=python_env())
    assert process.stdout.readline() == "ready\n"
    return process


def quiet(**options):
    return Profiler(**{"trackers": [], "verbose": 0, "run_name": "run", "interval_s": 1, **options})


def work(clock, prof, windows):
    for _ in range(windows):
        with prof.phase("work"):
            clock.spend("", 1000)
        prof.step(1)
        clock.window(prof)


def test_kill_9_keeps_the_closed_windows_and_the_run_resumes(rlprof):
    with start("default", 0.02) as process:
        wait_until(lambda: (RUN / "windows.jsonl").read_bytes().count(b"\n") >= 5, "five windows")
        status, output, _ = rlprof("report", RUN, "--json")
        assert (status, json.loads(output)["status"]) == (0, "running")
        assert rlprof("push", RUN, "--tracker", "tensorboard")[0] == 2
        process.kill()
    whole = [json.loads(line) for line in (RUN / "windows.jsonl").read_bytes().split(b"\n")[:-1]]
    with (RUN / "windows.jsonl").open("ab") as file:
        file.write(b'{"wall_ns":12,"env_st')
    status, output, _ = rlprof("report", RUN)
    assert (status, "(interrupted)" in output, (RUN / "report.html").is_file()) == (0, True, True)
    steps = load_run(RUN).summary()["env_steps"]
    assert steps == whole[-1]["step"] > 0
    with quiet() as prof:
        prof.step(5)
    assert (prof.run_dir.name, load_run(RUN).summary()["env_steps"]) == ("run", steps + 5)


@pytest.mark.parametrize(
    ("handler", "code", "status"),
    [("default", -signal.SIGTERM, "interrupted"), ("exits", 42, "interrupted"), ("returns", 0, "finished")],
)
def test_sigterm_keeps_the_run_and_the_users_handler(handler, code, status):
    with start(handler, 600) as process:
        process.terminate()
        assert (process.wait(60), process.stderr.read()) == (code, "")
    summary = json.loads((RUN / "summary.json").read_text())
    assert (summary["status"], summary["env_steps"] > 0) == (status, True)


def test_a_run_that_is_never_stopped_ends_with_the_interpreter():
    python("-c", "from rlprof_tracking import Profiler; Profiler(run_name='run').start().step(3); 1 / 0", check=False)
    summary = json.loads((RUN / "summary.json").read_text())
    assert (summary["status"], summary["env_steps"]) == ("failed", 3)


def test_two_runs_with_one_name_at_once(warnings_of):
    with start("default", 600) as process:
        with quiet() as second, quiet() as third:
            second.step(2)
            third.step(3)
        process.terminate()
    assert [load_run(f"{RUN}-{number}").summary()["env_steps"] for number in (2, 3)] == [2, 3]
    assert len(warnings_of("is in use; this run goes to")) == 2


FULL_DISK = """
import resource, time
from rlprof_tracking import Profiler
with Profiler(run_name="run", interval_s=0.02, verbose=0) as prof:
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    for size in (1500, limits[1]):
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
        for _ in range(20):
            time.sleep(0.02)
            prof.step(1)
            prof.summary()
"""


def test_windows_wait_while_the_disk_is_full():
    warnings = python("-c", FULL_DISK).stderr.splitlines()
    assert len(warnings) == 1
    assert "could not write to the run folder" in warnings[0]
    assert load_run(RUN).summary()["env_steps"] == 40


@pytest.mark.skipif(not Path("/proc").is_dir(), reason="needs a file system that even root cannot write to")
def test_a_read_only_disk_still_gives_a_summary_and_the_trackers(clock, warnings_of, capsys):
    with quiet(log_dir="/proc/rlprof", trackers=(tracker := Collects()), verbose=1) as prof:
        work(clock, prof, 3)
    assert (prof.summary()["env_steps"], tracker.steps[:3], tracker.status, tracker.files) == (
        3,
        [1, 2, 3],
        "finished",
        [],
    )
    assert len(warnings_of()) == len(warnings_of("could not write to the run folder")) == 1
    assert "Bottleneck: work" in capsys.readouterr().out


FORK = """
import os, sys
from rlprof_tracking import Profiler
from tests.planted import Collects, PlantedEnv
code = PlantedEnv.step.__code__
with Profiler(run_name="run", children=False) as prof:
    env = prof.watch_env(PlantedEnv())
    if (child := os.fork()) == 0:
        with prof.phase("child"):
            env.step(0)
        sys.exit(0 if PlantedEnv.step.__code__ is code and not prof._hooks.timers.stopwatches else 5)
    assert os.waitpid(child, 0)[1] == 0
    assert prof.summary()["status"] == "running"
    env.step(0)
"""


def test_a_forked_child_that_is_not_followed_has_no_part_in_the_run():
    assert python("-c", FORK).stdout.count("Bottleneck:") == 1
    summary = load_run(RUN).summary()
    assert (summary["env_steps"], summary["status"], "child" in summary["phase_stats"]) == (1, "finished", False)


def test_a_step_of_the_wall_clock_changes_no_figure(clock):
    with quiet() as prof:
        for hours in (5, -9, 1):
            clock.unix_offset += hours * 3600 * 10**9
            work(clock, prof, 1)
    assert (prof.summary()["total_time_ms"], prof.summary()["steps_per_s"]) == (3000, 1)
    stamps = [update.unix_ms for update in load_run(RUN).updates()]
    assert stamps == sorted(set(stamps))


@pytest.mark.parametrize(
    "broken",
    [
        "measure.open_window.OpenWindow.add_lap",
        "measure.envs.timed_env.TimedEnv.time_layers",
        "live.publisher.Publisher.add",
        "live.run.Run.derived_files",
    ],
)
def test_a_fault_of_our_own_is_a_warning(broken, clock, warnings_of, monkeypatch):
    monkeypatch.delenv("RLPROF_STRICT")
    monkeypatch.setattr(f"rlprof_tracking.{broken}", lambda *_, **__: 1 / 0)
    env = PlantedEnv(clock, step_ms=1000)
    with quiet() as prof:
        prof.watch_env(env)
        for _ in range(3):
            env.step(0)
            clock.window(prof)
    assert env.steps == 3
    assert len(warnings_of("ZeroDivisionError")) == 1
    assert load_run(RUN).summary()["status"] == "finished"


def test_the_working_directory_may_change(clock):
    with quiet() as prof:
        os.mkdir("elsewhere")
        os.chdir("elsewhere")
        work(clock, prof, 2)
    assert (load_run(".." / RUN).summary()["env_steps"], os.listdir()) == (2, [])


STUCK = """
import ctypes
from rlprof_tracking import Profiler
libc, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(64)
with Profiler(run_name="run", interval_s=0.1, verbose=0) as prof, prof.phase("stuck"):
    libc.pthread_mutex_lock(mutex)
    libc.pthread_mutex_lock(mutex)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="relies on the layout of glibc's mutex")
def test_sigterm_still_ends_a_process_that_is_stuck_in_c():
    with subprocess.Popen([sys.executable, "-c", STUCK], env=python_env()) as process:
        try:
            windows = RUN / "windows.jsonl"
            wait_until(lambda: windows.exists() and windows.read_text().count("stuck") > 6, "stuck windows")
            process.terminate()
            assert process.wait(60) == 143
        finally:
            process.kill()
    assert json.loads((RUN / "summary.json").read_text())["status"] == "interrupted"

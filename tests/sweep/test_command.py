import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from rlprof_tracking import load_run
from rlprof_tracking.records.lock import FolderLock
from rlprof_tracking.sweep import process_tree

SCRIPT = """
import json, os, signal, subprocess, sys, time
from pathlib import Path
from rlprof_tracking import Profiler

mode = sys.argv[1]
with open("calls", "a") as calls:
    print(json.dumps(sys.argv[1:]), file=calls)
print("output of the script")
if mode == "idle":
    sys.exit()
if mode == "killed":
    os.kill(os.getpid(), signal.SIGKILL)
with Profiler(log_dir="elsewhere") as prof:
    with prof.phase("inference"):
        prof.step(10**9 if mode == "fast" else 100)
        time.sleep(0.02)
    if mode == "broken" and not Path("mended").exists():
        raise RuntimeError("no [such] warehouse")
    if mode == "hang":
        sleep = [sys.executable, "-c", "import time; time.sleep(120)"]
        children = [subprocess.Popen(sleep, start_new_session=apart) for apart in (False, True)]
        Path("pids.tmp").write_text(json.dumps([os.getpid(), *(child.pid for child in children)]))
        os.rename("pids.tmp", "pids")
        time.sleep(120)
"""


@pytest.fixture(autouse=True)
def _script(_in_own_folder):
    Path("train.py").write_text(SCRIPT)


@pytest.fixture
def sweep(rlprof):
    def run(modes, *flags, arguments=(), expected=0):
        status, out, err = rlprof(
            "sweep", "--set", f"mode={modes}", *flags, "--json", "--", "train.py", "{mode}", *arguments
        )
        assert status == expected, err
        return json.loads(out), err

    return run


def calls():
    return [json.loads(line) for line in Path("calls").read_text().splitlines()]


def survivors():
    alive = []
    for pid in json.loads(Path("pids").read_text()):
        try:
            alive += [pid] if psutil.Process(pid).status() != psutil.STATUS_ZOMBIE else []
        except psutil.NoSuchProcess:
            continue
    return alive


def test_a_failing_combination_is_skipped_and_tried_again_on_resume(sweep):
    result, err = sweep("slow,broken,fast")
    slow, broken, fast = result["combinations"]
    assert (slow["speedup"], fast["bottleneck_phase"] is None, result["best"]) == (1, False, {"mode": "fast"})
    assert (broken["status"], broken["reason"]) == ("failed", "exit status 1: RuntimeError: no [such] warehouse")
    assert "[2/3] mode=broken: skipped, exit status 1: RuntimeError: no [such] warehouse" in err
    assert "Traceback" in Path(broken["runs"][0]["log"]).read_text()

    Path("mended").touch()
    resumed, err = sweep("slow,broken,fast")
    assert calls() == [["slow"], ["broken"], ["fast"], ["broken"]]
    assert "2 of 3 runs have finished" in err
    assert "has changed" not in err
    assert resumed["combinations"][2]["total_time_ms"] == fast["total_time_ms"]
    assert resumed["combinations"][1]["env_steps"] == 100  # without the failed try's
    assert load_run(broken["runs"][0]["run_dir"]).summary()["status"] == "failed"

    Path("train.py").write_text(SCRIPT + "# edited")
    assert "the script has changed" in sweep("fast")[1]
    assert calls()[4:] == [["fast"]]


def test_repeats_go_round_by_round_and_arguments_reach_the_script_as_text(sweep):
    arguments = ['{"a": 1}', "$HOME; echo *", "--", "--json", "{unknown}"]
    result, _ = sweep("a b,../c", "--repeats", 2, arguments=arguments)
    assert calls() == [[mode, *arguments] for mode in ("a b", "../c") * 2]
    folders = {Path(run["run_dir"]) for row in result["combinations"] for run in row["runs"]}
    assert [folder.parent for folder in folders] == [Path(result["sweep_dir"])] * 4


def test_profiler_flags_reach_each_run(sweep, tmp_path):
    flags = "--tracker tensorboard --tag grant=-G1 --price-per-hour 0 --currency EUR --quiet --budget-wall-hours 2"
    result, _ = sweep("slow", *flags.split(), "--log-dir", "out", "--run-name", "mine", "--alert", "steps_per_s > 0")
    assert result["sweep_dir"] == str(tmp_path / "out/mine")
    run = load_run(result["combinations"][0]["run_dir"])
    summary = run.summary()
    assert summary["tags"] == {"mode": "slow", "sweep": "mine", "grant": "-G1"}
    assert (summary["compute"]["currency"], summary["budget"]["limits"]) == ("EUR", {"wall_hours": 2})
    assert summary["alerts"][0]["rule"] == "steps_per_s > 0"
    assert list(run.run_dir.glob("tensorboard/*.tfevents"))
    assert next(Path("out/mine/logs").glob("*.out")).read_text() == "output of the script\n"


def test_a_sweep_with_no_finished_run_says_why_and_exits_with_1(rlprof):
    status, out, _ = rlprof("sweep", "--set", "mode=idle,killed", "--", "-m", "train", "{mode}")
    assert status == 1
    for line in ("No run finished", "mode=idle: the script ended with no training", "mode=killed: killed by SIGKILL"):
        assert line in out


def test_a_time_out_ends_the_whole_tree_and_the_sweep_goes_on(sweep, monkeypatch):
    class Clock:
        """The time is up as soon as the script hangs, however slowly it starts."""

        now = 0
        sleep = staticmethod(time.sleep)

        def monotonic(self):
            self.now = self.now or 1000 * Path("pids").exists()
            return self.now + time.monotonic()

    monkeypatch.setattr(process_tree, "time", Clock())
    hang, slow = sweep("hang,slow", "--timeout-s", 200)[0]["combinations"]
    assert (hang["status"], hang["reason"], slow["status"]) == ("timed_out", "timed out after 200 s", "finished")
    assert survivors() == []
    assert load_run(hang["runs"][0]["run_dir"]).summary()["env_steps"] == 100


def test_a_command_that_ignores_sigterm_is_killed(monkeypatch):
    monkeypatch.setattr(process_tree, "GRACE_S", 0.1)
    children, start = [], psutil.Popen.__init__
    monkeypatch.setattr(psutil.Popen, "__init__", lambda self, *a, **k: children.append(self) or start(self, *a, **k))
    command = [sys.executable, "-c", "import time; time.sleep(120)"]
    previous = signal.signal(signal.SIGTERM, signal.SIG_IGN)  # inherited, so it holds from the command's start
    try:
        status = process_tree.run_tree(command, Path("o"), Path("e"), 0.1)
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert (status, children[0].returncode) == (None, -signal.SIGKILL)


only_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs prctl")


@only_linux
def test_a_daemon_that_detaches_at_once_is_killed_and_our_other_children_are_not():
    sleep = [sys.executable, "-c", "import time; time.sleep(120)"]
    detach = f"import subprocess; print([subprocess.Popen({sleep}, start_new_session=True).pid])"
    with subprocess.Popen(sleep) as bystander:
        try:
            assert process_tree.run_tree([sys.executable, "-c", detach], Path("pids"), Path("e"), None) == 0
            assert bystander.poll() is None
        finally:
            bystander.kill()
    (daemon,) = json.loads(Path("pids").read_text())
    assert not psutil.pid_exists(daemon)


@only_linux
def test_the_command_ends_if_the_sweep_is_killed():
    hang = "import os, time; print([os.getpid()], flush=True); time.sleep(120)"
    run = f"run_tree({[sys.executable, '-c', hang]}, Path('pids'), Path('e'), None)"
    script = f"from pathlib import Path; from {process_tree.__name__} import run_tree; {run}"
    with subprocess.Popen([sys.executable, "-c", script]) as sweep:
        while not (Path("pids").exists() and Path("pids").read_text()):
            assert sweep.poll() is None
            time.sleep(0.05)
        sweep.kill()
    deadline = time.monotonic() + 60
    while survivors() and time.monotonic() < deadline:
        time.sleep(0.05)
    assert survivors() == []


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_leaves_no_orphan(number):
    # A shell's background job inherits an ignored SIGINT.
    start = "import signal as s, rlprof_tracking.cli as c; s.signal(s.SIGINT, s.default_int_handler); exit(c.main())"
    command = [sys.executable, "-c", start, "sweep", "--set", "mode=hang,slow", "--", "train.py", "{mode}"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        while not Path("pids").exists():
            assert process.poll() is None
            time.sleep(0.05)
        process.send_signal(number)
        err = process.communicate()[1]
    assert (process.returncode, err) == (130, "Interrupted. The same command resumes the sweep.\n")
    assert (survivors(), calls()) == ([], [["hang"]])


@pytest.mark.parametrize(("held", "cause"), [("", "is in use"), ("run", "is still running")])
def test_a_sweep_does_not_start_beside_itself(rlprof, tmp_path, held, cause):
    (path := tmp_path / "rlprof_runs/mine" / held).mkdir(parents=True)
    lock = FolderLock(path)
    status, _, err = rlprof("sweep", "--set", "a=1", "--run-name", "mine", "--", "train.py", "{a}")
    lock.release()
    assert (status, cause in err) == (2, True)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("-- train.py", "--set"),
        ("--set a=1", "name a script"),
        ("--set a -- train.py {a}", "NAME=VALUE"),
        ("--set a=1, -- train.py {a}", "empty value"),
        ("--set a=1,1 -- train.py {a}", "a value twice"),
        ("--set a=1 --set a=2 -- train.py {a}", "names a twice"),
        ("--set a=1 -- train.py {b}", "no {a}"),
        ("--set a=1 -- python train.py {a}", "no interpreter"),
        ("--set a=1 --repeats 0 -- train.py {a}", "--repeats"),
        ("--set a=1 --repeats 1M -- train.py {a}", "1,000,000 runs"),
        ("--set a=1 --timeout-s 0 -- train.py {a}", "--timeout-s"),
        ("--set a=1 --tracker mlfow -- train.py {a}", "did you mean 'mlflow'"),
        ("--set a=1 --run-name ../up -- train.py {a}", "one folder"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(rlprof, arguments, cause):
    status, out, err = rlprof("sweep", *arguments.split())
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert cause in err
    assert not Path("rlprof_runs").exists()

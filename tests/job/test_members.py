"""Jobs of threads and child processes under `rlprof run`, against the figures that they take of themselves."""

import json
import os
import signal
import tempfile
from pathlib import Path

import pytest

from rlprof_tracking import Profiler, load_run
from tests.planted import findings, only_run, python, real_clock

JOBS = Path(__file__).with_name("jobs.py")


def run(*job, flags=(), seconds=1):
    # The test's own folder may have too long a path for the fork server's socket.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        variables = {"JOB_SECONDS": str(seconds), "TMPDIR": scratch}
        done = python("-W", "always", "-m", "rlprof_tracking", "run", "--quiet", *flags, JOBS, *job, **variables)
        assert done.stderr == ""
        assert not list(Path(scratch).glob("rlprof*"))


def truth_and_summary(*job, **settings):
    run(*job, **settings)
    return json.loads(Path("truth.json").read_text()), only_run().summary()


def line_of(comment):
    return next(number for number, line in enumerate(JOBS.read_text().splitlines(), 1) if line.endswith(comment))


def share_of_line(figures, comment):
    return sum(spot["time_fraction_pct"] for spot in figures["hotspots"] if spot["line"] == line_of(comment))


@pytest.mark.parametrize("kind", ["fork", "spawn", "forkserver", "thread"])
def test_a_learner_waits_for_its_actors(kind):
    truth, summary = truth_and_summary("actors", kind)
    assert (summary["env_steps"], summary["episodes"] * 10) == (truth["steps"], truth["steps"])
    assert (summary["bottleneck_role"], summary["episode_return"], summary["notes"]) == ("env_runner", 10, [])
    sizes = {name: (role["processes"], role["threads"]) for name, role in summary["roles"].items() if role["threads"]}
    assert sizes == {"learner": (1, 1), "env_runner": (1, 1) if kind == "thread" else (2, 2)}
    assert f"jobs.py:{line_of('# the slow step')}" in [finding["line"] for finding in summary["findings"]]
    assert "Wait there" not in json.dumps(summary["findings"])


@real_clock
def test_the_jobs_cpu_use_and_the_share_of_the_slow_line():
    truth, summary = truth_and_summary("actors", "fork", seconds=4)
    assert summary["cpu_util_pct"] == pytest.approx(100 * truth["cores"] / summary["compute"]["cpu_cores"], abs=5)
    assert share_of_line(summary["roles"]["env_runner"], "# the slow step") == pytest.approx(truth["slow_pct"], abs=7)
    assert f"jobs.py:{line_of('# the slow step')}" in summary["verdict"]


@real_clock
@pytest.mark.parametrize("kind", ["spawn", "forkserver", "thread"])
def test_the_verdict_names_the_slow_line_of_other_actors_too(kind):
    _, summary = truth_and_summary("actors", kind, seconds=2)
    assert f"jobs.py:{line_of('# the slow step')}" in summary["verdict"]


@pytest.mark.parametrize("flags", [(), ("--no-hotspots",)])
def test_actors_wait_for_a_slow_learner(flags):
    _, summary = truth_and_summary("actors", "fork", 0, 400_000, seconds=2, flags=flags)
    assert summary["bottleneck_role"] == "learner"
    assert {"slow_learner", "idle_runners"} <= findings(summary).keys()
    assert (f"jobs.py:{line_of('# the slow update')}" in summary["verdict"]) == (not flags)


@pytest.mark.parametrize(
    ("kind", "task"),
    [("terminated", "score"), ("short-lived", "score"), ("futures", "evaluate"), ("threads", "score")],
)
def test_every_step_of_a_pool_counts(kind, task):
    truth, summary = truth_and_summary("pool", kind, task)
    assert (summary["env_steps"], summary["episodes"], summary["notes"]) == (truth["steps"], 48, [])
    assert summary["roles"]["env_runner"]["threads"] <= 2
    assert "driver" in summary["roles"]


def test_a_pool_is_not_terminated_in_the_middle_of_its_last_reports():
    truth, summary = truth_and_summary("pool_that_is_slow_to_report")
    assert (summary["env_steps"], summary["notes"]) == (truth["steps"], [])


@real_clock
@pytest.mark.parametrize("job", ["in_a_thread", "launcher"])
def test_one_trainer_beside_an_idle_main_thread_is_a_plain_run(job):
    truth, summary = truth_and_summary(job, seconds=4)
    assert (summary["env_steps"], summary["updates"] * 10) == (truth["steps"], truth["steps"])
    assert (summary.get("bottleneck_role"), summary["bottleneck_phase"]) == (None, "env_step")
    assert share_of_line(summary, "# the slow step") == pytest.approx(truth["slow_pct"], abs=7)


def test_a_launcher_of_three_seeds_gives_three_runs():
    run("seeds", flags=("--run-name", "seed", "--tag", "study=a"))
    runs = {path.name: load_run(path).summary() for path in Path("rlprof_runs").iterdir()}
    assert {name: (each["env_steps"], each["tags"]["study"]) for name, each in runs.items()} == {
        "seed": (10, "a"),
        "seed-2": (10, "a"),
        "seed-3": (10, "a"),
    }


def test_an_evaluators_steps_are_not_training():
    truth, summary = truth_and_summary("with_evaluator")
    assert (summary["env_steps"], summary["episodes"] * 10) == (truth["steps"], truth["steps"])
    assert (list(summary["roles"]), summary["bottleneck_role"]) == (["worker", "evaluator"], None)


def test_a_check_of_the_env_does_not_make_evaluators_of_an_evolution_strategy():
    truth, summary = truth_and_summary("checks_its_env_and_evolves")
    assert (summary["env_steps"], "evaluator" in summary["roles"]) == (truth["steps"], False)


@pytest.mark.parametrize("kind", ["fork", "spawn"])
def test_a_child_that_has_a_pool_of_env_workers_counts_their_steps_once(kind):
    assert truth_and_summary("child_with_a_pool", kind)[1]["env_steps"] == 20


def test_a_member_that_is_stuck_in_c_still_dies_by_sigterm():
    assert truth_and_summary("terminates_a_stuck_child")[0]["status"] == -signal.SIGTERM


def test_sigterm_leaves_no_folder_of_the_job_behind():
    Path("tmp").mkdir()
    Path("train.py").write_text("import os, signal; os.kill(os.getpid(), signal.SIGTERM)")
    done = python("-m", "rlprof_tracking", "run", "train.py", check=False, TMPDIR=str(Path("tmp").absolute()))
    assert (done.returncode, list(Path("tmp").iterdir())) == (-signal.SIGTERM, [])


def test_a_raw_fork_steps_its_parents_env_and_keeps_its_exit_status():
    truth, summary = truth_and_summary("inherited_env")
    assert (summary["env_steps"], truth["status"]) == (7, 3)


def test_an_env_in_a_loaders_worker_gives_lightning_its_steps():
    python("-m", "rlprof_tracking", "run", JOBS, "lightning_with_a_loader")
    summary = only_run().summary()
    assert (summary["env_steps"], summary["episodes"], summary["episode_return"]) == (60, 6, 10)


def test_steps_that_an_env_hands_to_a_child_count_once():
    assert truth_and_summary("remote_env")[1]["env_steps"] == 10


@pytest.mark.parametrize(("how", "note"), [("is killed", "was killed"), ("hangs", "may hang"), ("floods", "too much")])
def test_a_member_that_misbehaves_costs_a_note(how, note):
    truth, summary = truth_and_summary("with_one_that", how)
    assert [note in each for each in summary["notes"]] == [True]
    assert truth["steps"] <= summary["env_steps"] <= truth["steps"] + 200
    assert summary["status"] == "finished"


def test_children_can_be_left_out():
    _, summary = truth_and_summary("actors", "fork", flags=["--no-children"])
    assert (summary["env_steps"], "roles" in summary) == (0, False)


def test_only_its_user_can_reach_a_jobs_folder_and_nothing_of_it_stays():
    with Profiler(verbose=0):
        folder = Path(os.environ["RLPROF_JOB"])
        assert (folder.parent, folder.stat().st_mode & 0o077) == (Path(tempfile.gettempdir()), 0)
    assert (folder.exists(), "RLPROF_JOB" in os.environ) == (False, False)

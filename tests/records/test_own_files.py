"""A run folder that holds the user's files too."""

import json
import shutil
from pathlib import Path

import mlflow
import pytest
from torch.utils.tensorboard import SummaryWriter

from rlprof_tracking import Profiler, load_run
from rlprof_tracking.report.tab_runs import look_at
from tests.planted import Collects
from tests.records.test_folder import KEPT
from tests.trackers.test_mlflow import windows

NAMES = ("summary.json", "report.html", "run.json", "windows.jsonl", "intervals.csv", "trace.json.gz")
THEIRS = '{"best_return": 487.5}'
RUN = Path("rlprof_runs/run")


def write_theirs(folder, names=NAMES):
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        (folder / name).write_text(THEIRS)


def changed(folder, names=NAMES):
    return [name for name in names if (folder / name).read_bytes() != THEIRS.encode()]


def profiler(**options):
    return Profiler(run_name="run", interval_s=1, verbose=0, **options)


def test_files_that_were_there_survive_a_run_a_resume_a_report_and_a_push(clock, rlprof, mlflow_client):
    write_theirs(RUN)
    for _ in range(2):
        with profiler() as prof:
            windows(clock, prof, 2)
    assert "rlprof.report.html" in rlprof("report", RUN)[1].replace("\n", "")
    assert rlprof("push", RUN, "--tracker", "mlflow")[0] == 0
    assert changed(RUN) == []
    assert json.loads((RUN / "rlprof.summary.json").read_text())["env_steps"] == 40
    assert load_run(RUN).timeline.stretches

    (run,) = mlflow_client.search_runs(["0"])
    uploaded = Path(mlflow.artifacts.download_artifacts(run_id=run.info.run_id, artifact_path="rlprof", dst_path="got"))
    assert changed(uploaded) == list(NAMES)
    assert load_run(uploaded).summary()["env_steps"] == 40
    assert json.loads(rlprof("usage", "rlprof_runs", "--json")[1])["total"]["env_steps"] == 40


@pytest.mark.parametrize("name", NAMES)
def test_a_file_that_the_script_writes_over_ours_is_theirs_from_then_on(name, clock):
    with profiler(trackers=(tracker := Collects())) as prof:
        windows(clock, prof, 15)
        write_theirs(RUN, [name])
        windows(clock, prof, 1)
    assert changed(RUN, [name]) == []
    assert {path.name for path in tracker.files} == {*NAMES, f"rlprof.{name}"} - {name}
    assert load_run(RUN).summary()["status"] == "finished"


def test_our_summary_with_an_addition_of_the_users_is_theirs(clock, rlprof):
    with profiler() as prof:
        windows(clock, prof, 1)
    theirs = json.dumps({**prof.summary(), "name": "best of five"}, indent=2)
    (RUN / "summary.json").write_text(theirs)
    assert rlprof("report", RUN)[0] == 0
    assert (RUN / "summary.json").read_text() == theirs


def test_a_script_that_writes_its_run_json_last_can_be_started_again(clock):
    for _ in range(2):
        with profiler() as prof:
            windows(clock, prof, 1)
        write_theirs(RUN, ["run.json"])
    assert (changed(RUN, ["run.json"]), load_run(RUN).summary()["status"]) == ([], "finished")


def test_a_link_is_never_replaced_or_followed(clock):
    write_theirs(Path(), ["results.json"])
    RUN.mkdir(parents=True)
    (RUN / "summary.json").symlink_to(Path("results.json").resolve())
    with profiler() as prof:
        windows(clock, prof, 1)
    assert ((RUN / "summary.json").is_symlink(), changed(RUN, ["summary.json"])) == (True, [])


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
def test_an_old_folder_is_rebuilt_in_place_around_the_users_files(release, rlprof):
    shutil.copytree(KEPT / release, RUN)
    write_theirs(RUN, ["report.html"])
    assert rlprof("report", RUN)[0] == 0
    assert changed(RUN, ["report.html"]) == []
    assert [path.name for path in RUN.glob("rlprof.*")] == ["rlprof.report.html"]


def test_a_copy_without_hidden_files_is_still_ours(clock, rlprof):
    with profiler(alerts="gpu_idle_fraction_pct > 1") as prof:
        windows(clock, prof, 1)
    shutil.copytree(RUN, "copy", ignore=shutil.ignore_patterns(".*"))
    assert rlprof("report", "copy")[0] == 0
    assert list(Path("copy").glob("rlprof.*")) == []


def test_files_beside_the_events_survive_and_the_tab_shows_ours(clock):
    place = Path("tb/rlprof").resolve()
    write_theirs(place)
    with SummaryWriter("tb") as writer, profiler(trackers=writer) as prof:
        windows(clock, prof, 15)
    assert changed(place) == []
    assert 'class="status finished"' in look_at(place).page()

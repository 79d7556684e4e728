"""A W&B run of our own: offline, online, resumed and pushed."""

import json
from pathlib import Path

import pytest
import wandb

from rlprof_tracking import Profiler, load_run
from tests.servers import wandb_cloud
from tests.trackers.test_wandb_and_tensorboard import IDLE, _fresh_wandb, no_batching, records, rows, stored, window  # noqa: F401

pytestmark = pytest.mark.usefixtures("no_batching")


@pytest.fixture
def cloud(monkeypatch, tmp_path):
    with wandb_cloud() as (url, runs):
        monkeypatch.setenv("WANDB_BASE_URL", url)
        monkeypatch.setenv("WANDB_API_KEY", "a" * 40)
        monkeypatch.setenv("HOME", str(tmp_path))
        monkeypatch.delenv("WANDB_MODE")
        yield runs


def train(clock):
    """Two windows of ten steps. Returns the folder, the reading of which completes the run."""
    with Profiler(trackers="wandb", run_name="run", interval_s=1, verbose=0) as prof:
        window(clock, prof)
        with prof.phase("update"):
            clock.spend("", 1000)
        prof.step(10)
    return prof.run_dir


def steps_in(runs):
    return [[row["rlprof/step"] for _, row in sorted(lines.items())] for lines in runs.values()]


def test_without_an_account_it_is_offline_and_has_every_window(cloud, clock, monkeypatch, warnings_of):
    monkeypatch.delenv("WANDB_API_KEY")
    monkeypatch.setenv("NETRC", "none")
    run_dir = train(clock)
    assert (cloud, wandb.run, len(warnings_of("wandb sync"))) == ({}, None, 1)
    assert [(row["rlprof/step"], row[IDLE]) for row in rows()] == stored(run_dir)
    assert "rlprof/run_name" in json.dumps(records("config"))
    assert records("exit")


def test_what_the_script_sets_while_our_run_is_open_holds_for_its_own(cloud, clock, monkeypatch):
    with Profiler(trackers="wandb", interval_s=1, verbose=0) as prof:
        window(clock, prof)
        monkeypatch.setenv("WANDB_MODE", "offline")
        monkeypatch.setenv("WANDB_PROJECT", "private")
        with wandb.init() as theirs:
            theirs.log({"secret": 1})
            assert (theirs.offline, theirs.project) == (True, "private")
        wandb.teardown()
        window(clock, prof)
    assert [project for project, _ in cloud] == ["rlprof"]
    assert steps_in(cloud)[0][:2] == [10, 20]


def test_offline_parts_do_not_collide_and_push_uploads_the_whole_run_once(cloud, clock, monkeypatch, rlprof):
    monkeypatch.setenv("WANDB_MODE", "offline")
    for _ in range(2):
        run_dir = train(clock)
    assert len({path.name.rpartition("-")[2] for path in Path("wandb").glob("offline-run-*")}) == 2
    assert "nothing was uploaded; wandb sync" in rlprof("push", run_dir, "--tracker", "wandb")[1]
    monkeypatch.delenv("WANDB_MODE")
    assert "has every window, 4 in all" in rlprof("push", run_dir, "--tracker", "wandb")[1]
    assert steps_in(cloud) == [[10, 20, 30, 40]]

    train(clock)
    assert steps_in(cloud) == [[10, 20, 30, 40, 50, 60]]
    monkeypatch.setenv("WANDB_PROJECT", "shared")
    assert rlprof("push", run_dir, "--tracker", "wandb")[0] == 0
    assert load_run(run_dir).meta.trackers["wandb"]["project"] == "shared"
    assert steps_in(cloud) == [[10, 20, 30, 40, 50, 60]] * 2

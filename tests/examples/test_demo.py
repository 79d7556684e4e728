from pathlib import Path

from rlprof_tracking import load_run
from tests.planted import ROOT, python, real_clock


@real_clock
def test_the_demo_fills_all_three_trackers_and_its_alert_fires(mlflow_client):
    output = python(ROOT / "examples/demo.py", "--steps", 1536, "--output", ".").stdout
    fast, slow = (load_run(path) for path in sorted(Path("rlprof_runs").iterdir()))
    assert (slow.summary()["env"]["bottleneck"], len(slow.summary()["alerts"]) > 0) == ("StayCentred", True)
    assert "for edge, penalty in PENALTIES" in slow.summary()["findings"][0]["advice"]
    assert fast.summary()["episode_return"] == slow.summary()["episode_return"]  # the fix changes nothing else
    for run in (fast, slow):
        assert {name: place["delivered"] for name, place in run.meta.trackers.items()} == dict.fromkeys(
            ("mlflow", "wandb", "tensorboard"), run.history.update_count
        )
    assert len(mlflow_client.search_runs(["0"])) == 2
    assert "raise trainer.test_freq (now 2)" in output
    assert all(command in output for command in ("mlflow ui", "tensorboard --logdir", "wandb leet"))

"""An unmodified Sample Factory script under `rlprof run`."""

from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.planted import only_run, python

SCRIPT = Path(__file__).with_name("train.py")
SETTINGS = (
    "--algo=APPO --env=slow --experiment=test --device=cpu --use_rnn=False --encoder_mlp_layers 32 --num_workers=2 "
    "--num_envs_per_worker=4 --batch_size=128 --train_for_env_steps=4000"
)


def test_its_steps_roles_and_slow_line_reach_the_tracker():
    python("-m", "rlprof_tracking", "run", "--tracker", "tensorboard", "--interval-s", 2, SCRIPT, *SETTINGS.split())
    run = only_run()
    summary = run.summary()
    steps = sum(path.stat().st_size for path in Path().glob("steps-*"))
    assert summary["env_steps"] == pytest.approx(steps, rel=0.01)
    sizes = {name: role["processes"] for name, role in summary["roles"].items() if role["threads"]}
    assert sizes == {"driver": 1, "env_runner": 2, "inference_server": 1, "learner": 1}
    line = next(number for number, text in enumerate(SCRIPT.read_text().splitlines(), 1) if "the slow line" in text)
    assert summary["bottleneck_role"] == "env_runner"
    assert f"train.py:{line}" in summary["verdict"]
    assert "run_rl" not in str(summary["findings"])

    events = EventAccumulator(str(run.run_dir / "tensorboard")).Reload()
    assert len(events.Scalars("rlprof/roles/env_runner/held_pct")) >= 2

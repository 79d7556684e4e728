from pathlib import Path

import numpy as np
import pytest

from rlprof_tracking import load_run

torch = pytest.importorskip("torch")
pytest.importorskip("rware")
masac = pytest.importorskip("examples.masac_rware")

SHORT = ["--episodes", "16", "--episode-steps", "10", "--batch-size", "32", "--seed", "3"]


@pytest.mark.parametrize("vector", ["sync", "async"])
@pytest.mark.parametrize("num_envs", [1, 8])
def test_the_profile(num_envs, vector):
    masac.main([*SHORT, "--num-envs", str(num_envs), "--vector", vector])
    (run_dir,) = Path("rlprof_runs").iterdir()
    summary = load_run(run_dir).summary()
    phases, env, compute = summary["phase_stats"], summary["env"], summary["compute"]
    assert (summary["status"], summary["updates"], summary["notes"]) == ("finished", (160 - 32) // 16, [])
    assert 160 <= summary["env_steps"] <= 160 + 16  # an auto-reset takes a call of step()
    assert {"env_step", "env_reset", "inference", "buffer_add", "buffer_sample", "update"} <= phases.keys()
    assert sum(phase["time_fraction_pct"] for phase in phases.values()) == pytest.approx(100)
    assert set(phases["update"]["parts"]) == {"forward", "backward", "optimizer"}
    layers = [layer["name"] for layer in env["wrappers"]]
    assert layers == [f"{vector.title()}VectorEnv", "Team", "TimeLimit", "OrderEnforcing", "Warehouse"]
    facts = [compute[name] for name in ("algorithm", "seed", "env_id", "n_envs")]
    assert facts == ["MASAC", 3, "rware-tiny-2ag-v2", num_envs]
    if vector == "async":
        assert len(env["workers"]) == num_envs
        assert set(phases["env_step"]["parts"]) == {"simulation", "straggler_wait", "transport"}


def test_no_transition_spans_a_reset(monkeypatch):
    replays, replay_class = [], masac.Replay
    monkeypatch.setattr(masac, "Replay", lambda *arguments: replays.append(replay_class(*arguments)) or replays[0])
    masac.main(SHORT)
    assert replays[0].added == 160
    stored = masac.Batch(*(column[:160] for column in replays[0].columns))
    moved = np.abs(stored.next_observations - stored.observations)[..., :2].sum(-1)  # the first features are x and y
    assert moved.max() == 1
    assert not stored.terminated.any()


def test_the_agents_learn_a_task_that_needs_both():
    torch.manual_seed(0)
    agent, replay = masac.Masac(2, 1, 3, torch.device("cpu")), masac.Replay((2, 1), seed=0)
    actions = np.array([(first, second) for first in range(3) for second in range(3)])
    observations, everything = np.ones((9, 2, 1), np.float32), np.ones(9, bool)
    replay.add(masac.Batch(observations, actions, (actions == (2, 0)).all(1), observations, everything), everything)
    for _ in range(200):
        agent.update(replay.sample(32, agent.device))
    chances = agent.policy(torch.ones(1, 2, 1)).probs[0]
    assert min(chances[0, 2], chances[1, 0]) > 0.6

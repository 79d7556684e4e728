"""Console logs as jobs save them."""

import gzip
import pprint
from pathlib import Path

import pytest

from tests.trainer_logs.logs import PREFIX, VERL_SECONDS, seconds_of, summary_of, verl_line, verl_log, verl_rows

NOISE = (
    "Training Progress:  25%|██▌       | 1/4 [01:35<04:45, 95.0s/it]\r"
    f"{PREFIX}[prompt] Repeat this: step:9 - timing_s/gen:999 - timing_s/step:999\n"
    f"{PREFIX}step:0 - val-core/maths/reward/mean@1:0.1\n"
    "wandb: timing_s/testing ▄▄▇\n"
)
LINES = [verl_line(*row) for row in verl_rows()]
CLEAN = "".join(LINES)
SAVED = {
    "among other output": NOISE.join(LINES).encode(),
    "without Ray's prefix": CLEAN.replace(PREFIX, "").encode(),
    "with a time on each line": CLEAN.replace(PREFIX, "2031-04-05 10:00:00 ").encode(),
    "printed twice": "".join(line * 2 for line in LINES).encode(),
    "from PowerShell": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "with stray bytes": b"\xff\xc3 \0\0\n" + CLEAN.encode(),
    "packed": gzip.compress(CLEAN.encode()),
    "cut in a timer": (CLEAN + f"{PREFIX}step:5 - timing_s/gen:60.0 - timing_s/update_actor:2").encode(),
    "across pieces of the file": ("x" * 100_000 + "\n").join(LINES).encode(),
}


@pytest.mark.parametrize("how", SAVED)
def test_verl(how):
    Path("job.out").write_bytes(SAVED[how])
    summary = summary_of("job.out")
    assert seconds_of(summary) == VERL_SECONDS
    assert (summary["updates"], summary["tokens"], summary["episode_return"]) == (4, 120_000, 0.4)
    assert summary["compute"]["gpu_hours"] == pytest.approx(8 * 800 / 3600)


def test_steps_that_were_trained_again_count_again():
    again = [verl_line(*row) for row in verl_rows(gen=61.0)][2:]
    Path("job.out").write_text(CLEAN + "Resuming from global_step_2\n" + "".join(again))
    summary = summary_of("job.out")
    assert summary["updates"] == 6
    assert summary["phase_stats"]["generation"]["total_time_ms"] == pytest.approx(362_000)
    assert any("went back" in note for note in summary["notes"])


def test_a_long_log_keeps_its_sums():
    summary = summary_of(verl_log(steps=2400))
    assert seconds_of(summary) == {phase: 600 * seconds for phase, seconds in VERL_SECONDS.items()}


def advice(log):
    return {finding["id"]: finding for finding in summary_of(log)["findings"]}


def test_advice_has_the_cost_and_the_switchs_value_from_the_printed_config():
    config = {
        "actor_rollout_ref": {"rollout": {"gpu_memory_utilization": 0.4, "enforce_eager": False}},
        "data": {"max_response_length": 1200, "token": "hf_" + "a" * 34},
        "trainer": {"test_freq": 2, "project_name": "p" * 60},
    }
    log = verl_log(before="".join(f"{PREFIX}{line}\n" for line in pprint.pformat(config).splitlines()))
    found = advice(log)
    assert list(found) == ["eval_heavy", "slow_generation", "long_completions"]
    assert found["eval_heavy"]["evidence"]["gpu_hours"] == pytest.approx(8 * 400 / 3600)
    assert "0.889 GPU hours" in found["eval_heavy"]["advice"]
    assert "trainer.test_freq (now 2)" in found["eval_heavy"]["fix"]
    assert "gpu_memory_utilization (now 0.4)" in found["slow_generation"]["fix"]
    assert "enforce_eager" not in found["slow_generation"]["fix"]  # it is off already
    assert found["long_completions"]["evidence"]["longest_to_mean"] == pytest.approx(4)
    assert "hf_a" not in str(summary_of(log))


def test_values_also_come_from_the_command_line():
    log = verl_log(before="+ python3 -m verl.trainer.main_ppo data.seed=1 trainer.test_freq=2\n")
    assert "trainer.test_freq (now 2)" in advice(log)["eval_heavy"]["fix"]


@pytest.mark.parametrize(
    ("timer", "finding", "switch"),
    [
        ("ref", "slow_log_probs", "ref.log_prob_micro_batch_size_per_gpu"),
        ("reward", "slow_reward", "reward.num_workers"),
        ("update_actor", "slow_update", "use_remove_padding"),
        ("update_weights", "slow_weight_sync", "update_weights_bucket_megabytes"),
        ("save_checkpoint", "checkpoint_heavy", "trainer.save_freq"),
    ],
)
def test_each_slow_phase_gets_its_own_switch(timer, finding, switch):
    Path("job.out").write_text(verl_line(1, {"timing_s/step": 100, "timing_s/gen": 10, f"timing_s/{timer}": 90}))
    found = advice("job.out")
    assert list(found) == [finding]
    assert switch in found[finding]["fix"]


def test_skyrl():
    row = {
        "timing/step": "20.0",
        "timing/generate": "8.0",
        "timing/train_critic_and_policy": "11.0",
        "trainer/epoch": 0,
    }
    block = "".join(f"(entry pid=7) {line}\n" for line in pprint.pformat(row, width=40).splitlines())
    steps = [f"(entry pid=7) INFO Step {step}: \n{block}Training: 10%|█ | 1/10\n" for step in (1, 2, 3)]
    Path("job.out").write_text(block[60:] + "".join(steps)[:-90])  # it begins and ends within a step
    assert seconds_of(summary_of("job.out")) == {"generation": 16, "update": 22, "other": 2}


@pytest.mark.parametrize(
    "times",
    [
        "Computation: 1000 steps/s (collection: 3.000s, learning 1.000s)",
        "Steps per second: 1000\n Collection time: 3.000s\n Learning time: 1.000s",
    ],
)
def test_rsl_rl(times):
    block = "###\n \x1b[1m Learning iteration {}/50 \x1b[0m\n\n {}\n Mean reward: 2.50\n---\n Iteration time: 4.00s\n"
    Path("job.out").write_text("".join(block.format(step, times) for step in range(3)))
    summary = summary_of("job.out")
    assert seconds_of(summary) == {"rollout": 9, "update": 3}
    assert (summary["env_steps"], summary["episode_return"]) == (12_000, 2.5)


def test_rl_games():
    line = "fps step: 4000 fps step and policy inference: 2000 fps total: 1600 epoch: {}/100 frames: {}\n"
    Path("job.out").write_text("".join(line.format(epoch + 1, epoch * 8000) for epoch in range(3)))
    summary = summary_of("job.out")
    assert seconds_of(summary) == {"env_step": 6, "inference": 6, "update": 3}
    assert summary["env_steps"] == 24_000

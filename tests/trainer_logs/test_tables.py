"""Each trainer's keys, and how its timers nest."""

from pathlib import Path

import pytest

from tests.trainer_logs.logs import json_lines, seconds_of, summary_of


def under(form, **seconds):
    return {form.format(name): value for name, value in seconds.items()}


def verl(**seconds):
    return under("timing_s/{}", **seconds)


WORK = {"gen": 50, "update_actor": 30}
TAIL = {"testing": 40, "save_checkpoint": 10}
WHOLE = {"generation": 50, "update": 30, "eval": 40, "checkpoint": 10, "other": 2}
SYNCED = {**WHOLE, "weight_sync": 5}
DETAIL = {"timing_s/agent_loop/slowest/response_length": 4096, "timing_s/generation_timing/max": 49}
VERL_LAYOUTS = {
    "before 0.2": (under("timing/{}", **WORK, testing=40), {"generation": 50, "update": 30, "eval": 40}),
    "0.3": (verl(step=132, **WORK, **TAIL), WHOLE),
    "0.5": (verl(step=137, gen=55, reshard=5, generate_sequences=49, update_actor=30, **TAIL), SYNCED),
    "0.6": ({**verl(step=82, **WORK, **TAIL), **DETAIL}, WHOLE),
    "0.9": (verl(step=97, update_weights=5, **WORK, **TAIL), SYNCED),
    "one step off": (
        verl(step=87, generate_async=80, sync_rollout_weights=5, update_weights=4, **WORK, **TAIL),
        SYNCED,
    ),
    "fully async": ({**verl(step=87, **WORK, **TAIL), "timing_s/timing_s/param_sync": 5}, SYNCED),
}


@pytest.mark.parametrize("layout", VERL_LAYOUTS)
def test_verls_layouts(layout):
    row, expected = VERL_LAYOUTS[layout]
    summary = summary_of(json_lines([(1, row)]))
    assert (summary["trainer"], seconds_of(summary)) == ("verl", expected)


def slime(rollout):
    trainer = under("perf/{}_time", step=100, train_wait=60, train=40, log_probs=10, actor_train=28, update_weights=5)
    return [{"perf/rollout_time": rollout}, trainer]


TRL = "profiling/Time taken: GRPOTrainer."
#: The rows of one step, and its seconds
OTHERS = {
    "slime": (slime(50), {"generation": 50, "update": 40, "weight_sync": 5, "other": 5}),
    "slime, async": (slime(90), {"generation": 55, "update": 40, "weight_sync": 5}),
    "NeMo-RL": (
        [
            {"timing/validation/total_validation_time": 20},
            {
                **under("timing/train/{}", total_step_time=100, generation=40, policy_training=30),
                **under("timing/train/prepare_for_generation/{}", total=8, transfer_and_update_weights=6),
                "timing/train/valid_tokens_per_sec_per_gpu": 900,
            },
        ],
        {"generation": 40, "update": 30, "weight_sync": 8, "eval": 20, "other": 2},
    ),
    "SkyRL, async": (
        [
            under("timing/{}", step=50, wait_for_generation_buffer=10, run_training=35, sync_weights=4)
            | under("timing/{}", train_critic_and_policy=25, policy_train=24, save_checkpoints=9)
        ],
        {"generation": 10, "update": 35, "weight_sync": 4, "checkpoint": 9, "other": 1},
    ),
    "OpenRLHF": (
        [under("train/timing/{}", step_total=100, generation=60, make_experience=10, ppo_train=25, broadcast=5)],
        {"generation": 60, "update": 35, "weight_sync": 5},
    ),
    "OpenRLHF, async": (
        [under("train/timing/{}", step_total=62, generation=60, make_experience=10, ppo_train=25, broadcast=5)],
        {"generation": 22, "update": 35, "weight_sync": 5},
    ),
    "AReaL": (
        [under("timeperf/{}", rollout=20, recompute_logp=5, train_step=30, update_weights=3, save=2, actor_onload=1)],
        {"generation": 20, "update": 35, "weight_sync": 3, "checkpoint": 2, "other": 1},
    ),
    "prime-rl": (
        [
            under("time/{}", step=50, wait_for_batch=15, forward_backward=30, broadcast_weights=3, save_ckpt=2),
            under("time/{}", step=47, wait_for_policy=6, save_ckpt=0.1),
        ],
        {"generation": 15, "update": 30, "weight_sync": 3, "checkpoint": 2},
    ),
    "TRL": (
        [
            {TRL + "vLLM.generate": 20},
            {TRL + "_get_per_token_logps_and_entropies": 2},
            {TRL + "_calculate_rewards": 5},
            {TRL + "_prepare_inputs": 28},
            *[{TRL + "_get_per_token_logps_and_entropies": 3}, {TRL + "compute_loss": 4}] * 2,
            {"step_time": 45, "reward": 0.5},
        ],
        {"generation": 20, "reward": 5, "update": 10, "other": 10},
    ),
    "rsl_rl, 2": ([{"Perf/collection time": 3, "Perf/learning_time": 1}], {"rollout": 3, "update": 1}),
    "rsl_rl, 6": ([under("Performance/{}_time", collection=3, learning=1)], {"rollout": 3, "update": 1}),
    "rl_games": (
        [under("performance/{}_time", step_inference=4, step=3, rl_update=2)],
        {"env_step": 3, "inference": 1, "update": 2},
    ),
}


@pytest.mark.parametrize("case", OTHERS)
def test_the_other_trainers(case):
    rows, expected = OTHERS[case]
    summary = summary_of(json_lines((1, row) for row in rows))
    assert (summary["trainer"], seconds_of(summary)) == (case.partition(",")[0], expected)


def test_what_a_log_lacks_is_null():
    summary = summary_of(json_lines([(1, verl(step=82, **WORK))]))
    lacking = ("env_steps", "steps_per_s", "idle_fraction_pct", "cpu_util_pct", "profiler_overhead_pct")
    assert {key: summary[key] for key in lacking} == dict.fromkeys(lacking)
    assert summary["episode_return"] is None
    assert summary["compute"].keys().isdisjoint({"gpu_hours", "cpu_core_hours", "cpu_cores", "env_steps"})


def test_a_cut_line_is_left_out_with_a_note():
    log = Path(json_lines((step, verl(step=82, **WORK)) for step in (1, 2)))
    log.write_text(log.read_text()[:-5])
    summary = summary_of(log)
    assert summary["total_time_ms"] == 82_000
    assert any("cut off" in note for note in summary["notes"])


def test_two_trainers_in_one_log_need_a_choice(rlprof):
    log = json_lines([(1, verl(step=82, **WORK)), (1, OTHERS["AReaL"][0][0])])
    status, _, error = rlprof("report", log)
    assert (status, error.count("\n")) == (2, 1)
    assert all(word in error for word in ("verl", "AReaL", "--trainer"))
    assert summary_of(log, trainer="areal")["total_time_ms"] == 61_000


def test_a_log_without_timers_says_what_was_looked_for(rlprof):
    status, _, error = rlprof("report", json_lines([(1, {"loss": 0.5})]))
    assert (status, error.count("\n")) == (2, 1)
    assert "timing_s/gen (verl)" in error


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ('name = "x"', "timers"),
        ('name = "x"\n[timers]\na = { phase = "update", within = "b" }', "'b', which is not among the timers"),
        ('name = "x"\n[timers]\na = "update"\n[figures]\ngpus = "{a} ** 2"', "is no formula"),
        ('name = "x"\ntimer = 1\n[timers]\na = "update"', "unknown field `timer`"),
    ],
)
def test_a_bad_table_names_its_fault(rlprof, table, cause):
    Path("mine.toml").write_text(table)
    status, _, error = rlprof("report", json_lines([(1, {"a": 1})]), "--trainer", "mine.toml")
    assert status == 2
    assert cause in error

"""What following a piece of advice does to learning."""

from __future__ import annotations

SAME_WEIGHTS = "same_weights"
ROUNDING = "rounding"
CHANGES_LEARNING = "changes_learning"

#: By the id of a finding. For any other it depends on the user's fix. A test trains with and without each remedy that
#: is said to leave the same weights.
EFFECTS = {
    **dict.fromkeys(("anomaly_mode", "checkpoint_heavy", "logging_heavy", "tracker_calls"), SAME_WEIGHTS),
    **dict.fromkeys(("copied_argument", "distribution_checks", "garbage_collection", "starved"), SAME_WEIGHTS),
    **dict.fromkeys(("repeated_forward", "rereads_sequence", "unbatched_inference", "jax_not_jitted"), ROUNDING),
    **dict.fromkeys(("thread_oversubscription", "worker_threads"), ROUNDING),
    **dict.fromkeys(("few_envs", "small_batches", "long_completions"), CHANGES_LEARNING),
    **dict.fromkeys(("few_envs_per_runner", "slow_learner", "slow_weight_sync"), CHANGES_LEARNING),
}

SENTENCES = {
    SAME_WEIGHTS: "The weights stay the same, bit for bit.",
    ROUNDING: "Learning stays the same but for rounding.",
    CHANGES_LEARNING: "This changes learning, so judge it by the cost of reaching a return: run a few seeds each way, "
    "then rlprof compare RUN... --target-return R.",
}

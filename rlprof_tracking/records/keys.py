"""The names of phases and metrics, which are the same in every tracker."""

from __future__ import annotations

import re

PREFIX = "rlprof/"
RUN_PREFIX = "rlprof/run/"

#: Phases that the package names itself.
PHASES = (
    "env_step", "env_reset", "inference", "buffer_add", "buffer_sample", "data_wait", "update",
    "eval", "checkpoint", "logging", "callbacks", "warmup", "gpu_trace", "other", "connectors",
    "weight_sync", "wait", "generation", "reward", "collector", "compiled", "rollout",
)  # fmt: skip

#: Figures of one window, without `PREFIX`.
WINDOW_KEYS = (
    "steps_per_s", "updates_per_s", "avg_util_pct", "idle_fraction_pct", "cpu_util_pct", "host_memory_mb",
    "avg_gpu_util_pct", "gpu_idle_fraction_pct", "gpu_memory_mb", "gpu_power_w", "profiler_overhead_pct",
    "env_step_p50_ms", "env_step_p99_ms", "env_step_max_ms", "waiting_pct", "cpu_contention_pct", "episode_return",
    "slowdown_pct", "max_speedup", "tokens_per_s", "gpu_sm_active_pct",
    "ranks/idle_fraction_min_pct", "ranks/idle_fraction_max_pct", "ranks/steps_per_s_min", "ranks/steps_per_s_max",
)  # fmt: skip

TO_TARGET = ("env_steps", "wall_hours", "gpu_hours", "cost")

#: Figures that only the whole run has, without `RUN_PREFIX`. It has those of a window too.
RUN_KEYS = (
    "total_time_ms", "env_steps", "updates", "steady_steps_per_s", "wall_hours", "cpu_core_hours", "gpu_hours",
    "idle_gpu_hours", "steps_per_gpu_hour", "cost", "cost_per_million_steps", "energy_kwh", "peak_host_memory_mb",
    "peak_gpu_memory_mb", "budget_spent_pct", "alerts", "target_reached",
    *(f"{name}_to_target" for name in TO_TARGET),
)  # fmt: skip

#: Figures of one window that take "/<phase>" or "/<layer>".
PHASE_FAMILIES = ("time_fraction_pct", "util_pct", "wasted_pct", "ranks/time_fraction_spread_pct")
LAYER_FAMILY = "wrapper_overhead_ms"

#: Figures of one window under "roles/<role>/", beside `time_fraction_pct/<phase>`.
ROLE_KEYS = (
    "processes", "threads", "held_pct", "idle_fraction_pct", "gpu_idle_fraction_pct", "cpu_util_pct", "busy_cores",
    "steps_per_s",
)  # fmt: skip

#: Stands for the phases whose utilisation cannot be told apart, under `wasted_pct`.
UNRESOLVED = "unresolved"

MAX_NAME_LENGTH = 64


def safe_name(name: str) -> str:
    """`name` as one segment of a metric key that MLflow, the strictest tracker, accepts."""
    return re.sub(r"[^\w .-]", "_", name)[:MAX_NAME_LENGTH].strip(" .") or "_"

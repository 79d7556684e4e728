"""See where a reinforcement-learning run wastes its hardware."""

from rlprof_tracking.analysis.arrays import profile_env_wrappers, track_gpu_utilization

__all__ = ["profile_env_wrappers", "track_gpu_utilization"]

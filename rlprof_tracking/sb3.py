"""The callback for Stable-Baselines3, sb3-contrib and SBX."""

from rlprof_tracking.adapters.sb3.callback import ProfilerCallback

__all__ = ["ProfilerCallback"]

"""The callback for RLlib's new API stack, also under Ray Tune."""

from rlprof_tracking.adapters.rllib.callback import ProfilerCallback

__all__ = ["ProfilerCallback"]

"""The callback for Lightning."""

from rlprof_tracking.adapters.lightning.callback import ProfilerCallback

__all__ = ["ProfilerCallback"]

"""The callback for the `Trainer` of Transformers, and for TRL's trainers."""

from rlprof_tracking.adapters.transformers.callback import ProfilerCallback

__all__ = ["ProfilerCallback"]

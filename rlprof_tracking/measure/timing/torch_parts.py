"""Times torch's backward passes and optimizer steps, as parts of `update`."""

from __future__ import annotations

from types import ModuleType
from typing import Any

from rlprof_tracking.measure.patch.attributes import subclasses
from rlprof_tracking.measure.patch.stubs import Original
from rlprof_tracking.measure.timing.spans import Span
from rlprof_tracking.measure.timing.timers import Timers

# Under a phase that the user has named, they stay with that phase.
_BACKWARD = Span("update", "backward", within=("update", "other"))
_OPTIMIZER = Span("update", "optimizer", within=("update", "other"), updates=1)


def time_torch(timers: Timers) -> None:
    """From when torch is loaded, until the timers' patches are undone."""
    patches = timers.patches

    def time_optimizer(cls: Any) -> None:
        if getattr(cls.step, "hooked", False):  # torch wraps `step` when it makes a class's first optimizer
            patches.everywhere(cls.step, timers.timer(_OPTIMIZER))

    def notice_optimizer(original: Original, optimizer: object) -> None:
        original(optimizer)
        time_optimizer(type(optimizer))

    def add_timers(torch: ModuleType) -> None:
        for function in (torch.autograd.backward, torch.autograd.grad):
            patches.everywhere(function, timers.timer(_BACKWARD))
        for cls in subclasses(torch.optim.Optimizer):
            time_optimizer(cls)
        patches.everywhere(torch.optim.Optimizer._patch_step_function, notice_optimizer)

    patches.on_import("torch", add_timers)

"""Times torch's backward passes and optimizer steps, as parts of `update`."""

from __future__ import annotations

import sys
from collections.abc import Callable
from threading import get_ident
from typing import Any

from rlprof_tracking.measure.places import Span
from rlprof_tracking.measure.recorder import Phase, Recorder

# Under a phase that the user named they stay with that phase.
_WITHIN = ("update", "other")


def time_torch(recorder: Recorder) -> Callable[[], None] | None:
    """Returns the function that removes the optimizer hooks, or `None` if torch is not loaded."""
    torch, optimizers = sys.modules.get("torch"), sys.modules.get("torch.optim.optimizer")
    if torch is None or not hasattr(optimizers, "register_optimizer_step_post_hook"):
        return None
    assert optimizers is not None
    backward = recorder.timer(Span("update", "backward", within=_WITHIN))
    recorder.always.function(torch.autograd.backward, backward)
    recorder.always.function(torch.autograd.grad, backward)

    step = Phase(recorder, Span("update", "optimizer", within=_WITHIN, updates=1))
    compiling = getattr(torch.compiler, "is_compiling", bool)

    # A step that raises never reaches `after`, so the way back is kept here and not on the recorder's stack.
    way_back: list[Any] = []

    def before(optimizer: Any, args: Any, kwargs: Any) -> None:
        if not compiling() and get_ident() == recorder.thread and recorder.node.place.part != "optimizer":
            step.__enter__()
            way_back[:] = [recorder.stack.pop()]

    def after(optimizer: Any, args: Any, kwargs: Any) -> None:
        if not compiling() and get_ident() == recorder.thread and way_back:
            recorder.stack.append(way_back.pop())
            step.__exit__(None, None, None)

    handles = [optimizers.register_optimizer_step_pre_hook(before), optimizers.register_optimizer_step_post_hook(after)]

    def remove() -> None:
        for handle in handles:
            handle.remove()

    return remove

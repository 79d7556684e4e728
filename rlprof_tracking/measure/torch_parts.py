"""Times torch's backward passes and optimizer steps, as parts of `update`."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from typing import Any

from rlprof_tracking.measure.places import Span
from rlprof_tracking.measure.recorder import Recorder
from rlprof_tracking.measure.timers import make_phase, timer

# Under a phase that the user named they stay with that phase.
_WITHIN = ("update", "other")


def time_torch(recorder: Recorder, known: Iterable[Any] | None = None) -> Callable[[], None] | None:
    """Returns the function that removes the optimizer hooks, or `None` if torch is not loaded.

    Args:
        known: The optimizers, for a loop whose updates are so frequent that their parts are best timed in bursts.
    """
    torch, optimizers = sys.modules.get("torch"), sys.modules.get("torch.optim.optimizer")
    if torch is None or not hasattr(optimizers, "register_optimizer_step_post_hook"):
        return None
    assert optimizers is not None
    sampled = known is not None
    backward = timer(recorder, Span("update", "backward", sampled=sampled, within=("update",) if sampled else _WITHIN))
    for function in (torch.autograd.backward, torch.autograd.grad):
        (recorder.sampled if sampled else recorder.always).function(function, backward)
    if known is not None:
        # Not hooks: adding and removing one could break a step that another thread is making.
        timed = timer(recorder, Span("update", "optimizer", sampled=True, within=("update",)))
        for optimizer in known:
            recorder.sampled.method(optimizer, "step", timed)
        return lambda: None

    step = make_phase(recorder, Span("update", "optimizer", within=_WITHIN, updates=1))
    compiling = getattr(torch.compiler, "is_compiling", bool)

    # A step that raises never reaches `after`, so the way back is kept here and not on the recorder's stack.
    way_back: list[Any] = []

    def before(optimizer: Any, args: Any, kwargs: Any) -> None:
        if not compiling() and recorder.on_thread() and recorder.node.place.part != "optimizer":
            way_back[:], depth = [recorder.node], len(recorder.stack)
            step.__enter__()
            del recorder.stack[depth:]

    def after(optimizer: Any, args: Any, kwargs: Any) -> None:
        if not compiling() and recorder.on_thread() and way_back:
            recorder.stack.append(way_back.pop())
            step.__exit__(None, None, None)

    handles = [optimizers.register_optimizer_step_pre_hook(before), optimizers.register_optimizer_step_post_hook(after)]

    def remove() -> None:
        for handle in handles:
            handle.remove()

    return remove

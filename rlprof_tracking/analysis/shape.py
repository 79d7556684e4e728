"""The shape of a run's work, as the summary has it."""

from __future__ import annotations

from rlprof_tracking.records.shape import ACTING, GRADIENT_STEPS, LEARNING, Rounds
from rlprof_tracking.records.window import Window


def shape_report(window: Window) -> dict[str, float | None]:
    """Calls are those of the network that is called most often. A step of a vector env is one env call."""
    acting = Rounds.from_shape(window.shape, ACTING)
    learning = Rounds.from_shape(window.shape, LEARNING)
    return {
        "network_calls_per_env_call": _ratio(acting.calls, acting.rounds),
        "acting_batch_size": _ratio(acting.rows, acting.calls),
        "network_calls_per_gradient_step": _ratio(learning.calls, learning.rounds),
        "learning_batch_size": _ratio(learning.batch_rows, learning.batches),
        "gradient_steps_per_env_step": _ratio(window.shape.get(GRADIENT_STEPS, 0), window.env_steps),
    }


def _ratio(amount: int, count: int) -> float | None:
    """A network that was never seen may be compiled, or not torch's."""
    return amount / count if amount and count else None

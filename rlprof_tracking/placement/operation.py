"""What a user says of a plain torch module whose costs are to be measured."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(eq=False)
class Operation:
    """A call of a plain torch module, for `measure_costs`. With a `loss` it is an update, and without one inference."""

    module: Any  #: a `torch.nn.Module` in FP32; inference is measured in evaluation mode
    inputs: Any  #: a sample batch, on the device that it comes from; a tuple holds several arguments
    calls: float = 1  #: in one cycle, during which the operations take their turns once, in the order given
    loss: Callable[[Any], Any] | None = None  #: from the module's outputs to a scalar tensor
    optimizer: Any = None  #: its step is part of the update

    def __post_init__(self) -> None:
        self.calls = checked_amount("calls", self.calls)
        if self.loss is not None and not callable(self.loss):
            raise TypeError("loss must be a function from the module's outputs to a scalar tensor")
        if self.optimizer is not None and self.loss is None:
            raise ValueError("an Operation with an optimizer needs a loss")


def checked_amount(name: str, value: object) -> float:
    if not isinstance(value, numbers.Real) or not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} must be a number of at least 0, not {value!r}")
    return float(value)

"""Tells the evaluations of a loop that does not mark them, by the names of its functions and variables."""

from __future__ import annotations

import functools
import re
import sys

from rlprof_tracking.measure.patch.attributes import own
from rlprof_tracking.measure.stacks import outwards, variables_of

_FUNCTION = re.compile(r"_?(run_|do_)?(eval|evaluate|evaluation|validate|validation|test|testing)(_\w+)?")
_VARIABLES = [
    f"{use}_{noun}" for use in ("eval", "evaluation", "test", "val", "valid", "validation") for noun in ("env", "envs")
]


class EvaluationGuess:
    """
    Args:
        is_before_loop: The functions that are now under way hold the whole loop, so their names say nothing.
    """

    def __init__(self, is_before_loop: bool) -> None:
        frames = outwards(sys._getframe()) if is_before_loop else ()
        self._around_loop = {id(frame.f_code) for frame in frames}

    def is_under_way(self) -> bool:
        """Whether the caller is within a function that is named like an evaluation."""
        codes = (frame.f_code for frame in outwards(sys._getframe()))
        return any(self.is_named_so(id(code), code.co_name) for code in codes)

    def is_named_so(self, code_id: int, function: str) -> bool:
        return _names_evaluation(function) and code_id not in self._around_loop


@functools.lru_cache(maxsize=1024)
def _names_evaluation(function: str) -> bool:
    return bool(_FUNCTION.fullmatch(function))


def is_held_for_evaluation(env: object) -> bool:
    """Whether the calling code has `env` in a variable or an attribute such as `eval_env`."""
    for frame in outwards(sys._getframe(1)):
        variables = variables_of(frame)
        owner = variables.get("self")
        if any(variables.get(name) is env or own(owner, name) is env for name in _VARIABLES):
            return True
    return False

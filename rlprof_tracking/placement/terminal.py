"""A placement as text for a terminal, and the code that applies it."""

from __future__ import annotations

import ctypes
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from rlprof_tracking.placement.choice import Placement
from rlprof_tracking.placement.costs import PRECISIONS, Costs
from rlprof_tracking.report.text import ABSENT, console, duration, number, printable, table

_TORCH_DEVICE = re.compile(r"(cpu|cuda|mps)(:[0-9]+)?")
_MOST_REJECTED = 10

_SB3_CODE = """\
from rlprof_tracking.placement import placed

{placement}


def learn(model, *args, **kwargs):  # in place of model.learn(...)
    with placed(model, PLACEMENT):
        return model.learn(*args, **kwargs)
"""
_TORCH_CODE = """\
from rlprof_tracking.placement import run_placed

{placement}


def run(op, module, *inputs):  # in place of module(*inputs)
    return run_placed(PLACEMENT[op], module, *inputs)
"""
_OTHER_CODE = """\
# This names a unit or a precision that PyTorch does not have. Hand it to the code that drives them.
{placement}
"""


def code_to_apply(placement: Placement, framework: str | None) -> str:
    """Python source. The file's names appear only as escaped string literals."""
    lines = [f"    {op!a}: {choice!a}," for op, choice in placement.assignment.items()]
    chosen = placement.chosen
    if not all(_TORCH_DEVICE.fullmatch(each.unit) and each.precision in PRECISIONS for each in chosen.values()):
        template = _OTHER_CODE
    elif framework == "sb3" and chosen.keys() == {"inference", "update"}:
        template = _SB3_CODE
    else:
        template = _TORCH_CODE
    return template.format(placement="\n".join(["PLACEMENT = {", *lines, "}"]))


def print_placement(placement: Placement, costs: Costs) -> None:
    out = console()
    rows = [
        (op, each.unit, each.precision, duration(each.time_ms), _error(each.error))
        for op, each in placement.chosen.items()
    ]
    out.print(table(("operation", "unit", "precision", "time", "error"), rows, text_columns=3))
    transfers = f", of which transfers {duration(placement.transfer_ms)}" if placement.transfer_ms else ""
    out.print(f"\nPredicted time: {duration(placement.time_ms)}{transfers}\n")
    obstacles = placement.single_unit_obstacle
    alone = [
        (unit, obstacles.get(unit) or duration(ms), number(placement.speedup(unit), "x"))
        for unit, ms in placement.single_unit_ms.items()
    ]
    out.print(table(("everything on", "time", "predicted gain"), alone))
    if placement.rejected:
        bound = "" if costs.max_error is None else f" (max_error {costs.max_error:g})"
        out.print(f"\nRejected{bound}:")
    for op, option in placement.rejected[:_MOST_REJECTED]:
        why = "overflow" if option.overflow else f"error {_error(option.error, absent='not measured')}"
        out.print(printable(f"  {op} on {option.unit} in {option.precision}: {why}"), soft_wrap=True)
    if len(placement.rejected) > _MOST_REJECTED:
        out.print(f"  and {len(placement.rejected) - _MOST_REJECTED} more; --json lists them all")
    for note in costs.notes:
        out.print(f"\nNote: {printable(note)}", soft_wrap=True)
    out.print("\nTo apply it:\n")
    out.print(code_to_apply(placement, costs.framework), soft_wrap=True, end="")


def _error(error: float | None, absent: str = ABSENT) -> str:
    return absent if error is None else f"{error:.3g}"


@contextmanager
def native_stdout_discarded() -> Iterator[None]:
    """Some releases of HiGHS print debugging lines from C++ whatever their options say, which would break the JSON."""
    sys.stdout.flush()
    saved = os.dup(1)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 1)
        yield
    finally:
        # Into a pipe, C holds its output back until the process ends.
        ctypes.CDLL("ucrtbase" if os.name == "nt" else None).fflush(None)
        os.dup2(saved, 1)
        os.close(saved)

"""Notices that the user is about to end a tracker's run that we have joined."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from rlprof_tracking.measure.patch.hiding import hide_patches
from rlprof_tracking.measure.patch.patching import PatchSet
from rlprof_tracking.measure.patch.stubs import Around, Original


def before_users_end(
    patches: PatchSet, ends: Iterable[tuple[Callable[..., Any], object]], act: Callable[[], object]
) -> None:
    """Until `patches` is undone, `act` comes before each of `ends`: a function, and the argument that names the run."""

    def act_first(users_run: object) -> Around:
        def around(original: Original, /, *args: Any, **kwargs: Any) -> Any:
            if any(value is users_run or (isinstance(value, str) and value == users_run) for value in args):
                act()
            return original(*args, **kwargs)

        return around

    if ends := list(ends):
        hide_patches(patches)
    for function, users_run in ends:
        patches.everywhere(function, act_first(users_run))

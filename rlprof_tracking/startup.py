"""Runs as Python starts, in a job's child process or under RLPROF_AUTO=1, and otherwise never.

`rlprof_tracking.pth` calls `arm`. Most such processes do no RL work, so nothing more is imported until one makes a
network or an env's space. Only then is the profiler loaded.
"""

import os
import sys

TYPE_CHECKING = False  # importing `typing` would take longer than all the rest
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

    from rlprof_tracking.measure.patch.patching import PatchSet

#: By module, the class of which an object is the first sign of RL work; `None` if the import is a sign itself.
_SIGNS = {
    "torch.nn.modules.module": "Module",
    "gymnasium.spaces.space": "Space",
    "envpool": None,
    "gymnax": None,
    "ray.rllib": None,
    "ray.tune": None,
    "rlprof_tracking.profiler": None,
}


class _Finder:
    """Finds nothing itself, but hears when one of those modules has been loaded."""

    def __init__(self) -> None:
        self.patches: PatchSet | None = None
        self._searching: set[str] = set()

    def find_spec(self, name: str, path: object = None, target: object = None) -> "ModuleSpec | None":
        if name not in _SIGNS or name in self._searching:
            return None
        from importlib.util import find_spec

        self._searching.add(name)
        try:
            spec = find_spec(name)
        finally:
            self._searching.discard(name)
        if spec is not None and hasattr(spec.loader, "__dict__"):
            self._listen_to(spec.loader)
        return spec

    def _listen_to(self, loader: "Any") -> None:
        execute = loader.exec_module

        def exec_module(module: "ModuleType") -> None:
            loader.exec_module = execute
            execute(module)
            self.notice(module.__name__)

        loader.exec_module = exec_module

    def notice(self, name: str) -> None:
        if self not in sys.meta_path or name not in _SIGNS:
            return
        if (class_name := _SIGNS[name]) is None:
            _wake_up(loaded=name)
            return
        from rlprof_tracking.measure.patch.patching import PatchSet

        if self.patches is None:
            self.patches = PatchSet(liftable=False)
            if hasattr(os, "register_at_fork"):
                os.register_at_fork(after_in_child=self._patch_again)
        cls = getattr(sys.modules[name], class_name)
        for method in (cls.__init__, cls.__setstate__):
            self.patches.everywhere(method, _wake_up_first)

    def _patch_again(self) -> None:
        """A fork undoes every patch."""
        for name, class_name in _SIGNS.items():
            if class_name is not None and name in sys.modules:
                self.notice(name)


def _wake_up_first(original: "Any", /, *args: object, **kwargs: object) -> object:
    _wake_up()
    return original(*args, **kwargs)


def _wake_up(loaded: str = "") -> None:
    try:
        import rlprof_tracking.adapters  # noqa: F401  (which registers them)
        from rlprof_tracking.live import implicit_launch
    except Exception as error:  # a dependency of ours is broken here, so the process counts as hardware only
        from rlprof_tracking.records.interruptions import is_from_handler

        _disarm()
        if is_from_handler(error):
            raise
        return
    if _finder in sys.meta_path and implicit_launch.can_launch(loaded):
        _disarm()
        implicit_launch.launch()


def arm() -> None:
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)


def _disarm() -> None:
    sys.meta_path = [finder for finder in sys.meta_path if finder is not _finder]
    if _finder.patches is not None:
        _finder.patches.undo()


_finder = _Finder()

"""Keeps a trial's saves in a scratch folder, and the real ones as they are.

Scripts do more than save: they read a checkpoint back, copy the best one, and delete old ones. So Python's own file
functions are replaced. They find a file in the scratch folder first, and never change a real model.
"""

from __future__ import annotations

import builtins
import functools
import io
import os
import pathlib
import shutil
from pathlib import Path
from typing import Any

from rlprof_tracking.measure.patch.stubs import Original

#: A file with such a name is taken for a model. Opening it to hand it to `torch.save` would already empty it.
_MODEL_SUFFIXES = (".pt", ".pth", ".pt.tar", ".pth.tar", ".ckpt", ".safetensors", ".pkl", ".zip")


class Saves:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._spared_folders: set[str] = set()

    def install(self) -> None:
        """For the rest of this process's life."""
        replacements = (
            (builtins, ("open",), self._open),
            (io, ("open",), self._open),
            (os, ("stat",), self._stat),
            (os, ("rename", "replace"), self._rename),
            (os, ("remove", "unlink"), self._remove),
            (os, ("symlink", "link"), self._link),
            (os, ("mkdir",), self._make_folder),
            (shutil, ("copy", "copy2", "copyfile"), self._copy),
            (shutil, ("rmtree",), self._remove_folder),
        )
        accessor = getattr(pathlib, "_normal_accessor", None)  # where Python 3.10's `Path` has its own references
        for module, names, around in replacements:
            for name in names:
                replacement = functools.partial(around, getattr(module, name))
                setattr(module, name, replacement)
                if hasattr(accessor, name):
                    setattr(accessor, name, replacement)

    def to_write(self, path: Any) -> Any:
        if not self._is_real(path):
            return path
        twin = self._twin(path)
        os.makedirs(os.path.dirname(twin), exist_ok=True)
        return twin

    def to_read(self, path: Any) -> Any:
        return self._twin(path) if self._was_saved(path) else path

    def _is_real(self, path: Any) -> bool:
        """Whether it is a path, and one outside the scratch folder."""
        is_path = isinstance(path, (str, os.PathLike)) and isinstance(os.fspath(path), str)
        return is_path and not os.path.abspath(path).startswith(str(self._folder))

    def _twin(self, path: Any) -> str:
        whole = Path(os.path.abspath(path))
        return str(self._folder / "files" / whole.relative_to(whole.anchor))

    def _was_saved(self, path: Any) -> bool:
        if not self._is_real(path):
            return False
        twin = self._twin(path)
        return os.path.isfile(twin) or os.path.islink(twin)

    def _is_save(self, path: Any) -> bool:
        return self._was_saved(path) or (self._is_real(path) and str(path).endswith(_MODEL_SUFFIXES))

    def _holds_real_model(self, path: Any) -> bool:
        """Of a file or a folder."""
        if not self._is_real(path) or not os.path.lexists(path):
            return False
        names_inside = (name for *_, files in os.walk(path) for name in files)
        return self._is_save(path) or any(name.endswith(_MODEL_SUFFIXES) for name in names_inside)

    # What stands in for Python's functions

    def _open(self, original: Original, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        may_change = not set(mode).isdisjoint("wax+")
        if not may_change or not self._is_save(file):
            return original(self.to_read(file), mode, *args, **kwargs)
        twin = self.to_write(file)
        if "w" not in mode and not self._was_saved(file) and os.path.isfile(file):
            shutil.copyfile(file, twin)
        return original(twin, mode, *args, **kwargs)

    def _stat(self, original: Original, path: Any, **kwargs: Any) -> Any:
        return original(self.to_read(path), **kwargs)

    def _rename(self, original: Original, src: Any, dst: Any, **kwargs: Any) -> None:
        """A careful script saves under another name first."""
        if self._was_saved(src):
            original(self._twin(src), self.to_write(dst), **kwargs)
        elif self._holds_real_model(src):
            return
        elif self._holds_real_model(dst):
            shutil.move(src, self.to_write(dst))  # the scratch folder may be on another disk
        else:
            original(src, dst, **kwargs)

    def _remove(self, original: Original, path: Any, **kwargs: Any) -> None:
        if kwargs.get("dir_fd") is not None:  # a step of a `rmtree` that was allowed
            original(path, **kwargs)
        elif self._was_saved(path) or not self._is_save(path):
            original(self.to_read(path), **kwargs)

    def _link(self, original: Original, src: Any, dst: Any, *args: Any, **kwargs: Any) -> None:
        if self._was_saved(src) or self._holds_real_model(dst):
            src = self.to_read(src)
            dst = self.to_write(dst)
        original(src, dst, *args, **kwargs)

    def _copy(self, original: Original, src: Any, dst: Any, **kwargs: Any) -> Any:
        if self._is_save(src) or self._is_save(dst):
            target = os.path.join(dst, os.path.basename(src)) if os.path.isdir(dst) else dst
            dst = self.to_write(target)
        return original(self.to_read(src), dst, **kwargs)

    def _remove_folder(self, original: Original, path: Any, *args: Any, **kwargs: Any) -> None:
        if self._holds_real_model(path):
            self._spared_folders.add(os.path.abspath(path))
        else:
            original(path, *args, **kwargs)

    def _make_folder(self, original: Original, path: Any, *args: Any, **kwargs: Any) -> None:
        """The script believes that a spared folder is gone."""
        if os.path.abspath(path) not in self._spared_folders:
            original(path, *args, **kwargs)

"""Which script this process runs, and at which git commit.

Git's files are read directly. Starting git would fork the training process, and add a program to its job.
"""

from __future__ import annotations

import functools
import re
import sys
from pathlib import Path

from rlprof_tracking.records.interruptions import ignoring
from rlprof_tracking.records.redaction import redact

_HASH = re.compile(r"[0-9a-f]{40,64}")


def _script_path() -> Path | None:
    # Python takes `__file__` away at the script's end.
    name = getattr(sys.modules.get("__main__"), "__file__", None) or next(iter(sys.argv), "")
    return None if name in ("", "-c", "-m", "-", "<stdin>") else Path(name)


def script_name() -> str:
    """Without its folder and its arguments, which may hold secrets."""
    if (path := _script_path()) is None:
        return ""
    return redact(path.parent.name if path.name == "__main__.py" else path.name)


def git_commit() -> str:
    """Of the repository that holds the script; for an installed program, of the working directory. Empty if none."""
    path = _script_path()
    is_own = path is not None and "site-packages" not in path.parts and path.suffix == ".py"
    with ignoring(OSError, ValueError):
        return _commit_at(path.resolve().parent if path and is_own else Path.cwd())
    return ""


@functools.cache  # a process keeps the code that it has loaded, whatever is checked out later
def _commit_at(start: Path) -> str:
    entries = (folder / ".git" for folder in (start, *start.parents))
    git_dir = next((entry for entry in entries if entry.exists()), None)
    if git_dir is None:
        return ""
    if git_dir.is_file():  # a worktree or a submodule
        git_dir = git_dir.parent / _content(git_dir).removeprefix("gitdir: ")
    head = _content(git_dir / "HEAD")
    if head.startswith("ref: "):
        head = _resolve(git_dir / _content(git_dir / "commondir"), head.removeprefix("ref: "))
    return head if _HASH.fullmatch(head) else ""


def _resolve(git_dir: Path, branch: str) -> str:
    packed = (line.partition(" ") for line in _content(git_dir / "packed-refs").splitlines())
    return _content(git_dir / branch) or next((commit for commit, _, name in packed if name == branch), "")


def _content(path: Path) -> str:
    return path.read_text("utf-8").strip() if path.is_file() else ""

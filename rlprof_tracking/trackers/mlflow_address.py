"""MLflow's tracking URIs. One that names a local store may be relative, and so mean another store elsewhere."""

from __future__ import annotations

import os
from pathlib import Path
from urllib.parse import urlsplit

from rlprof_tracking.records.redaction import bare_address

DEFAULT_URI = "sqlite:///mlflow.db"
_SQLITE = "sqlite:///"


def local_path(uri: str) -> Path | None:
    """The file or the folder of a local store; `None` for any other."""
    if uri.startswith(_SQLITE):
        name = uri.removeprefix(_SQLITE).partition("?")[0].removeprefix("file:")
        return None if name in ("", ":memory:") else Path(name)
    if uri.startswith("file:"):
        from urllib.request import url2pathname

        return Path(url2pathname(urlsplit(uri).path))
    is_path = "://" not in uri and not uri.startswith("databricks")
    return Path(uri) if is_path else None


def absolute(uri: str) -> str:
    """`uri` as it still holds after a change of directory."""
    path = local_path(uri)
    if path is None or path.is_absolute():
        return uri
    if not uri.startswith(_SQLITE):
        return Path(os.path.abspath(path)).as_uri()
    scheme = f"{_SQLITE}file:" if uri.startswith(f"{_SQLITE}file:") else _SQLITE
    _, mark, query = uri.partition("?")
    return f"{scheme}{path.resolve().as_posix()}{mark}{query}"


def storable(uri: str) -> str:
    """`uri` without its login and its query, which SQLite's `file:` form would need."""
    return bare_address(uri).replace(f"{_SQLITE}file:", _SQLITE)


def is_missing(uri: str) -> bool:
    """Whether it names a local store that does not exist. MLflow would make an empty one."""
    path = local_path(uri)
    return path is not None and not path.exists()

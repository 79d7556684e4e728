"""Reads a lab's defaults for the options: from its own file, from `pyproject.toml`, and from variables.

The values are plain data, as TOML has them. `options` checks them, and puts the script's own and the flags on top.
"""

from __future__ import annotations

import difflib
import os
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from rlprof_tracking.records.interruptions import ignoring
from rlprof_tracking.records.user_files import read_text

CONFIG_VARIABLE = "RLPROF_CONFIG"
DEFAULT_LOG_DIR = "rlprof_runs"

_PREFIX = "RLPROF_"
_PROJECT_FILE = "pyproject.toml"
#: These send a run's data away or run code, and `pyproject.toml` arrives with any repository that is cloned.
_NOT_FROM_A_PROJECT = ("alert_webhook", "on_alert")
#: A variable that is this much like an option's is taken for a typo. Others, such as RLPROF_AUTO, are no options.
_TYPO_LIKENESS = 0.75
_SWITCHES = {"1": True, "true": True, "yes": True, "on": True, "0": False, "false": False, "no": False, "off": False}


class Default(NamedTuple):
    name: str
    value: Any
    origin: str  #: the file's path, or the variable's name


@dataclass
class Defaults:
    values: list[Default] = field(default_factory=list)  #: the lowest in rank first
    errors: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def read_defaults(names: Collection[str], start_dir: Path = Path()) -> Defaults:
    """What is wrong is listed in the result, and the rest is still read.

    Args:
        names: Those of the options.
        start_dir: The directory from which the files are looked for.
    """
    defaults = Defaults()
    for path in _files(start_dir):
        try:
            _add_file(defaults, path, names)
        except (OSError, ValueError, msgspec.DecodeError) as error:
            reason = error.strerror if isinstance(error, OSError) else error
            defaults.errors.append(f"cannot read the defaults in {path}: {reason}")
    _add_variables(defaults, names)
    return defaults


def default_log_dir() -> Path:
    """Where runs go if neither the script nor a flag says."""
    folders = [default.value for default in read_defaults(["log_dir"]).values if isinstance(default.value, str)]
    return Path(folders[-1] if folders else DEFAULT_LOG_DIR).expanduser()


def nearest(name: str, names: Collection[str]) -> str:
    longer = [other for other in names if other.startswith(name)]
    return difflib.get_close_matches(name, longer or names, 1, 0)[0]


def _files(start_dir: Path) -> Iterator[Path]:
    if labs_file := os.environ.get(CONFIG_VARIABLE):
        yield (start_dir / Path(labs_file).expanduser()).absolute()
    try:
        here = start_dir.absolute()
    except FileNotFoundError:  # it has been removed
        return
    for folder in (here, *here.parents):
        if _speaks_of_us(folder / _PROJECT_FILE):
            yield folder / _PROJECT_FILE
            return


def _speaks_of_us(project_file: Path) -> bool:
    """One that does not is passed over, however broken it is."""
    text = ""
    with ignoring(OSError, ValueError):
        text = read_text(project_file, [])
    return bool(re.search(r"^[\[\s]*(tool\s*\.\s*)?\"?rlprof\"?\s*[].=]", text, re.MULTILINE))


def _add_file(defaults: Defaults, path: Path, names: Collection[str]) -> None:
    is_project = path.name == _PROJECT_FILE
    for key, value in _table_in(path, is_project).items():
        name = key.replace("-", "_")
        if name not in names:
            defaults.errors.append(f"unknown option {key!r} in {path}; did you mean {nearest(name, names)!r}?")
        elif is_project and name in _NOT_FROM_A_PROJECT:
            instead = f"set {_PREFIX}{name.upper()}, or put it in the file that {CONFIG_VARIABLE} names"
            defaults.warnings.append(f"{name} in {path} is ignored, since any repository can bring one; {instead}")
        elif name == "log_dir" and isinstance(value, str):
            defaults.values.append(Default(name, str(path.parent / os.path.expanduser(value)), str(path)))
        else:
            defaults.values.append(Default(name, value, str(path)))


def _table_in(path: Path, is_project: bool) -> dict[str, Any]:
    """A lab's file may have the options at its top, or under the same heading as a project's."""
    content = msgspec.toml.decode(read_text(path, [])) if path.stat().st_size else {}
    tools = content.get("tool")
    if isinstance(tools, dict) and "rlprof" in tools:
        return msgspec.convert(tools["rlprof"], dict[str, Any])
    return {} if is_project else msgspec.convert(content.get("rlprof", content), dict[str, Any])


def _add_variables(defaults: Defaults, names: Collection[str]) -> None:
    for variable in sorted(variable for variable in os.environ if variable.startswith(_PREFIX)):
        name = variable.removeprefix(_PREFIX).lower()
        text = os.environ[variable].strip()
        if name not in names:
            for meant in difflib.get_close_matches(name, names, 1, _TYPO_LIKENESS):
                defaults.warnings.append(f"{variable} is no option; did you mean {_PREFIX}{meant.upper()}?")
        elif text:
            parse, form = _FORMS.get(name, (str, ""))
            try:
                defaults.values.append(Default(name, parse(text), variable))
            except (ValueError, KeyError, msgspec.DecodeError):
                defaults.errors.append(f"{variable} must be {form}")


def _items(text: str) -> Any:
    if text.startswith("["):
        return msgspec.json.decode(text)
    return [item.strip() for item in re.split(r"[,;\n]", text) if item.strip()]


def _pairs(text: str) -> Any:
    if text.startswith("{"):
        return msgspec.json.decode(text)
    pairs = (item.split("=", 1) for item in _items(text))
    return {key.strip(): value.strip() for key, value in pairs}


def _amounts(text: str) -> dict[str, float]:
    return {name: float(amount) for name, amount in _pairs(text).items()}


def _devices(text: str) -> Any:
    return text if text == "auto" else _items(text)


def _switch(text: str) -> bool:
    return _SWITCHES[text.lower()]


#: How a variable is read, and what to tell someone who got it wrong. The other options are plain text.
_FORMS: dict[str, tuple[Callable[[str], Any], str]] = {
    "trackers": (_items, "a list such as mlflow,tensorboard"),
    "device": (_devices, "a list such as cuda:0,cuda:1"),
    "alerts": (_items, "a list of rules with ; between them"),
    "tags": (_pairs, "a list such as project=maze,grant=A7"),
    "budget": (_amounts, "a list such as gpu_hours=8,cost=100"),
    "verbose": (int, "0, 1 or 2"),
    **dict.fromkeys(("interval_s", "target_return", "price_per_hour"), (float, "a number")),
    **dict.fromkeys(("gpu_trace", "hotspots", "children"), (_switch, "1 or 0")),
}

"""A trainer's switches: their values in a run's config, and the table's advice with those values filled in.

In advice, `{name}` is a switch, `{name=value}` is one to set so, and `{new|old}` is one that has been renamed.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

from rlprof_tracking.records.meta import plain_settings
from rlprof_tracking.records.redaction import redact, redact_setting
from rlprof_tracking.trainer_logs.formula import IN_BRACES
from rlprof_tracking.trainer_logs.table import TrainerTable, as_number

_MAX_VALUE_LENGTH = 60


def advice_for(table: TrainerTable, config: Mapping[str, Any]) -> dict[str, str]:
    """For `RunMeta.advice`. A sentence that asks for what is set already is left out."""
    advice = {}
    for finding, sentences in _sentences(table).items():
        needed = [sentence for sentence in sentences if not _is_followed(sentence, config)]
        text = IN_BRACES.sub(lambda switch: _worded(switch[1], config), " ".join(needed))
        if text:
            advice[finding] = redact(text).replace("$", "$$")
    return advice


def settings_for(table: TrainerTable, config: Mapping[str, Any]) -> dict[str, Any]:
    """For `RunMeta.settings`: the switches that the table names. The rest of a config is never kept."""
    named = [*table.file.settings, *_switches(table)]
    found = dict(_look_up(switch, config) for switch in named)
    return plain_settings({name.lstrip("-"): _typed(value) for name, value in found.items()})


def numbers_for(table: TrainerTable, config: Mapping[str, Any]) -> dict[str, float]:
    """The settings that the table's formulas use."""
    keys = {key for formula in table.figures.values() for key in formula.keys}
    found = {key: as_number(_typed(_look_up(key, config)[1])) for key in keys}
    return {key: number for key, number in found.items() if number is not None}


def _sentences(table: TrainerTable) -> dict[str, list[str]]:
    return {finding: [text] if isinstance(text, str) else text for finding, text in table.file.advice.items()}


def _switches(table: TrainerTable) -> Iterator[str]:
    for sentences in _sentences(table).values():
        yield from IN_BRACES.findall(" ".join(sentences))


def _look_up(switch: str, config: Mapping[str, Any]) -> tuple[str, Any]:
    """The name by which this run knows the switch, and its value or `None`."""
    names = switch.partition("=")[0].split("|")
    for name in names:
        key = name.lstrip("-").replace("-", "_")
        if key in config:
            return name, config[key]
        # Some loggers file the whole config under a name of their own.
        nested = [value for other, value in config.items() if other.endswith(f".{key}")]
        if len(nested) == 1:
            return name, nested[0]
    return names[0], None


def _typed(value: Any) -> Any:
    """MLflow and command lines have every value as text."""
    if not isinstance(value, str):
        return value
    if re.fullmatch(r"-?\d{1,18}", value):
        return int(value)
    if re.fullmatch(r"-?\d+\.?\d*(e[-+]?\d+)?", value):
        return float(value)
    return {"true": True, "false": False, "none": None, "null": None}.get(value.lower(), value)


def _is_followed(sentence: str, config: Mapping[str, Any]) -> bool:
    wishes = [switch for switch in IN_BRACES.findall(sentence) if "=" in switch]
    return any(_typed(_look_up(wish, config)[1]) == _typed(wish.partition("=")[2]) for wish in wishes)


def _worded(switch: str, config: Mapping[str, Any]) -> str:
    name, value = _look_up(switch, config)
    wanted = switch.partition("=")[2]
    is_flag = name.startswith("--") and wanted == "True"
    text = f"{name}={wanted}" if wanted and not is_flag else name
    if _typed(value) is None:
        return text
    present = " ".join(redact_setting(name, str(value)).split())
    return f"{text} (now {present[:_MAX_VALUE_LENGTH]})"

"""Which runs of a comparison belong together, judging by their settings and names, and what to call each group."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from os.path import commonprefix
from typing import Any

from rlprof_tracking.analysis.compare.names import is_hash, stems_of
from rlprof_tracking.analysis.compute import compute_report
from rlprof_tracking.analysis.metrics import run_params
from rlprof_tracking.records.keys import PREFIX
from rlprof_tracking.records.meta import RunMeta
from rlprof_tracking.records.window import Window

Settings = Mapping[str, Any]
#: Each group's name, and the indices of its runs.
Grouping = list[tuple[str, list[int]]]

_TAG = "tag/"
_SEED_KEY = re.compile(r"(^|[/_. -])seed$", re.IGNORECASE)
#: What a study says of its trials, apart from their parameters.
_TRIAL_KEYS = (f"{_TAG}trial", f"{_TAG}trial_state", f"{_TAG}hydra_job")
#: These tell versions of the code apart where nothing else does, and otherwise differ for all kinds of reasons.
_CODE_KEYS = ("git_commit", "script")
#: Keys that say where or when a run was, if their value differs in every run.
_LABEL_KEY = re.compile(
    r"(^|[/_.-])(dir|directory|folder|logdir|outdir|host|hostname|pid|port|date|timestamp|uuid|trial"
    r"|(start|started|created)_?(at|time)|(run|exp|experiment|job|wandb)_?(id|name)"
    r"|(out|output|save|log|results?|checkpoint|ckpt)_?(path|file)?)$",
    re.IGNORECASE,
)
_MAX_NAMING_KEYS = 3
_SHORT_HASH = 8
_LEAST_NAME_LENGTH = 12


def settings_of(meta: RunMeta, ranks: Sequence[Window]) -> dict[str, Any]:
    """All that a run says of how it was set up, its tags included."""
    settings = {key.removeprefix(PREFIX): value for key, value in run_params(meta).items()}
    settings["gpu_model"] = compute_report(ranks, meta).get("gpu_model")
    settings["env_layers"] = ", ".join(map(str, meta.env.get("layers", ()))) or None
    for name, value in meta.tags.items():
        settings[_TAG + name] = value
    return {key: value for key, value in settings.items() if value is not None}


def differing(settings: Sequence[Settings]) -> dict[str, list[Any]]:
    """The values of each setting that differs. Those that only name a run always do, and are left out."""
    keys = sorted({key for run in settings for key in run if key != "run_name" and not key.startswith("slurm/")})
    columns = {key: [run.get(key) for run in settings] for key in keys}
    return {key: values for key, values in columns.items() if any(value != values[0] for value in values)}


def is_seed(key: str) -> bool:
    return bool(_SEED_KEY.search(key))


def seed_of(meta: RunMeta) -> tuple[str, ...]:
    """The values of the run's seeds; empty if it recorded none."""
    return tuple(str(table[key]) for table in (meta.settings, meta.tags) for key in sorted(table) if is_seed(key))


def differing_but_for_seeds(settings: Sequence[Settings]) -> list[str]:
    """Nor those that only say which run it is, or which commit."""
    keys = [key for key in differing(settings) if not is_seed(key) and key not in (*_TRIAL_KEYS, *_CODE_KEYS)]
    return [key for key in keys if not _only_labels(key, settings)]


def _differs_in_all(key: str, settings: Sequence[Settings]) -> bool:
    return len({str(run.get(key)) for run in settings}) == len(settings)


def _only_labels(key: str, settings: Sequence[Settings]) -> bool:
    """As `output_dir` does. A study's learning rate also differs in every run, and is what it compares."""
    if not _differs_in_all(key, settings):
        return False
    if _LABEL_KEY.search(key):
        return True
    texts = [text for run in settings if isinstance(text := run.get(key), str) and _may_name_a_run(text)]
    return len(texts) == len(settings) and _has_repeats(stems_of(texts, _seeds(settings)))


def _may_name_a_run(text: str) -> bool:
    """A short text such as "r18" is a choice, however much it looks like the number of a repeat."""
    is_number = re.fullmatch(r"[-+\d._e]+", text)
    return ("/" in text or len(text) >= _LEAST_NAME_LENGTH) and not is_number and not is_hash(text)


def _has_repeats(values: Sequence[Hashable]) -> bool:
    return len(set(values)) < len(values)


def _seeds(settings: Sequence[Settings]) -> list[tuple[str, ...]]:
    return [tuple(str(run[key]) for key in sorted(run) if is_seed(key)) for run in settings]


def _name_repeats(stems: Sequence[str]) -> bool:
    """Whether the names make two or more groups, each of several runs."""
    counts = Counter(stems)
    return len(counts) > 1 and "" not in counts and min(counts.values()) > 1


def group_by(settings: Sequence[Settings], keys: Sequence[str]) -> Grouping:
    """By the values of tags or settings, in the order first seen. Raises `ValueError` for a key that no run has."""
    for key in keys:
        if all(value_of(run, key) is None for run in settings):
            known = ", ".join(dict.fromkeys(name.removeprefix(_TAG) for name in differing(settings))) or "none"
            raise ValueError(f"no run has a tag or setting {key!r}; those that differ: {known}")
    groups = _split(range(len(settings)), lambda index: _label(settings[index], keys))
    return [(_label(settings[members[0]], keys), members) for members in groups]


def value_of(settings: Settings, key: str) -> Any:
    """Of a tag, or else of a setting."""
    return settings.get(_TAG + key, settings.get(key))


def group_seeds(names: Sequence[str], settings: Sequence[Settings]) -> Grouping:
    """Runs that differ only in their seed, in the order first seen.

    Runs that are alike even in that, or record none, may differ in their code. Their names then decide.
    """
    seeds = _seeds(settings)
    stems = stems_of(names, seeds)
    keys = differing_but_for_seeds(settings)
    if _name_repeats(stems):
        keys = [key for key in keys if not _differs_in_all(key, settings)]
    elif not keys:
        keys = [key for key in _CODE_KEYS if key in differing(settings)]

    def settings_text(index: int) -> str:
        return json.dumps([settings[index].get(key) for key in keys])

    groups = []
    for alike in _split(range(len(names)), settings_text):
        distinct_seeds = {seeds[index] for index in alike if seeds[index]}
        by_name = _split(alike, stems.__getitem__)
        if len(distinct_seeds) == len(alike) and not _name_repeats([stems[index] for index in alike]):
            groups.append(alike)
        elif len(by_name) > 1 or keys:
            groups += by_name
        else:  # nothing tells any two runs apart, so they are what is to be compared
            groups += [[index] for index in alike]
    groups.sort()
    labels = _labels([settings[members[0]] for members in groups], keys)
    own_stems = [{stems[index] for index in members} for members in groups]
    have_own_names = all(len(own) == 1 and "" not in own for own in own_stems) and len(set(stems)) == len(groups)
    are_codes = any(key in _CODE_KEYS or is_hash(settings[0].get(key)) for key in keys)
    if not labels or len(groups) == len(names) or (have_own_names and are_codes):
        labels = [
            _common_name([names[i] for i in members], own) for members, own in zip(groups, own_stems, strict=True)
        ]
    return list(zip(labels, groups, strict=True))


def _split(indices: Iterable[int], key: Callable[[int], Hashable]) -> list[list[int]]:
    groups: dict[Hashable, list[int]] = {}
    for index in indices:
        groups.setdefault(key(index), []).append(index)
    return list(groups.values())


def _common_name(names: Sequence[str], stems: set[str]) -> str:
    if len(names) == 1:
        return names[0]
    if len(stems) == 1 and "" not in stems:
        return stems.pop()
    start = commonprefix(list(names))  # noqa: RUF071 - these are names, not paths
    return f"{start}*" if start else f"{names[0]} and {len(names) - 1} more"


def _labels(groups: Sequence[Settings], keys: Sequence[str]) -> list[str] | None:
    """By one setting that tells the groups apart, a tag if possible, or else by all, if they are few."""
    usable = [key for key in keys if key != "env_layers"]
    usable.sort(key=lambda key: (is_hash(groups[0].get(key)), not key.startswith(_TAG)))
    one_by_one = [[key] for key in usable]
    for chosen in (*one_by_one, usable):
        labels = [_label(group, chosen) for group in groups]
        if 0 < len(chosen) <= _MAX_NAMING_KEYS and len(set(labels)) == len(groups):
            return labels
    return None


def _label(settings: Settings, keys: Sequence[str]) -> str:
    words = []
    for key in keys:
        name = key.removeprefix(_TAG)
        value = value_of(settings, key)
        if key == "git_commit" and value:
            value = value[:_SHORT_HASH]
        words.append(f"(no {name})" if value is None else f"{name}={value}")
    return " ".join(words)

"""Short forms of users' names that still tell them apart."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import takewhile

from rlprof_tracking.report.text import printable

_CUT = "…"
#: So much of the word in which names begin to differ is kept, as in "seed=1" and "seed=2".
_CONTEXT = 12
_LAST_WORD = re.compile(r"[^\W_]*[\W_]?[\d.]*$")
_SERIAL = re.compile(r"^[\W_]*\d{6,}$")
_FIRST_WORD = re.compile(r"[^\W_]*")


def short_labels(names: Iterable[str], limit: int) -> dict[str, str]:
    """For each name a label of its own, of `limit` characters or at worst twice that. What names share is cut first."""
    texts = {name: printable(name) for name in names}
    families = defaultdict(list)
    for text in dict.fromkeys(texts.values()):
        families[text[: limit // 4]].append(text)
    short = {}
    for family in families.values():
        if max(map(len, family)) > limit:
            short.update({text: label for text, label in _shorten(family, limit).items() if len(text) > limit})
    labels: dict[str, str] = {}
    taken: set[str] = set()
    for number, (name, text) in enumerate(texts.items(), 1):
        label = short.get(text, text)
        labels[name] = f"{label} #{number}" if label in taken else label
        taken.add(labels[name])
    return labels


def _shorten(family: Sequence[str], limit: int) -> dict[str, str]:
    """Of texts that begin alike: that beginning, and then the words in which they differ."""
    head = family[0][: limit // 4]
    room = limit - len(head) - 1
    if len(family) == 1:
        return {family[0]: _fit(family[0], limit)}
    words = [_words(text[len(head) :]) for text in family]
    if len(set(map(len, words))) == 1:
        by_position = list(zip(*words, strict=True))
        middles = ["".join(kept) for kept in zip(*_telling(by_position), strict=True)]
        if max(map(len, middles)) <= room + 1:
            return {text: head + middle for text, middle in zip(family, middles, strict=True)}
    middles = [_CUT + middle for middle in _unshared(family, room)]
    if max(map(len, middles)) > room + 1:
        # A label that is too long is better than one without the word that matters.
        middles = [_fit(middle, 2 * limit - len(head)) for middle in _own_words(words, room + 1)]
    return {text: head + middle for text, middle in zip(family, middles, strict=True)}


def _own_words(texts: Sequence[Sequence[str]], room: int) -> list[str]:
    """Of each text, the words that not all have. Time stamps and ids go too, if the rest tells the texts apart."""
    shared = set.intersection(*map(set, texts))
    serials = {word for words in texts for word in words if _SERIAL.search(word)}
    with_serials = [_without(words, shared) for words in texts]
    without_serials = [_without(words, shared | serials) for words in texts]
    is_enough = len(set(without_serials)) == len(texts)
    return without_serials if is_enough and max(map(len, with_serials)) > room else with_serials


def _without(words: Sequence[str], unwanted: set[str]) -> str:
    return re.sub(f"{_CUT}+", _CUT, "".join(_CUT if word in unwanted else word for word in words))


def _words(text: str) -> list[str]:
    """A number stays with the word before it."""
    return re.findall(r"[\W_]*[^\W\d_]+(?:[\W_]?\d[\d.]*)?|[\W_]*\d[\d.]*|[\W_]+", text)


def _telling(columns: Sequence[Sequence[str]]) -> list[Sequence[str]]:
    """The words that differ, with one mark for each stretch of those that do not."""
    kept: list[Sequence[str]] = []
    for words in columns:
        if len(set(words)) > 1:
            kept.append(words)
        elif not kept or kept[-1][0] != _CUT:
            kept.append([_CUT] * len(words))
    return kept


def _unshared(texts: Sequence[str], room: int) -> list[str]:
    """What lies between the shared start and the shared end, and of the words around it as much as has room."""
    start = _shared_start(texts)
    backwards = [text.removeprefix(start)[::-1] for text in texts]
    end = _shared_start(backwards)[::-1]
    differing = max(map(len, texts)) - len(start) - len(end)
    context = min(_CONTEXT, max((room - differing - 1) // 2, 1))
    cut_in_front = len(start) - _length_of(_LAST_WORD.search(start[-context:]))
    cut_behind = len(end) - _length_of(_FIRST_WORD.match(end[:context]))
    if cut_behind > 1:
        return [text[cut_in_front:-cut_behind] + _CUT for text in texts]
    return [text[cut_in_front:] for text in texts]


def _length_of(match: re.Match[str] | None) -> int:
    return len(match[0]) if match else 0


def _shared_start(texts: Sequence[str]) -> str:
    columns = takewhile(lambda letters: len(set(letters)) == 1, zip(*texts, strict=False))
    return "".join(letters[0] for letters in columns)


def _fit(text: str, limit: int) -> str:
    """Without its middle, if it is too long."""
    if len(text) <= limit:
        return text
    front = limit // 2
    back = limit - front - 1
    return text[:front] + _CUT + text[-back:]

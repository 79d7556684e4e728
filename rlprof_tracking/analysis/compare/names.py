"""What a run's name says of its group, once the words that only number or date it are taken out."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence

_DEFAULT_NAME = re.compile(r"\d{8}-\d{6}-[0-9a-f]{6}$")
#: CleanRL's names end in the seed and the Unix time.
_SEED_AND_TIME = re.compile(r"__\d+__\d{9,}$")
_REPEAT_MARK = re.compile(r"(?<![a-z])(seed|s|run|repeat|rep|r|trial|job)[-_= ]?\d+(?![a-z])", re.IGNORECASE)
_DATE_OR_TIME = re.compile(
    r"""(?<![0-9])(?:
        20\d\d[-_.]\d\d[-_.]\d\d(?:[-_T/ ]+\d\d[-_:.]\d\d(?:[-_:.]\d\d)?)?
      | (?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)\d\d_\d\d-\d\d-\d\d  # as torch's SummaryWriter has it
      | \d\d:\d\d:\d\d
    )(?![0-9])""",
    re.VERBOSE,
)
#: A long number or a hexadecimal id. After "=" it is a setting's value.
_SERIAL = re.compile(r"(?<![^\W_])(?<![=.])(?=[a-f]*\d)[0-9a-f]{6,}(?![^\W_])")
_HASH = re.compile(r"(?=.*[a-f])(?=.*\d)[0-9a-f]{7,}|\d{7,}")


def is_hash(value: object) -> bool:
    return isinstance(value, str) and bool(_HASH.fullmatch(value))


def stems_of(names: Sequence[str], seeds: Sequence[Sequence[str]]) -> list[str]:
    """Each name without what numbers or dates a repeat. `seeds` are those that each run has recorded."""
    uses = Counter(serial for name in names for serial in set(_SERIAL.findall(name)))

    def unless_amount(found: re.Match[str]) -> str:
        """A number such as 500000 or 131072 is a size, and a hash that runs share says which code they ran."""
        text = found[0]
        if not text.isdecimal():
            return text if uses[text] > 1 else ""
        is_round = text.endswith("0000") or (text.endswith("000") and uses[text] > 1)
        return text if is_round or int(text).bit_count() == 1 else ""

    stems = []
    for name, own_seeds in zip(names, seeds, strict=True):
        undated = _DATE_OR_TIME.sub("", _SEED_AND_TIME.sub("-seed0", _DEFAULT_NAME.sub("", name)))
        stem, marks = _REPEAT_MARK.subn("", _SERIAL.sub(unless_amount, undated))
        if own_seeds and not marks:
            stem = re.sub(rf"(?<![^\W_]){re.escape(own_seeds[0])}[-_/. ]*$", "", stem)
        stems.append(re.sub(r"-{2,}", "-", stem).strip("-_/. "))
    return stems

"""Dates and times of day in a log: in a table's cells, or in the line that a loop prints before each round.

A long log has millions of them. So minutes and seconds are taken from the text here, and `dateutil` is asked for the
rest once for each hour.
"""

from __future__ import annotations

import re
from array import array
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import NamedTuple

import numpy as np
from dateutil import parser

from rlprof_tracking.analysis.arrays import Floats

#: Times from here on (1973) count from the Unix epoch.
UNIX_FROM_MS = 1e11
#: How many lines before a round are worth keeping for `date_among`.
RECENT_LINES = 8
HOW_TO_WRITE = "write it as 2025/06/13 09:30:00.000, or give --period-s"

_HOUR_MS = 3_600_000
_DAY_MS = 24 * _HOUR_MS
_STAMP = re.compile(
    r"""(?P<before>[^|;\t%]{0,40}?) [ T_]? (?<![\d:])
    (?P<hour>[01]?\d|2[0-3]) : (?P<minute>[0-5]\d) (?: : (?P<second>[0-6]\d(?:[.,]\d{1,9})?) )?
    [ ]? (?P<half>[APap][Mm])?
    [ ]? (?: (?P<zone>[Zz]|UTC|[-+][01]\d(?::?[0-5]\d)?) | [A-Z]{2,5} )?  # a zone's name is taken as the local one
    [ ]? (?P<year>\d{4})?""",
    re.ASCII | re.VERBOSE,
)
_WITH_FRACTION = re.compile(r"[0-6]\d\.\d{1,9}", re.ASCII)
_NUMERIC_DATE = re.compile(r"\d{1,4}([-/.])\d\d?\1\d{1,4}")
_DATE_ALONE = re.compile(rf"(?:\w+\.? )?{_NUMERIC_DATE.pattern}(?: \w+\.?)?")
_YEAR = re.compile(r"(?<!\d)(?:19|20)\d\d(?!\d)")
_UNIX_S = re.compile(r"[12]\d{9}(?:\.\d+)?")
_FIRST_NUMBER = re.compile(r"\d{4}|\d\d?", re.ASCII)
_DOTTED = re.compile(r"\d\d?\.\d\d?\.\d")


@dataclass(frozen=True)
class Timestamps:
    ms: Floats
    unix: bool  #: whether they count from the Unix epoch
    tick_ms: int  #: 1000 if the file gives whole seconds, 60,000 if whole minutes, or else 0


def is_date_line(text: str) -> bool:
    text = _bare(text)
    return bool(_stamp_in(text, "") or _DATE_ALONE.fullmatch(text))


def is_time_of_day(text: str) -> bool:
    """Whether this is a time with no date."""
    match = _STAMP.fullmatch(text)
    return match is not None and not _date_of(match)


def date_among(lines: Iterable[str]) -> str:
    """The last time that these lines give, in a form that `DateColumn` reads; "" if they give none."""
    date = ""
    found = ""
    for line in map(_bare, lines):
        if _DATE_ALONE.fullmatch(line):  # cmd's `date /T` and `time /T` take a line each
            date = line
        else:
            found = _stamp_in(line, date) or found
    return found


def _bare(line: str) -> str:
    return " ".join(line.split()).strip('=-#*[]", ')


def _stamp_in(line: str, earlier_date: str) -> str:
    if _UNIX_S.fullmatch(line):
        return datetime.fromtimestamp(float(line), timezone.utc).isoformat()
    match = _STAMP.fullmatch(line)
    if not match:
        return ""
    date = _date_of(match)
    if not date:
        return f"{earlier_date:.40} {line}".strip()
    return line if _YEAR.search(date) or _NUMERIC_DATE.search(date) else ""  # not "ETA 0:05:00"


def _date_of(stamp: re.Match[str]) -> str:
    return f"{stamp['before']} {stamp['year'] or ''}".strip(" ,")


class _Hour(NamedTuple):
    date: str  #: as the file spells it; empty for a time of day alone
    hour: int
    zone: str  #: empty for local time, as nvidia-smi writes it


class DateColumn:
    """Gathers times, with or without dates.

    Only all the dates together can show which of their numbers is the month, so they are read last.
    """

    def __init__(self) -> None:
        self._hours: dict[_Hour, int] = {}  # each with its position
        self._hour_of_row = array("I")
        self._ms_into_hour = array("d")
        self._tick_ms = 60_000
        self._last_minute: str | None = None  # the last cell up to its seconds, if nothing follows those

    def add(self, cell: str, needs_seconds: bool = False) -> bool:
        """Says whether a new hour began."""
        minute, _, seconds = cell.rpartition(":")
        ends_with_seconds = _WITH_FRACTION.fullmatch(seconds)
        if ends_with_seconds and minute == self._last_minute:  # most rows of a long log
            self._append(self._hour_of_row[-1], minute[-2:], seconds)
            return False
        match = _STAMP.fullmatch(cell)
        if not match or (needs_seconds and not match["second"]):
            raise ValueError(f"is not a time with hours, minutes and seconds; {HOW_TO_WRITE}")
        self._last_minute = minute if ends_with_seconds else None
        seconds = (match["second"] or "").replace(",", ".")
        if seconds and self._tick_ms:
            self._tick_ms = 1000 if seconds.isdecimal() else 0
        hour = int(match["hour"])
        if match["half"]:
            hour = hour % 12 + (12 if match["half"].upper() == "PM" else 0)
        known_hours = len(self._hours)
        position = self._hours.setdefault(_Hour(_date_of(match), hour, match["zone"] or ""), known_hours)
        self._append(position, match["minute"], seconds or "0")
        return position == known_hours

    def _append(self, hour_position: int, minutes: str, seconds: str) -> None:
        self._hour_of_row.append(hour_position)
        self._ms_into_hour.append(int(minutes) * 60_000 + float(seconds) * 1000)

    def timestamps(self, places: list[str] | None = None) -> Timestamps:
        """Dates that cannot be read are an error that names the hour's place. With no `places` they are ignored."""
        hours = list(self._hours)
        if not any(hour.date for hour in hours):
            return self._times_of_day()
        attempts = [_starts_ms(hours, first) for first in ("year", "day", "month")]
        readings = [np.array(starts) for starts in attempts if len(starts) == len(hours)]
        # 01/02/2025 is harmless while either reading gives the same intervals, but it matches no other clock.
        differences = [reading - readings[0] for reading in readings]
        if readings and not any(map(np.ptp, differences)):
            is_certain = not np.any(differences)
            return Timestamps(self._since(readings[0]), is_certain, self._tick_ms)
        if places is None:
            return self._times_of_day()
        if readings:
            raise ValueError(f"{places[0]} may have the day or the month first, or the year; {HOW_TO_WRITE}")
        first_unread = max(map(len, attempts))
        raise ValueError(f"{places[first_unread]} has no date that can be read; {HOW_TO_WRITE}")

    def _since(self, hour_starts_ms: Floats) -> Floats:
        ms: Floats = hour_starts_ms[np.asarray(self._hour_of_row)]
        ms += np.asarray(self._ms_into_hour)
        return ms

    def _times_of_day(self) -> Timestamps:
        ms = self._since(np.array([hour.hour * _HOUR_MS for hour in self._hours], np.float64))
        is_past_midnight = np.diff(ms) < -_DAY_MS / 2
        ms[1:] += np.cumsum(is_past_midnight) * _DAY_MS
        return Timestamps(ms, False, self._tick_ms)


def _starts_ms(hours: Iterable[_Hour], first: str) -> list[float]:
    """The Unix times of as many hours as can be read if each date begins with its "year", "day" or "month"."""
    starts = []
    for hour in hours:
        try:
            starts.append(_start(hour, first).timestamp() * 1000)
        except (ValueError, OverflowError, OSError):
            break
    return starts


def _start(hour: _Hour, first: str) -> datetime:
    numeric = _NUMERIC_DATE.search(hour.date)
    date = numeric[0] if numeric else hour.date
    text = f"{date} {hour.hour}:00 {hour.zone}"

    def parse(missing: datetime) -> datetime:
        return parser.parse(text, default=missing, dayfirst=first == "day", yearfirst=first == "year", fuzzy=True)

    start = parse(datetime(2000, 1, 1))
    if start != parse(datetime(2004, 3, 2)):
        raise ValueError("a part of the date is missing, or not in English")
    # dateutil takes the order as a wish, and drops it for a date that does not fit.
    number = _FIRST_NUMBER.search(date)
    part = getattr(start, first)
    if not number or int(number[0]) not in (part, part % 100):
        raise ValueError(f"the date does not begin with its {first}")
    if first == "month" and _DOTTED.match(date):
        raise ValueError("a date with dots never begins with its month")
    return start

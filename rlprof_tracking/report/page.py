"""What the HTML pages are made of: templates, table cells and the phases' colours."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from rlprof_tracking.report.text import printable

# Mid tones, which stand out on the light and on the dark page. A phase of ours has the same colour in every report.
_OUR_COLOURS = {
    "env_step": "#1f9e74", "env_reset": "#94c95a", "inference": "#3b82e0", "update": "#ee8a2b",
    "buffer_add": "#8a63d2", "buffer_sample": "#c59bea", "data_wait": "#a8713f", "eval": "#e0559b",
    "checkpoint": "#2fb7cf", "logging": "#d9bd2b", "callbacks": "#d9493f", "warmup": "#b8a68a", "other": "#8b95a3",
    "gpu_trace": "#6b8f8a", "connectors": "#5563c1", "weight_sync": "#a8367a", "wait": "#b9c0ca",
    "generation": "#13808f", "reward": "#8a9a1f", "collector": "#7fb4ee", "compiled": "#f08f86",
}  # fmt: skip
_SPARE_COLOURS = ("#a8367a", "#8a9a1f", "#f08f86", "#13808f", "#7fb4ee", "#5563c1")
REST_COLOUR = "#646e7c"
NEUTRAL_COLOUR = "#6f8db3"

_MAX_NAME = 128
_MAX_TEXT = 800
_BEFORE_UNIT = re.compile(r"(?<=\d) (?=%|ms\b)")


class Segment(NamedTuple):
    """A piece of a bar."""

    width_pct: float
    colour: str = NEUTRAL_COLOUR
    fill: str = "solid"  #: or "idle", or "unknown"
    title: str = ""


@dataclass(frozen=True)
class Cell:
    text: str = ""
    aside: str = ""  #: smaller, after the text
    colour: str = ""  #: of a swatch before the text
    bar: Sequence[Segment] = ()
    style: str = ""  #: CSS classes


UNKNOWN = Cell("unknown", style="muted")


class Column(NamedTuple):
    heading: str
    style: str = "figure"  #: or "name", "words" or "bar"; with "wide", a narrow page leaves the column out


@dataclass(frozen=True)
class PageTable:
    columns: Sequence[Column]
    rows: Sequence[Sequence[Cell | str]]
    notes: Sequence[str] = ()


def clip(text: object, limit: int = _MAX_NAME) -> str:
    shown = printable(str(text)[: limit + 1])
    return shown if len(shown) <= limit else f"{shown[: limit - 1]}…"


def left_out(count: int, things: str) -> list[str]:
    return [f"{count:,} {things} are left out; summary.json has them."] if count > 0 else []


def phase_colours(names: Iterable[str]) -> Mapping[str, str]:
    """The first of the user's own phases get the spare colours; the rest get none."""
    names = list(names)
    ours = {name: _OUR_COLOURS[name] for name in names if name in _OUR_COLOURS}
    users = [name for name in names if name not in ours]
    unused = [colour for name, colour in _OUR_COLOURS.items() if name not in ours and name != "other"]
    return ours | dict(zip(users, [*_SPARE_COLOURS, *unused], strict=False))


def _finalize(value: object) -> object:
    """Every value passes here before it is escaped. Plain text is bounded, and loses its control characters."""
    if isinstance(value, float):
        return f"{value:.2f}".removesuffix(".00")
    if type(value) is not str:
        return value
    if len(value) > _MAX_TEXT or not value.isprintable():
        value = clip(value, _MAX_TEXT)
    return _BEFORE_UNIT.sub("\N{NO-BREAK SPACE}", value)


@functools.cache
def _environment() -> Environment:
    return Environment(
        loader=FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_finalize,
        trim_blocks=True,
        lstrip_blocks=True,
    )


def render(template: str, **values: object) -> str:
    return _environment().get_template(template).render(values)

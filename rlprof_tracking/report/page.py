"""What the HTML pages are made of: templates, table cells and the phases' colours."""

from __future__ import annotations

import base64
import colorsys
import functools
import hashlib
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from rlprof_tracking.report.text import printable

# Mid tones, which stand out on the light and on the dark page. A phase of ours has the same colour in every report.
_OUR_COLOURS = {
    "env_step": "#1f9e74", "env_reset": "#94c95a", "inference": "#3b82e0", "update": "#ee8a2b",
    "buffer_add": "#8a63d2", "buffer_sample": "#c59bea", "data_wait": "#a8713f", "eval": "#e0559b",
    "checkpoint": "#2fb7cf", "logging": "#d9bd2b", "callbacks": "#d9493f", "warmup": "#b8a68a", "other": "#8b95a3",
    "gpu_trace": "#6b8f8a", "connectors": "#5563c1", "weight_sync": "#a8367a", "wait": "#b9c0ca",
    "generation": "#13808f", "reward": "#8a9a1f", "collector": "#7fb4ee", "compiled": "#f08f86",
    "rollout": "#2f7d3b",
}  # fmt: skip
_SPARE_COLOURS = ("#a8367a", "#8a9a1f", "#f08f86", "#13808f", "#7fb4ee", "#5563c1")
REST_COLOUR = "#646e7c"
NEUTRAL_COLOUR = "#6f8db3"

_TEMPLATES = Path(__file__).with_name("templates")
_GOLDEN_TURN = 0.381966  #: hues that are this far apart never repeat, and spread evenly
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
    """No two phases get the same."""
    names = list(names)
    ours = {name: _OUR_COLOURS[name] for name in names if name in _OUR_COLOURS}
    users = [name for name in names if name not in ours]
    taken = {*ours.values(), _OUR_COLOURS["other"]}
    unused = [colour for colour in dict.fromkeys([*_SPARE_COLOURS, *_OUR_COLOURS.values()]) if colour not in taken]
    return ours | dict(zip(users, itertools.chain(unused, _further_colours()), strict=False))


def _further_colours() -> Iterator[str]:
    for index, lightness in enumerate(itertools.cycle((0.36, 0.7))):
        channels = colorsys.hls_to_rgb(index * _GOLDEN_TURN % 1, lightness, 0.6)
        yield "#" + bytes(round(255 * channel) for channel in channels).hex()


def _with_code(text: str) -> Markup:
    """What stands between backticks is set as code. All of it stays text."""
    pieces = re.split(r"`([^`]+)`", str(_finalize(text)))
    return Markup().join(
        Markup("<code>%s</code>") % piece if index % 2 else piece for index, piece in enumerate(pieces)
    )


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
    environment = Environment(
        loader=FileSystemLoader(_TEMPLATES),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_finalize,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    # The page's policy lets this script run and no other.
    source = (_TEMPLATES / "page.js").read_text("utf-8") + "enhance(document);"
    digest = base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()
    environment.globals.update(script=Markup(source), script_hash=digest)
    environment.filters["with_code"] = _with_code
    return environment


def render(template: str, **values: object) -> str:
    return _environment().get_template(template).render(values)

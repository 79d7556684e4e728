"""Writes the parts of reference.md that the code knows: commands, phases and metric keys."""

from __future__ import annotations

import argparse
import re
import textwrap
from collections.abc import Iterable
from pathlib import Path

from rlprof_tracking import cli
from rlprof_tracking.cli.profiler_flags import add_profiler_flags
from rlprof_tracking.records import keys

PAGE = Path(__file__).with_name("reference.md")


def listed(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def paragraphs(*texts: str, indent: str = "") -> list[str]:
    return [textwrap.fill(text, 120, subsequent_indent=indent, break_on_hyphens=False) for text in texts]


def flags_of(parser: argparse.ArgumentParser) -> list[str]:
    shown = [action for action in parser._actions if action.help != argparse.SUPPRESS]
    return [flag for action in shown for flag in action.option_strings if flag not in ("-h", "--help")]


def commands() -> str:
    parser = argparse.ArgumentParser()
    add_profiler_flags(parser)
    options = flags_of(parser)
    items = []
    for name, purpose in cli.COMMANDS.items():
        parser = argparse.ArgumentParser()
        cli.module_of(name).add_arguments(parser)
        flags = flags_of(parser)
        has_options = set(options) <= set(flags)
        parts = [listed(flag for flag in flags if not (has_options and flag in options)), "the options" * has_options]
        takes = ", and ".join(filter(None, parts))
        items.append(f"- `{name}`: {purpose}." + (f" It takes {takes}." if takes else ""))
    closing = f"The options as flags are {listed(options)}. Most commands also take `--json`."
    return "\n".join([*paragraphs(*items, indent="  "), "", *paragraphs(closing)])


def phases() -> str:
    return paragraphs(f"The built-in phases are {listed(keys.PHASES)}.")[0]


def metric_keys() -> str:
    families = [*(f"{name}/<phase>" for name in keys.PHASE_FAMILIES), f"{keys.LAYER_FAMILY}/<layer>"]
    return "\n\n".join(
        paragraphs(
            f"Each window has these under `{keys.PREFIX}`: {listed([*keys.WINDOW_KEYS, *families])}.",
            f"Each role has these under `roles/<role>/`: {listed([*keys.ROLE_KEYS, 'time_fraction_pct/<phase>'])}.",
            f"The whole run has all of those under `{keys.RUN_PREFIX}`, and also {listed(keys.RUN_KEYS)}.",
        )
    )


def generated(page: str) -> str:
    parts = {"commands": commands, "phases": phases, "keys": metric_keys}
    pattern = r"(<!-- (commands|phases|keys) -->\n).*?(<!-- end -->)"
    return re.sub(pattern, lambda found: f"{found[1]}{parts[found[2]]()}\n{found[3]}", page, flags=re.DOTALL)


if __name__ == "__main__":
    PAGE.write_text(generated(PAGE.read_text()))

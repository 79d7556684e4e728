"""A trial's result as a table, and the lines to paste."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from rlprof_tracking.analysis.findings.effects import CHANGES_LEARNING, SENTENCES
from rlprof_tracking.report.text import ABSENT, console, printable, table
from rlprof_tracking.switches.estimate import is_gain


def print_trial(result: Mapping[str, Any]) -> None:
    out = console()
    shown: set[str] = set()

    def say(text: str = "", style: str | None = None) -> None:
        out.print(printable(text), style=style, soft_wrap=True)

    def show_code(switch: Mapping[str, Any]) -> None:
        shown.add(switch["name"])
        for line in switch["code"].splitlines():
            say(f"    {line}")

    switches = {switch["name"]: switch for switch in result["switches"]}
    if switches:
        rows = [
            (name, _judgement(switch), switch["effect"].replace("_", " "), *_figures(switch))
            for name, switch in switches.items()
        ]
        out.print(table(["switch", "result", "effect", "speed-up", "95 % range"], rows, text_columns=3))
        say()
    together = result["together"]
    if together["names"]:
        speedup, span = _figures(together)
        say(f"The safe gains together ({', '.join(together['names'])}): {speedup} ({span}). Paste:", "bold")
        for name in together["names"]:
            show_code(switches[name])
    elif any(switch["speedup"] for switch in switches.values()):
        say("No safe switch gains more than the noise.", "bold")
    for name, switch in switches.items():
        if switch["error"]:
            say(f"{name} is not usable here: {switch['error']}")
        elif switch["effect"] == CHANGES_LEARNING and is_gain(switch):
            say(f"{name} alone gains {_figures(switch)[0]}. {SENTENCES[CHANGES_LEARNING]}")
            show_code(switch)
    others = [switch for switch in switches.values() if switch["speedup"] and switch["name"] not in shown]
    if others:
        say()
        say("The lines of the others, for reference:")
        for switch in others:
            say(f"    # {switch['name']}: {_judgement(switch)}, {switch['effect'].replace('_', ' ')}")
            show_code(switch)
    if result["note"]:
        say(result["note"])


def _judgement(switch: Mapping[str, Any]) -> str:
    if switch["speedup"] is None:
        return "not usable" if switch["error"] else "not judged"
    if not switch["beyond_noise"]:
        return "within noise"
    return "faster" if is_gain(switch) else "slower"


def _figures(gain: Mapping[str, Any]) -> tuple[str, str]:
    if gain["speedup"] is None:
        return ABSENT, ABSENT
    low, high = gain["speedup_range"]
    return f"{gain['speedup']:.2f}x", f"{low:.2f} to {high:.2f}"

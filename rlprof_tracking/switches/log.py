"""What a trial writes down. It is a line of JSON for each event, since the trial's process is killed in the end."""

from __future__ import annotations

from pathlib import Path

import msgspec


class Offered(msgspec.Struct, tag=True):
    name: str
    code: str


class Turn(msgspec.Struct, tag=True):
    """One or more whole iterations."""

    round: int
    on: list[str]  #: the switches; none for the control
    seconds: float
    work: int  #: env steps, or without an env, gradient steps


class Unusable(msgspec.Struct, tag=True):
    name: str
    error: str


class Ended(msgspec.Struct, tag=True):
    """Without this event, the process died by itself."""

    by_script: bool  #: its loop ended before the time was up
    error: str | None = None  #: that it raised


Event = Offered | Turn | Unusable | Ended


def write(path: Path, event: Event) -> None:
    with path.open("ab") as file:
        file.write(msgspec.json.encode(event) + b"\n")


def read(path: Path) -> list[Event]:
    whole_lines = path.read_bytes().split(b"\n")[:-1]
    return [msgspec.json.decode(line, type=Event) for line in whole_lines]

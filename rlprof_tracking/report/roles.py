"""The geometry of the picture of who waits for whom: a box for each role, and an arrow for each wait."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from rlprof_tracking.report.page import clip

_MAX_ROLES = 8
_LEAST_WAIT_PCT = 5.0
# In the picture's own units.
_ROW_HEIGHT = 58
_BOX_WIDTH = 220
_BEND = 26  #: of an arrow between neighbours
_BEND_PER_ROW = 9


class RoleBox(NamedTuple):
    y: int
    name: str
    caption: str
    is_bottleneck: bool
    is_program: bool


class Wait(NamedTuple):
    path: str
    head: str
    width: float
    title: str


class RolePicture(NamedTuple):
    boxes: list[RoleBox]
    waits: list[Wait]
    height: int


def role_picture(summary: Mapping[str, Any]) -> RolePicture | None:
    """Members say how long they wait but not for whom, so each is taken to wait for whoever else holds the job most."""
    roles = summary.get("roles", {})
    names = sorted(roles, key=lambda name: (roles[name]["held_pct"] is None, -(roles[name]["held_pct"] or 0)))
    names = names[:_MAX_ROLES]
    if len(names) < 2:
        return None
    boxes = []
    waits = []
    for row, name in enumerate(names):
        role = roles[name]
        caption = _caption(role)
        other = _waited_for(name, names, roles)
        if other is not None and (share_pct := _waits_pct(role, roles[other])) >= _LEAST_WAIT_PCT:
            caption += f", waits {share_pct:.0f} %"
            title = f"{clip(name)} waits {share_pct:.0f} % of its time, most likely for {clip(other)}"
            waits.append(_wait(row, names.index(other), share_pct, title))
        count = role["threads"] or role["processes"] or 1
        label = clip(name, 20) + (f" × {count}" if count > 1 else "")
        is_bottleneck = name == summary["bottleneck_role"]
        boxes.append(RoleBox(row * _ROW_HEIGHT, label, caption, is_bottleneck, role["held_pct"] is None))
    return RolePicture(boxes, waits, len(names) * _ROW_HEIGHT)


def _caption(role: Mapping[str, Any]) -> str:
    if role["held_pct"] is None:
        return f"a program, {role['busy_cores'] or 0:.1f} cores busy"
    return f"holds the job {role['held_pct']:.0f} %"


def _waits_pct(role: Mapping[str, Any], other: Mapping[str, Any]) -> float:
    """Waiting for a program is part of a role's own work, such as an env's step, and shows only as blocked time."""
    return float(role["waiting_pct" if other["held_pct"] is None else "waits_for_others_pct"] or 0)


def _waited_for(name: str, names: list[str], roles: Mapping[str, Any]) -> str | None:
    """Failing a member that holds the job, the busiest program."""
    others = [other for other in names if other != name]
    holders = [other for other in others if roles[other]["held_pct"]]
    programs = [other for other in others if roles[other]["held_pct"] is None]
    return holders[0] if holders else max(programs, key=lambda other: roles[other]["busy_cores"] or 0, default=None)


def _wait(row: int, other_row: int, share_pct: float, title: str) -> Wait:
    """Arrows that lead up lie outside those that lead down, so that a pair of them does not cross."""
    leads_up = other_row < row
    start_y = row * _ROW_HEIGHT + 38
    end_y = other_row * _ROW_HEIGHT + 15
    bend_x = _BOX_WIDTH + (2 * _BEND + _BEND_PER_ROW * (row - other_row) if leads_up else _BEND + 8)
    path = f"M{_BOX_WIDTH} {start_y}C{bend_x} {start_y} {bend_x} {end_y} {_BOX_WIDTH + 10} {end_y}"
    head = f"M{_BOX_WIDTH + 1} {end_y}l10 -5v10z"
    return Wait(path, head, 1 + share_pct / 30, title)

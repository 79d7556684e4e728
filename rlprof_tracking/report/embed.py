"""A run's result inside another program's page: a notebook's, or a tracker's."""

from __future__ import annotations

import html
from collections.abc import Mapping
from typing import Any

from rlprof_tracking.analysis.verdict import gain
from rlprof_tracking.report.text import printable, role_phrase

_MAX_FINDINGS = 8
_MAX_ROLES = 8
_FRAME_STYLE = "width:100%;height:720px;border:1px solid #8885;resize:vertical"


def as_frame(page: str) -> str:
    """In a frame, so that neither page's styles or scripts reach the other."""
    attributes = f'title="rlprof report" sandbox="allow-scripts" style="{_FRAME_STYLE}"'
    return f'<iframe {attributes} srcdoc="{html.escape(page)}"></iframe>'


def findings_text(summary: Mapping[str, Any]) -> str:
    """A line for each finding, best gain first."""
    lines = []
    for finding in summary["findings"][:_MAX_FINDINGS]:
        about = ", ".join(filter(None, (finding["subject"], gain(finding))))
        lines.append(printable(f"{finding['id']} ({about}): {finding['advice']}"))
    return "\n".join(lines) or "No findings."


def roles_text(summary: Mapping[str, Any]) -> str:
    """A line for each role; empty if the run has none."""
    roles = list(summary.get("roles", {}).items())[:_MAX_ROLES]
    return "\n".join(printable(f"{name}: {role_phrase(role)}") for name, role in roles)

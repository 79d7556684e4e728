"""Posts an alert to a chat's webhook, in the form that the chat takes."""

from __future__ import annotations

import json
import re
from typing import Any
from urllib.parse import parse_qs, urlsplit

WEBHOOK_TIMEOUT_S = 5.0

# Told by the path, so that a relay on another host gets the same form. With `/slack` added, Discord takes Slack's.
_DISCORD = re.compile(r"/api(/v\d+)?/webhooks/\d+/[^/]+/?$")
_TEAMS = re.compile(r"\.office(365)?\.com/|/webhookb2/|/workflows/.+/triggers/.+/invoke")
_DISCORD_MAX_LENGTH = 2000
#: The older kind of Teams webhook says this with status 200.
_TEAMS_REFUSAL = b"returned HTTP error"


def post_alert(url: str, alert: dict[str, Any], run_name: str) -> None:
    """Raises `OSError` unless the alert was taken. The URL is a secret, so the error never quotes it."""
    parts = urlsplit(url)
    text = f"{run_name}: {alert['message']}"
    facts = {"text": _for_slack(text), "run": run_name, "alert": alert}
    if _DISCORD.search(parts.path):
        if "wait" not in parse_qs(parts.query):  # without it, Discord reports no error for a message that it drops
            url = parts._replace(query=f"{parts.query}&wait=true".lstrip("&")).geturl()
        _post(url, _for_discord(text))
    elif _TEAMS.search(f"{parts.hostname}{parts.path}"):
        # A workflow may be the user's own, and read the other fields.
        body = {**facts, **_for_teams(text)} if "/workflows/" in parts.path else _for_teams(text)
        if _TEAMS_REFUSAL in _post(url, body):
            raise OSError("Teams refused the message")
    else:
        _post(url, facts)


def _for_slack(text: str) -> str:
    """Slack reads these three as markup, with which a name could ping a whole channel."""
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def _for_discord(text: str) -> dict[str, Any]:
    plain = re.sub(r"[\\*_~`|<>\[\]]|^[#-]", r"\\\g<0>", text)
    return {"content": plain[:_DISCORD_MAX_LENGTH], "allowed_mentions": {"parse": []}}


def _for_teams(text: str) -> dict[str, Any]:
    """An Adaptive Card. Unlike a `TextBlock`, a `TextRun` is not read as Markdown."""
    block = {"type": "RichTextBlock", "inlines": [{"type": "TextRun", "text": text}]}
    schema = "http://adaptivecards.io/schemas/adaptive-card.json"
    card = {"$schema": schema, "type": "AdaptiveCard", "version": "1.2", "body": [block]}
    attachment = {"contentType": "application/vnd.microsoft.card.adaptive", "contentUrl": None, "content": card}
    return {"type": "message", "attachments": [attachment]}


def _post(url: str, body: dict[str, Any]) -> bytes:
    """Returns the start of the answer."""
    import http.client
    import urllib.request

    class NoRedirects(urllib.request.HTTPRedirectHandler):
        """urllib would follow with a GET that has no body, and report success."""

        def redirect_request(self, *arguments: Any, **named: Any) -> None:
            return None

    headers = {"Content-Type": "application/json", "User-Agent": "rlprof"}
    try:
        request = urllib.request.Request(url, json.dumps(body).encode(), headers)
        with urllib.request.build_opener(NoRedirects).open(request, timeout=WEBHOOK_TIMEOUT_S) as answer:
            return bytes(answer.read(1000))
    except (OSError, ValueError, http.client.HTTPException) as error:
        code = getattr(error, "code", None)
        hint = "; the address redirects, so give the one that it leads to" if code in range(300, 400) else ""
        raise OSError(f"{type(error).__name__} {code or ''}".strip() + hint) from None

"""Decides what of a text may be stored, printed or sent.

Every text that comes from the user or from another library passes through here before it leaves the process:
a message through `redact`, a setting or a tag through `redact_setting`, a tracker's address through `bare_address`,
and a line of source through `quote_line`.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping, Sequence
from typing import TypeVar

Value = TypeVar("Value")

HIDDEN = "***"

# A password may hold a slash or an @, so it reaches to the last @.
_URL_LOGIN = re.compile(r"(?<=://)(?:[^\s/]*:\S*|[^\s/]*)@")
_URL_SIGNATURE = re.compile(r"(?i)([?&](?:key|code|jwt|sig|[\w-]*signature)=)[^\s&#'\"]+")
_WEBHOOK_PATH = re.compile(r"(hooks\.slack\.com/|/api(?:/v\d+)?/webhooks/|/webhookb2/)[^\s'\"]+")
_AUTHORIZATION = re.compile(r"\b(Bearer |(?i:authorization)\W{1,4}(?i:basic|bearer|token) )[\w.~+/=-]{6,}")
_KNOWN_TOKEN = re.compile(
    r"""(?<![A-Za-z0-9])(?:
        sk-[\w-]{20,}                               # OpenAI, Anthropic
      | (?:hf|gh[pousr]|gsk)_[A-Za-z0-9]{20,}       # Hugging Face, GitHub, Groq
      | (?:github_pat_|glpat-|wandb_v1_)[\w-]{20,}
      | (?:xox[a-z]|xapp)-[\w-]{10,}                # Slack
      | (?:AKIA|ASIA)[A-Z0-9]{16}                   # AWS
      | (?:AIza|ya29\.)[\w-]{30,}                   # Google
      | dapi[0-9a-f]{32}                            # Databricks
      | eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*             # a JSON web token
      | -----BEGIN[A-Z ]*PRIVATE[ ]KEY-----[^-]*
    )""",
    re.VERBOSE,
)
#: The start of `name=value`, `"name": value` or `--name value`.
_NAME_BEFORE_VALUE = re.compile(r"""(?<![\w.-])(?:--[\w.-]+ +(?!-)|[\w.-]+["']? *(?:=|:(?!//)) *)""")
_VALUE = re.compile(r"""(["'])(?P<quoted>.*?)\1|(?P<bare>[^\s&,;"'(){}]+)""")

# These are matched against a name's words, in lower case and joined by underscores.
_PASSWORD_NAME = re.compile(r"(password|passwd|passphrase|(^|_)pwd|secret|credentials?)(_?\d+)?$")
_CREDENTIAL_NAME = re.compile(
    r"(token|(^|_)auth|authorization|cookie)(_?\d+)?$"
    r"|(api|access|account|secret|private|auth|licen[sc]e|ssh|wandb|comet|openai|db|user|smtp)_?(keys?|pass)(_?\d+)?$"
)
_VOCABULARY_NAME = re.compile(
    r"(^|_)(bos|eos|eot|pad|unk|sep|cls|mask|start|stop|end|special|image|action|per|first|last|next)_token$"
)
_DOUBTFUL_NAME = re.compile(r"(^|_)(tokens?|keys?|secrets?|auth|pass|password|pat)(_|$)")
_RANDOM_TEXT = re.compile(r"(?=[A-Za-z]*\d)[A-Za-z0-9]{16}")
_SPECIAL_TOKEN = re.compile(r"<.*>|\[.*\]|\W*|-?\d{1,6}|(?i:none|null|true|false)")

# Since Python 3.12 a field of an f-string may hold the string's own kind of quote, and line breaks.
_IN_FIELD = r"""[^{}'"]|'[^'\n]*'|"[^"\n]*\""""
_FIELD = rf"\{{(?:{_IN_FIELD}|\{{(?:{_IN_FIELD})*\}})*\}}"
# Python's own tokenizer takes several times as long, and gives up on a file that does not parse.
_COMMENT_OR_STRING = re.compile(
    rf"""\#[^\n]*
    | (?P<formatted>(?<!\w)(?i:[ft]r?|r[ft]))?
      (?P<opening>(?P<triple>'{{3}}|"{{3}})|'|")
      (?P<contents>(?:
          (?(formatted)(?:\{{\{{|{_FIELD})|(?!))
        | \\[^{{]
        | (?!(?P=opening))(?(triple)[\s\S]|.)
      )*)
      (?P<closing>(?P=opening)?)""",
    re.VERBOSE,
)


def redact(text: str) -> str:
    """`text` without the logins of URLs, tokens of well-known shapes, and values that follow a secret's name."""
    text = _AUTHORIZATION.sub(rf"\1{HIDDEN}", text)
    text = _URL_SIGNATURE.sub(rf"\1{HIDDEN}", text)
    text = _WEBHOOK_PATH.sub(rf"\1{HIDDEN}", text)
    text = _hide_named_values(text)
    text = _URL_LOGIN.sub(f"{HIDDEN}@", text)
    return _KNOWN_TOKEN.sub(HIDDEN, text)


def _hide_named_values(text: str) -> str:
    logins = [login.span() for login in _URL_LOGIN.finditer(text)]
    # From the end, so that the earlier places stay where they are.
    for name in reversed(list(_NAME_BEFORE_VALUE.finditer(text))):
        is_user_name = any(name.start() == start for start, _ in logins)  # as in https://token:PASSWORD@host
        value = _VALUE.match(text, name.end())
        if value is None or is_user_name:
            continue
        start, end = value.span("bare" if value["bare"] else "quoted")
        if _is_secret(name[0], text[start:end]):
            text = text[:start] + HIDDEN + text[end:]
    return text


def redact_setting(name: str, value: Value) -> Value | str:
    """`value`, or `HIDDEN` if it is a secret. `max_tokens`, `eos_token` and `sort_key` are none."""
    if _is_secret(name, value):
        return HIDDEN
    return redact(value) if isinstance(value, str) else value


def redact_tags(tags: Mapping[str, str]) -> dict[str, str]:
    return {name: redact_setting(name, value) for name, value in tags.items()}


def _is_secret(name: str, value: object) -> bool:
    if isinstance(value, bool) or value is None or value == "":
        return False
    words = "_".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+", name)).lower()
    if _PASSWORD_NAME.search(words):
        return True
    if not isinstance(value, str):
        return False
    if "webhook" in words:
        return "://" in value
    if _CREDENTIAL_NAME.search(words) and not _VOCABULARY_NAME.search(words):
        return not _SPECIAL_TOKEN.fullmatch(value)
    return bool(_DOUBTFUL_NAME.search(words) and _RANDOM_TEXT.search(value))


def bare_address(uri: str) -> str:
    """`uri` without its login and its query. It still says which store is meant."""
    without_secrets = _hide_named_values(uri).replace(" ", "\0")  # a space does not end an address that stands alone
    without_login = _URL_LOGIN.sub("", without_secrets).replace("\0", " ")
    return without_login.partition("?")[0]


def quote_line(lines: Sequence[str], number: int) -> str:
    """Line `number`, from 1, of a file's `lines`, stripped, without its comment and with `...` in each string.

    It is empty if the file has no such line.
    """
    code = _code_of(tuple(lines))
    if not 1 <= number <= len(code):
        return ""
    return _KNOWN_TOKEN.sub(HIDDEN, code[number - 1].strip())  # a stray quote turns a string into code


@functools.lru_cache(maxsize=64)
def _code_of(lines: tuple[str, ...]) -> list[str]:
    """The whole file is read, since only the lines before a line tell whether it begins inside a string."""
    source = "\n".join(line.rstrip("\r\n") for line in lines)
    return _COMMENT_OR_STRING.sub(_emptied, source).split("\n")


def _emptied(found: re.Match[str]) -> str:
    if found["opening"] is None:  # a comment
        return ""
    contents = "\n".join("..." if line else "" for line in found["contents"].split("\n"))
    return f"{found['formatted'] or ''}{found['opening']}{contents}{found['closing']}"

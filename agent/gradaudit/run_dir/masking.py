"""Masking the secrets in a command line, which are known by their name or by their shape."""

import re
from collections.abc import Sequence

MASK = "***"

_SHORTEST_SETTING = 6
_WORDS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_SECRET_WORDS = frozenset(
    "auth authorization bearer cookie credential credentials creds dsn key pass passphrase pat pw"
    " pwd sas sig signature webhook".split()
)
_SECRET_ENDINGS = (
    "token",
    "secret",
    "password",
    "passwd",
    "apikey",
    "accesskey",
    "secretkey",
    "wandbkey",
)
# `--pad-token` and `--text-key` are about the data.
_HARMLESS = re.compile(
    r"(pad|eos|bos|unk|sep|cls|mask|stop|special|per)_token"
    r"|(text|label|input|target|image|prompt|metric|sort)_key"
)
_SHAPES = re.compile(
    r"""(?<![A-Za-z0-9])(?:
        (?:hf|gh[pousr]|github_pat|wandb_v1)_\w{16,}
      | (?:sk|glpat|xox[abprs])-[\w-]{16,}
      | (?:AKIA|ASIA)[A-Z0-9]{16}
      | AIza[\w-]{30,}
      | eyJ[\w-]{8,}\.[\w-]+\.[\w-]*
    )
    | (?<=[Bb]earer\ )\S+
    | (?<=hooks\.slack\.com/)\S+
    | (?<=/api/webhooks/)\S+""",
    re.VERBOSE,
)
_USER_OF_URL = re.compile(r"(?<=://)([^/:@\s]*:)?[^/\s]*(?=@)")
# `name=value` in a query string or a list of settings, and `"name": "value"` in JSON.
_PAIR = re.compile(r"""(?<![\w.-])([\w.-]+)(["']?\s*[=:]\s*)("[^"]*"|'[^']*'|[^\s&,;?=}{"']+)""")


def mask_arguments(arguments: Sequence[str]) -> list[str]:
    masked, before = [], ""
    for argument in arguments:
        name, equals, value = argument.partition("=")
        if before.startswith("-") and _is_secret(before) and not argument.startswith("--"):
            masked.append(MASK)
        elif equals and re.fullmatch(r"[\w.+/-]+", name):
            masked.append(f"{name}={mask_value(name, value)}")
        else:
            masked.append(mask_value("", argument))
        before = "" if equals else argument
    return masked


def mask_value(name: str, value: str) -> str:
    if value and _is_secret(name):
        return MASK
    value = _SHAPES.sub(MASK, value)
    value = _USER_OF_URL.sub(lambda user: (user[1] or "") + MASK, value)
    return _PAIR.sub(lambda p: p[1] + p[2] + MASK if _is_secret(p[1]) else p[0], value)


def mask_setting(name: str, value: str) -> str:
    """For a value that a model may compute with, so a name such as `key` is not reason enough."""
    named = "".join(_words(name)).endswith(_SECRET_ENDINGS)
    if named and len(value) >= _SHORTEST_SETTING and value[0] not in "<[":
        return MASK
    return mask_value("", value) if "://" in value else _SHAPES.sub(MASK, value)


def _is_secret(name: str) -> bool:
    return any(word in _SECRET_WORDS or word.endswith(_SECRET_ENDINGS) for word in _words(name))


def _words(name: str) -> list[str]:
    words = [word.lower() for word in _WORDS.findall(name)]
    return _HARMLESS.sub("", "_".join(words)).split("_")

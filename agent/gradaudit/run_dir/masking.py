"""Masking secrets, which are known by their name or by their shape, in arguments and capsules."""

import functools
import re
import sys
from collections.abc import Sequence
from typing import Any

MASK = "***"

# A shorter secret could be part of any text.
_SHORTEST_SOUGHT = 6
# What a model looks things up by, such as `image_embeddings`.
_IDENTIFIER = re.compile(r"[a-z]{1,12}(_[a-z]{1,12})*")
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
    r"|(text|label|input|output|target|image|prompt|cond|stage|feature|loss|metric|sort)_key"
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


def mask_setting(name: object, value: Any) -> Any:
    """Mask a string, or a list of them, that a model keeps. Any other value stays as it is.

    It is masked as the argument `--name value` would be, and so is a secret from this process's
    command line under any name. But a model may compute with `key = "logits"` or with
    `image_token = "<image>"`, so those stay unless the command line gave them.
    """
    if type(value) in (list, tuple) and all(type(each) is str for each in value):
        items = mask_arguments(value) if any(each.startswith("--") for each in value) else value
        return type(value)(mask_setting(name, each) for each in items)
    if type(value) is not str:
        return value
    typed = _typed_secrets(tuple(map(str, sys.argv)))
    if value and _is_secret(str(name)):
        certain = "".join(_words(str(name))).endswith(_SECRET_ENDINGS)
        harmless = value[0] in "<[" or (not certain and _IDENTIFIER.fullmatch(value))
        if value in typed or not harmless:
            return MASK
    for secret, masked in typed.items():
        if len(secret) >= _SHORTEST_SOUGHT and not _IDENTIFIER.fullmatch(secret):
            value = value.replace(secret, masked)
    if "--" in value or "://" in value:
        return " ".join(mask_arguments(value.split(" ")))
    return _SHAPES.sub(MASK, value)


@functools.lru_cache(maxsize=1)
def _typed_secrets(arguments: tuple[str, ...]) -> dict[str, str]:
    """The values that `mask_arguments` changes, and what it makes of each."""
    found = {}
    for typed, masked in zip(arguments, mask_arguments(arguments), strict=True):
        if typed != masked:
            start = masked.find("=") + 1 if masked.endswith(f"={MASK}") else 0
            found[typed[start:]] = masked[start:]
    return found


def _is_secret(name: str) -> bool:
    return any(word in _SECRET_WORDS or word.endswith(_SECRET_ENDINGS) for word in _words(name))


def _words(name: str) -> list[str]:
    words = [word.lower() for word in _WORDS.findall(name)]
    return _HARMLESS.sub("", "_".join(words)).split("_")

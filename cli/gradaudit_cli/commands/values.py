"""Types of flags, which take a value however people write it."""

import re
import time
from collections.abc import Sequence
from datetime import datetime, timezone
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

import click

from gradaudit.options import parse_path, parse_seconds, parse_word
from gradaudit_cli.errors import USAGE_STATUS, Failure

_DAY_SECONDS = 86_400


class UserPath(click.Path):
    """A `Path`, with `~` for the home folder."""

    def __init__(self, **checks: Any) -> None:
        super().__init__(path_type=Path, **checks)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return super().convert(parse_path(str(value)), param, ctx)


def web_address(text: str) -> str:
    """An `http` or `https` URL. No message repeats it, since it may hold a secret."""
    if not (text := text.strip()):
        return ""
    try:
        parts = urlsplit(text)
        whole = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        whole = False
    if not whole or not text.isprintable() or " " in parts.netloc:
        raise click.BadParameter("give a URL such as https://example.com/path")
    path, query = (quote(each, safe="%/:=&?+,;@!$'()*") for each in (parts.path, parts.query))
    return parts._replace(path=path, query=query).geturl()


def pages_address(text: str) -> str:
    """It ends in a slash, so that a page's own address can follow."""
    parts = urlsplit(address := web_address(text))
    if parts.query or parts.fragment or parts.username:
        raise click.BadParameter("give the pages' address with no user, ? or #")
    return address and parts._replace(path=parts.path.rstrip("/") + "/").geturl()


def one_of(words: Sequence[str], flag: str, text: str) -> str:
    if (word := parse_word(text, words)) not in words:
        raise Failure(f"{flag} takes one of {', '.join(words)}, not {text!r}", USAGE_STATUS)
    return word


def parse_days(flag: str, text: str) -> float:
    try:
        days = parse_seconds(text, bare_unit=_DAY_SECONDS) / _DAY_SECONDS
    except ValueError:
        days = -1
    if not days >= 0:
        raise Failure(
            f"{flag} takes a number of days or a time such as 2w, not {text!r}", USAGE_STATUS
        )
    return days


def parse_since(text: str, flag: str = "--since") -> float:
    """Read an age or a time, and return seconds since the epoch."""
    typed = text.strip().upper()
    try:
        return max(0.0, time.time() - parse_seconds(typed.removesuffix("AGO"), bare_unit=None))
    except ValueError:
        pass
    try:
        moment = datetime.fromisoformat(re.sub(r"\s*(Z|UTC)$", "+00:00", typed))
    except ValueError:
        raise Failure(
            f"{flag} takes an age such as 2h or a time such as 2026-12-25T05:00, not {text!r}",
            USAGE_STATUS,
        ) from None
    return moment.replace(tzinfo=moment.tzinfo or timezone.utc).timestamp()

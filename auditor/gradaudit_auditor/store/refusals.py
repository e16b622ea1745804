"""Tells a value that the database refuses from an outage, and stores such text in a plain form.

PostgreSQL refuses a NUL, a character that its encoding lacks, and a key of more than 2,704 bytes.
"""

import hashlib
from collections.abc import Callable, Iterable
from typing import Any

from sqlalchemy import Connection
from sqlalchemy.exc import DataError, IntegrityError

_PLAIN_LENGTH = 180
# PostgreSQL's class of errors for "program limit exceeded".
_TOO_LARGE = "54"


def refuses_content(error: BaseException) -> bool:
    """Whether the same values would fail again, however well the database works."""
    state = getattr(getattr(error, "orig", None), "sqlstate", None) or ""
    kinds = (DataError, IntegrityError, OverflowError, UnicodeEncodeError)
    return isinstance(error, kinds) or state.startswith(_TOO_LARGE)


def all_plain(values: Iterable[object]) -> bool:
    """Whether every database takes these as they are."""
    return all(each.isascii() and "\0" not in each for each in values if isinstance(each, str))


def plain(value: Any) -> Any:
    """Escape and shorten text that a database may refuse. Different texts stay different."""
    if all_plain([value]):
        return value
    escaped = value.encode("unicode_escape")
    return f"{escaped[:_PLAIN_LENGTH].decode()}~{hashlib.sha256(escaped).hexdigest()[:12]}"


def accepted(connection: Connection, write: Callable[[], object]) -> bool:
    """Try a write whose refusal must not end the transaction."""
    try:
        with connection.begin_nested():
            write()
    except Exception as error:
        if not refuses_content(error):
            raise
        return False
    return True

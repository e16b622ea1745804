"""What a page is made from, and what it is before it becomes HTML."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any
from urllib.parse import urlencode

from gradaudit_auditor.errors import BadRequestError
from gradaudit_auditor.queries import Document, Queries
from gradaudit_cli.run_names import LATEST, newest_run
from gradaudit_cli.source import Source
from gradaudit_cli.ui.history import Span

_MULTIPLES = {"k": 10**3, "m": 10**6}


@dataclass(frozen=True, slots=True)
class Page:
    template: str
    title: str
    values: Mapping[str, Any]


@dataclass(frozen=True, slots=True)
class Visit:
    source: Source
    queries: Queries
    # Each with all the values that the address gives it.
    parameters: Mapping[str, Sequence[str]]

    def exact(self, name: str) -> str | None:
        """For what a link gives, in which an empty value or a space has a meaning."""
        return next(reversed(self.parameters.get(name, ())), None)

    def text(self, name: str) -> str:
        return (self.exact(name) or "").strip()

    def number(self, name: str) -> int | None:
        """A step or a rank, as `5300`, `5,300` or, like the plots' labels, `5.3k`."""
        if not (text := self.text(name)):
            return None
        if short := re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]{1,6})?) ?([km])", text.lower()):
            return int(Decimal(short[1]) * _MULTIPLES[short[2]])
        if not re.fullmatch(r"[0-9]{1,18}|[0-9]{1,3}([\s,_'][0-9]{3}){1,5}", text):
            raise BadRequestError(f"`{name}` must be a whole number from 0, not {text[:40]!r}")
        return int(re.sub(r"\D", "", text))

    def zoom(self) -> dict[str, int | None]:
        """The parameters `from` and `to`, the right way round."""
        first, last = self.number("from"), self.number("to")
        if first is not None and last is not None and last < first:
            first, last = last, first
        return {"from": first, "to": last}

    def span(self, first: int, last: int) -> Span:
        """These steps, or those that the address zooms to."""
        start, end = self.zoom().values()
        if start is None:
            start = first if end is None or end > first else 0
        return Span(start, max(last if end is None else end, start + 1))

    def run(self, text: str | None = None) -> Document:
        """By its id, or as `gradaudit layers` takes it. By default, the parameter `run`."""
        text = text or self.exact("run") or LATEST
        by_id = self.queries.runs(run_id=text, limit=1)
        return by_id[0] if by_id else newest_run(self.queries, text)


def address(path: str, parameters: Mapping[str, object] | None = None, **more: object) -> str:
    """From the root of the pages. Parameters that are None are left out."""
    given = {
        name: each for name, each in {**(parameters or {}), **more}.items() if each is not None
    }
    return f"{path}?{urlencode(given, doseq=True, errors='replace')}" if given else path

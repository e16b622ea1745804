"""What a page is made from, and what it is before it becomes HTML."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlencode

from gradaudit_auditor.errors import BadRequestError, NotFoundError
from gradaudit_auditor.queries import Document, Queries
from gradaudit_cli.run_names import select_runs
from gradaudit_cli.source import LATEST, Source


@dataclass(frozen=True, slots=True)
class Page:
    template: str
    title: str
    values: Mapping[str, Any]
    # The browser asks for it again every few seconds.
    live: bool = False


@dataclass(frozen=True, slots=True)
class Visit:
    source: Source
    queries: Queries
    parameters: Mapping[str, str]

    def text(self, name: str) -> str:
        return self.parameters.get(name, "").strip()

    def number(self, name: str) -> int | None:
        """A step or a rank, with or without marks between its thousands."""
        if not (text := self.text(name)):
            return None
        if not re.fullmatch(r"[0-9]{1,18}|[0-9]{1,3}([\s,_'][0-9]{3}){1,5}", text):
            raise BadRequestError(f"`{name}` must be a whole number from 0, not {text[:40]!r}")
        return int(re.sub(r"\D", "", text))

    def run(self) -> Document:
        """By its id, or as `gradaudit layers` takes it."""
        text = self.parameters.get("run", "") or LATEST
        found = self.queries.runs(run_id=text, limit=1) or self.queries.runs(
            **select_runs(self.queries, None if text == LATEST else text), limit=1
        )
        if not found:
            raise NotFoundError("there are no runs")
        return found[0]


def address(path: str, parameters: Mapping[str, object] | None = None, **more: object) -> str:
    """From the root of the pages. Parameters that are None are left out."""
    given = {
        name: each for name, each in {**(parameters or {}), **more}.items() if each is not None
    }
    return f"{path}?{urlencode(given, errors='replace')}" if given else path

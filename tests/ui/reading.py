"""Reads pages with no browser, and compares them with the terminal."""

import re
from html.parser import HTMLParser
from pathlib import Path

from starlette.testclient import TestClient

from gradaudit_cli.source import Source
from gradaudit_cli.ui.app import make_app


class Reading(HTMLParser):
    """A page's text, and the attributes of each of its elements."""

    def __init__(self, html: str) -> None:
        super().__init__()
        self.elements: list[dict[str, str | None]] = []
        self._pieces: list[str] = []
        self.feed(html)

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.elements.append({"tag": tag, **dict(attrs)})
        if tag in ("li", "dd", "td", "code"):
            self._pieces.append(" ")

    def handle_data(self, data: str) -> None:
        self._pieces.append(data)

    @property
    def text(self) -> str:
        return " ".join("".join(self._pieces).split())

    def values(self, attribute: str) -> list[str]:
        return [value for each in self.elements if (value := each.get(attribute))]


class Reader:
    def __init__(self, folder: Path, **source: str) -> None:
        self._client = TestClient(make_app(Source(dir=folder, **source)))

    def __call__(self, address: str = "", status: int = 200) -> Reading:
        answer = self._client.get(f"/{address}")
        page = Reading(answer.text)
        assert answer.status_code == status, page.text
        return page


def unsaid(shown: str, page: str) -> set[str]:
    """The words and numbers that `show` printed and a page lacks."""

    def words(text: str) -> set[str]:
        return set(re.findall(r"\w+", text.lower()))

    assert words(shown)
    return words(shown) - words(page)

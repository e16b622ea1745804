"""Turns a page into HTML. Whatever is not marked as HTML stays text."""

from collections.abc import Sequence
from pathlib import Path

import jinja2
from markupsafe import Markup

from gradaudit_auditor.pages import incident_page
from gradaudit_cli.render import brief
from gradaudit_cli.render.tables import heads_for_limit
from gradaudit_cli.render.text import counted, plain
from gradaudit_cli.ui.layer_names import around_number
from gradaudit_cli.ui.visit import Page, address

STATIC = Path(__file__).with_name("static")


def _as_text(value: object) -> object:
    """Control characters are spelt out, as on a terminal, so a name cannot reorder a line."""
    return plain(value) if type(value) is str else value


def _sentence(text: str) -> str:
    """The terminal's lines begin in lower case. A path at the start keeps its own."""
    return text[:1].upper() + text[1:] if text.partition(" ")[0].isalpha() else text


_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    finalize=_as_text,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_ENVIRONMENT.filters["sentence"] = _sentence
_ENVIRONMENT.globals.update(
    address=address,
    around_number=around_number,
    brief=brief,
    counted=counted,
    heads_for_limit=heads_for_limit,
    incident_page=incident_page,
)


def render(page: Page, *, root: str | None, gaps: Sequence[str] = (), status: int = 200) -> str:
    """`root` leads from this page to the first one. With None, it is a file that stands alone."""
    style = Markup((STATIC / "style.css").read_text("utf-8")) if root is None else None
    template = _ENVIRONMENT.get_template(page.template)
    return template.render(page.values, page=page, root=root, gaps=gaps, status=status, style=style)

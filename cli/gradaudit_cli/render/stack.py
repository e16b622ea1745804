"""A stack as a reader needs it: the lines of the model and of the user, and the rest folded."""

import re
from collections.abc import Sequence
from itertools import groupby, takewhile

from gradaudit_auditor.queries import Document
from gradaudit_cli.render.text import counted, location

# Code that stands between the user's and the model's, by its package or file and by its name.
_WRAPPING_FILES = re.compile(
    r"(torch|peft|accelerate|deepspeed|lightning|pytorch_lightning|lightning_fabric)/"
    r"|transformers/(utils/|trainer|modeling_layers)"
)
_WRAPPING_FUNCTIONS = re.compile(r"wrap|decorat|^_?inner$|^new_forward$|^__call__$")


def frame(site: Document) -> str:
    return location(site) + (f" in {site['function']}" if site["function"] else "")


def library_line(evidence: Document) -> Document | None:
    """The innermost line of the model's own code, if it lies in a library that the site calls."""
    site, stack = evidence.get("site"), evidence.get("stack", ())
    if not site or site["library"]:
        return None
    inner = list(takewhile(lambda each: each["library"], stack))
    return next((each for each in inner if not _wraps(each)), inner[0] if inner else None)


def stack_lines(stack: Sequence[Document]) -> list[str]:
    """The innermost frame stays, whatever it is."""
    lines = [frame(site) for site in stack[:1]]
    for wraps, grouped in groupby(stack[1:], _wraps):
        sites = list(grouped)
        if wraps:
            packages = dict.fromkeys(location(site).partition("/")[0] for site in sites)
            owners = ", ".join(filter(None, packages)) or "wrappers"
            lines.append(f"({counted(len(sites), 'frame')} of {owners})")
        else:
            lines += map(frame, sites)
    return lines


def _wraps(site: Document) -> bool:
    known = _WRAPPING_FILES.match(location(site)) or _WRAPPING_FUNCTIONS.search(site["function"])
    return bool(site["library"] and known)

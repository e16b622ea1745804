"""Long layer names, cut so that what tells layers apart stays in sight."""

import re
from collections.abc import Sequence
from itertools import takewhile


def around_number(name: str) -> tuple[str, str, str]:
    """What stands before a layer's number, the number, and the rest. The number is never cut."""
    # PEFT ends each adapter's layers with this.
    name = name.removesuffix(".default")
    found = re.fullmatch(r"(.*?(?:^|\.))(\d+)(\..*|)", name, re.DOTALL)
    return (found[1], found[2], found[3]) if found else ("", "", name or "(root)")


def without_common_start(names: Sequence[str]) -> list[str]:
    """A lone name leaves nothing."""
    if len(names) == 1:
        return [""]
    paths = [name.split(".") for name in names]
    parents = zip(*(path[:-1] for path in paths), strict=False)
    shared = len(list(takewhile(lambda parts: len(set(parts)) == 1, parents)))
    return [".".join(path[shared:]) for path in paths]

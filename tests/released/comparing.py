"""Compares today's answers with recorded ones, to which fields may only have been added."""

import json
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any


def recorded(release: Path, name: str) -> Any:
    return json.loads((release / f"{name}.json").read_text())


def losses(then: Any, now: Any, apart_from: Collection[str] = ()) -> list[str]:
    """Every recorded value that is gone or different, except under the keys in `apart_from`."""
    return list(_losses(then, now, apart_from, ""))


def _losses(then: Any, now: Any, apart_from: Collection[str], at: str) -> Iterator[str]:
    if isinstance(then, dict) and isinstance(now, dict):
        for key, value in then.items():
            if key not in now:
                yield f"{at}.{key} is gone"
            elif key not in apart_from:
                yield from _losses(value, now[key], apart_from, f"{at}.{key}")
    elif isinstance(then, list) and isinstance(now, list) and len(then) == len(now):
        for index, (old, new) in enumerate(zip(then, now, strict=True)):
            yield from _losses(old, new, apart_from, f"{at}[{index}]")
    elif then != now:
        yield f"{at} was {then!r} and is {now!r}"

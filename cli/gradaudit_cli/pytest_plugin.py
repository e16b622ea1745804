"""The fixture `gradaudit_check`. Pytest loads this in every session, so it imports no torch."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import pytest

import gradaudit


@pytest.fixture
def gradaudit_check(tmp_path: Path) -> Iterator[Callable[..., Any]]:
    """`gradaudit.attach`, with every check on in every step until the test ends."""
    with ExitStack() as stack:

        def attach(model: Any, **options: Any) -> Any:
            usual = {"check": True, "deep_every": 1, "dir": tmp_path / "gradaudit"}
            return stack.enter_context(gradaudit.attach(model, **(usual | options)))

        yield attach

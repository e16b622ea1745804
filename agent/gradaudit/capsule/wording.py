"""What both kinds of replay say, and when they take a spike to be gone."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from gradaudit.diagnose.origins.step import Spiked


def listed(names: Sequence[str], most: int = 8) -> str:
    more = len(names) - most
    return ", ".join(names[:most]) + (f" and {more:,} more" if more > 0 else "")


def step_name(contents: Mapping[str, Any]) -> str:
    number = contents.get("global_step")
    return f"step {contents['step_number'] if number is None else number}"


def is_calm(spiked: Spiked, size: float) -> bool:
    return size < min(math.sqrt(spiked.value * spiked.usual), 10 * spiked.usual)

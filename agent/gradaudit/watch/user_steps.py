"""Step numbers as the user's logs and checkpoints have them."""

import sys
from collections.abc import Iterable
from typing import Any

from gradaudit import sites


class UserSteps:
    """What `set_step` said, carried forward by the optimizer steps since."""

    def __init__(self) -> None:
        self._said: int | None = None
        self._updates_then: dict[str, int] = {}

    def set(self, step: int) -> None:
        self._said = step
        self._updates_then.clear()

    def now(self, model: str, updates: int) -> int | None:
        """Call it at each forward, with the number of optimizer steps that the model has had."""
        if self._said is None:
            return None
        return self._said + updates - self._updates_then.setdefault(model, updates)


USER_STEPS = UserSteps()


def framework_step() -> int | None:
    """The count of the Hugging Face or Lightning trainer that is calling us."""
    if not {"transformers", "lightning", "pytorch_lightning"} & sys.modules.keys():
        return None
    for frame in sites.frames():
        if "trainer" in frame.f_code.co_filename and frame.f_code.co_varnames[:1] == ("self",):
            trainer = frame.f_locals.get("self")
            for owner in (getattr(trainer, "state", None), trainer):
                if isinstance(step := getattr(owner, "global_step", None), int):
                    return step
    return None


def optimizer_step(optimizers: Iterable[Any], parameters: Iterable[Any]) -> int | None:
    """How many updates the optimizers' state has seen, checkpoints included."""
    wanted = set(map(id, parameters))
    counts = [
        int(state["step"])
        for optimizer in optimizers
        for parameter, state in optimizer.state.items()
        if id(parameter) in wanted and isinstance(state, dict) and "step" in state
    ]
    return max(counts, default=None)

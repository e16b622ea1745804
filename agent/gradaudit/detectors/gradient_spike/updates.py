"""What was unusual about the updates that came just before a spike."""

import math
from typing import NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from gradaudit.detectors.gradient_spike.moves import Moves
from gradaudit.model.audited import AuditedModel
from gradaudit.model.updates import Update
from gradaudit.torch_internals.tensors import local_part

# An update takes at most this many steps to show.
_SUSPECTS = 6
_RATE_RATIO = 3.0
_MOVE_RATIO = 5.0
# Adam's first moment is at most some 7 times the root of its second, if both saw the same steps.
_MOMENT_RATIO = 30.0


class Change(NamedTuple):
    update: Update
    what: str


class UpdateLog:
    def __init__(self, model: AuditedModel) -> None:
        self._updates = model.updates
        # A sharding wrapper frees the weights' memory.
        self.moves = Moves(model.network) if model.backend.holds_whole_model else None

    def changed_setting(self) -> Change | None:
        """It reads no tensor."""
        recent = self._updates.recent()
        for index in reversed(range(max(1, len(recent) - _SUSPECTS), len(recent))):
            if what := _differences(recent[:index], recent[index]):
                return Change(recent[index], " and ".join(what))
        return None

    def change(self) -> Change | None:
        """None unless something shows that an update did it, and not the script's own write."""
        if (change := self.changed_setting()) or (last := self._updates.last) is None:
            return change
        if (optimizer := last.optimizer()) and _second_moment_vanished(optimizer):
            return Change(last, "the optimizer's second moment is near 0")
        if self.moves and (times := self.moves.latest(self._updates.count)) > _MOVE_RATIO:
            return Change(last, f"it moved the weights {times:,.0f} times as far")
        return None


def _differences(earlier: list[Update], now: Update) -> list[str]:
    own = [each for each in earlier if each.optimizer() is now.optimizer()]
    before, what = (own or earlier)[-1], []
    if not own:
        what.append("the optimizer was new")
    elif now.state != before.state:
        what.append("the optimizer's state had been reloaded")
    elif now.state_size < before.state_size:
        what.append("the optimizer's state had been cleared")
    for old, new in zip(before.rates, now.rates, strict=False):
        numbers = isinstance(old, int | float) and isinstance(new, int | float)
        if numbers and new > _RATE_RATIO * old:  # type: ignore[operator]
            return [f"the learning rate went from {old:.3g} to {new:.3g}", *what]
    return what


def _second_moment_vanished(optimizer: Optimizer) -> bool:
    for state in optimizer.state.values():
        first, second = state.get("exp_avg"), state.get("exp_avg_sq")
        if isinstance(first, Tensor) and isinstance(second, Tensor) and first.shape == second.shape:
            ratios = local_part(first).abs() / (local_part(second).abs().sqrt() + 1e-8)
            if ratios.numel() and _MOMENT_RATIO < float(ratios.max()) < math.inf:
                return True
    return False

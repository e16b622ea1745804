"""What was unusual about the updates that came just before a spike."""

import math
from collections import deque
from typing import NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from gradaudit.detectors.gradient_spike.moves import Moves
from gradaudit.model.audited import AuditedModel
from gradaudit.model.updates import Update
from gradaudit.torch_internals.tensors import local_part

_KEPT = 24
# An update takes at most this many steps to show.
_SUSPECTS = 6
_RATE_RATIO = 3.0
_MOVE_RATIO = 5.0
# Adam's first moment is at most some 7 times the root of its second, if both saw the same steps.
_MOMENT_RATIO = 30.0
_GROUPS = 8


class _Settings(NamedTuple):
    update: Update
    rates: list[object]
    # `load_state_dict` replaces the table.
    state: int
    entries: int


class Change(NamedTuple):
    update: Update
    what: str


class UpdateLog:
    def __init__(self) -> None:
        self._settings: deque[_Settings] = deque(maxlen=_KEPT)
        self._entries = 0
        self._moves: Moves | None = None

    def before(self, optimizer: Optimizer) -> None:
        self._entries = len(optimizer.state)

    def after(self, optimizer: Optimizer, model: AuditedModel) -> None:
        if (update := model.updates.last) is None:
            return
        if model.backend.holds_whole_model:  # A sharding wrapper frees the weights' memory.
            self._moves = self._moves or Moves(model.network)
            self._moves.note()
        rates = [group.get("lr") for group in optimizer.param_groups[:_GROUPS]]
        self._settings.append(_Settings(update, rates, id(optimizer.state), self._entries))

    def changed_setting(self) -> Change | None:
        """It reads no tensor."""
        settings = list(self._settings)
        for index in reversed(range(max(1, len(settings) - _SUSPECTS), len(settings))):
            if what := _differences(settings[:index], settings[index]):
                return Change(settings[index].update, " and ".join(what))
        return None

    def change(self) -> Change | None:
        """None unless something shows that an update did it, and not the script's own write."""
        if (change := self.changed_setting()) or not self._settings:
            return change
        last = self._settings[-1].update
        if (optimizer := last.optimizer()) and _second_moment_vanished(optimizer):
            return Change(last, "the optimizer's second moment is near 0")
        if self._moves is not None and (times := self._moves.latest()) > _MOVE_RATIO:
            return Change(last, f"it moved the weights {times:,.0f} times as far")
        return None


def _differences(earlier: list[_Settings], now: _Settings) -> list[str]:
    optimizer = now.update.optimizer()
    own = [each for each in earlier if each.update.optimizer() is optimizer]
    before, what = (own or earlier)[-1], []
    if not own:
        what.append("the optimizer was new")
    elif now.state != before.state:
        what.append("the optimizer's state had been reloaded")
    elif now.entries < before.entries:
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

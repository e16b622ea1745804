"""What a module carries from one call to the next, apart from its parameters."""

from typing import NamedTuple

from torch import nn

from gradaudit.record.attributes import Attributes
from gradaudit.record.buffers import Buffers
from gradaudit.record.tape import Entry
from gradaudit.record.variables import Variables


class _State(NamedTuple):
    # It is held so that its id stays its own.
    module: nn.Module
    buffers: Buffers
    attributes: Attributes
    variables: Variables


class ModuleStates:
    """Where a module's state lies is worked out at its first call, and kept."""

    _KEPT = 4096

    def __init__(self) -> None:
        self._states: dict[int, _State] = {}

    def buffers(self, module: nn.Module) -> Buffers:
        return self._state(module).buffers

    def copy_into(self, entry: Entry, module: nn.Module) -> None:
        state = self._state(module)
        if state.buffers:
            buffers = state.buffers.copy()
            entry.buffers = [*entry.buffers, *buffers] if entry.buffers else buffers
        if state.attributes.modules:
            attributes = state.attributes.copy()
            entry.attributes = [*entry.attributes, *attributes] if entry.attributes else attributes
            entry.variables = [*entry.variables, *state.variables.copy()]

    def clear(self) -> None:
        self._states.clear()

    def _state(self, module: nn.Module) -> _State:
        if (state := self._states.get(id(module))) is None:
            if len(self._states) >= self._KEPT:
                self.clear()
            attributes = Attributes(module)
            state = _State(module, Buffers(module), attributes, Variables(attributes.modules))
            self._states[id(module)] = state
        return state

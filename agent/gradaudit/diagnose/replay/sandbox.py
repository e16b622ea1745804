"""The state in which a replay runs, and from which nothing reaches the training that goes on."""

import copy
import functools
import sys
import threading
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from gradaudit.diagnose.replay.python_state import PythonState
from gradaudit.record.random_state import Generators
from gradaudit.record.scalars import COPIED_ELEMENTS
from gradaudit.record.variables import Variable
from gradaudit.tensors import nested
from gradaudit.torch_internals.modes import with_function_modes
from gradaudit.torch_internals.modules import child_table, local_batch_norm
from gradaudit.torch_internals.tensors import (
    gradient_hooks,
    has_history,
    is_dtensor,
    is_freed,
    reserve_storage_key,
    storage_key,
)

_CONTAINERS = (list, dict, set, deque, OrderedDict, defaultdict)
_OWN_COPY_ELEMENTS = 1 << 16


class Sandbox:
    """Gives each module stand-ins for its parameters, and copies of its other state."""

    def __init__(self, earlier_weights: Mapping[int, Tensor]) -> None:
        """`earlier_weights` are those that the step had, where an update has changed them since."""
        self._earlier = earlier_weights
        # By the id of the real tensor.
        self.stand_ins: dict[int, Tensor] = {}
        # The storages that the sandbox made, which a replay may write freely.
        self.own_storages: set[int] = set()
        # The storage that stands in for each real one.
        self.storage_for: dict[int, int] = {}
        self._real_storages: dict[int, int] = {}
        self._held: list[object] = []
        self._python = PythonState(())
        self._rewound: list[Variable] = []
        self._large_attributes: list[tuple[dict[str, Any], str, Tensor]] = []

    @contextmanager
    def entered(
        self, roots: Iterable[nn.Module], functions: Iterable[Any], device: torch.device
    ) -> Iterator[None]:
        random = Generators([device]).capture(exactly=True)
        modules = _modules_in(roots)
        self._python = PythonState([*modules, *functions])
        with ExitStack() as stack:
            stack.callback(random.restore, device)
            stack.callback(self._python.restore)
            stack.callback(self._undo_rewinding)
            stack.enter_context(_muted())
            stack.enter_context(with_function_modes())
            # Autograd numbers its nodes by thread, and signals reach the main one alone.
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            for module in modules:
                self._isolate(module)
            yield

    def stand_in(self, real: Tensor) -> Tensor:
        if id(real) not in self.stand_ins:
            self.stand_ins[id(real)] = self._make_stand_in(real)
            self._held.append(real)
            self.note_pair(storage_key(real), self.stand_ins[id(real)])
        return self.stand_ins[id(real)]

    def values_of(self, real: Tensor) -> Tensor:
        return self._earlier.get(id(real), real)

    def adopt(self, stand_in: Tensor) -> None:
        """One that was made elsewhere, for a weight of which the script has only a shard."""
        self._held.append(key := object())
        self.stand_ins[id(key)] = stand_in

    def note_pair(self, storage: int, stand_in: Tensor) -> None:
        if storage and (key := storage_key(stand_in)):
            self.storage_for.setdefault(storage, key)
            self._real_storages[key] = storage
            self._held.append(reserve_storage_key(stand_in))

    def real_storage(self, storage: int) -> int:
        """The script's storage that one of the replay's stands in for, or is."""
        return self._real_storages.get(storage, storage)

    def copy_in_place_of(self, stand_in: object, value: Tensor) -> Tensor:
        copied = self.copy_of(value)
        if isinstance(stand_in, Tensor):
            self.note_pair(self.real_storage(storage_key(stand_in)), copied)
        return copied

    def copy_of(self, value: Tensor) -> Tensor:
        copied = value.detach().clone()
        self.own_storages.add(storage_key(copied))
        return copied

    def rewind(self, variables: Iterable[Variable]) -> None:
        for variable in variables:
            self._rewound.append(variable._replace(value=variable.read()))
            variable.write(variable.value)

    def _undo_rewinding(self) -> None:
        for variable in reversed(self._rewound):
            if variable.value is not ...:
                variable.write(variable.value)

    def doubts(self) -> list[str]:
        """Reasons why the replay, now over, may not have started from the step's own state."""
        changed = [f"the forward changes {name}" for name in self._python.changed_numbers()]
        replaced = [
            f"the forward replaces {name}, which is larger than the {COPIED_ELEMENTS:,} elements"
            " that are recorded of an attribute"
            for state, name, stand_in in self._large_attributes
            if state.get(name) is not stand_in
        ]
        return [*changed[:1], *replaced[:1], *filter(None, [self._python.limit_passed])]

    def _make_stand_in(self, real: Tensor) -> Tensor:
        if type(real) is Tensor and real.requires_grad and not has_history(real):
            return _with_hooks_of(real, self.values_of(real).data.requires_grad_())
        if not isinstance(real, nn.Parameter):
            small = real.numel() <= _OWN_COPY_ELEMENTS and not is_freed(real)
            return self.copy_of(real) if small else real.data
        if is_dtensor(real):
            return nn.Parameter(real.detach(), real.requires_grad)
        if type(real) is not nn.Parameter:
            return real
        return _with_hooks_of(real, nn.Parameter(self.values_of(real).data, real.requires_grad))

    def _isolate(self, module: nn.Module) -> None:
        state = vars(module)
        for name, value in list(state.items()):
            if isinstance(value, Tensor):
                state[name] = self.stand_in(value)
                if value.numel() > COPIED_ELEMENTS and not has_history(value):
                    self._large_attributes.append((state, name, state[name]))
            elif type(value) in _CONTAINERS and "hook" not in name:
                state[name] = self._copy_container(value)
            elif name == "_parameters" and isinstance(value, dict):  # ZeRO's gathers when read.
                state[name] = self._copy_container(dict(value.items()))
        if isinstance(module, nn.SyncBatchNorm):
            state["forward"] = local_batch_norm(module)
        if isinstance(module, nn.DataParallel) and module.device_ids:
            state["forward"] = functools.partial(_on_one_device, module)
        if any(kind.__name__ == "LightningModule" for kind in type(module).__mro__):
            state["log"] = state["log_dict"] = lambda *args, **kwargs: None

    def _copy_container(self, container: Any) -> Any:
        copied = copy.copy(container)
        if not isinstance(container, set):
            for key, item in (
                container.items() if isinstance(container, dict) else enumerate(container)
            ):
                if isinstance(item, Tensor):
                    copied[key] = self.stand_in(item)
                elif type(item) in _CONTAINERS and item is not container:
                    copied[key] = copy.copy(item)
        return copied


def _with_hooks_of(real: Tensor, stand_in: Tensor) -> Tensor:
    vars(stand_in).update(vars(real))
    for hook in gradient_hooks(real) if real.requires_grad else ():
        stand_in.register_hook(hook)
    return stand_in


def _on_one_device(parallel: "nn.DataParallel[Any]", *args: Any, **kwargs: Any) -> Any:
    """A tracer sees its own thread only, and `DataParallel` starts one for each device."""
    device = parallel.src_device_obj
    args, kwargs = nested.replace((args, kwargs), Tensor, lambda each, _: each.to(device))
    return parallel.module(*args, **kwargs)


def _modules_in(roots: Iterable[nn.Module]) -> list[nn.Module]:
    """Registered modules, and those kept in plain lists and dicts."""
    found: dict[int, nn.Module] = {}
    pending = list(roots)
    while pending:
        module = pending.pop()
        if id(module) not in found:
            found[id(module)] = module
            pending += [each for each in child_table(module).values() if each is not None]
            for value in vars(module).values():
                if type(value) in (*_CONTAINERS, tuple) and value:
                    pending.extend(nested.find(value, nn.Module, depth=2))
    return list(found.values())


class _MutedStream:
    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self._thread = threading.get_ident()

    def write(self, text: str) -> int:
        return len(text) if threading.get_ident() == self._thread else int(self._stream.write(text))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def _muted() -> Iterator[None]:
    """What the model prints, it has printed already."""
    out, err = sys.stdout, sys.stderr
    sys.stdout, sys.stderr = _MutedStream(out), _MutedStream(err)
    try:
        yield
    finally:
        sys.stdout, sys.stderr = out, err

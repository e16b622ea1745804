"""The state in which a replay runs, and from which nothing reaches the training that goes on."""

import functools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from gradaudit.deadline import signals_deferred
from gradaudit.diagnose.isolation.by_thread import OwnGenerators, no_output
from gradaudit.diagnose.isolation.copies import Copies
from gradaudit.diagnose.isolation.stand_ins import StandIns
from gradaudit.measure.transfer import is_on_a_device
from gradaudit.record.random_state import Generators, RandomState
from gradaudit.record.scalars import COPIED_ELEMENTS
from gradaudit.record.variables import Variable
from gradaudit.tensors import nested
from gradaudit.torch_internals.compiler import has_compiled
from gradaudit.torch_internals.modes import with_function_modes
from gradaudit.torch_internals.modules import local_batch_norm, replace_parameter_table
from gradaudit.torch_internals.tensors import has_history

T = TypeVar("T")


class Sandbox:
    """Modules, arguments, functions and their variables are copies. Weights share their memory.

    What cannot be copied ends the replay, unless that is `for_an_error`.
    """

    def __init__(
        self,
        earlier_weights: Mapping[int, Tensor],
        rewound: Iterable[Variable],
        untraced: Callable[[], AbstractContextManager[None]],
        *,
        traced: bool,
        for_an_error: bool,
    ) -> None:
        self._traced, self._drops_no_units = traced, False
        self.tensors = StandIns(earlier_weights, self.copy_of)
        self._copies = Copies(
            self.tensors.of,
            self._prepare,
            untraced,
            rewound,
            may_share=for_an_error,
            keeps_classes=not traced and has_compiled(),
        )
        self.generators = OwnGenerators()
        # Known only of a replay that is not traced.
        self.has_drawn_numbers = False
        self._restored: list[Tensor] | None = None
        for real, own, _ in self.generators.pairs:
            self._copies.remember(real, own)
        # By the id of each module, real or copied: its path.
        self.module_paths: dict[int, str] = {}
        self._originals: dict[int, nn.Module] = {}
        self._homes: set[str] = set()
        self._divert_imported: Callable[[Iterable[Any]], None] | None = None
        self._large_attributes: list[tuple[dict[str, Any], str, Tensor]] = []

    def copy_of(self, real: T) -> T:
        copy: T = self._copies.of(real)
        return copy

    def copy_arguments(self, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """An operation's lists may be of any length, and must stay real lists."""
        return self._copies.of_arguments(args), self._copies.of_arguments(kwargs)

    def original_of(self, copy: Any) -> Any:
        return self._originals.get(id(copy), copy)

    def state_of(self, module: nn.Module) -> dict[str, Any]:
        """The attributes of its copy. A module of TorchScript has none."""
        return {} if (copy := self.copy_of(module)) is module else vars(copy)

    @contextmanager
    def entered(self, devices: Iterable[torch.device]) -> Iterator[None]:
        """An accelerator has one generator for all threads. It gets another state meanwhile."""
        generators = Generators(
            each for each in devices if each.index is not None or each.type != "cuda"
        )
        self._device = next(iter(generators.devices), torch.device("cpu"))
        with ExitStack() as stack:
            stack.enter_context(signals_deferred())
            stack.callback(self._copies.clear)
            stack.enter_context(generators.set_aside())
            if not self._traced:
                stack.callback(
                    torch.default_generator.set_state, torch.default_generator.get_state()
                )
            own = self.generators.in_place(of_torch_too=self._traced)
            self._divert_imported = stack.enter_context(own)
            self._divert_imported(filter(None, map(sys.modules.get, self._homes)))
            stack.enter_context(no_output())
            stack.enter_context(with_function_modes())
            # Autograd numbers its nodes by thread, and signals reach the main one alone.
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            self._generators = generators
            yield
            self._note_draws()

    def _note_draws(self) -> None:
        if self._restored is not None:
            self.has_drawn_numbers |= not all(map(torch.equal, self._restored, self._states()))

    def _states(self) -> list[Tensor]:
        devices = self._generators.devices
        of_devices = (torch.get_device_module(each).get_rng_state(each) for each in devices)
        return [torch.default_generator.get_state(), *of_devices]

    def restore_random_state(self, state: RandomState) -> None:
        self._note_draws()
        self.generators.restore(state)
        state.restore_devices(self._device)
        if not self._traced:  # Only a tracer can give an operation another generator.
            torch.default_generator.set_state(state.cpu)
            self._restored = self._states()

    def rewind(self, variables: Iterable[Variable]) -> None:
        for owner, name, value in variables:
            is_global = type(owner) is dict and "__builtins__" in owner
            own = self._copies.code.globals_of(owner) if is_global else self.copy_of(owner)
            if own is not owner:
                Variable(own, name).write(value)

    def doubts(self) -> list[str]:
        """Reasons why the replay, now over, may not have started from the step's own state."""
        changed = (
            f"the forward changes {type(real).__name__}.{name}"
            for real, copy in self._copies.made.values()
            if real is not copy and not isinstance(real, nn.Module | Tensor | type)
            for name in _changed_numbers(real, copy)
        )
        replaced = (
            f"the forward replaces {name}, which is larger than the {COPIED_ELEMENTS:,} elements"
            " that are recorded of an attribute"
            for state, name, stand_in in self._large_attributes
            if state.get(name) is not stand_in
        )
        shared = (f"it has used the script's own {each} again" for each in self._copies.shared)
        doubts = [next(each, "") for each in (changed, replaced, shared)]
        return list(filter(None, [*doubts, "it leaves out cuDNN's dropout" * self._drops_no_units]))

    def _prepare(self, real: nn.Module, module: nn.Module) -> None:
        state, self._originals[id(module)] = vars(module), real
        if id(real) in self.module_paths:
            self.module_paths[id(module)] = self.module_paths[id(real)]
        if (home := type(real).__module__) not in self._homes:
            self._homes.add(home)
            if self._divert_imported and home in sys.modules:
                self._divert_imported([sys.modules[home]])
        for name, value in vars(real).items():
            if isinstance(value, Tensor) and value.numel() > COPIED_ELEMENTS:
                if not has_history(value):
                    self._large_attributes.append((state, name, state[name]))
        if type(state.get("_parameters", {})) is not dict:  # ZeRO's table gathers what is read.
            replace_parameter_table(module, dict, {})
        if _has_cudnns_dropout(real):
            state["dropout"], self._drops_no_units = 0.0, True
        if isinstance(module, nn.SyncBatchNorm):
            state["forward"] = local_batch_norm(module)
        if isinstance(module, nn.DataParallel) and module.device_ids:
            state["forward"] = functools.partial(_on_one_device, module)
        if any(kind.__name__ == "LightningModule" for kind in type(module).__mro__):
            state["log"] = state["log_dict"] = lambda *args, **kwargs: None


def _has_cudnns_dropout(module: nn.Module) -> bool:
    """It draws from a generator of cuDNN's own, which can be neither copied nor rewound."""
    if not (isinstance(module, nn.RNNBase) and module.dropout and module.training):
        return False
    return any(map(is_on_a_device, module.parameters()))


def _changed_numbers(real: Any, copy: Any) -> Iterator[str]:
    """Where the replay has not left an object's counters as the step did."""
    if type(copy).__name__ == type(real).__name__ and type(real).__dictoffset__:
        now = object.__getattribute__(copy, "__dict__")
        for name, value in object.__getattribute__(real, "__dict__").copy().items():
            if type(value) in (int, float) and type(now.get(name)) is type(value):
                if now[name] != value and value == value:
                    yield name


def _on_one_device(parallel: "nn.DataParallel[Any]", *args: Any, **kwargs: Any) -> Any:
    """A tracer sees its own thread only, and `DataParallel` starts one for each device."""
    device = parallel.src_device_obj
    args, kwargs = nested.replace((args, kwargs), Tensor, lambda each, _: each.to(device))
    return parallel.module(*args, **kwargs)

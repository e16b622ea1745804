"""Writing the tape: what becomes an entry, and how long entries are kept."""

import dataclasses
import sys
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradaudit import nested, sites
from gradaudit.sites import Stack
from gradaudit.torch_internals.engine import next_node_number
from gradaudit.torch_internals.tensors import storage_key
from gradaudit.watch import calls
from gradaudit.watch.model import AuditedModel
from gradaudit.watch.random_state import RandomState
from gradaudit.watch.tape import (
    BACKWARD,
    MODEL,
    OP,
    SCALE,
    Entry,
    FunctionCall,
    Tape,
)

# A script that goes this long without a backward is doing something other than a loss.
_MAX_OPERATIONS = 8192
_MAX_ARGUMENT_ITEMS = 32
_KEEPS_THE_VALUE = frozenset(
    "detach data clone cpu to float double mean sum div __truediv__ mul __mul__ stack".split()
)


class Write(NamedTuple):
    """An in-place write outside the model. These are remembered across steps."""

    # The number that the next autograd node would have had.
    before_node: int
    stack: Stack
    storages: frozenset[int] = frozenset()
    optimizer: "weakref.ref[torch.optim.Optimizer] | None" = None


class Recorder:
    def __init__(self, device: torch.device) -> None:
        self.tape = Tape()
        self.device = device
        # Between a model's return and backward, where the loss is computed.
        self.listening = False
        # Before the model's call. Preparing the batch is no part of the step, so only what has
        # gradients is recorded.
        self.early = False
        # The entry that is running. Nothing inside it is recorded.
        self.open: Entry | None = None
        self.writes: deque[Write] = deque(maxlen=1024)
        # For each recent call of a model: its first node, and the model's step then.
        self.steps: deque[tuple[int, int]] = deque(maxlen=1024)
        # The first entry of each model whose gradients have yet to be reduced.
        self.unreduced: dict[AuditedModel, int] = {}
        self._passed_over: set[AuditedModel] = set()
        self._spent = False
        self._operations = 0
        self._loop_frames: set[int] = set()
        self._function: tuple[tuple[int, int], FunctionCall] | None = None

    def begin_call(self, kind: str, target: Any, args: Any, kwargs: Any) -> Entry:
        entry = self.open = self._entry(kind, target, args, kwargs)
        entry.random = RandomState.capture(self.device)
        module = target.root if kind == MODEL else target
        if isinstance(module, nn.Module):
            entry.training, entry.forward = module.training, vars(module).get("forward")
        self.tape.add(entry)
        return entry

    def end_call(self, entry: Entry, result: Any) -> None:
        self.open, entry.end_node = None, next_node_number()
        for model in entry.models:
            entry.attributes += model.attributes.flags()
        outputs = nested.find(result)
        self.tape.give_out(entry, outputs, any(each.requires_grad for each in outputs))
        if entry.models and entry.grad_enabled and not entry.contains_backward:
            self.listening, self.early, self._operations = True, False, 0

    def listen_early(self) -> None:
        """Between steps, for a script that computes with gradients before it calls the model."""
        if self.tape.began_late and not self.listening and self.open is None:
            self.drop_spent()
            self.listening, self.early, self._operations = True, True, 0
            self._loop_frames = set()

    def before_model_call(self, model: AuditedModel) -> None:
        """Forget the steps that are over."""
        if model in self._passed_over:
            self._passed_over.discard(model)
            self.unreduced.pop(model, None)
        self.drop_spent()
        self._loop_frames, self._function = set(map(id, sites.frames())), None

    def drop_spent(self) -> None:
        if self._spent and self.open is None:
            self._spent = False
            self.tape.drop_before(min(self.unreduced.values(), default=self.tape.next_number))

    def note_model(self, model: AuditedModel) -> None:
        """The model runs, as the open entry or somewhere inside it."""
        if self.open is not None:
            self.open.models[model] = model.updates
            self.open.attributes += model.attributes.numbers()
            self.open.buffers += model.buffers.copy()
            if torch.is_grad_enabled():
                self.unreduced.setdefault(model, self.open.number)
        self.steps.append((next_node_number(), model.step))

    def note_buffer_sync(self, model: AuditedModel) -> None:
        if self.open is not None and self.open.target is model:
            before, self.open.buffers = self.open.buffers, model.buffers.copy()
            versions = [[each.version for each in copy] for copy in (before, self.open.buffers)]
            self.open.sync_wrote = versions[0] != versions[1]

    def begin_operation(
        self, function: Callable[..., Any], name: str, args: Any, kwargs: Any
    ) -> Callable[[Any], None]:
        written = calls.written(function, name, args, kwargs)
        entry, first_node = None, next_node_number()
        self._operations += 1
        self.listening &= self._operations < _MAX_OPERATIONS
        if self.early and not has_gradients((args, kwargs)):
            self.note_write(written)
            return lambda result: None
        if written or calls.is_random(name) or name == "register_hook":
            # What the call starts from is gone after it.
            entry = self._entry(OP, function, args, kwargs)
            self._note_before(entry, name, written)

        def finish(result: Any) -> None:
            outputs = nested.find(result)
            if entry is None and not outputs:
                return
            added = entry or self._entry(OP, function, args, kwargs)
            added.first_node = first_node
            from_model = any(each.requires_grad for each in outputs) or (
                name in _KEEPS_THE_VALUE and any(slot.from_model for slot in added.inputs)
            )
            self.tape.note_written(written)
            self.tape.give_out(added, outputs, from_model)
            if not any(isinstance(each, nn.Parameter) for each in written):
                self.tape.add(added)

        return finish

    def _note_before(self, entry: Entry, name: str, written: Sequence[Tensor]) -> None:
        if isinstance(generator := entry.kwargs.get("generator"), torch.Generator):
            entry.generator_state = generator.get_state()
        elif calls.is_random(name):
            entry.random = RandomState.capture(self.device)
        if name == "register_hook":
            entry.written = entry.inputs[:1]
        elif written:
            entry.written = [slot for each in written if (slot := self.tape.slot_of(each))]
            self.note_write(written, entry.stack)

    def note_write(self, written: Sequence[Tensor], stack: Stack = ()) -> None:
        if written:
            storages = frozenset(map(storage_key, written))
            before = next_node_number()
            self.writes.append(Write(before, stack or sites.current_stack(), storages))

    def note_update(self, optimizer: torch.optim.Optimizer, stack: Stack) -> None:
        before = next_node_number()
        self.writes.append(Write(before, stack, optimizer=weakref.ref(optimizer)))

    def note_scaled(self, loss: Any, scaled: Any) -> None:
        entry = self._entry(SCALE, None, (loss,), {})
        entry.loss = _value_of(loss)
        self.tape.give_out(entry, nested.find(scaled), True)
        self.tape.add(entry)

    def note_backward(self, args: Any, kwargs: Any) -> Entry:
        if self.open is not None:
            self.open.contains_backward = True
            return self.open
        entry = self._entry(BACKWARD, None, args, kwargs)
        entry.loss = _value_of(args[0] if args else kwargs.get("tensors"))
        self.tape.add(entry)
        return entry

    def end_backward(self, reduced: Sequence[AuditedModel], keeps_graph: bool) -> None:
        for model in reduced:
            self.unreduced.pop(model, None)
        waiting = {model for model in self.unreduced if not model.accumulating}
        self._passed_over = waiting
        self._spent = True
        self.listening, self.early = keeps_graph or bool(waiting), False
        self.tape.forget_given()

    def discard_accumulated(self, model: AuditedModel) -> None:
        """Its gradients were zeroed before any reduction."""
        if self._spent and model.accumulating:
            self.unreduced.pop(model, None)

    def forget(self, model: AuditedModel) -> None:
        self.unreduced.pop(model, None)
        self._passed_over.discard(model)
        self.tape.drop_before(self.tape.next_number)

    def step_of(self, node_number: int) -> int | None:
        """The step of the latest call of a model before this autograd node was made."""
        return next((step for first, step in reversed(self.steps) if first <= node_number), None)

    def _entry(self, kind: str, target: Any, args: Any, kwargs: Any) -> Entry:
        entry = Entry(
            kind,
            target,
            stack=sites.current_stack(),
            grad_enabled=torch.is_grad_enabled(),
            autocast={
                device: torch.get_autocast_dtype(device)
                for device in {"cpu", self.device.type}
                if torch.is_autocast_enabled(device)
            },
            first_node=next_node_number(),
        )
        if kind not in (MODEL, BACKWARD, SCALE):
            entry.inside = self._enclosing_function(entry)
        entry.args = self.tape.take_in(entry, tuple(args), "args")
        entry.kwargs = self.tape.take_in(entry, kwargs, "kwargs") if kwargs else {}
        return entry

    def _enclosing_function(self, entry: Entry) -> FunctionCall | None:
        """The loss function that the loop called, so that a capsule can run an edited version."""
        outermost: FrameType | None = None
        frame: FrameType | None = sys._getframe(1)
        while frame is not None:
            if sites.owner_of(frame.f_code.co_filename) == "user":
                if id(frame) in self._loop_frames:
                    break
                outermost = frame
            frame = frame.f_back
        if frame is None or outermost is None:
            self._function = None
            return None
        key = (id(outermost.f_code), frame.f_lasti)
        if self._function is None or self._function[0] != key:
            code, values = outermost.f_code, outermost.f_locals
            names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
            arguments = {name: _small(values.get(name)) for name in names if name != "self"}
            call = FunctionCall(
                code.co_filename, code.co_name, self.tape.take_in(entry, arguments, "")
            )
            self._function = (key, call)
        return self._function[1]


def has_gradients(value: Any) -> bool:
    return torch.is_grad_enabled() and any(each.requires_grad for each in nested.find(value))


def _small(argument: Any) -> Any:
    """A loss function may be handed the whole dataset or trainer, which is no part of the step."""
    if isinstance(argument, list | tuple | dict) and len(argument) > _MAX_ARGUMENT_ITEMS:
        return None
    plain = isinstance(argument, Tensor | list | tuple | dict) or dataclasses.is_dataclass(argument)
    return argument if plain or not nested.find(argument, depth=3) else None


def _value_of(loss: Any) -> Tensor | None:
    scalar = type(loss) is Tensor and loss.numel() == 1
    return loss.detach().clone() if scalar else None

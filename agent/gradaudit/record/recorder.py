"""Writing the tape: what becomes an entry, and how long entries are kept."""

import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradaudit import sites, torch_internals
from gradaudit.hooks import operations
from gradaudit.model.audited import AuditedModel
from gradaudit.model.registry import Models
from gradaudit.record.buffers import BufferCopy
from gradaudit.record.loss_functions import LossFunctions
from gradaudit.record.module_states import ModuleStates
from gradaudit.record.random_state import RandomState
from gradaudit.record.tape import (
    BACKWARD,
    MODEL,
    OP,
    SCALE,
    Entry,
    Tape,
)
from gradaudit.record.trail import AFTER_BACKWARD, OPTIMIZER, Trail
from gradaudit.sites import Stack
from gradaudit.tensors import nested
from gradaudit.torch_internals.engine import next_node_number
from gradaudit.torch_internals.modes import autocast_now
from gradaudit.torch_internals.tensors import storage_key

# A script that goes this long without a backward is doing something other than a loss.
_MAX_OPERATIONS = 8192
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
    def __init__(self, models: Models) -> None:
        self.tape = Tape(lambda tensor: bool(models.unwrapped_with([tensor])))
        self.trail = Trail(lambda tensor: any(id(tensor) in m.network.names for m in models))
        self.states = ModuleStates()
        self.device = torch.device("cpu")
        # Between a model's return and backward, where the loss is computed.
        self.listening = False
        # Before the model's call. Preparing the batch is no part of the step, so only what has
        # gradients is recorded.
        self.early = False
        # The entry that is running. Nothing inside it is recorded.
        self.open: Entry | None = None
        self.writes: deque[Write] = deque(maxlen=1024)
        # For each recent call of a model: its first node, and the model's step then.
        self.steps: deque[tuple[int, AuditedModel, int]] = deque(maxlen=1024)
        # The first entry of each model whose gradients have yet to be reduced.
        self.unreduced: dict[AuditedModel, int] = {}
        self._passed_over: set[AuditedModel] = set()
        # For each model, those that have been called since its last reduction.
        self._ran_since: dict[AuditedModel, set[AuditedModel]] = {}
        self._records = torch_internals.has(torch_internals.REPLAY)
        self._spent = False
        self._operations = 0
        self._too_many_operations = False
        self._was_early = False
        self._using: list[AuditedModel] = []
        self._functions = LossFunctions(self.tape)

    def begin_call(self, kind: str, target: Any, args: Any, kwargs: Any) -> Entry:
        entry = self.open = self._entry(kind, target, args, kwargs)
        entry.random = RandomState.capture(self.device, quickly=True)
        if (module := entry.module) is not None:
            entry.training, entry.forward = module.training, vars(module).get("forward")
        self.tape.add(entry)
        return entry

    def end_call(self, entry: Entry, result: Any) -> None:
        self.open, entry.end_node = None, next_node_number()
        outputs = nested.find(result)
        self.tape.give_out(entry, outputs, any(each.requires_grad for each in outputs))
        if entry.models and entry.grad_enabled and not entry.contains_backward:
            self._listen(early=False)

    def listen_early(self) -> None:
        """Between steps, for a script that computes with gradients before it calls the model."""
        if not self.listening and self.open is None:
            self.drop_spent()
            self._listen(early=True)
            self._functions.forget_loop()

    def _listen(self, *, early: bool) -> None:
        self.listening, self.early, self._operations = True, early, 0

    def stop_listening(self) -> None:
        self.listening = False

    def before_model_call(self, models: Iterable[AuditedModel]) -> None:
        """Forget the steps that are over."""
        for model in models:
            self.device = model.backend.device
            if model in self._passed_over:
                self._passed_over.discard(model)
                self.unreduced.pop(model, None)
        self.drop_spent()
        self._functions.note_loop(sys._getframe(4))

    def drop_spent(self) -> None:
        if self._spent and self.open is None:
            self._spent, self._too_many_operations = False, False
            self.tape.drop_before(min(self.unreduced.values(), default=self.tape.next_number))

    def note_models(self, models: Sequence[AuditedModel], modules: Iterable[nn.Module]) -> None:
        """These modules of the models run, as the open entry or somewhere inside it."""
        self.note_unrecorded(models)
        for model in models:
            if not self.steps or self.steps[-1][1:] != (model, model.step):
                self.steps.append((next_node_number(), model, model.step))
            if self.open is not None:
                self._note_model(self.open, model)
        if self.open is not None:
            for module in modules:
                self.states.copy_into(self.open, module)

    def note_parameters_used(self, models: Sequence[AuditedModel]) -> None:
        """The coming operation takes parameters of these models, with no module around it."""
        self.note_models(models, ())
        self._using += models
        self._was_early |= self.early
        self._listen(early=False)

    def note_unrecorded(self, models: Sequence[AuditedModel]) -> None:
        for others in self._ran_since.values():
            others.update(models)

    def _note_model(self, entry: Entry, model: AuditedModel) -> None:
        entry.models[model] = model.updates.count
        entry.early &= entry.kind == OP
        if torch.is_grad_enabled():
            self.unreduced.setdefault(model, entry.number)

    def note_buffer_sync(self, model: AuditedModel) -> None:
        entry = self.open
        if entry is not None and entry.target is model.backend and entry.module is not None:
            before, now = entry.buffers, self.states.buffers(entry.module).copy()
            entry.buffers = now
            entry.sync_wrote = isinstance(before, BufferCopy) and before.versions != now.versions

    def limit_passed(self) -> str:
        """The limit that has cut the record of the step under way short, or an empty string."""
        if self._too_many_operations:
            return f"the loss is longer than the {_MAX_OPERATIONS:,} operations that are recorded"
        return self.tape.limit_passed

    def begin_stretch(self, name: str, models: Iterable[AuditedModel]) -> None:
        """What follows a backward belongs to its step, whether or not that has been counted."""
        late = name in (AFTER_BACKWARD, OPTIMIZER)
        if self._records:
            self.trail.begin(name, {m.key: m.measured_step if late else m.step for m in models})

    def begin_operation(
        self, function: Callable[..., Any], name: str, args: Any, kwargs: Any, written: list[Tensor]
    ) -> Callable[[Any], None]:
        entry, first_node = None, next_node_number()
        self._operations += 1
        if self._operations >= _MAX_OPERATIONS:
            self.listening, self._too_many_operations = False, not self.early
        if self.early and not has_gradients((args, kwargs)):
            self.note_write(written)
            return lambda result: None
        if written and name in operations.RECEIVES:
            # No replay can fill them, so their next use takes them in as the step's inputs.
            for slot in filter(None, map(self.tape.slot_of, written)):
                slot.recorded = False
            self.note_write(written)
            return lambda result: None
        if written or operations.is_random(name) or name == "register_hook":
            # What the call starts from is gone after it.
            entry = self._entry(OP, function, args, kwargs)
            self._note_before(entry, name, written)

        def finish(result: Any) -> None:
            outputs = nested.in_operation(result)
            if entry is None and not outputs:
                return
            added = entry or self._entry(OP, function, args, kwargs)
            added.first_node = first_node
            from_model = any(each.requires_grad for each in outputs) or (
                name in _KEEPS_THE_VALUE and any(slot.from_model for slot in added.inputs)
            )
            self.tape.note_written(written)
            self.tape.give_out(added, outputs, from_model)
            if not any(map(self.tape.is_weight, written)):
                self.tape.add(added)
                added.early |= self._was_early
                self._was_early = False
                while self._using:
                    self._note_model(added, self._using.pop())

        return finish

    def _note_before(self, entry: Entry, name: str, written: Sequence[Tensor]) -> None:
        if isinstance(generator := entry.kwargs.get("generator"), torch.Generator):
            entry.generator_state = generator.get_state()
        elif operations.is_random(name):
            entry.random = RandomState.capture(self.device, quickly=True)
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
        self.tape.learn_whether_it_begins_late()
        return entry

    def end_backward(self, reduced: Sequence[AuditedModel], keeps_graph: bool) -> None:
        for model in reduced:
            self.unreduced.pop(model, None)
            self._ran_since[model] = set()
        waiting = {model for model in self.unreduced if not model.backend.accumulating}
        self._passed_over = waiting
        self._spent = True
        self.listening, self.early = keeps_graph or bool(waiting), False
        self.tape.forget_external()

    def discard_accumulated(self, model: AuditedModel) -> None:
        """Its gradients were zeroed before any reduction."""
        if self._spent and model.backend.accumulating:
            self.unreduced.pop(model, None)

    def forget(self, model: AuditedModel) -> None:
        self.unreduced.pop(model, None)
        self._passed_over.discard(model)
        self._ran_since.pop(model, None)
        for others in self._ran_since.values():
            others.discard(model)
        self.steps = deque((each for each in self.steps if each[1] is not model), maxlen=1024)
        self.trail.clear()
        self.release_modules()

    def release_modules(self) -> None:
        """Hold on to nothing that the script may want freed, unless a step still needs it."""
        self.states.clear()
        if not self.unreduced and self.open is None:
            self.tape.drop_before(self.tape.next_number)
            self.listening &= self.early

    def ran_since_last_round(self, other: AuditedModel, model: AuditedModel) -> bool:
        return model not in self._ran_since or other in self._ran_since[model]

    def call_before(self, node_number: int) -> tuple[AuditedModel, int] | None:
        """The latest model to be called before this autograd node was made, and its step then."""
        calls = (each[1:] for each in reversed(self.steps) if each[0] <= node_number)
        return next(calls, None)

    def _entry(self, kind: str, target: Any, args: Any, kwargs: Any) -> Entry:
        # The innermost frames are the agent's, and looking at a frame is slow.
        frame = sys._getframe(5)
        entry = Entry(
            kind,
            target,
            stack=sites.current_stack(frame),
            grad_enabled=torch.is_grad_enabled(),
            autocast=autocast_now(),
            moment=self.trail.next_number,
            first_node=next_node_number(),
            early=self.listening and self.early,
        )
        if kind not in (MODEL, BACKWARD, SCALE):
            entry.inside = self._functions.around(entry, frame)
        entry.args = self.tape.take_in(entry, tuple(args), "args")
        entry.kwargs = self.tape.take_in(entry, kwargs, "kwargs") if kwargs else {}
        return entry


def has_gradients(value: Any) -> bool:
    return torch.is_grad_enabled() and any(
        each.requires_grad for each in nested.in_operation(value)
    )


def _value_of(loss: Any) -> Tensor | None:
    if type(loss) is not Tensor or loss.numel() != 1 or not loss.is_floating_point():
        return None
    return (loss.detach().view(()) if loss.ndim else loss.detach()).clone()

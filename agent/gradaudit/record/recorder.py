"""Making the log's entries: what each call becomes, and whether of the step or of its context."""

import functools
import operator
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from gradaudit.hooks import operations
from gradaudit.hooks.events import Finish
from gradaudit.hooks.operations import Facts
from gradaudit.hooks.route import LOADING, ROUTE
from gradaudit.model.audited import AuditedModel
from gradaudit.model.registry import Models
from gradaudit.record import phases
from gradaudit.record.call_sites import CallSites, LossFunctions
from gradaudit.record.entries import BACKWARD, CALL, MODEL, OP, SCALE, Entry, needed_for
from gradaudit.record.held_values import Slot, is_plain
from gradaudit.record.log import Log, Read, Write
from gradaudit.record.module_state import ModuleStates, StateCopy
from gradaudit.record.random_state import Generators
from gradaudit.tensors import nested
from gradaudit.tensors.nested import ATOMS
from gradaudit.torch_internals.engine import next_node_number
from gradaudit.torch_internals.modes import autocast_now, in_autocast
from gradaudit.torch_internals.tensors import is_dtensor, layout_of, local_part, storage_key

# A script that goes this long without a backward is doing something other than a loss.
_MAX_OPERATIONS = 8192
_KEEPS_THE_VALUE = frozenset(
    "detach data clone cpu to float double mean sum div __truediv__ mul __mul__ stack".split()
)
# What an entry with a random state costs in memory.
_CALL_BYTES = 16 << 10
_REQUIRES_GRAD = operator.attrgetter("requires_grad")


class Recorder:
    def __init__(self, models: Models) -> None:
        self.log = Log(models)
        self.states = ModuleStates()
        self.sites = CallSites()
        self.generators = Generators()
        self._devices_known: set[str] = set()
        # The step's entry that is running. Nothing inside it is recorded.
        self.open: Entry | None = None
        # The step's operations are wanted before the model's call. Preparing the batch is no part
        # of the step, so only what has gradients is then recorded as such.
        self.early = False
        # The calls of models with gradients on, and whether one in eval mode has had a backward.
        self.forwards = 0
        self.trains_in_eval_mode = False
        self._operations = 0
        self._has_early_entry = self._was_early = self._in_eval_mode = False
        self._using: list[AuditedModel] = []
        self._functions = LossFunctions()

    # Calls of models, modules and compiled code

    def begin_call(self, kind: str, target: Any, args: Any, kwargs: Any) -> Entry:
        entry = self._entry(kind, target, args, kwargs, in_step=True)
        entry.random, entry.size = self.generators.capture(), entry.size + _CALL_BYTES
        if kind == MODEL:
            entry.wrapper = target.wrapper()
        if (module := target if isinstance(target, nn.Module) else entry.module) is not None:
            # TorchScript drops the flag from a module that it freezes.
            entry.training = getattr(module, "training", None)
            entry.forward = vars(module).get("forward")
        self.log.add_to_step(entry)
        self.open = entry
        return entry

    def end_call(self, entry: Entry, result: Any) -> None:
        self.open, entry.end_node = None, next_node_number()
        outputs = [result] if type(result) is Tensor else nested.find(result)
        learns = any(map(_REQUIRES_GRAD, outputs))
        self.log.slots.add_results(entry, outputs, learns)
        if entry.models and entry.grad_enabled and not entry.contains_backward:
            ROUTE.wants_step, self.early, self._operations = True, False, 0

    def before_model_call(self, models: Iterable[AuditedModel]) -> None:
        """Forget the steps that are over."""
        log = self.log
        for model in models:
            if log.passed_over and log.passed_over.pop(model, 0):
                log.unreduced.pop(model, None)
            if model.key not in self._devices_known:
                self._note_devices(model)
        if log.spent and self.open is None:
            log.drop_finished()
        self._functions.loop = ()

    def _note_devices(self, model: AuditedModel) -> None:
        self._devices_known.add(model.key)
        devices = {model.backend.device: None} | {p.device: None for p in model.all_parameters}
        self.generators = Generators([*self.generators.devices, *devices])

    def note_conversion(self) -> None:
        """A module is about to be moved or cast."""
        self._devices_known.clear()
        self.states.clear()
        self.log.clear_context()

    def forget(self, model: AuditedModel) -> None:
        self._devices_known.discard(model.key)
        self.log.forget(model)
        self.release_step()

    def note_models(self, models: Sequence[AuditedModel], modules: Iterable[nn.Module]) -> None:
        """These modules of the models run, as the open entry or somewhere inside it."""
        log, entry = self.log, self.open
        for model in models:
            log.calls.append((next_node_number(), weakref.ref(model), model.backend.step))
            if entry is not None:
                self._note_model(entry, model)
        if entry is not None:
            entry.states = [*entry.states, *map(self.states.copy, modules)]
            self._functions.loop, self._functions.latest = entry.stack, None

    def _note_model(self, entry: Entry, model: AuditedModel) -> None:
        entry.models = {**entry.models, model: model.updates.count}
        entry.early &= entry.kind == OP
        if torch.is_grad_enabled():
            self.log.unreduced.setdefault(model, entry.number)
            self._in_eval_mode = entry.training is False

    def note_parameters_used(self, models: Sequence[AuditedModel]) -> None:
        """The coming operation takes parameters of these models, with no module around it."""
        self.note_models(models, ())
        self._using += models
        self._was_early |= self.early
        self._functions.loop, self._functions.latest = self.sites.stack(), None
        ROUTE.wants_step, self.early, self._operations = True, False, 0

    def note_buffer_sync(self, model: AuditedModel) -> None:
        entry = self.open
        if entry is not None and entry.target is model.backend and entry.module is not None:
            before, now = entry.states[0], self.states.buffers(entry.module).copy()
            if isinstance(before, StateCopy) and before.of_buffers and now:
                entry.states = [before._replace(of_buffers=now), *entry.states[1:]]
                entry.sync_wrote = before.of_buffers.versions != now.versions

    def context_call(self, kind: str, target: Any, args: Any, kwargs: Any) -> Finish:
        """Record a module, a model or compiled code as one entry of the context."""
        log, weak = self.log, kind == MODEL or isinstance(target, nn.Module)
        args, kwargs = nested.copy_containers((args, kwargs))
        entry = self._entry(kind, weakref.ref(target) if weak else target, args, kwargs, held=True)
        if log.phase.name == phases.AFTER_BACKWARD:
            log.phase.touch(each.memory.key for each in entry.operands)
            log.phase.touched_more |= not weak
        log.spend(phases.CALL_COST + len(entry.inputs) / 4)

        def finish(result: Any, error: BaseException | None) -> None:
            entry.raised = error is not None
            log.add_to_context(entry, nested.find(result))

        return finish

    # Single operations

    def begin_operation(
        self,
        function: Callable[..., Any],
        facts: Facts,
        args: Any,
        kwargs: Any,
        written: Sequence[Tensor],
        in_step: bool,
        in_context: bool,
    ) -> Finish:
        """Return what to call after it. Most operations can wait until then to be recorded."""
        log, entry = self.log, None
        if in_step:
            self._operations += 1
            if self._operations >= _MAX_OPERATIONS:
                self._give_up_on_the_loss()
            learns = torch.is_grad_enabled() and (
                (args and type(args[0]) is Tensor and args[0].requires_grad)
                or has_gradients((args, kwargs))
            )
            in_step, in_context = learns or not self.early, in_context and not learns
        if written and facts.name in operations.RECEIVES:
            # No replay can fill them, so their next use takes them in as the step's inputs.
            for each in written:
                log.slots.table.pop(id(each), None)
            in_step = False
        copied = 0
        # What these calls start from is gone after them.
        if written or (in_step and (facts.random or facts.name == "register_hook")):
            if in_step or in_context:
                entry = self._entry(OP, function, args, kwargs, in_step, in_context, written)
            if entry is not None and in_step:
                self._note_start(entry, facts)
            copied = self.note_write(written) if written else 0
        if in_context:
            log.spend(1 + facts.collective * phases.COLLECTIVE_COST + copied * phases.BYTE_COST)
        call = (function, facts, args, kwargs, written, in_step, in_context)
        return functools.partial(self._end_operation, call, entry, next_node_number())

    def _end_operation(
        self,
        call: tuple[Any, ...],
        entry: Entry | None,
        first_node: int,
        result: Any,
        error: BaseException | None,
    ) -> None:
        function, facts, args, kwargs, written, in_step, in_context = call
        log, plain = self.log, type(result) is Tensor
        outputs = [result] if plain else nested.in_operation(result)
        own = outputs if plain or not in_context else list(map(local_part, outputs))
        if read_nan := type(result) is float and result != result:
            storage = storage_key(args[0]) if in_context and isinstance(args[0], Tensor) else 0
            log.nonfinite_read = Read(
                self.sites.stack(), storage, log.next_number, log.phase.number
            )
        in_step &= error is None and bool(outputs or entry or read_nan)
        if in_context and not (written or error or facts.name in operations.INSPECTIONS):
            in_context = _can_create_nan(own, args)
        if entry is None:
            if not (in_step or in_context):
                return
            moves = in_context and facts.moves and _keeps_its_range(own, args)
            entry = self._entry(OP, function, args, kwargs, in_step, in_context, (), moves)
        if in_context:
            entry.raised = error is not None
            log.add_to_context(entry, () if written else own)
        if in_step:
            entry.first_node, from_model = first_node, any(map(_REQUIRES_GRAD, outputs))
            entry.read_nan = read_nan
            if not from_model and facts.name in _KEEPS_THE_VALUE:
                from_model = any(slot.from_model for slot in entry.inputs)
            if written:
                log.slots.note_written(written)
                if any(map(log.slots.is_weight, written)):
                    return
            log.slots.add_results(entry, outputs, from_model)
            log.add_to_step(entry)
            if self._using:
                entry.early, self._was_early = entry.early or self._was_early, False
                self._has_early_entry |= entry.early
                while self._using:
                    self._note_model(entry, self._using.pop())

    def _give_up_on_the_loss(self) -> None:
        ROUTE.wants_step = False
        if not self.early:
            self.log.limit_passed = (
                f"the loss is longer than the {_MAX_OPERATIONS:,} operations that are recorded"
            )

    def _note_start(self, entry: Entry, facts: Facts) -> None:
        if isinstance(generator := entry.kwargs.get("generator"), torch.Generator):
            entry.generator_state = generator.get_state()
        elif facts.random:
            entry.random, entry.size = self.generators.capture(), entry.size + _CALL_BYTES
        if facts.name == "register_hook":
            entry.written = entry.inputs[:1]

    def note_write(self, written: Sequence[Tensor]) -> int:
        """Return how many bytes it took to keep what these tensors held."""
        log, plain = self.log, list(filter(is_plain, written))
        if ROUTE.wants_step or ROUTE.inside & LOADING:
            storages = frozenset(map(storage_key, written))
            log.writes.append(Write(next_node_number(), self.sites.stack(), storages))
        if log.phase.name == phases.AFTER_BACKWARD:
            log.phase.touch(map(storage_key, plain))
            log.phase.touched_more |= len(plain) < len(written)
        if len(plain) < len(written):
            plain = list(filter(is_plain, map(local_part, written)))
        return sum(map(log.held.before_write, plain))

    # Backward and update

    def note_scaled(self, loss: Any, scaled: Any) -> None:
        entry = self._entry(SCALE, None, (loss,), {}, in_step=True)
        entry.loss = _value_of(loss)
        self.log.slots.add_results(entry, nested.find(scaled), True)
        self.log.add_to_step(entry)

    def note_backward(self, args: Any, kwargs: Any) -> Entry:
        if self.open is not None:
            self.open.contains_backward = True
            return self.open
        log, entry = self.log, self._entry(BACKWARD, None, args, kwargs, in_step=True)
        entry.loss = _value_of(args[0] if args else kwargs.get("tensors"))
        log.add_to_step(entry)
        if self._in_eval_mode and not self.trains_in_eval_mode:
            self.trains_in_eval_mode = all(e.training is False for e in log.entries if e.models)
        if self._has_early_entry and not log.slots.began_late:
            log.slots.began_late = any(each.early for each in needed_for(log.entries, [entry]))
            self._has_early_entry = False
        return entry

    def end_backward(self, reduced: Sequence[AuditedModel], keeps_graph: bool) -> None:
        ROUTE.wants_step, self.early = self.log.end_backward(reduced) or keeps_graph, False
        if not (ROUTE.wants_step or self.open or self.log.unreduced):
            self.log.drop_finished()

    def record_early(self) -> None:
        """Between steps, for a script that computes with gradients before it calls the model."""
        if not ROUTE.wants_step and self.open is None and self.log.phase.name:
            if self.log.spent:
                self.log.drop_finished()
            ROUTE.wants_step, self.early, self._operations = True, True, 0
            self._functions.loop = ()

    def discard_accumulated(self, model: AuditedModel) -> None:
        """Its gradients were zeroed before any reduction."""
        if self.log.spent:
            self.log.unreduced.pop(model, None)

    def release_step(self) -> None:
        """Hold on to nothing that the script may want freed, unless a step still needs it."""
        if self.open is None:
            self.log.drop_dead()
            ROUTE.wants_step &= self.early or bool(self.log.unreduced)

    # Entries

    def _entry(
        self,
        kind: str,
        target: Any,
        args: Any,
        kwargs: Any,
        in_step: bool = False,
        held: bool = False,
        written: Sequence[Tensor] = (),
        only_moves: bool = False,
    ) -> Entry:
        """Each tensor gets its slot `in_step`, and its value is `held` for the context."""
        log, entry = self.log, object.__new__(Entry)
        entry.kind, entry.target, entry.stack = kind, target, self.sites.stack()
        entry.number, entry.first_node = log.next_number, next_node_number()
        log.next_number += 1
        entry.grad_enabled = torch.is_grad_enabled()
        if in_autocast():
            entry.autocast = autocast_now()
        entry.inputs = inputs = list[Slot]()
        if written:
            entry.written = []
        if held:
            entry.phase, entry.held, entry.only_moves = log.phase, {}, only_moves
        if in_step and self.early and ROUTE.wants_step:
            entry.early = self._has_early_entry = True
        slots, cuts = log.slots, set[object]()

        def take(tensor: Tensor, path: str) -> Slot:
            slot: Slot | None = None
            if in_step and not (id(tensor) in slots.table and (slot := slots.of(tensor))):
                slot = slots.add_external(tensor, entry, log.entries)
                slot.name = path
            if held:
                own = tensor if kind != OP or not is_dtensor(tensor) else _own_piece(tensor, cuts)
                if is_plain(own):
                    value = log.held.hold(own, entry.number, worth_a_copy=not only_moves)
                    entry.held[slot := slot or value] = value  # type: ignore[index]
            inputs.append(slot := slot or Slot())
            if written and any(each is tensor for each in written):
                entry.written.append(slot)  # type: ignore[attr-defined]
            return slot

        longest = nested.ANY_LENGTH if kind in (OP, BACKWARD) else nested.LONGEST
        entry.args, entry.kwargs = nested.replace_in_call(args, kwargs, take, longest)
        if in_step and kind in (OP, CALL) and (loop := self._functions.loop):
            if len(entry.stack) != len(loop) or entry.stack[1:] != loop[1:]:
                held = False
                entry.inside = self._functions.around(entry.stack, _replacing(take))
            else:
                self._functions.latest = None
        return entry


def _replacing(take: Callable[[Tensor, str], Slot]) -> Callable[[Any], Any]:
    return lambda arguments: nested.replace(arguments, Tensor, take)


def has_gradients(value: Any) -> bool:
    return torch.is_grad_enabled() and any(map(_REQUIRES_GRAD, nested.in_operation(value)))


def _value_of(loss: Any) -> Tensor | None:
    if type(loss) is not Tensor or loss.numel() != 1 or not loss.is_floating_point():
        return None
    return (loss.detach().view(()) if loss.ndim else loss.detach()).clone()


def _own_piece(tensor: Tensor, cuts: set[object]) -> Tensor:
    """An operation on DTensors that are all cut alike runs on this rank's pieces too."""
    placements = layout_of(tensor).placements
    if tensor.ndim:
        cuts.add(placements)
    summed_later = any(each.is_partial() for each in placements)
    return tensor if summed_later or len(cuts) > 1 else local_part(tensor)


def _can_create_nan(outputs: list[Tensor], args: Any) -> bool:
    """A view, an integer and a tensor made of no other are never where a NaN is computed."""
    for each in outputs:
        if each.dtype.is_floating_point or each.dtype.is_complex:
            break
    else:
        return False
    if args and isinstance(args[0], Tensor):
        return storage_key(outputs[0]) != storage_key(local_part(args[0]))
    return not args or not (ATOMS.issuperset(map(type, args)) or not nested.in_operation(args))


def _keeps_its_range(outputs: list[Tensor], args: Any) -> bool:
    source = args[0] if args else None
    return isinstance(source, Tensor) and outputs[0].itemsize >= max(4, source.itemsize)

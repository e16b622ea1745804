"""The log of the script's calls, and for how long it keeps each.

It has two rules. An entry of the **step** stays until the step has been judged, and is replayed
from the step's start. An entry of the **context** computes no gradient: it prepares the batch,
changes gradients or updates weights. It is followed backwards, from a tensor that is not finite
to its maker, so it holds its operands and stays for some steps. An entry may be both.
"""

import weakref
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from gradaudit.hooks.route import ROUTE
from gradaudit.model.audited import AuditedModel
from gradaudit.model.registry import Models
from gradaudit.record.entries import BACKWARD, Entry, ExternalTensor, needed_for
from gradaudit.record.held_values import HeldValues, is_plain
from gradaudit.record.phases import AFTER_BACKWARD, BEFORE_MODEL, LOSS, OPTIMIZER, Budget, Phase
from gradaudit.record.slots import Slots
from gradaudit.sites import Stack
from gradaudit.tensors import nested
from gradaudit.torch_internals.tensors import reserve_storage_key, storage_key

_MAX_STEP_ENTRIES, _MAX_STEP_BYTES = 16_384, 1 << 30
_FIRST_SWEEP = (256, 16 << 20)
MAX_CONTEXT_ENTRIES, MAX_CONTEXT_BYTES = 2048, 64 << 20
# Three phases make a step.
_CONTEXT_PHASES, _LATELY = 192, 5
_REMEMBERED_BATCH_TENSORS = 256
# A model whose forward has seen so many backwards of others go by is not waiting for its own.
_MAX_PASSED_OVER = 64


class Write(NamedTuple):
    """An in-place write outside the model. These are remembered across steps."""

    # The number that the next autograd node would have had.
    before_node: int
    stack: Stack
    storages: frozenset[int] | None
    optimizer: "weakref.ref[Optimizer] | None" = None


class Read(NamedTuple):
    """The script has turned a NaN into a Python number."""

    stack: Stack
    # Where the value lay, if the context has its maker, and the number of the next entry.
    storage: int
    moment: int
    phase: int


class StepRecord:
    """The step's part of the log. A late verdict keeps a copy from the end of its backward."""

    def __init__(self) -> None:
        self.entries: list[Entry] = []
        # For each model whose gradients have yet to be reduced: the number of its first entry.
        self.unreduced: dict[AuditedModel, int] = {}
        # The limit that has cut the record short, or an empty string.
        self.limit_passed = ""
        # Operations that prepared the step went unrecorded.
        self.began_unrecorded = False

    def copy(self) -> "StepRecord":
        copy = StepRecord()
        copy.entries, copy.unreduced = self.entries.copy(), self.unreduced.copy()
        copy.limit_passed, copy.began_unrecorded = self.limit_passed, self.began_unrecorded
        return copy


class Log(StepRecord):
    def __init__(self, models: Models) -> None:
        super().__init__()
        self._models = models
        self.next_number = 0
        self.slots = Slots(lambda tensor: bool(models.unwrapped_with([tensor])))
        # A backward has ended, so the next forward begins a new step.
        self.spent = False
        self._bytes, self._sweep_at = 0, _FIRST_SWEEP
        self.passed_over: dict[AuditedModel, int] = {}

        self.context: deque[Entry] = deque()
        self.held = HeldValues(self._is_audited)
        self.phase = Phase()
        self.budget = Budget()
        self._delivered: dict[int, object] = {}

        self.nonfinite_read: Read | None = None
        self.writes: deque[Write] = deque(maxlen=1024)
        # For each recent call of a model: its first node, and the model's step then.
        self.calls: deque[tuple[int, weakref.ref[AuditedModel], int]] = deque(maxlen=1024)

    def _is_audited(self, tensor: Tensor) -> bool:
        return id(tensor) in self._models.by_parameter

    # The step

    def add_to_step(self, entry: Entry) -> None:
        self.entries.append(entry)
        self._bytes += entry.size
        count, size = self._sweep_at
        if len(self.entries) > count or self._bytes > size:
            self._sweep()

    def end_backward(self, reduced: Sequence[AuditedModel]) -> bool:
        """Return whether the forward of some other model still waits for a backward."""
        for model in reduced:
            self.unreduced.pop(model, None)
            model.reduced_at = self.next_number
        self.spent, before, self.passed_over = True, self.passed_over, {}
        for model in list(self.unreduced):
            if not model.backend.accumulating:
                if (count := before.get(model, 0)) < _MAX_PASSED_OVER:
                    self.passed_over[model] = count + 1
                else:
                    del self.unreduced[model]
        self.slots.forget_external()
        return bool(self.passed_over)

    def drop_finished(self) -> None:
        """Drop the entries that no model's coming backward needs."""
        self.spent = False
        if self.unreduced:
            first = min(self.unreduced.values())
            self._keep(needed_for(self.entries, [e for e in self.entries if e.number >= first]))
        else:
            self.entries, self.slots.table, self.slots.copied_bytes = [], {}, 0
            self._bytes, self._sweep_at, self.limit_passed = 0, _FIRST_SWEEP, ""

    def drop_dead(self) -> None:
        """Drop the entries whose results are gone, and so any hold on their models."""
        if self.unreduced:
            self._keep(needed_for(self.entries, filter(_may_matter, self.entries)))
        else:
            self.drop_finished()

    def _sweep(self) -> None:
        """Drop what no backward can need any more, and then the oldest if it is still too much."""
        ends = [entry for entry in self.entries if _may_matter(entry)] + self.entries[-1:]
        kept = needed_for(self.entries, ends)
        size, start = sum(entry.size for entry in kept), 0
        while start < len(kept) - 1 and (
            len(kept) - start > _MAX_STEP_ENTRIES or size > _MAX_STEP_BYTES
        ):
            size -= kept[start].size
            start += 1
            self.limit_passed = (
                f"the step is longer than the {_MAX_STEP_ENTRIES:,} calls and"
                f" {_MAX_STEP_BYTES >> 20:,} MB of inputs that are recorded"
            )
        self._keep(kept[start:])

    def _keep(self, kept: list[Entry]) -> None:
        self.entries = kept
        handed = {slot for entry in kept for slot in entry.inputs if type(slot) is ExternalTensor}
        self.slots.keep_only({*handed, *(slot for entry in kept for slot in entry.outputs if slot)})
        self._bytes = sum(entry.size for entry in kept)
        self._sweep_at = (_FIRST_SWEEP[0] + 2 * len(kept), _FIRST_SWEEP[1] + 3 * self._bytes // 2)

    # The context

    def begin_phase(self, name: str, models: Iterable[AuditedModel]) -> None:
        """`models` are those whose step may have changed since the last phase began."""
        ended, phase = self.phase, Phase()
        phase.name, phase.number = name, ended.number + 1
        for model in models:
            model.steps_by_phase.append((phase.number, model.backend.step, model.measured_step))
        if self.budget.overruns or self.budget.in_full:
            self.budget.begin(phase, ended)
        if name == LOSS and ended.name == AFTER_BACKWARD:  # No update came: it prepared this.
            ended.began_as = Phase()
            ended.began_as.name, ended.began_as.number = ended.name, ended.number
            ended.name, ended.number = BEFORE_MODEL, phase.number
        if name == BEFORE_MODEL or ended.name == BEFORE_MODEL:
            self.began_unrecorded = (phase if name == BEFORE_MODEL else ended).cut_short
        self.phase, ROUTE.wants_context = phase, not phase.cut_short
        if (
            self.context
            and (self.context[0].phase or phase).number < phase.number - _CONTEXT_PHASES
        ):
            self._trim_context()

    def spend(self, operations: float) -> None:
        phase = self.phase
        phase.room -= operations
        if phase.room < 0:
            self.budget.extend(phase)
            ROUTE.wants_context = not phase.cut_short
            self.began_unrecorded |= phase.cut_short and phase.name == BEFORE_MODEL

    def add_to_context(self, entry: Entry, outputs: Iterable[Tensor]) -> None:
        entry.storages = [
            (storage_key(each), reserve_storage_key(each)) if is_plain(each) else (0, None)
            for each in outputs
        ]
        self.context.append(entry)
        if len(self.context) > MAX_CONTEXT_ENTRIES or self.held.size > MAX_CONTEXT_BYTES:
            self._trim_context()

    def _trim_context(self) -> None:
        context, held, first = self.context, self.held, self.phase.number - _CONTEXT_PHASES
        while context and (
            len(context) > MAX_CONTEXT_ENTRIES
            or held.size > MAX_CONTEXT_BYTES
            or (context[0].phase or self.phase).number < first
        ):
            oldest = context.popleft()
            held.release(oldest.held.values(), oldest.number)

    def steps_in(self, phase: Phase) -> dict[str, int]:
        """By model, the step that it belongs to. What follows a backward is of that one's step."""
        late, steps = phase.name in (AFTER_BACKWARD, OPTIMIZER), {}
        for model in self._models:
            for number, step, measured in model.steps_by_phase:
                if number <= phase.number:
                    steps[model.key] = measured if late else step
        return steps

    def note_batch(self, batch: Any, _error: BaseException | None) -> None:
        for tensor in filter(is_plain, nested.find(batch)[:_REMEMBERED_BATCH_TENSORS]):
            self._delivered[storage_key(tensor)] = reserve_storage_key(tensor)
        while len(self._delivered) > _REMEMBERED_BATCH_TENSORS:
            del self._delivered[next(iter(self._delivered))]

    def read_lately(self, before: float) -> Read | None:
        """The latest NaN that was read before this entry, if that was within the last step."""
        read = self.nonfinite_read
        recent = read and read.moment <= before and read.phase >= self.phase.number - _LATELY
        return read if recent and read and read.storage else None

    def was_delivered(self, storage: int) -> bool:
        """Whether a loader handed it over lately."""
        return storage in self._delivered

    # Both

    def call_before(self, node_number: float) -> tuple[AuditedModel, int] | None:
        """The latest model to be called before this autograd node was made, and its step then."""
        for first_node, reference, step in reversed(self.calls):
            if first_node <= node_number and (model := reference()) and model in self._models:
                return model, step
        return None

    def forget(self, model: AuditedModel) -> None:
        self.unreduced.pop(model, None)
        self.passed_over.pop(model, None)
        self.clear_context()

    def clear_context(self) -> None:
        self.context.clear()
        self.held = HeldValues(self._is_audited)

    def let_go_of_tensors(self) -> None:
        """Drop every reference to a tensor of the script's, even at the cost of the step."""
        self.clear_context()
        self.entries, self.slots.table = [], {}


def _may_matter(entry: Entry) -> bool:
    alive = (slot.tensor() for slot in entry.outputs if slot and slot.tensor)
    return entry.kind == BACKWARD or any(t is not None and t.requires_grad for t in alive)

"""Following a non-finite tensor back through the log, to the operation that made it.

Each operation on the way is run again on the operands that it had, so none is named on a guess.
"""

import dataclasses
import math
import weakref
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from gradaudit import sites
from gradaudit.deadline import Deadline
from gradaudit.diagnose.origins.origin import Origin, Signature, Taint
from gradaudit.diagnose.origins.taint import TaintTracer
from gradaudit.diagnose.replay.rerun import Replay
from gradaudit.model.backend import Backend
from gradaudit.model.network import Network
from gradaudit.record.entries import MODEL, OP, Entry, ExternalTensor, Slot
from gradaudit.record.held_values import Value
from gradaudit.record.log import Log
from gradaudit.record.phases import AFTER_BACKWARD, OPTIMIZER, Phase
from gradaudit.tensors import nested
from gradaudit.tensors.values import extremes, is_finite
from gradaudit.torch_internals.tensors import storage_key

# Whatever finite values these overwrite, the other operands alone decide whether it stays finite.
_INDIFFERENT = ("mul", "div", "add", "sub", "copy", "lerp", "setitem")
_MAX_CANDIDATES = 4
_DATA, _MASK, _RECEIVED, _UNKNOWN = "data", "mask", "received", "unknown"


@dataclass(slots=True)
class Provenance:
    """With nothing set, the log has no operation that made the value."""

    origin: Origin | None = None
    path: tuple[str, ...] = ()
    # The log leads back to a tensor that no operation made.
    from_data: bool = False
    # It came from a peer, through a collective.
    received: bool = False
    # That was an all-reduce of finite values of this rank's, which were at most so large.
    largest_sent: float | None = None
    # Why the log cannot tell, or an empty string.
    doubt: str = ""


@dataclass(slots=True)
class _Behind:
    """What is behind the non-finite values of one storage."""

    taint: Taint = field(default_factory=dict)
    # Each way in which the log ends with no origin.
    ends: set[str] = field(default_factory=set)
    largest_sent: float | None = None

    def add(self, other: "_Behind", then: tuple[str, ...] = ()) -> None:
        for origin, path in other.taint.items():
            self.taint.setdefault(origin, (*path, *then)[:12])
        self.ends |= other.ends
        self.largest_sent = self.largest_sent or other.largest_sent


class Walk:
    def __init__(
        self, log: Log, models: Sequence[Backend], device: torch.device, deadline: Deadline
    ) -> None:
        self._log = log
        self._models = list(filter(_has_weights, models))
        self._device = device
        self._deadline = deadline
        self._behind: dict[int, _Behind] = {}
        # Results of the operations that were run again, for those whose own are gone.
        self._recomputed: dict[int, Tensor] = {}
        self._healed: Collection[Signature] = ()
        # What a tracer knows each origin by, which placing it in the step may have changed.
        self._signatures: dict[Origin, Signature] = {}
        self._into_weights = False

    def provenance_of(self, storage: int, before: float = math.inf, values: int = 0) -> Provenance:
        """Of what this storage held before the operation with that number.

        Several origins are told apart only if the `values` that were used are all that it holds.
        """
        records = self._records_behind({storage}, before)
        self._run_again(records)
        if (behind := self._behind.get(storage)) is None:
            return Provenance(from_data=self._log.was_delivered(storage))
        provenance = self._conclude(behind)
        if provenance.doubt and not behind.ends - {_MASK}:
            if first := self._first_that_matters(behind.taint, records, storage, values):
                return Provenance(first, behind.taint[first])
        return provenance

    def provenance_of_weight(self, weight: Tensor) -> Provenance:
        """What writes a weight between backward and forward is an update, and prepares nothing."""
        self._into_weights = True
        return self.provenance_of(storage_key(weight), values=weight.numel())

    def _first_that_matters(
        self, taint: Taint, records: list[Entry], storage: int, values: int
    ) -> Origin | None:
        """The earliest that leaves the result non-finite when the others are made finite."""
        made = sorted((o for o in taint if not o.deliberate), key=lambda o: (o.moment, o.order))
        for origin in made[:_MAX_CANDIDATES]:
            own = self._signatures[origin]
            others = {self._signatures[each] for each in made} - {own}
            result = self._run_again(records, others).get(storage)
            if result is None or result.numel() != values or self._behind[storage].ends - {_MASK}:
                return None
            if not is_finite(result):
                alive = map(self._signatures.get, self._behind[storage].taint)
                return origin if own in alive else None
        return None

    def provenance_inside(self, raised: Entry) -> Provenance:
        """Of the value at the sight of which this call raised."""
        wanted = {value.memory.key for value in raised.operands}
        self._run_again(self._records_behind(wanted, raised.number))
        return self._conclude(self._rerun(raised).get(0) or _Behind())

    def _records_behind(self, wanted: set[int], before: float) -> list[Entry]:
        found = []
        for record in reversed(self._log.context):
            written = {value.memory.key for value in record.written_operands}
            inputs = {value.memory.key for value in record.operands}
            made = {key for key, _ in record.storages} - inputs
            if record.number < before and not wanted.isdisjoint(made | written):
                found.append(record)
                wanted -= made
                wanted |= {each.memory.key for each in record.operands if _may_be_bad(each)}
                if record.has_nan_constant() and (read := self._log.read_lately(record.number)):
                    wanted.add(read.storage)
            if not wanted or self._deadline.left <= 0:
                break
        return found[::-1]

    def _run_again(
        self, records: list[Entry], healed: Collection[Signature] = ()
    ) -> dict[int, Tensor]:
        """Return the results by storage. With some `healed`, each takes those before it."""
        self._behind.clear()
        self._healed = healed
        for record in records:
            for storage, behind in self._rerun(record).items():
                earlier = self._behind.get(storage)
                if earlier is not None and _writes_a_part(record, storage):
                    behind.add(earlier)
                self._behind[storage] = behind
        results, self._recomputed = self._recomputed, {}
        return results

    def _rerun(self, record: Entry) -> dict[int, _Behind]:
        """By each storage that it fills. What a call saw before it raised is under 0."""
        keys = [value.memory.key for value in record.written_operands] or [
            key for key, _ in record.storages
        ]
        operands = {slot: self._operand(record, value) for slot, value in record.held.items()}
        if (entry := _with_operands(record, operands)) is None:
            return {key: self._behind_what_is_gone(record) for key in keys}
        slots = [operands[each] for each in record.written] or entry.outputs
        tracer, found = TaintTracer(self._deadline, self._healed), {}
        models, own = self._models_for(entry)
        replay = Replay([entry], models, self._device, self._deadline, tracer, for_an_error=True)

        def look() -> None:
            if record.raised:
                found[0] = self._explain(record, tracer.last_inspected, replay, own)
            for key, slot in zip(keys, slots, strict=True):
                result = replay.values.get(slot) if slot and not replay.failure else None
                if result is None:
                    found[key] = _Behind(ends={_UNKNOWN})
                    continue
                taint = {} if is_finite(result) else tracer.taint_of(result)
                found[key] = self._explain(record, taint, replay, own)
                if tracer.met_collective and not taint:
                    found[key].ends.add(_RECEIVED)
                    if getattr(record.target, "__name__", "") == "all_reduce":
                        found[key].largest_sent = max(map(abs, extremes(result)))
                self._recomputed[key] = result.detach()

        replay.run([slot for slot in slots if slot], look)
        return found

    def _behind_what_is_gone(self, record: Entry) -> _Behind:
        """An operation that only moves values needs no second run to be found innocent."""
        if not (record.only_moves and record.operands):
            return _Behind(ends={_UNKNOWN})
        return self._of_storage(record.operands[0].memory.key, record)

    def _operand(self, record: Entry, value: Value) -> ExternalTensor | None:
        tensor, key = value.as_it_was(), value.memory.key
        again = self._recomputed.get(key)
        if self._healed and key in self._behind:
            if again is None or (tensor := value.within(again)) is None:
                return None
        elif tensor is None and again is not None:
            tensor = value.within(again)
        now, name = value.as_it_is(), getattr(record.target, "__name__", "")
        overwritten = value in record.written_operands and any(
            word in name for word in _INDIFFERENT
        )
        if tensor is None and now is not None and overwritten:
            tensor = torch.ones_like(now.detach())
        if tensor is None:
            return None
        name = f"operand {record.operands.index(value)}"
        return ExternalTensor.of(tensor, name=name, copied=True, storage=key)

    def _models_for(self, entry: Entry) -> tuple[list[Backend], bool]:
        """Also whether the module that is called is part of an audited model."""
        module = entry.module
        if module is None:
            return [], False
        if any(id(module) in each.network.module_paths() for each in self._models):
            return self._models, True
        return [*self._models, Backend(Network([module], ()))], False

    def _explain(self, record: Entry, taint: Taint, replay: Replay, audited: bool) -> _Behind:
        behind = _Behind()
        for origin, path in taint.items():
            earlier = [self._of_source(each, record, replay) for each in origin.masks]
            computed = [each for each in earlier if any(not o.deliberate for o in each.taint)]
            if origin.op is None and origin.phase != "weights":
                behind.add(self._of_source(origin, record, replay), path)
            elif computed:  # What looked like a mask had been computed.
                behind.add(computed[0], (origin.op or "", *path))
            elif origin.guessed or any(_RECEIVED in each.ends for each in earlier):
                behind.ends.add(_RECEIVED)
            elif record.kind == OP and record.has_nan_constant():
                if read := self._log.read_lately(record.number):
                    behind.add(self._of_storage(read.storage, record), ("item", origin.op or ""))
                else:
                    behind.ends.add(_DATA)
            else:
                placed = self._placed(origin, record, audited)
                placed.storage = replay.tensors.real_storage(origin.storage)
                behind.taint[placed] = path
        return behind

    def _placed(self, origin: Origin, record: Entry, audited: bool) -> Origin:
        phase = record.phase or Phase()
        phase = (self._into_weights and phase.began_as) or phase
        late = origin.phase == "forward" and phase.name in (AFTER_BACKWARD, OPTIMIZER)
        placed = dataclasses.replace(
            origin,
            phase=phase.name if late else origin.phase,
            place=origin.place if audited else origin.place._replace(module=None),
            moment=record.number,
            steps=self._log.steps_in(phase),
        )
        self._signatures[placed] = origin.signature
        return placed

    def _of_source(self, source: Origin, record: Entry, replay: Replay) -> _Behind:
        return self._of_storage(
            replay.tensors.real_storage(source.storage), record, source.deliberate
        )

    def _of_storage(self, storage: int, record: Entry, is_a_mask: bool = False) -> _Behind:
        if (known := self._behind.get(storage)) is not None:
            # Run again, its maker gave finite values. So something unseen has written it.
            return known if known.taint or known.ends else _Behind(ends={_UNKNOWN})
        computed = any(each.computed for each in record.operands if each.memory.key == storage)
        unseen = (
            record.phase is not None
            and record.phase.cut_short
            and not self._log.was_delivered(storage)
        )
        if is_a_mask:
            return _Behind(ends={_MASK})
        return _Behind(ends={_UNKNOWN if computed or unseen else _DATA})

    def _behind_weight(self, provenance: Provenance) -> Provenance:
        """A module's weight held it. The script may have written that, as a moving average."""
        held = provenance.origin
        if held is None or held.phase != "weights" or held.op is not None:
            return provenance
        earlier = self.provenance_of(held.storage, held.moment)
        if earlier.origin is None:
            return provenance
        return Provenance(
            earlier.origin, (*earlier.path, held.tensor or "a weight", *provenance.path)
        )

    def _conclude(self, behind: _Behind) -> Provenance:
        made = [origin for origin in behind.taint if not origin.deliberate]
        lines = {(each.op, sites.user_line(each.place.stack)) for each in made}
        if len(lines) == 1 and not behind.ends - {_RECEIVED, _MASK}:
            first = min(made, key=lambda origin: origin.moment)
            return self._behind_weight(Provenance(first, behind.taint[first]))
        if made:
            names = ", ".join(sorted(f"{op} at {sites.short(line)}" for op, line in lines)[:4])
            return Provenance(doubt=f"it may have been made by {names}, or elsewhere")
        if _RECEIVED in behind.ends:
            only = behind.ends == {_RECEIVED}
            return Provenance(received=True, largest_sent=behind.largest_sent if only else None)
        if _UNKNOWN in behind.ends or not (behind.ends or behind.taint):
            return Provenance(doubt="the operation that made it is not on record")
        return Provenance(from_data=True)


def _has_weights(model: Backend) -> bool:
    return model.replay_group is None and (model.replays_alone() or model.can_borrow())


def _may_be_bad(value: Value) -> bool:
    tensor = value.as_it_was()
    return tensor is None or not is_finite(tensor)


def _writes_a_part(record: Entry, storage: int) -> bool:
    views = (each.as_it_is() for each in record.written_operands if each.memory.key == storage)
    return any(each is None or each.nbytes < each.untyped_storage().nbytes() for each in views)


def _with_operands(record: Entry, operands: dict[Slot, ExternalTensor | None]) -> Entry | None:
    """The entry by itself, with these in place of its inputs. None if one of them is missing."""
    target = record.target() if isinstance(record.target, weakref.ref) else record.target
    call = (record.args, record.kwargs)
    if target is None or not all(map(operands.get, nested.find(call, Slot, 8, nested.ANY_LENGTH))):
        return None
    if record.kind == MODEL and not _has_weights(target):
        return None
    args, kwargs = nested.replace(
        call, Slot, lambda slot, _: operands[slot], depth=8, longest=nested.ANY_LENGTH
    )
    return Entry(
        record.kind,
        target,
        args,
        kwargs,
        inputs=list(filter(None, operands.values())),
        outputs=[Slot() for _ in record.storages],
        stack=record.stack,
        grad_enabled=False,
        autocast=record.autocast,
    )

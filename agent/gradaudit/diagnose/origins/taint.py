"""Following each non-finite value from the op that made it, by the storage that holds it."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node

from gradaudit import sites
from gradaudit.deadline import Deadline
from gradaudit.diagnose.origins.far_values import FarValue, FarValues
from gradaudit.diagnose.replay.tracer import Operation, Position, Tracer
from gradaudit.sites import Place, Stack
from gradaudit.tensors import nested
from gradaudit.tensors.operands import describe
from gradaudit.tensors.values import extremes, has_nan, is_finite, real_values
from gradaudit.torch_internals.engine import is_custom
from gradaudit.torch_internals.saved import saved_tensors
from gradaudit.torch_internals.tensors import innermost, reserve_storage_key, storage_key
from gradaudit_protos.v1.ingest_pb2 import Operand

_MAX_PATH = 14
_MAX_SAMPLES = 16
_MAX_OPERANDS = 6
_KEPT_BYTES = 64 << 20
# These write their first argument without reading it.
_OVERWRITING = frozenset(
    "copy_ fill_ zero_ normal_ uniform_ bernoulli_ random_ exponential_ resize_ set_".split()
)
_SHAPE_ONLY = ("_like", "new_zeros", "new_ones", "new_full", "new_empty", "new_empty_strided")
_MASKED = ("softmax", "attention", "logsumexp")

Signature = tuple[str, str | None, sites.Line | None, str | None, str]


@dataclass(eq=False, slots=True)
class Origin:
    """Where a non-finite value first appeared."""

    phase: str
    op: str | None = None
    place: Place = field(default_factory=Place)
    inside: Stack = ()
    # The input, or the parameter or buffer, that held it from the start.
    argument: str = ""
    tensor: str | None = None
    # An Inf that may be deliberate. The first op that turns it into NaN takes its place.
    deliberate: bool = False
    # An operand came from a collective, whose true result the replay does not have.
    guessed: bool = False
    # Another rank has sent it.
    received: bool = False
    # An operand was computed from such a result, among other things.
    after_guess: bool = False
    only_negative: bool = False
    # For a value that the replay started from: where it lay, and the entry that took it in.
    storage: int = 0
    moment: int = 0
    # The infinities that it turned into NaN, which were taken for masks.
    masks: "list[Origin]" = field(default_factory=list)
    # Where an operand got far out of range, if one was.
    far: FarValue | None = None
    # For an origin outside the step: the step of its birth, by model.
    steps: Mapping[str, int] = field(default_factory=dict)
    order: int = 0
    operands: list[Operand] = field(default_factory=list)
    output: Operand | None = None
    # Each operand's value where the output is first not finite. These never leave the rank.
    at_fault: dict[str, float] = field(default_factory=dict)
    # For each dimension, the first indices at which it is not finite.
    positions: list[list[int]] = field(default_factory=list)
    # The kernel and its arguments, for a capsule.
    call: tuple[Any, Any, Any] | None = None

    @property
    def signature(self) -> Signature:
        line = self.place.stack[0] if self.place.stack else None
        return (self.phase, self.op, line, self.place.module, self.tensor or self.argument)


# Each origin that a tensor's values may come from, with the ops that they passed since.
Taint = dict[Origin, tuple[str, ...]]


class _Source(NamedTuple):
    argument: str
    name: str


class TaintTracer(Tracer):
    def __init__(self, deadline: Deadline, healed: Collection[Signature] = ()) -> None:
        """Values born at a `healed` origin are replaced by finite ones."""
        super().__init__(deadline)
        self.on_origin: Any = None
        # The taint of the latest tensor that the script's code turned into a Python value.
        self.last_inspected: Taint = {}
        self._healed = healed
        self._taints: dict[int, tuple[object, Taint]] = {}
        self._origins: dict[Signature, Origin] = {}
        self._sources: dict[int, tuple[object, _Source]] = {}
        self._guessed: dict[int, object] = {}
        self._after_guess: dict[int, object] = {}
        self._far = FarValues(self._source_of)
        self._functions: list[str] = []
        self._kept_bytes = 0

    def note_source(self, tensor: Tensor, *, argument: str = "", name: str = "") -> None:
        tensor = innermost(tensor)
        if key := storage_key(tensor):
            self._sources[key] = (
                reserve_storage_key(tensor),
                _Source(argument, name),
            )
            self._taints.pop(key, None)
            if self._healed and argument and not is_finite(tensor):
                self._heal(tensor, self._source_origin(tensor))

    def note_literal(self, tensor: Tensor) -> None:
        super().note_literal(tensor)
        if not is_finite(tensor):
            position = self.position()
            origin = Origin("backward" if position.node else "forward", "tensor", position.place)
            origin.deliberate, origin.output = not has_nan(tensor), describe(tensor, "output")
            self._set(tensor, {self._register(origin): ()})

    def note_guessed(self, tensors: Iterable[Tensor], sent: Iterable[Tensor] = ()) -> None:
        taints = [self.taint_of(each) for each in sent if not is_finite(each)]
        for tensor in tensors:
            key = storage_key(tensor)
            self._guessed[key] = self._after_guess[key] = reserve_storage_key(tensor)
            for taint in taints:
                self._set(tensor, taint)

    def note_received(
        self, tensor: Tensor, sent: Tensor | None = None, theirs: bool = True
    ) -> None:
        if is_finite(tensor):
            return
        taint = {} if sent is None or is_finite(sent) else dict(self.taint_of(sent))
        if theirs or not taint:
            taint[self._register(Origin("", argument="another rank", received=True))] = ()
        self._set(tensor, taint, replace=True)

    def _source_of(self, tensor: Tensor) -> _Source:
        known = self._sources.get(storage_key(tensor))
        return known[1] if known else _Source("", "")

    def taint_of(self, tensor: Tensor) -> Taint:
        """For a tensor that is not finite."""
        tensor = innermost(tensor)
        known = self._taints.get(storage_key(tensor))
        if known is None:
            self._set(tensor, {self._source_origin(tensor): ()})
            known = self._taints.get(storage_key(tensor))
        return known[1] if known else {}

    def begin_function(self, function: type) -> None:
        super().begin_function(function)
        self._functions.append(
            "" if function.__module__.startswith("torch.") else function.__name__
        )

    def end_function(self, function: type, outputs: list[Tensor]) -> None:
        self._functions.pop()
        self._claim_unseen(outputs, Position(self.position().place), function.__name__)

    def before_backward(self, nodes: list[Node]) -> None:
        super().before_backward(nodes)
        for node in filter(is_custom, nodes):
            node.register_hook(self._after_custom_backward)

    def _after_custom_backward(self, produced: Any, _received: Any) -> None:
        position = self.position()
        paused, self.paused = self.paused, True
        if position.node is not None:
            self._claim_unseen(nested.find(produced), position, position.node.name())
        self.paused = paused

    def _claim_unseen(self, outputs: list[Tensor], position: Position, name: str) -> None:
        """A custom Function may compute outside torch, where no op shows the value's birth."""
        for output in map(innermost, outputs):
            if is_finite(output):
                continue
            taint = self.taint_of(output)
            if all(origin.phase == "" and not origin.received for origin in taint):
                phase = "backward" if position.node else "forward"
                origin = Origin(phase, name, position.place, output=describe(output, "output"))
                self._set(output, {self._register(origin): ()}, replace=True)

    def run(self, operation: Operation) -> Any:
        name = operation.facts.name
        inputs = operation.inputs
        if name in _OVERWRITING or name.endswith(_SHAPE_ONLY):
            inputs = inputs[1:]
        if operation.written:  # What the op reads is gone after it.
            inputs = [(key, self._snapshot(each, operation.written)) for key, each in inputs]
        try:
            result = super().run(operation)
        except RuntimeError:  # It may have refused a NaN, as `multinomial` does.
            bad = next((each for _, each in inputs if not is_finite(each)), None)
            self.last_inspected = self.last_inspected if bad is None else self.taint_of(bad)
            raise
        outputs = operation.written or nested.in_operation(result)
        if self._guessed and inputs and all(self._is_guessed(each) for _, each in inputs):
            self.note_guessed(outputs)
        if self._guessed and any(storage_key(each) in self._after_guess for _, each in inputs):
            self._after_guess |= {storage_key(each): reserve_storage_key(each) for each in outputs}
        inspecting = not outputs or outputs[0].dtype == torch.bool
        if inspecting and inputs and not is_finite(inputs[0][1]):
            self.last_inspected = self.taint_of(inputs[0][1])
        for index, output in enumerate(outputs):
            bounds = extremes(output)
            if not all(map(math.isfinite, bounds)):
                self._explain(operation, inputs, output, auxiliary=index > 0)
                continue
            operands = [each for _, each in inputs]
            self._far.note(output, bounds, operands, lambda: self._op_and_place(name))
            if self._taints and _fills_its_storage(output):
                self._taints.pop(storage_key(output), None)
        return result

    def _op_and_place(self, name: str) -> tuple[str, Place]:
        position = self.position()
        return self.name_of(position.node) if position.node else _op_name(name), position.place

    def _snapshot(self, tensor: Tensor, written: list[Tensor]) -> Tensor:
        if not any(tensor is each for each in written) or not tensor.is_floating_point():
            return tensor
        before = tensor.detach().clone()
        if not is_finite(before):
            self._set(before, self.taint_of(tensor))
        if self._is_guessed(tensor):
            self.note_guessed([before])
        self._far.note_copy(tensor, before)
        if storage_key(tensor) in self._after_guess:
            self._after_guess[storage_key(before)] = reserve_storage_key(before)
        return before

    def _is_guessed(self, tensor: Tensor) -> bool:
        return storage_key(tensor) in self._guessed

    def _explain(
        self,
        operation: Operation,
        inputs: list[tuple[str, Tensor]],
        output: Tensor,
        auxiliary: bool,
    ) -> None:
        sources = [each for _, each in inputs if not is_finite(each)]
        fresh, new_nan = not sources, has_nan(output) and not any(map(has_nan, sources))
        where = None
        if sources and operation.facts.pointwise and output.layout == torch.strided:
            sources, where, fresh, new_nan = _trace_elements(sources, output)
        taint: Taint = {}
        for source in sources:
            taint = self.taint_of(source) | taint
        masks = [each for each in taint if _is_mask(each, operation.facts.name)] if new_nan else []
        position = self.position()
        label = self.name_of(position.node) if position.node else _op_name(operation.facts.name)
        if position.node and operation.facts.name in ("add", "add_"):
            label = ""  # The engine sums gradients while some node of another branch is current.
        taint = {o: _extend(path, label) for o, path in taint.items() if o not in masks}
        if fresh or masks:
            origin = self._new_origin(operation, inputs, output, position, where)
            if not has_nan(output) and (auxiliary or _is_constant(operation, output)):
                origin.deliberate = True
            origin.far = origin.far or next(filter(None, (each.far for each in masks)), None)
            origin.masks = [each for each in masks if each.op is None]
            origin = self._register(origin)
            if self._heal(output, origin, where) and is_finite(output):
                return
            taint.setdefault(origin, ())
        self._set(output, taint, replace=_fills_its_storage(output))

    def _heal(self, tensor: Tensor, origin: Origin, where: Tensor | None = None) -> bool:
        """Only `where` this origin made them, if it also passes on the values of another."""
        healing = origin.signature in self._healed
        if healing and storage_key(tensor) in self.own_storages:
            if where is None:
                real_values(tensor).nan_to_num_(1.0, 1.0, -1.0)
            else:
                tensor.masked_fill_(where, 1.0)
        return healing

    def _new_origin(
        self,
        operation: Operation,
        inputs: list[tuple[str, Tensor]],
        output: Tensor,
        position: Position,
        where: Tensor | None,
    ) -> Origin:
        node, name = position.node, _op_name(operation.facts.name)
        operands = inputs
        if node is None:
            function = next(filter(None, reversed(self._functions)), "")
            origin = Origin(
                "forward", f"{name} in {function}" if function else name, position.place
            )
        elif position.inside and not is_custom(node):  # A hook of the script's.
            origin = Origin("backward", name, Place(position.inside))
        else:
            origin = Origin("backward", self.name_of(node), position.place, position.inside)
            saved = [(each.name, innermost(each.tensor)) for each in saved_tensors(node)]
            operands = saved[:3] + [(f"{key} of {name}", each) for key, each in inputs]
        if origin.signature in self._origins:
            return origin
        operands = operands[:_MAX_OPERANDS]
        origin.guessed = any(self._is_guessed(each) for _, each in inputs)
        origin.after_guess = any(storage_key(each) in self._after_guess for _, each in inputs)
        origin.far = self._far.behind([each for _, each in operands])
        origin.operands = [describe(each, key) for key, each in operands]
        origin.output = describe(output, "output")
        if output.layout == torch.strided:
            bad = ~output.isfinite() if where is None else where
            origin.positions = _positions(bad)
            origin.at_fault = _values_at(bad, operation, operands, name if node else "")
        self._keep_call(origin, operation, inputs)
        return origin

    def _keep_call(
        self, origin: Origin, operation: Operation, inputs: list[tuple[str, Tensor]]
    ) -> None:
        self._kept_bytes += sum(each.numel() * each.element_size() for _, each in inputs)
        if self._kept_bytes <= _KEPT_BYTES:
            args = list(operation.args)
            if operation.written and inputs and isinstance(args[0], Tensor):
                args[0] = inputs[0][1]
            kept = nested.replace(
                (args, operation.kwargs), Tensor, lambda each, _: each.detach().to("cpu", copy=True)
            )
            origin.call = (operation.op, *kept)

    def _source_origin(self, tensor: Tensor) -> Origin:
        source = self._source_of(tensor)
        phase = "input" if source.argument else "weights" if source.name else ""
        low, high = extremes(tensor)
        origin = Origin(phase, argument=source.argument, tensor=source.name or None)
        origin.storage, origin.moment = storage_key(tensor), self.entry_moment
        origin.only_negative = low == -math.inf and high < math.inf
        origin.deliberate = not math.isnan(low) and _looks_like_a_mask(tensor)
        origin.output = describe(tensor, source.argument or source.name or "tensor")
        origin.operands = [origin.output]
        if tensor.layout == torch.strided:
            origin.positions = _positions(~tensor.isfinite())
        if not phase:
            origin.inside = self.position().place.stack
        return self._register(origin)

    def _register(self, origin: Origin) -> Origin:
        """One line that runs many times, as in a loop or a checkpoint, is one origin."""
        known = self._origins.setdefault(origin.signature, origin)
        if known is origin:
            origin.order = len(self._origins)
            if self.on_origin is not None:
                self.on_origin(origin)
        known.deliberate &= origin.deliberate
        return known

    def _set(self, tensor: Tensor, taint: Taint, *, replace: bool = False) -> None:
        if key := storage_key(tensor):
            known = None if replace else self._taints.get(key)
            reserved = reserve_storage_key(tensor)
            self._taints[key] = (reserved, known[1] | taint if known else taint)


def _trace_elements(
    sources: list[Tensor], output: Tensor
) -> tuple[list[Tensor], Tensor | None, bool, bool]:
    """For a pointwise op: the sources that matter, where it made something new, and what."""
    bad, nan = ~output.isfinite(), output.isnan()
    unexplained, kept = bad.clone(), []
    for source in sources:
        try:
            source_bad = (~source.isfinite()).to(bad.device).expand_as(bad)
        except RuntimeError:  # Not every op that is tagged pointwise broadcasts.
            return sources, None, False, has_nan(output) and not any(map(has_nan, sources))
        if (source_bad & bad).any():
            kept.append(source)
            unexplained &= ~source_bad
            nan &= ~source.isnan().to(bad.device)
    fresh = bool(unexplained.any())
    return kept, unexplained if fresh else nan, fresh, bool(nan.any())


def _is_mask(origin: Origin, op: str) -> bool:
    """A -inf among other values, such as a mask with a position bias, shows by its use."""
    return origin.deliberate or (origin.only_negative and any(word in op for word in _MASKED))


def _looks_like_a_mask(tensor: Tensor) -> bool:
    finite = real_values(tensor).nan_to_num(0.0, 0.0, 0.0)
    return not bool(finite.any())


def _is_constant(operation: Operation, output: Tensor) -> bool:
    """The script wrote the Inf itself. Multiplying an activation by one is no mask, though."""
    scaling = operation.facts.name.rstrip("_") in ("mul", "div", "pow")
    if scaling and any(each.requires_grad for _, each in operation.inputs):
        return False
    values = (*operation.args, *operation.kwargs.values())
    padding = "pool" in operation.facts.name
    return padding or any(isinstance(each, float) and math.isinf(each) for each in values)


def _fills_its_storage(tensor: Tensor) -> bool:
    if tensor.layout != torch.strided or not storage_key(tensor):
        return True
    return tensor.numel() * tensor.element_size() >= tensor.untyped_storage().nbytes()


def _op_name(name: str) -> str:
    return name.lstrip("_").removeprefix("native_").removesuffix("_for_cpu")


def _extend(path: tuple[str, ...], label: str) -> tuple[str, ...]:
    if not label or path[-1:] == (label,):
        return path
    if len(path) < _MAX_PATH:
        return (*path, label)
    half = _MAX_PATH // 2
    return (*path[:half], "...", *path[half + 2 :], label)


def _positions(bad: Tensor) -> list[list[int]]:
    along = (bad.movedim(axis, 0).reshape(size, -1) for axis, size in enumerate(bad.shape))
    return [each.any(1).nonzero()[:_MAX_SAMPLES, 0].tolist() for each in along]


def _values_at(
    bad: Tensor, operation: Operation, operands: list[tuple[str, Tensor]], inner_op: str
) -> dict[str, float]:
    index = (
        torch.unravel_index(bad.reshape(-1).view(torch.uint8).argmax(), bad.shape)
        if bad.ndim
        else ()
    )
    values = {}
    for argument, value in zip(operation.facts.arguments, operation.args, strict=False):
        if type(value) in (int, float):
            values[f"{argument.name} of {inner_op}" if inner_op else argument.name] = float(value)
    for name, tensor in operands:
        sizes = zip(reversed(tensor.shape), reversed(bad.shape), strict=False)
        fits = tensor.ndim <= bad.ndim and all(size in (1, full) for size, full in sizes)
        if fits and tensor.layout == torch.strided and not tensor.is_complex():
            values[name] = float(tensor.detach().expand(bad.shape)[tuple(map(int, index))])
    return values

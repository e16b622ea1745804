"""Following each non-finite value from the op that made it, by the storage that holds it."""

import math
from collections.abc import Collection, Iterable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node

from gradaudit.deadline import Deadline
from gradaudit.diagnose.origins.far_values import FarValues
from gradaudit.diagnose.origins.kernels import Kernel, Uninitialised, triton_launches
from gradaudit.diagnose.origins.origin import Origin, Signature, Taint
from gradaudit.diagnose.replay.tracer import Operation, Position, Tracer
from gradaudit.sites import Place
from gradaudit.tensors import nested
from gradaudit.tensors.operands import describe
from gradaudit.tensors.values import extremes, has_nan, is_finite, real_values
from gradaudit.torch_internals.engine import function_of, is_custom, running_node
from gradaudit.torch_internals.saved import saved_tensors
from gradaudit.torch_internals.tensors import innermost, is_freed, reserve_storage_key, storage_key

_MAX_PATH = 14
_MAX_SAMPLES = 16
_MAX_OPERANDS = 6
_KEPT_BYTES = 64 << 20
# These write their first argument without reading it.
_OVERWRITING = frozenset(
    "copy_ fill_ zero_ normal_ uniform_ bernoulli_ random_ exponential_ resize_ set_".split()
)
_SHAPE_ONLY = ("_like", "new_zeros", "new_ones", "new_full", "new_empty", "new_empty_strided")
_ALLOCATING = ("empty", "new_empty")
_MASKED = ("softmax", "attention", "logsumexp")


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
        # Of all that it has given to collectives.
        self.sent: Taint = {}
        # The latest non-finite numbers that it has read from tensors, by their text.
        self._numbers: dict[str, Taint] = {}
        self._healed = healed
        self._taints: dict[int, tuple[object, Taint]] = {}
        self._origins: dict[Signature, Origin] = {}
        self._sources: dict[int, tuple[object, _Source]] = {}
        self._guessed: dict[int, object] = {}
        self._after_guess: dict[int, object] = {}
        self._far = FarValues(self._source_of)
        self._kernels: list[Kernel] = []
        self._uninitialised = Uninitialised()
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
            if read := self._taint_of_numbers(extremes(tensor)):
                self._set(tensor, read)
                return
            position = self.position()
            origin = Origin("backward" if position.node else "forward", "tensor", position.place)
            origin.deliberate, origin.output = not has_nan(tensor), describe(tensor, "output")
            origin.from_a_number = not origin.deliberate
            self._set(tensor, {self._register(origin): ()})

    def note_read(self, tensor: Tensor) -> None:
        if not is_finite(tensor):
            taint = {o: _extend(path, "item") for o, path in self.taint_of(tensor).items()}
            self._numbers |= {str(each): taint for each in extremes(tensor)}

    def _taint_of_numbers(self, values: Iterable[Any]) -> Taint:
        """Python's arithmetic keeps a NaN, and may turn an Inf into one or change its sign."""
        for value in values:
            if type(value) is float and not math.isfinite(value):
                turned = self._numbers.get("inf") or self._numbers.get("-inf")
                if taint := self._numbers.get(str(value)) or (math.isnan(value) and turned):
                    return taint
        return {}

    def note_sent(self, tensors: Iterable[Tensor]) -> None:
        for each in tensors:
            if not is_finite(each):
                self.sent |= {
                    o: path for o, path in self.taint_of(each).items() if not o.deliberate
                }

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

    def taint_of(self, tensor: Tensor, *, is_a_result: bool = False) -> Taint:
        """For a tensor that is not finite."""
        tensor = innermost(tensor)
        key, kernel = storage_key(tensor), self._kernels[-1] if self._kernels else None
        filled = tensor in self._uninitialised and not self._uninitialised.is_untouched(tensor)
        if filled:
            self._uninitialised.forget(tensor)
            self._taints.pop(key, None)
        known = self._taints.get(key)
        unexplained = not known or all(
            not (o.phase or o.received or o.deliberate) for o in known[1]
        )
        if kernel and unexplained and key not in self._sources:
            if is_a_result or filled or not (kernel.only_results or _is_like_a_mask(tensor)):
                self._set(tensor, self._made_by(kernel, tensor), replace=True)
        if key not in self._taints:
            self._set(tensor, {self._source_origin(tensor): ()})
        return self._taints[key][1] if key else {}

    # Kernels that no dispatch mode sees

    def _made_by(self, kernel: Kernel, output: Tensor) -> Taint:
        if given := {
            o: _extend(p, kernel.name) for o, p in kernel.given.items() if not o.deliberate
        }:
            return given
        place, node, inside = kernel.position
        origin = Origin("backward" if node else "forward", kernel.name, place, inside)
        origin.output = describe(output, "output")
        if output.layout == torch.strided:
            origin.positions = _positions(~real_values(output).isfinite())
        return {self._register(origin): ()}

    def begin_kernel(self, name: str, given: Iterable[Tensor], *, of_torch: bool = False) -> None:
        kernel = Kernel(name, self.position(), only_results=of_torch)
        for each in map(innermost, given):
            untouched = each in self._uninitialised and self._uninitialised.is_untouched(each)
            if not (untouched or is_freed(each) or is_finite(each)):
                kernel.given |= self.taint_of(each)
        self._kernels.append(kernel)

    def end_kernel(self, results: Iterable[Tensor]) -> None:
        for each in map(innermost, results):
            if not (is_freed(each) or is_finite(each)):
                self.taint_of(each, is_a_result=True)
        self._kernels.pop()

    def seeing_kernels(self) -> AbstractContextManager[None]:
        return triton_launches(self.opaque)

    def before_backward(self, nodes: list[Node]) -> None:
        super().before_backward(nodes)
        for node in filter(is_custom, nodes):
            node.register_prehook(self._before_custom_backward)
            node.register_hook(self._after_custom_backward)

    def _before_custom_backward(self, received: Any) -> None:
        if (node := running_node()) is not None:
            saved = [each.tensor for each in saved_tensors(node)]
            of_torch = function_of(node).__module__.startswith("torch.")
            with self.pausing():
                self.begin_kernel(node.name(), [*nested.find(received), *saved], of_torch=of_torch)

    def _after_custom_backward(self, produced: Any, _received: Any) -> None:
        with self.pausing():
            self.end_kernel([*nested.find(produced), *self.written_gradients()])

    def run(self, operation: Operation) -> Any:
        name = operation.facts.name
        inputs = operation.inputs
        if name in _OVERWRITING or name.endswith(_SHAPE_ONLY):
            inputs = inputs[1:]
        for each in operation.written:
            if each in self._uninitialised and not is_finite(each):
                self.taint_of(each)  # A kernel may have filled it since.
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
            if type(result) is float:
                self.note_read(inputs[0][1])
        for index, output in enumerate(outputs):
            bounds = extremes(output)
            if not all(map(math.isfinite, bounds)):
                self._explain(operation, inputs, output, auxiliary=index > 0)
            if (name.startswith(_ALLOCATING) and not is_finite(output)) or (
                output in self._uninitialised
            ):
                self._uninitialised.note(output)
            if not all(map(math.isfinite, bounds)):
                continue
            operands = [each for _, each in inputs]
            self._far.note(output, bounds, operands, lambda: self._op_and_place(name))
            if self._taints and _fills_its_storage(output):
                self._taints.pop(storage_key(output), None)
                self._uninitialised.forget(output)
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
        numbers = (*operation.args, *operation.kwargs.values())
        if fresh and (read := self._taint_of_numbers(numbers)):
            taint, fresh = {o: _extend(path, label) for o, path in read.items()} | taint, False
        if fresh or masks:
            origin = self._new_origin(operation, inputs, output, position, where)
            origin.from_a_number = any(type(each) is float and each != each for each in numbers)
            if not has_nan(output) and (auxiliary or _is_constant(operation, output)):
                origin.deliberate = True
            origin.far = origin.far or next(filter(None, (each.far for each in masks)), None)
            origin.masks = [each for each in masks if each.op is None]
            origin = self._register(origin)
            if self._heal(output, origin, where) and is_finite(output):
                return
            taint.setdefault(origin, ())
        self._set(output, taint, replace=_fills_its_storage(output))
        if self._kernels and not operation.facts.name.startswith(_ALLOCATING):
            self._kernels[-1].given |= taint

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
            function = next((k.name for k in reversed(self._kernels) if not k.only_results), "")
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
        if output.layout == torch.strided and not output.is_complex():
            bad = ~real_values(output).isfinite() if where is None else where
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
        origin.deliberate = _is_like_a_mask(tensor)
        origin.output = describe(tensor, source.argument or source.name or "tensor")
        origin.operands = [origin.output]
        if tensor.layout == torch.strided:
            origin.positions = _positions(~real_values(tensor).isfinite())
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
    output, *sources_read = (
        each.float() if each.itemsize == 1 else each for each in (output, *sources)
    )
    bad, nan = ~output.isfinite(), output.isnan()
    unexplained, kept = bad.clone(), []
    for original, source in zip(sources, sources_read, strict=True):
        try:
            source_bad = (~source.isfinite()).to(bad.device).expand_as(bad)
        except RuntimeError:  # Not every op that is tagged pointwise broadcasts.
            return sources, None, False, has_nan(output) and not any(map(has_nan, sources))
        if (source_bad & bad).any():
            kept.append(original)
            unexplained &= ~source_bad
            nan &= ~source.isnan().to(bad.device)
    fresh = bool(unexplained.any())
    return kept, unexplained if fresh else nan, fresh, bool(nan.any())


def _is_mask(origin: Origin, op: str) -> bool:
    """A -inf among other values, such as a mask with a position bias, shows by its use."""
    return origin.deliberate or (origin.only_negative and any(word in op for word in _MASKED))


def _is_like_a_mask(tensor: Tensor) -> bool:
    return not (has_nan(tensor) or real_values(tensor).nan_to_num(0.0, 0.0, 0.0).any())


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

"""The dispatch mode of a replay: it keeps the replay harmless, and knows where each op lies."""

import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node

from gradaudit import sites
from gradaudit.deadline import Deadline
from gradaudit.diagnose.isolation.copy_on_write import CopyOnWrite
from gradaudit.diagnose.replay.collectives import answer_locally
from gradaudit.diagnose.replay.exchange import Exchange, Exchanged
from gradaudit.hooks.operations import ASSERTING, harmless_call
from gradaudit.measure.transfer import is_on_a_device
from gradaudit.sites import Place, Stack
from gradaudit.tensors import nested
from gradaudit.torch_internals.compiler import traced_lines
from gradaudit.torch_internals.engine import (
    is_engine_call,
    next_node_number,
    node_number,
    running_node,
)
from gradaudit.torch_internals.kernels import (
    OpFacts,
    TorchDispatchMode,
    is_higher_order,
    op_facts,
    taking_a_generator,
)
from gradaudit.torch_internals.modes import in_fake_mode
from gradaudit.torch_internals.tensors import (
    storage_key,
    wraps_tensors,
)


class Operation(NamedTuple):
    op: Any
    facts: OpFacts
    args: Any
    kwargs: Any
    # Tensor arguments by name.
    inputs: list[tuple[str, Tensor]]
    written: list[Tensor]


class Position(NamedTuple):
    """Where a replay is. In backward, `place` is that of the forward op that is differentiated."""

    place: Place
    node: Node | None = None
    # The lines of a custom backward or of a hook.
    inside: Stack = ()


class Creation(NamedTuple):
    """Where in a replay an autograd node was made."""

    place: Place
    operation: int
    op: str = ""


def call_entry(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Frames outside this one belong to the agent, and the entry's own stack replaces them."""
    return function(*args, **kwargs)


class Tracer(TorchDispatchMode):
    # Such as flex attention and `cond`. Each counts as one kernel.
    supports_higher_order_operators = True

    def __init__(self, deadline: Deadline) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.deadline = deadline
        self.modules: Mapping[int, str] = {}
        self.entry_place = Place()
        self.entry_moment = 0
        # Collectives are answered as if the peers held other data than this rank.
        self.peers_differ = False
        # Where the peers replay too, and so give collectives their true results.
        self.exchange: Exchange | None = None
        self.entry_generator: torch.Generator | None = None
        # In the place of the CPU's global one, from which another thread may be drawing.
        self.generator = torch.Generator()
        self.creating_graph = False
        self.paused = False
        self.met_collective = self.guessed_collective = False
        self.used_own_generator = False
        self.operations = 0
        # What the running entry has computed.
        self.made: list[weakref.ref[Tensor]] = []
        # Where each autograd node was made, by its number.
        self.creations: dict[int, Creation] = {}
        self.own_storages: set[int] = set()
        # Gives the tensors that kernels add gradients into.
        self.written_gradients: Callable[[], Iterable[Tensor]] = tuple
        self._numbered = next_node_number()
        self._last_creation = Creation(Place(), 0)
        self._writes = CopyOnWrite()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Otherwise a compiled function that is first called here never compiles."""
        return True

    @property
    def wrote_outside(self) -> bool:
        return bool(self._writes.copies)

    def run(self, operation: Operation) -> Any:
        if operation.facts.name in ASSERTING and is_on_a_device(operation.args[0]):
            result = harmless_call(operation.op, operation.args, operation.kwargs)[0]
        elif operation.facts.random:
            result = self._draw(operation.op, operation.args, operation.kwargs)
        else:
            result = operation.op(*operation.args, **operation.kwargs)
        if not operation.written:
            shared = {storage_key(each) for _, each in operation.inputs}
            self.own_storages |= set(map(storage_key, nested.in_operation(result))) - shared
        return result

    def _draw(self, op: Any, args: Any, kwargs: Any) -> Any:
        first = next(iter(nested.in_operation(args)), None)
        device = kwargs.get("device") or (torch.device("cpu") if first is None else first.device)
        given = any(type(each) is torch.Generator for each in (*args, *kwargs.values()))
        if given or device.type != "cpu":
            return op(*args, **kwargs)
        if other := taking_a_generator(op):
            return other(*args, **(kwargs | {"generator": self.generator}))
        if "attention" in op_facts(op).name:  # On a CPU its fused kernel has no dropout.
            return op(*args, **kwargs)
        usual = torch.default_generator.get_state()
        try:
            torch.default_generator.set_state(self.generator.get_state())
            return op(*args, **kwargs)
        finally:
            self.generator.set_state(torch.default_generator.get_state())
            torch.default_generator.set_state(usual)

    def note_source(self, tensor: Tensor, *, argument: str = "", name: str = "") -> None:
        """A tensor that the replay starts from: an input, or a parameter or buffer."""

    def note_literal(self, tensor: Tensor) -> None:
        """A tensor that `torch.tensor` made from Python's numbers."""
        self.own_storages.add(storage_key(tensor))

    def note_sent(self, tensors: Iterable[Tensor]) -> None:
        """What this rank gives to a collective."""

    def note_guessed(self, tensors: Iterable[Tensor], sent: Iterable[Tensor] = ()) -> None:
        """Values that stand in for the result of a collective, made from what this rank sent."""

    def note_received(
        self, tensor: Tensor, sent: Tensor | None = None, theirs: bool = True
    ) -> None:
        """True values from other ranks, combined with `sent`. With `theirs`, those were bad."""

    def begin_function(self, function: type, given: list[Tensor]) -> None:
        """A custom autograd Function is called."""
        self.begin_node()
        with self.pausing():
            of_torch = function.__module__.startswith("torch.")
            self.begin_kernel(function.__name__, given, of_torch=of_torch)

    def begin_node(self) -> None:
        """The next autograd node is made by no operation that the tracer sees."""
        number = next_node_number()
        self.number_nodes()
        self._last_creation = self.creations[number] = Creation(
            self.position().place, self.operations
        )

    def end_function(self, outputs: list[Tensor]) -> None:
        with self.pausing():
            self.end_kernel(outputs)

    def begin_kernel(self, name: str, given: Iterable[Tensor], *, of_torch: bool = False) -> None:
        """A call begins that may write tensors where no dispatch mode sees it."""

    def end_kernel(self, results: Iterable[Tensor]) -> None:
        """That call has ended."""

    def seeing_kernels(self) -> AbstractContextManager[None]:
        """Inside it, what launches such kernels outside a Function is reported too."""
        return nullcontext()

    @contextmanager
    def opaque(self, name: str, tensors: list[Tensor]) -> Iterator[None]:
        """Around a kernel that may write any of its `tensors`. Its results can be added to them."""
        with self.pausing():
            self.begin_kernel(name, tensors)
            try:
                yield
            finally:
                self.end_kernel(tensors)

    @contextmanager
    def pausing(self) -> Iterator[None]:
        before, self.paused = self.paused, True
        try:
            yield
        finally:
            self.paused = before

    def before_backward(self, nodes: list[Node]) -> None:
        self.number_nodes()

    def close(self) -> None:
        self._writes.close()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if in_fake_mode():
            return func(*args, **kwargs)
        if is_higher_order(func):
            return self._higher_order(func, args, kwargs)
        if self.paused:
            with self._writes if self._writes.copies else nullcontext():
                return func(*args, **kwargs)
        self.deadline.check()
        self.operations += 1
        operation = _describe(func, args, kwargs)
        if next_node_number() > self._numbered or operation.written:
            self.number_nodes(operation)
        if any(map(wraps_tensors, types)):
            return NotImplemented  # It comes back as operations on the inner tensors.
        for tensor in () if operation.facts.reshapes_in_place else operation.written:
            self._protect(tensor)
        with self._writes if self._writes.copies or operation.facts.collective else nullcontext():
            return self._dispatch(operation)

    def _higher_order(self, func: Any, args: Any, kwargs: Any) -> Any:
        self.number_nodes()
        with self.opaque(func.__name__, tensors := nested.in_operation(args)):
            result = func(*args, **kwargs)
            tensors[:] = made = nested.in_operation(result)[:1]
        self.own_storages.update(map(storage_key, made))
        return result

    def _dispatch(self, operation: Operation) -> Any:
        func, (name, *_), args, kwargs, *_ = operation
        if operation.facts.collective:
            self.met_collective = True
            if self.exchange and (true := self.exchange.answer(name, args)):
                return self._exchanged(operation, true)
            answer = answer_locally(name, args, self._protect, self.peers_differ)
            self.guessed_collective |= bool(answer.guessed)
            self.note_sent(answer.sent or (answer.guessed if "reduce" in name else ()))
            self.note_guessed(answer.guessed, answer.sent)
            return answer.result
        if operation.facts.is_view:
            if name == "lift_fresh" and args[0].untyped_storage().resizable():
                self.note_literal(args[0])
            return self._note_made(func(*args, **kwargs))
        if isinstance(generator := kwargs.get("generator"), torch.Generator):
            self.used_own_generator |= generator is not self.entry_generator
        return self._note_made(self.run(operation))

    def _exchanged(self, operation: Operation, true: Exchanged) -> Tensor:
        result, sent = true.result, operation.args[0]
        self.own_storages.add(storage_key(result))
        self.note_received(result, sent, true.from_peers)
        if operation.written:
            self.note_received(sent.copy_(result), result, False)
        return operation.written[0] if operation.written else result

    def _note_made(self, result: Any) -> Any:
        self.made += map(weakref.ref, nested.in_operation(result))
        return result

    def _protect(self, tensor: Tensor) -> None:
        if storage_key(tensor) not in self.own_storages:
            self._writes.before_write(tensor)

    def number_nodes(self, operation: Operation | None = None) -> None:
        """An op's node is made just before it runs, and that of a write to a view just after."""
        end = next_node_number()
        numbers = range(self._numbered, end)
        self._numbered = end
        if operation is not None:
            creation = Creation(self.position().place, self.operations, operation.facts.name)
            differentiable = any(tensor.requires_grad for _, tensor in operation.inputs)
            if numbers and differentiable and torch.is_grad_enabled():
                self.creations.setdefault(end - 1, creation)
        for number in numbers:
            self.creations.setdefault(number, self._last_creation)
        if operation is not None:
            self._last_creation = creation

    def name_of(self, node: Node) -> str:
        """A write to a view has a node that names neither the op nor its derivative."""
        creation = self.creations.get(node_number(node))
        if "CopySlices" in node.name() and creation and creation.op:
            return f"{creation.op.title().replace('_', '')}Backward"
        return node.name()

    def position(self) -> Position:
        lines: list[sites.Line] = []
        module, recomputing = None, False
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and frame.f_code is not call_entry.__code__:
            if is_engine_call(frame.f_code):
                return self._position_in_backward(tuple(lines), module, recomputing)
            recomputing |= frame.f_code.co_filename.endswith("utils/checkpoint.py")
            if line := sites.line_of(frame):
                lines.append(line)
            lines += sites.lines_at(traced_lines(frame))
            if module is None:
                module = sites.module_of(frame, self.modules)
            frame = frame.f_back
        outer = self.entry_place
        return Position(Place((*lines, *outer.stack), outer.module if module is None else module))

    def _position_in_backward(
        self, lines: Stack, module: str | None, recomputing: bool
    ) -> Position:
        node = running_node()
        creation = self.creations.get(node_number(node)) if node else None
        outer = creation.place if creation else Place()
        if recomputing or (torch.is_grad_enabled() and not self.creating_graph):
            return Position(Place(lines + outer.stack, outer.module if module is None else module))
        return Position(outer, node, lines)


def _describe(op: Any, args: Any, kwargs: Any) -> Operation:
    facts = op_facts(op)
    inputs, written = [], []
    for index, argument in enumerate(facts.arguments):
        value = args[index] if index < len(args) else kwargs.get(argument.name)
        if isinstance(value, Tensor | list | tuple):
            for tensor in nested.in_operation(value):
                if argument.written:
                    written.append(tensor)
                if not argument.only_written:
                    inputs.append((argument.name, tensor))
    return Operation(op, facts, args, kwargs, inputs, written)

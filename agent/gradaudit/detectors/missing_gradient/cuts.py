"""Parameters whose value reaches the loss while their gradient cannot come back."""

import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradaudit import sites
from gradaudit.hooks.operations import READS
from gradaudit.sites import Place
from gradaudit.tensors import graph
from gradaudit.torch_internals.tensors import base_of, has_history

# Their gradient exists, and is zero everywhere.
_FLAT = frozenset({"round", "floor", "ceil", "trunc", "sign", "sgn"})
_FLAT_NODES = tuple(f"{name.title()}Backward" for name in _FLAT)
# Only their first argument gives values, and for some of them not even that.
_FIRST_ONLY = frozenset({"to", "type_as", "expand_as", "view_as", "reshape_as"})
_FROM_PYTHON = frozenset({"tensor", "as_tensor", "asarray", "new_tensor"})
CHECKPOINT = "a reentrant checkpoint"


class Cut(NamedTuple):
    op: str
    place: Place
    parameters: list[Tensor]


class Flow(NamedTuple):
    """The parameters behind a tensor, one bit each: by gradient, and through each cut."""

    live: int
    cuts: Mapping[int, int]


_NOTHING = Flow(0, {})


class Cuts:
    def __init__(
        self,
        parameters: Sequence[Tensor],
        place: Callable[[], Place],
        behind: Callable[[Tensor], Tensor] = lambda used: used,
    ) -> None:
        """`behind` gives one of `parameters` for the copy of it that forward uses."""
        self._behind = behind
        self._parameters = parameters
        self._positions = {id(each): index for index, each in enumerate(parameters)}
        self._place = place
        self._flows: dict[int, tuple[Any, Flow]] = {}
        self._sites: dict[tuple[str, sites.Line | None], int] = {}
        self._cuts: list[tuple[str, Place]] = []
        self._escaped: dict[int, int] = {}
        self._at_loss: dict[int, int] = {}
        self._reached = self._inside_function = 0

    def note(
        self, name: str, args: Any, inputs: Sequence[Tensor], outputs: Sequence[Tensor], result: Any
    ) -> None:
        if not torch.is_grad_enabled() or name.endswith("_like") or name.startswith("new_"):
            if name != "new_tensor":
                return
        flow = self._joined(inputs[:1] if name in _FIRST_ONLY else inputs)
        if name in _FROM_PYTHON and args:
            values = args[-1] if isinstance(args[-1], list | tuple) else args[-1:]
            flow = _join([flow, *(self._flow_of(each) for each in values[:64])])
        if flow is _NOTHING:
            return
        if name in READS:
            escaped = self._cut(name, flow)
            self._flows[id(result)] = (lambda: result, escaped)
            if name in (
                "numpy",
                "__array__",
            ):  # `from_numpy` is not intercepted, so the flow is lost.
                self._escaped = dict(_join([Flow(0, self._escaped), escaped]).cuts)
        differentiable = name.rstrip("_") not in _FLAT
        for output in outputs:
            if id(output) not in self._positions:
                kept = output.requires_grad and differentiable and has_history(output)
                self._set(output, flow if kept else self._cut(name, flow))
                in_place = bool(inputs) and output is inputs[0]
                if in_place and (base := base_of(output)) is not None:
                    self._set(base, _join([self._flow_of(base), self._flow_of(output)]))

    def trust(self, tensors: Iterable[Tensor]) -> None:
        """Parameters that are used where the audit cannot see are never blamed."""
        for tensor in tensors:
            self._reached |= self._bit_of(tensor)

    def note_inside_function(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            self._inside_function |= self._bit_of(tensor) * tensor.requires_grad

    def function_ended(
        self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], is_checkpoint: bool
    ) -> None:
        """Its backward may give a gradient to whatever it has used, if it has a backward."""
        used, self._inside_function = self._inside_function, 0
        if not (is_checkpoint and torch.is_grad_enabled()) or any(y.requires_grad for y in outputs):
            self._reached |= used
        elif used:
            flow = self._cut(CHECKPOINT, _join([Flow(used, {}), self._joined(inputs)]))
            for output in outputs:
                self._set(output, flow)

    def pass_through(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        if (flow := self._joined(inputs)) is not _NOTHING:
            for output in outputs:
                if self._flow_of(output) is _NOTHING:
                    self._set(output, flow if output.requires_grad else Flow(0, flow.cuts))

    def note_backward(self, roots: Sequence[Tensor]) -> None:
        nodes = graph.nodes_behind(roots, lambda node: not node.name().startswith(_FLAT_NODES))
        self.trust(graph.leaves_of(nodes))
        flows = [Flow(0, self._at_loss), Flow(0, self._escaped), self._joined(roots)]
        self._at_loss = dict(_join(flows).cuts)

    def found(self, among: Iterable[Tensor] | None = None) -> list[Cut]:
        """Each cut that left parameters with no gradient, a `detach` before other kinds."""
        wanted = -1 if among is None else sum(set(map(self._bit_of, among)))
        wanted &= ~self._reached
        cuts = []
        for index in sorted(self._at_loss, key=lambda i: (self._cuts[i][0] != "detach", i)):
            if bits := self._at_loss[index] & wanted:
                wanted &= ~bits
                parameters = [each for each in self._parameters if self._bit_of(each) & bits]
                cuts.append(Cut(*self._cuts[index], parameters))
        return cuts

    def stop_following(self) -> None:
        self._flows.clear()

    def _cut(self, name: str, flow: Flow) -> Flow:
        if not flow.live:
            return flow
        key = (name, next(filter(None, map(sites.line_of, sites.frames())), None))
        if key not in self._sites:
            self._sites[key] = len(self._cuts)
            self._cuts.append((name.strip("_"), self._place()))
        return _join([Flow(0, flow.cuts), Flow(0, {self._sites[key]: flow.live})])

    def _bit_of(self, value: Any) -> int:
        position = self._positions.get(id(value))
        if position is None and type(value) is torch.nn.Parameter:
            position = self._positions.get(id(self._behind(value)))
        return 0 if position is None else 1 << position

    def _flow_of(self, value: Any) -> Flow:
        if bit := self._bit_of(value):
            return Flow(bit, _NOTHING.cuts) if value.requires_grad else _NOTHING
        known = self._flows.get(id(value))
        return known[1] if known is not None and known[0]() is value else _NOTHING

    def _joined(self, tensors: Iterable[Tensor]) -> Flow:
        return _join(map(self._flow_of, tensors))

    def _set(self, tensor: Tensor, flow: Flow) -> None:
        if id(tensor) not in self._positions and not isinstance(tensor, torch.nn.Parameter):
            self._flows[id(tensor)] = (weakref.ref(tensor), flow)


def _join(flows: Iterable[Flow]) -> Flow:
    joined = _NOTHING
    for flow in flows:
        if joined is _NOTHING:
            joined = flow
        elif flow is not _NOTHING:
            cuts = joined.cuts or flow.cuts
            if flow.cuts and flow.cuts is not cuts:
                cuts = {**cuts, **{key: bits | cuts.get(key, 0) for key, bits in flow.cuts.items()}}
            joined = Flow(joined.live | flow.live, cuts)
    return joined

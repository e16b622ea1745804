"""Values that are gathered or summed over ranks, whose gradient never goes back to the others.

That is right, but for a common factor, if every rank computes the same loss from them and from
nothing else.
"""

import functools
import math
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.graph import Node

from gradaudit.detectors.base.context import Context
from gradaudit.detectors.base.deep import Operation, WholeCall
from gradaudit.detectors.base.detector import Backward
from gradaudit.detectors.wrong_gradient.check import Check, Flaw
from gradaudit.detectors.wrong_gradient.peers import MOST_RANKS, Notes
from gradaudit.detectors.wrong_gradient.rescaled_parts import parts_beside
from gradaudit.hooks.route import handle
from gradaudit.model.audited import AuditedModel
from gradaudit.sites import Place
from gradaudit.torch_internals.collectives import collectives_in_all_groups
from gradaudit.torch_internals.tensors import node_of

_GATHERS = ("all_gather", "all_gather_into_tensor", "all_gather_single")
_SAME = 1e-3


@dataclass(eq=False)
class _Gather:
    model: AuditedModel
    step: int
    place: Place
    ranks: Sequence[int]
    is_sum: bool
    parameters: list[str] = field(default_factory=list)
    # The custom Function that it lies in, whose backward has not sent anything back.
    function: str = ""
    notes: Notes | None = None
    # The first operation that has used the gathered values with gradients on, and the norm of the
    # gradient that its result has got. It is the same on all ranks if their loss is.
    signature: float | None = None
    # The parameters whose gradient does not all pass through a gather.
    beside: list[str] = field(default_factory=list)
    # Its Function multiplies the gradient, which makes up for the average.
    is_scaled_up: bool = False

    @property
    def name(self) -> str:
        return "all_reduce" if self.is_sum else "all_gather"


class Gathers(Check):
    name = "gathers"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        # By the id of each tensor that holds gathered values, or that is computed from such.
        self._carriers: dict[int, tuple[weakref.ref[Tensor], _Gather]] = {}
        self._inside_function: _Gather | None = None
        # Where gathered values have entered the graph of the coming backward.
        self._entries: dict[Node, _Gather] = {}
        # The script multiplies something that has a gradient by these numbers.
        self._factors: set[float] = set()
        self._waiting: list[_Gather] = []
        self._count = 0

    def audit_ended(self) -> None:
        super().audit_ended()
        self._carriers, self._entries, self._factors, self._count = {}, {}, set(), 0
        self._judge()

    before_exit = audit_ended

    def after_operation(self, operation: Operation, outputs: list[Tensor], result: Any) -> None:
        if self.audit is None:
            return
        if self._entries and "mul" in operation.name and any(x.requires_grad for x in outputs):
            self._factors.update(each for each in operation.args if isinstance(each, int | float))
        if operation.name in _GATHERS and len(operation.inputs) > 1:
            self._note_gather(operation, is_sum=False)
        elif operation.name == "all_reduce" and _sums_a_gradients_source(operation):
            self._note_gather(operation, is_sum=True)
        elif self._carriers and torch.is_grad_enabled() and operation.name != "detach":
            known = (self._carriers.get(id(each)) for each in operation.inputs)
            gather = next((each[1] for each in known if each and each[0]() is not None), None)
            for output in outputs if gather else ():
                self._follow(output, gather)  # type: ignore[arg-type]

    def _note_gather(self, operation: Operation, *, is_sum: bool) -> None:
        assert self.audit is not None
        own, given = operation.inputs[-1], (*operation.args, *operation.kwargs.values())
        group = next((each for each in given if isinstance(each, dist.ProcessGroup)), None)
        ranks = dist.get_process_group_ranks(group)
        if len(ranks) == 1:
            return
        gather = _Gather(self.audit.model, self.audit.step, self.audit.place(), ranks, is_sum)
        if self.audit.inside_function:
            self._inside_function = gather
        elif own.requires_grad and torch.is_grad_enabled():
            gather.parameters = self.names_behind(node_of(own))
            for each in [own] if is_sum else operation.written:
                self._follow(each, gather)

    def _follow(self, tensor: Tensor, gather: _Gather) -> None:
        """Until a result has a gradient, which is then watched."""
        if not tensor.is_floating_point():
            return
        if tensor.requires_grad:
            tensor.register_hook(self._hook(self._note_gradient, gather))
            if (node := node_of(tensor)) is not None:
                self._entries[node] = gather
        else:
            self._carriers[id(tensor)] = weakref.ref(tensor), gather

    def whole_call_ended(self, call: WholeCall, outputs: list[Tensor]) -> None:
        gather, self._inside_function = self._inside_function, None
        node = node_of(outputs[0]) if outputs else None
        if gather is None or node is None or not call.is_function or call.is_checkpoint:
            return
        gather.function, gather.parameters = call.owner.__name__, self.names_behind(node)
        gather.place, before = self.audit.place() if self.audit else gather.place, [0]
        self._entries[node] = gather

        def began(_gradients: Any) -> None:
            before[0] = collectives_in_all_groups()

        def ended(produced: Sequence[Tensor | None], received: Sequence[Tensor | None]) -> None:
            if collectives_in_all_groups() > before[0]:
                self.passed()
            else:
                gather.is_scaled_up = _norm(produced) > 1.01 * _norm(received)
                self._note_gradient(gather, *(each for each in received if each is not None))

        node.register_prehook(self._hook(began))
        node.register_hook(self._hook(ended))

    def _hook(self, function: Any, *args: Any) -> Any:
        return functools.partial(handle, self.guarded, function, *args)

    def _note_gradient(self, gather: _Gather, *gradients: Tensor) -> None:
        if gather.signature is None and gradients and gather.parameters:
            gather.signature = _norm(gradients)
            subject = f"gather/{gather.model.key}/{gather.step}/{self._count}"
            gather.notes, self._count = Notes.of(self.context, subject), self._count + 1
            if gather.notes and gather.notes.rank in gather.ranks[:MOST_RANKS]:
                gather.notes.leave(gather.signature)
                self._waiting = [*self._waiting[-15:], gather]

    def before_backward(self, backward: Backward) -> None:
        self._carriers.clear()
        entries, factors, self._entries, self._factors = self._entries, self._factors, {}, set()
        averaged = [x for x in entries.values() if _is_averaged(x) and len(x.ranks) not in factors]
        beside = self.names_of(parts_beside(backward.roots, entries)) if averaged else []
        for gather in averaged:
            gather.beside = beside

    def _judge(self) -> None:
        waiting, self._waiting = self._waiting, []
        for gather in waiting:
            norms = gather.notes and gather.notes.read(gather.ranks[:MOST_RANKS])
            if not norms:
                self._waiting.append(gather)
            elif math.isfinite(sum(norms)) and max(norms) - min(norms) > _SAME * max(norms):
                self._report_dropped(gather)
            elif math.isfinite(sum(norms)) and gather.beside and not gather.is_scaled_up:
                self._report_rescaled(gather)
            else:
                self.passed()

    def _report_rescaled(self, gather: _Gather) -> None:
        """A temperature by itself only has a rate of its own, which many recipes live with."""
        count, parameters = len(gather.ranks), gather.model.network.parameters
        scalars = all(
            name in parameters and parameters[name].numel() == 1 for name in gather.beside
        )
        self.report(
            Flaw(
                model=gather.model,
                step=gather.step,
                place=gather.place,
                severity="info" if scalars else "warning",
                summary=f"the gradient through an {gather.name} is 1/{count} of what it should be,"
                " and the rest is whole",
                why="Every rank computes the same loss from these values and sends back only its"
                f" own share, which is then averaged. Some of the gradient of {gather.beside[0]}"
                " does not take that way, and is not divided.",
                fix=f"Use `torch.distributed.nn.{gather.name}`, whose backward sums over ranks.",
                size=1 - 1 / count,
                op=gather.function,
                parameters=gather.parameters,
            )
        )

    def _report_dropped(self, gather: _Gather) -> None:
        others, name = len(gather.ranks) - 1, gather.name
        self.report(
            Flaw(
                model=gather.model,
                step=gather.step,
                place=gather.place,
                summary=f"an {name} drops the gradient from the other ranks' losses",
                why=f"Each rank has a loss of its own, and these values take part in all"
                f" {others + 1} of them. The gradient of {others} never comes back.",
                fix=f"Use `torch.distributed.nn.{name}`, whose backward sums over the ranks. To"
                " stop the gradient on purpose, call `detach()` first.",
                size=others / (others + 1),
                op=gather.function,
                parameters=gather.parameters,
                notes=["The size is the share of the terms that are lost, and was not measured."],
            )
        )


def _norm(gradients: Sequence[Tensor | None]) -> float:
    return math.hypot(*(float(x.detach().float().norm()) for x in gradients if x is not None))


def _is_averaged(gather: _Gather) -> bool:
    """Whether a wrapper averages the gradients of just these ranks."""
    backend = gather.model.backend
    averages = backend.wrapper_name and not backend.values_cross_ranks
    return bool(averages) and sorted(backend.ranks) == sorted(gather.ranks)


def _sums_a_gradients_source(operation: Operation) -> bool:
    """A maximum only steadies a softmax, and what a Function sums may be a mere statistic."""
    reduction = operation.kwargs.get("op", dist.ReduceOp.SUM)
    learns = torch.is_grad_enabled() and operation.inputs[-1].requires_grad
    return learns and reduction in (dist.ReduceOp.SUM, dist.ReduceOp.AVG)

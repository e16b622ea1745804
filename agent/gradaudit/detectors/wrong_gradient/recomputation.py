"""A checkpoint whose second forward, in backward, gives other values than its first."""

import functools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gradaudit.detectors.base.context import Context
from gradaudit.detectors.base.deep import Operation, WholeCall
from gradaudit.detectors.wrong_gradient.check import Check, Flaw, percent
from gradaudit.detectors.wrong_gradient.sketches import difference
from gradaudit.hooks.route import handle
from gradaudit.model.audited import AuditedModel
from gradaudit.record.held_values import is_plain
from gradaudit.sites import Place
from gradaudit.torch_internals.engine import is_custom, running_node
from gradaudit.torch_internals.saved import is_of_a_checkpoint
from gradaudit.torch_internals.tensors import is_freed, node_of, reserve_storage_key, storage_key

_SAMPLED = 509
# Kernels that add in any order differ by a few roundings.
_LEAST_DIFFERENCE, _ROUNDINGS = 0.02, 8
_FIRST_RESULTS = "gradaudit first results"


@dataclass(eq=False)
class _First:
    """Some values of a tensor of the first forward."""

    model: AuditedModel
    step: int
    place: Place
    shape: torch.Size
    values: Tensor
    storage: int
    reservation: object
    # It was written after it was saved, which is another detector's to report.
    written: bool = False


class Recomputation(Check):
    name = "recomputation"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._by_storage: dict[int, list[weakref.ref[_First]]] = {}

    def audit_ended(self) -> None:
        super().audit_ended()
        self._by_storage.clear()

    def saving_hooks(self, hooks: Any) -> None:
        """Those of a checkpoint that is not reentrant: they unpack a tensor by recomputing it."""
        if self.audit is None or not is_of_a_checkpoint(hooks):
            return
        pack, unpack, place = hooks.pack_hook, hooks.unpack_hook, self.audit.place()

        def pack_and_sample(tensor: Tensor) -> Any:
            return pack(tensor), self._safely(self._sample, tensor, place)

        def unpack_and_compare(packed: Any) -> Any:
            tensor = unpack(packed[0])
            if packed[1] is not None:
                self._safely(self._compare, packed[1], tensor)
            return tensor

        hooks.pack_hook, hooks.unpack_hook = pack_and_sample, unpack_and_compare

    def _safely(self, function: Callable[..., Any], *args: Any) -> Any:
        return handle(functools.partial(self.guarded, function), *args)

    def before_operation(self, operation: Operation) -> None:
        for tensor in operation.written if self._by_storage else ():
            for first in filter(
                None, (each() for each in self._by_storage.get(storage_key(tensor), ()))
            ):
                first.written = True

    def whole_call_ended(self, call: WholeCall, outputs: list[Tensor]) -> None:
        """A reentrant one will call backward on its results, once it has recomputed them."""
        node = node_of(outputs[0]) if outputs and call.is_checkpoint else None
        if self.audit and node and is_custom(node):
            place = self.audit.place()
            metadata: Any = node.metadata
            learning = (each for each in outputs if each.requires_grad)
            metadata[_FIRST_RESULTS] = [self._sample(each, place) for each in learning]

    def nested_backward(self, roots: Sequence[Tensor]) -> None:
        metadata: Any = getattr(running_node(), "metadata", {})
        firsts = metadata.get(_FIRST_RESULTS, ())
        for first, again in zip(firsts, roots, strict=True) if len(firsts) == len(roots) else ():
            if first is not None:
                first.written = False
                self._compare(first, again)

    def _sample(self, tensor: Tensor, place: Place) -> _First | None:
        wanted = is_plain(tensor) and (tensor.is_floating_point() or tensor.dtype == torch.bool)
        if self.audit is None or not wanted or tensor.ndim == 0 or not tensor.numel():
            return None
        where = self.audit.model, self.audit.step, place, tensor.shape
        first = _First(*where, _some_of(tensor), storage_key(tensor), reserve_storage_key(tensor))
        self._by_storage.setdefault(first.storage, []).append(weakref.ref(first))
        return first

    def _compare(self, first: _First, again: Tensor) -> None:
        recomputed = is_plain(again) and storage_key(again) != first.storage
        if first.written or not recomputed or again.shape != first.shape or is_freed(again):
            return
        size = difference(_some_of(again), first.values)
        rounding = torch.finfo(again.dtype).eps if again.is_floating_point() else 0
        if not size > max(_LEAST_DIFFERENCE, _ROUNDINGS * rounding):
            self.passed()
            return
        self.report(
            Flaw(
                model=first.model,
                step=first.step,
                place=first.place,
                severity="error",
                summary=f"a checkpoint recomputes values {percent(size)} off its forward's",
                why="Backward differentiates the second run, and the loss came from the first.",
                fix="Leave `preserve_rng_state` on, and let the checkpointed code read no state"
                " that changes before backward: a generator of its own, a counter, a cache.",
                size=size,
                parameters=self.names_behind(running_node()),
            )
        )


def _some_of(tensor: Tensor) -> Tensor:
    """A fused kernel may leave padding in what it saves, which can hold anything but is rare."""
    count = tensor.numel()
    at = torch.arange(min(count, _SAMPLED), device=tensor.device) * (count // _SAMPLED or 1)
    at += at // max(1, count // _SAMPLED) % max(1, count // _SAMPLED)
    return tensor.detach()[torch.unravel_index(at, tensor.shape)].float().nan_to_num(0, 0, 0)

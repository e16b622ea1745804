"""One step's norms by layer. Nothing here waits for the device, or runs code for each tensor."""

import itertools
import math
import operator
from array import array
from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from gradaudit.measure.readings import Readings
from gradaudit.measure.transfer import gather
from gradaudit.model.network import Network
from gradaudit.torch_internals.tensors import foreach_norm, has_plain_values, is_dtensor, local_part

_MOST_LAYERS = 1024
# An update's size is estimated from about this many values of each tensor, of this many at most.
_COMPARED_VALUES = 256
_COMPARED_TENSORS = 2048
_GRADIENT = operator.attrgetter("grad")
_KIND = operator.attrgetter("__class__", "layout")
_ITEMSIZE = operator.attrgetter("itemsize")


def layers_of(network: Network) -> dict[str, list[Tensor]]:
    """By the module that owns them, or by one further up where those are too many."""
    paths = {name: name.split(".")[:-1] for name in network.parameters}
    depth = max(map(len, paths.values()), default=0)
    while len({tuple(each[:depth]) for each in paths.values()}) > _MOST_LAYERS:
        depth -= 1
    layers = defaultdict(list)
    for name, parameter in network.parameters.items():
        layers[".".join(paths[name][:depth])].append(parameter)
    return dict(layers)


class Plan:
    """Which values of a model are sampled. It holds for as long as the weights stay in place."""

    def __init__(self, layers: Sequence[Sequence[Tensor]]) -> None:
        self.count = len(layers)
        self._all = [each for layer in layers for each in layer]
        self._sharded = any(map(is_dtensor, self._all))
        self._addresses = self._addresses_now()
        found = [
            (number, each)
            for number, layer in enumerate(layers)
            for each in layer
            if not is_lazy(each) and _is_ordinary(local_part(each))
        ]
        self.parameters, self.layers = [each for _, each in found], [n for n, _ in found]
        self.weights = [local_part(each).detach() for each in self.parameters]
        compared = list(range(len(found)))
        if len(found) > _COMPARED_TENSORS:
            # An odd stride does not take only the weights or only the biases.
            runs = (list(run) for _, run in itertools.groupby(compared, self.layers.__getitem__))
            most = _COMPARED_TENSORS // self.count
            compared = [at for run in runs for at in run[:: len(run) // most | 1]]
        compared = sorted(compared, key=lambda at: _kind_of(self.weights[at]))
        self.parts = [_part_of(self.weights[at]) for at in compared]
        self._runs = [list(run) for _, run in itertools.groupby(self.parts, _kind_of)]
        self._lengths = [list(map(len, run)) for run in self._runs]
        self.part_layers = [self.layers[at] for at in compared]

    def _addresses_now(self) -> list[int]:
        if any(map(isinstance, self._all, itertools.repeat(torch.nn.UninitializedParameter))):
            return []
        return list(
            map(Tensor.data_ptr, map(local_part, self._all) if self._sharded else self._all)
        )

    def copy_of_parts(self) -> list[Tensor]:
        """One flat tensor for each dtype and device."""
        return list(map(torch.cat, self._runs))

    def split(self, flat: Sequence[Tensor]) -> list[Tensor]:
        return list(
            itertools.chain.from_iterable(map(Tensor.split_with_sizes, flat, self._lengths))
        )

    def still_holds(self) -> bool:
        return bool(self._addresses) and self._addresses_now() == self._addresses


def _part_of(weight: Tensor) -> Tensor:
    """A flat view of some of its values."""
    values = weight.permute(sorted(range(weight.ndim), key=lambda d: -weight.stride()[d]))
    while not values.is_contiguous():
        values = values[len(values) // 2]
    return values.view(-1)[:: values.numel() // _COMPARED_VALUES | 1]


def _kind_of(tensor: Tensor) -> str:
    return f"{tensor.dtype} {tensor.device}"


class Sample:
    """Taken in three goes: after backward, before the update and after it."""

    def __init__(self, plan: Plan, step: int, device: torch.device) -> None:
        self.step = step
        self.rate = self.loss_scale = math.nan
        self._plan = plan
        self._device = device
        self._output_dtypes: list[torch.dtype] = []
        self._before: Sequence[Tensor] = ()
        # By what they are: the layer of each number, and the numbers.
        self._norms: dict[str, tuple[Sequence[int], Tensor]] = {}
        self._read: dict[str, Sequence[float]] = {}
        self._measure("weight", plan.layers, plan.weights)

    @property
    def updated(self) -> bool:
        return "change" in self._norms

    def after_backward(self, loss: Tensor | None) -> None:
        layers, gradients = self._plan.layers, list(map(_GRADIENT, self._plan.parameters))
        present = list(map(operator.is_not, gradients, itertools.repeat(None)))
        layers = list(itertools.compress(layers, present))
        gradients = list(itertools.compress(gradients, present))
        if set(map(_KIND, gradients)) != {(Tensor, torch.strided)}:
            pairs = zip(layers, map(local_part, gradients), strict=True)
            kept = [(layer, each) for layer, each in pairs if _is_ordinary(each)]
            layers, gradients = [layer for layer, _ in kept], [each for _, each in kept]
        self._measure("gradient", layers, gradients)
        if loss is not None:
            self._norms["loss"] = [0], gather([loss.reshape(())], self._device)

    def keep_outputs(self, seen: Sequence[tuple[int, Tensor]]) -> None:
        if seen:
            self._output_dtypes = [each.dtype for _, each in seen]
            largest = gather([each for _, each in seen], self._device)
            self._norms["output"] = [layer for layer, _ in seen], largest

    def before_update(self) -> None:
        if not self._before and self._plan.parts and self._plan.still_holds():
            self._before = self._plan.copy_of_parts()

    def after_update(self) -> None:
        if self._before:
            plan = self._plan
            changes = list(map(torch.sub, plan.copy_of_parts(), self._before))
            self._measure("change", plan.part_layers, plan.split(changes))
            self._measure("changed", plan.part_layers, plan.split(self._before))

    def _measure(self, name: str, layers: Sequence[int], tensors: Sequence[Tensor]) -> None:
        if tensors:
            narrow = max(map(_ITEMSIZE, tensors)) < 4
            norms = foreach_norm(tensors, 2, dtype=torch.float32 if narrow else None)
            self._norms[name] = layers, gather(norms, self._device).detach()

    def send(self, readings: Readings, then: Callable[[], object]) -> None:
        """Ask for its numbers on the host. `then` may call `numbers` and `outputs`."""
        self._before, names = (), list(self._norms)

        def deliver(read: list[bytes]) -> None:
            self._read = {name: array("f", data) for name, data in zip(names, read, strict=True)}
            then()

        readings.ask([self._norms[name][1].float() for name in names], deliver)

    def numbers(self) -> list[float]:
        names = ("gradient", "weight", "change", "changed")
        gradients, weights, changes, changed = map(self._by_layer, names)
        scale = 1.0 if math.isnan(self.loss_scale) else self.loss_scale
        numbers: list[float] = []
        for gradient, weight, change, size in zip(
            gradients, weights, changes, changed, strict=True
        ):
            numbers += (gradient / scale, weight, change / size if size else math.nan)
        loss = self._read["loss"][0] / scale if "loss" in self._read else math.nan
        return [*numbers, loss, self.rate, self.loss_scale]

    def outputs(self) -> dict[int, tuple[float, torch.dtype]]:
        """By layer, the largest magnitude and its dtype."""
        if "output" not in self._read:
            return {}
        calls = zip(
            self._norms["output"][0], self._read["output"], self._output_dtypes, strict=True
        )
        return {
            layer: (size, dtype) for layer, size, dtype in sorted(calls, key=operator.itemgetter(1))
        }

    def _by_layer(self, name: str) -> list[float]:
        norms = [math.nan] * self._plan.count
        seen = set()
        for layer, norm in (
            zip(self._norms[name][0], self._read[name], strict=True) if name in self._read else ()
        ):
            norms[layer] = math.hypot(norms[layer], norm) if layer in seen else norm
            seen.add(layer)
        return norms


def _is_ordinary(tensor: Tensor) -> bool:
    dense = tensor.layout == torch.strided and has_plain_values(tensor)
    numbers = dense and tensor.is_floating_point() and tensor.itemsize > 1
    # A sharding wrapper may have freed the memory and left the shape.
    return numbers and tensor.numel() > 0 and tensor.untyped_storage().nbytes() > 0

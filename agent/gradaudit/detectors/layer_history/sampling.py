"""One step's norms by layer. Nothing here waits for the device."""

import ctypes
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from gradaudit.measure.measurement import gather
from gradaudit.model.network import Network
from gradaudit.torch_internals.tensors import foreach_norm, has_plain_values, local_part

_MOST_LAYERS = 1024
# An update's size is estimated from about this many values of each tensor, of this many at most.
_COMPARED_VALUES = 256
_COMPARED_TENSORS = 2048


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


class Sample:
    """Taken in three goes: after backward, before the update and after it."""

    def __init__(self, layers: Sequence[Sequence[Tensor]], step: int, device: torch.device) -> None:
        self.step = step
        self.rate = self.loss_scale = math.nan
        self._count = len(layers)
        self._device = device
        self._parameters = [
            (number, each)
            for number, layer in enumerate(layers)
            for each in layer
            if not is_lazy(each) and _is_ordinary(local_part(each))
        ]
        self._output_dtypes: list[torch.dtype] = []
        self._before: list[tuple[int, Tensor, Tensor]] = []
        # By what they are: the layer of each number, and the numbers on their way to the host.
        self._norms: dict[str, tuple[list[int], Tensor]] = {}
        self._measure("weight", [(n, local_part(each)) for n, each in self._parameters])

    @property
    def updated(self) -> bool:
        return "change" in self._norms

    def after_backward(self, loss: Tensor | None, loss_scale: float | None) -> None:
        self.loss_scale = loss_scale or math.nan
        gradients = [(n, local_part(p.grad)) for n, p in self._parameters if p.grad is not None]
        self._measure("gradient", [each for each in gradients if _is_ordinary(each[1])])
        if loss is not None:
            self._keep("loss", [0], [loss.reshape(())])

    def keep_outputs(self, seen: Sequence[tuple[int, Tensor]]) -> None:
        if seen:
            self._output_dtypes = [each.dtype for _, each in seen]
            self._keep("output", [layer for layer, _ in seen], [each for _, each in seen])

    def before_update(self) -> None:
        if self._before:  # Several optimizers share the step.
            return
        for number, parameter in self._compared():
            if not _is_ordinary(weight := local_part(parameter).detach()):
                continue
            if weight.is_contiguous():
                part = weight.view(-1)[:: weight.numel() // _COMPARED_VALUES | 1]
            else:
                part = weight[len(weight) // 2]
            self._before.append((number, part, part.clone()))

    def _compared(self) -> Iterator[tuple[int, Tensor]]:
        most = _COMPARED_TENSORS // max(1, self._count)
        for _, run in itertools.groupby(self._parameters, lambda each: each[0]):
            layer = list(run)
            crowded = len(self._parameters) > _COMPARED_TENSORS
            # An odd stride does not take only the weights or only the biases.
            yield from layer[:: len(layer) // most | 1] if crowded else layer

    def after_update(self) -> None:
        changes = [(number, now - then) for number, now, then in self._before]
        self._measure("change", changes)
        self._measure("changed", [(number, then) for number, _, then in self._before])

    def _measure(self, name: str, tensors: list[tuple[int, Tensor]]) -> None:
        if tensors:
            values = [each for _, each in tensors]
            narrow = all(each.itemsize < 4 for each in values)
            with torch.no_grad():
                norms = foreach_norm(values, torch.float32 if narrow else None)
            self._keep(name, [number for number, _ in tensors], norms)

    def _keep(self, name: str, layers: list[int], scalars: Sequence[Tensor]) -> None:
        self._norms[name] = layers, gather(scalars, self._device).to("cpu", non_blocking=True)

    def numbers(self) -> list[float]:
        """Call it after the next step's measurement, which has waited for the copies."""
        gradient, weight, change, changed = map(
            self._by_layer, ("gradient", "weight", "change", "changed")
        )
        scale = 1.0 if math.isnan(self.loss_scale) else self.loss_scale
        numbers: list[float] = []
        for layer in range(self._count):
            ratio = change[layer] / changed[layer] if changed[layer] else math.nan
            numbers += (gradient[layer] / scale, weight[layer], ratio)
        loss = self._read("loss")[0] / scale if "loss" in self._norms else math.nan
        return [*numbers, loss, self.rate, self.loss_scale]

    def outputs(self) -> dict[int, tuple[float, torch.dtype]]:
        """By layer, the largest magnitude and its dtype. Call it when `numbers` may be."""
        if "output" not in self._norms:
            return {}
        calls = zip(
            self._norms["output"][0], self._read("output"), self._output_dtypes, strict=True
        )
        return {layer: (size, dtype) for layer, size, dtype in sorted(calls, key=lambda x: x[1])}

    def _by_layer(self, name: str) -> list[float]:
        norms = defaultdict(list)
        if name in self._norms:
            for layer, norm in zip(self._norms[name][0], self._read(name), strict=True):
                norms[layer].append(norm)
        return [math.hypot(*norms[n]) if n in norms else math.nan for n in range(self._count)]

    def _read(self, name: str) -> list[float]:
        on_host = self._norms[name][1]
        kind = ctypes.c_double if on_host.itemsize == 8 else ctypes.c_float
        return list((kind * on_host.numel()).from_address(on_host.data_ptr()))


def _is_ordinary(tensor: Tensor) -> bool:
    dense = tensor.layout == torch.strided and has_plain_values(tensor)
    numbers = dense and tensor.is_floating_point() and tensor.itemsize > 1
    # A sharding wrapper may have freed the memory and left the shape.
    return numbers and tensor.numel() > 0 and tensor.untyped_storage().nbytes() > 0

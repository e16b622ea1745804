"""The largest magnitude that each layer puts out in one step. Nothing here waits for the device."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook
from torch.utils.hooks import RemovableHandle

from gradaudit.measure.measurement import largest_of
from gradaudit.model.network import Network
from gradaudit.torch_internals.compiler import never_compile
from gradaudit.torch_internals.modes import in_transform, no_dispatch_modes, no_function_modes

# A recurrent cell or a rollout calls a layer without end.
_CALLS_PER_LAYER = 4


class Outputs:
    """It listens through one global hook, which leaves nothing in a module for a copy to take."""

    def __init__(self, network: Network, layers: Sequence[str]) -> None:
        numbers = {name: number for number, name in enumerate(layers)}
        paths = network.module_paths()
        self._layer_of = {key: numbers[path] for key, path in paths.items() if path in numbers}
        self._room = _CALLS_PER_LAYER * len(layers)
        self._hook: RemovableHandle | None = None
        # Each is a layer's number and the largest magnitude of one call, in the output's dtype.
        self.seen: list[tuple[int, Tensor]] = []

    def listen(self, guarded: Callable[..., object]) -> None:
        def hook(module: nn.Module, _args: Any, output: Any) -> None:
            if not torch.compiler.is_compiling():
                guarded(self._note, module, output)

        if self._hook is None and len(self.seen) < self._room:
            never_compile(hook, nor_callees=True)
            self._hook = register_module_forward_hook(hook)

    def stop(self) -> None:
        if self._hook is not None:
            self._hook.remove()
            self._hook = None

    def _note(self, module: nn.Module, output: Any) -> None:
        layer = self._layer_of.get(id(module))
        output = output[0] if type(output) is tuple and output else output
        if layer is None or type(output) is not Tensor or len(self.seen) >= self._room:
            return
        with no_function_modes(), no_dispatch_modes():
            dense = output.layout == torch.strided and not (output.is_nested or output.is_meta)
            numbers = output.is_floating_point() and output.itemsize > 1 and output.numel()
            if dense and numbers and not in_transform():
                self.seen.append((layer, largest_of(output.detach())))

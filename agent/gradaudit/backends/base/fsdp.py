"""What FSDP1 and FSDP2 have in common: they reduce each unit's gradients as backward leaves it."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from gradaudit import sites
from gradaudit.backends.base.sharded import Sharded
from gradaudit.guard import guard
from gradaudit.hooks.events import Reaction
from gradaudit.measure.measurement import Scan, joint_norm
from gradaudit.model.backend import CopyOf
from gradaudit.model.network import Network, trainable
from gradaudit.tensors import nested
from gradaudit.torch_internals.modules import plain_name


class FSDP(Sharded):
    wrapper_name = "FSDP"
    # How many ranks have each shard.
    replicas = 1
    # By root, the names of the parameters that have trained. A script may train them in turns.
    _trained: ClassVar["WeakKeyDictionary[nn.Module, set[str]]"] = WeakKeyDictionary()

    def __init__(self, root: nn.Module, ranks: Sequence[int], device: torch.device) -> None:
        named, trained = dict(root.named_parameters()), self._trained.setdefault(root, set())
        trained.update(name for name, each in named.items() if each.requires_grad)
        audited = [each for name, each in named.items() if name in trained]
        network = Network([root], audited, _path_in_caller(root, self.claims))
        super().__init__(network, ranks, root, device)
        self._not_trained = [each for name, each in named.items() if name not in trained]

    def is_outdated(self) -> bool:
        return any(each.requires_grad for each in self._not_trained)

    def before_reduction(
        self, parameters: Sequence[Tensor], gradients: Sequence[Tensor]
    ) -> Reaction:
        """The gradients are still this rank's own."""
        norm = guard(joint_norm, gradients, self.device)
        self.scans.append(Scan([parameters], [self.zero() if norm is None else norm]))
        self.peers.begin_waiting()
        return lambda _result, _error: self.peers.end_waiting()

    def has_gradients_to_measure(self) -> bool:
        self.accumulating = not self.scans
        return bool(self.scans)

    def share_of_squares(self) -> Tensor:
        return super().share_of_squares() / self.replicas

    def on_device(self, arguments: Any) -> Any:
        """As the root moves its inputs."""
        return nested.replace(arguments, Tensor, lambda each, _: each.to(self.device))

    def call_locally(self, copy_of: CopyOf, args: Any, kwargs: Any) -> Any:
        return super().call_locally(copy_of, *self.on_device((args, kwargs)))


def _path_in_caller(wrapper: nn.Module, is_wrapper: Callable[[nn.Module], bool]) -> str:
    """Of blocks that are wrapped one by one, each is named by its path in their plain caller."""
    inside, path = set(wrapper.modules()), ""
    for frame in sites.frames():
        first = frame.f_code.co_varnames[:1] if frame.f_code.co_name == "forward" else ()
        if first and isinstance(caller := frame.f_locals.get(first[0]), nn.Module):
            paths = {module: name for name, module in caller.named_modules()}
            if any(is_wrapper(each) and trainable(each) for each in paths.keys() - inside):
                path = paths.get(wrapper, path)
    return plain_name(path)

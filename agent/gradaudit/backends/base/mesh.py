"""What the back ends on a mesh of ranks have in common."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from gradaudit.measure.measurement import Scan, norms_of
from gradaudit.measure.transfer import gather
from gradaudit.tensors.values import real_values
from gradaudit.torch_internals.tensors import layout_of

SEVERAL_MESHES = "tensor parallelism over several meshes or dimensions is not supported"


def share_one_1d_mesh(layouts: Iterable[Any]) -> bool:
    meshes = {each.mesh for each in layouts}
    return len(meshes) == 1 and meshes.pop().ndim == 1


def size_of(groups: Sequence[Any]) -> int:
    """How many ranks a sum over each group in turn takes in."""
    return math.prod(map(dist.get_world_size, groups))


def pieces_of(parameter: Tensor) -> int:
    """How many ranks hold different pieces of it."""
    if (layout := layout_of(parameter)) is None:
        return 1
    cuts = (at for at, each in enumerate(layout.placements) if not each.is_replicate())
    return math.prod(map(layout.mesh.size, cuts))


class Shares:
    """Summed over the ranks that hold these parameters, it counts each gradient's value once."""

    def __init__(self, parameters: Iterable[Tensor], ranks: int) -> None:
        self._by_copies: dict[float, list[Tensor]] = defaultdict(list)
        for each in parameters:
            self._by_copies[ranks / pieces_of(each)].append(each)
        self._norms: dict[int, Tensor] = {}

    def reuse(self, scans: list[Scan]) -> list[Scan]:
        """Each part is one parameter, whose gradient no reduction has changed since."""
        pairs = (pair for each in scans for pair in zip(each.parts, each.norms, strict=True))
        self._norms = {id(part[0]): norm for part, norm in pairs}
        return scans

    def squares(self, device: torch.device) -> Tensor:
        known, self._norms, shares = self._norms, {}, []
        for copies, parameters in self._by_copies.items():
            if known:
                norms: Sequence[Tensor] = [known[at] for at in map(id, parameters) if at in known]
            else:
                norms = norms_of([real_values(p.grad) for p in parameters if p.grad is not None])
            shares.append(gather(norms, device).square().sum() / copies)
        return sum(shares[1:], shares[0])

"""The stages of one rank, as one model. A step is one of the schedule's, measured at its end.

A stage replays from the activations and gradients that it has received, with no other stage's help.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from gradaudit.backends.base.mesh import Shares, size_of
from gradaudit.backends.base.norm_sharing import NormSharingBackend
from gradaudit.backends.base.sharded import Sharded
from gradaudit.backends.pipeline.inside import Inside
from gradaudit.measure.measurement import EachGradient, Scan
from gradaudit.model.backend import Backend, CopyOf, WrapperBackend
from gradaudit.model.network import Network
from gradaudit.model.shards import ShardedWeight


class Stages(NormSharingBackend, WrapperBackend):
    """The schedule calls the stages' modules itself, so they are intercepted as with no wrapper."""

    values_cross_ranks = replays_on_every_rank = receives_activations = True

    def __init__(self, stages: Sequence[Any], insides: Sequence[Inside], *more: Any) -> None:
        self._inner = [each.backend for each in insides]
        first, groups = insides[0]
        network = Network(
            [root for each in self._inner for root in each.network.roots],
            [p for each in self._inner for p in each.network.parameters.values()],
        )
        network.class_name = "Pipeline"  # The auditor knows a model by it, on every rank.
        super().__init__(network, range(dist.get_world_size()), stages[0], *more)
        self._device = torch.device(stages[0].device)
        self.groups = [*groups, stages[0].group]
        # Other pipelines hold replicas, and the script reduces among them.
        self.reduces_later = size_of(self.groups) < len(self.ranks)
        if not self.reduces_later:
            self.groups = [None]
        self._parameters = list(network.parameters.values())
        self._each = EachGradient(self._parameters)
        self._shares_of_squares = Shares(self._parameters, size_of(groups))
        self.replay_group, self.fits_in_a_capsule = first.replay_group, first.fits_in_a_capsule
        self.replicas_agree = all(each.replicas_agree for each in self._inner)
        self.custom_reduction = any(each.custom_reduction for each in self._inner)
        self._sit_in(stages, first)
        for each in self._inner:
            each.peers = self.peers
        self.accumulating = True
        self.stages = weakref.WeakSet(stages)
        self.received: set[int] = set()
        # The micro-batch that the schedule has come to, and that of each backward in this step.
        self.micro_batch = 0
        self._micro_batches: list[int] = []

    def _sit_in(self, stages: Sequence[Any], inner: Backend) -> None:
        topology = inner.topology._replace(stages=[each.stage_index for each in stages])
        if inner.replicas_agree and not topology.equal_ranks:  # They are plain replicas.
            replica = list(inner.ranks).index(dist.get_rank())
            topology = topology._replace(replica=replica, equal_ranks=sorted(inner.ranks))
        self.topology = topology

    @property
    def device(self) -> torch.device:
        return self._device

    def compared_parameters(self) -> list[str]:
        inner = self._inner if self.replicas_agree else ()
        compared = (e.network.parameters[name] for e in inner for name in e.compared_parameters())
        return [self.network.names[id(each)] for each in compared]

    def close(self) -> None:
        super().close()
        for each in self._inner:
            each.close()

    def begin_step(self, gradient_factor: float) -> None:
        self.loss_factor = 1.0 if self._inner[0].wrapper_name else gradient_factor
        self.received.clear()
        self._micro_batches.clear()

    def before_backward(self) -> None:
        self._micro_batches.append(self.micro_batch)
        for each in self._inner:
            if each.wrapper_name:
                each.before_backward()

    def has_gradients_to_measure(self) -> bool:
        return False

    def take_scans(self) -> list[Scan]:
        """A wrapper has seen this replica's own gradients, before it reduced them."""
        wrapped = [each for each in self._inner if each.wrapper_name]
        scans = [scan for each in wrapped for scan in each.take_scans()]
        for each in wrapped:
            each.finish_round()
        return scans or self._shares_of_squares.reuse([self._each.scan()])

    def share_of_squares(self) -> Tensor:
        return self._shares_of_squares.squares(self.device)

    def micro_batch_of(self, backward: int) -> int | None:
        return self._micro_batches[backward] if backward < len(self._micro_batches) else None

    def was_received(self, storage: int) -> bool:
        return storage in self.received

    def sharded_weights(self) -> list[ShardedWeight]:
        return [weight for each in self._inner for weight in each.sharded_weights()]

    def prepare_replay(self, copy_of: CopyOf) -> None:
        for each in self._inner:
            each.prepare_replay(copy_of)


class WholeStages(Stages):
    """This rank needs no peer's weights to replay them."""

    def __init__(self, stages: Sequence[Any], insides: Sequence[Inside]) -> None:
        super().__init__(stages, insides)
        self._place = dist.get_rank(stages[0].group)
        self._length = dist.get_world_size(stages[0].group)
        if insides[0].backend.judged_norm is not None:
            self.judged_norm = self._place

    def _norms_from(self, share: Tensor) -> list[Tensor]:
        """One for each place in the pipeline, over all the ranks that share its stages."""
        shares = self.zero().repeat(self._length)
        shares[self._place] = share
        squares = self._sum(shares)
        self._reduced_norm = squares.sum().sqrt()
        return list(squares.sqrt().unbind())

    def replays_alone(self, *, made_up_weights: bool = False) -> bool:
        return self.replay_group is None or made_up_weights

    def can_borrow(self) -> bool:
        return True

    def borrow(self, number: int) -> Tensor:
        return self.sharded_weights()[number].own


class ShardedStages(Stages, Sharded):
    def __init__(self, stages: Sequence[Any], insides: Sequence[Inside]) -> None:
        super().__init__(stages, insides, torch.device(stages[0].device))

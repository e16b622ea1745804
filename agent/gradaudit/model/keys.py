"""How a model is known to the auditor."""

import itertools
import os
import weakref
import zlib
from collections import Counter

from torch import nn
from torch.optim import Optimizer

from gradaudit.hooks import built
from gradaudit.model.backend import Backend
from gradaudit.model.network import Network
from gradaudit.model.updates import rate_as_number
from gradaudit.ranks.topology import Topology
from gradaudit.report.progress import ModelProgress
from gradaudit.sites import printable, to_site
from gradaudit.torch_internals.distributed import rank_and_world_size
from gradaudit_protos.v1 import ingest_pb2
from gradaudit_protos.v1.ingest_pb2 import Model, Trial

# A script may build a model for each sample. Beyond so many, models share keys and have no number.
_MOST_TRIALS = 256


class ModelKeys:
    """It lasts as long as the process, since no two models of an attempt may share their rounds."""

    def __init__(self) -> None:
        self._ordinals: Counter[str] = Counter()
        self._latest: dict[str, ModelProgress] = {}
        # By a model's first root, which keeps its trial under a new optimizer or wrapper.
        self._trials: weakref.WeakKeyDictionary[nn.Module, Trial] = weakref.WeakKeyDictionary()
        self._of_class: Counter[str] = Counter()
        self._generation = 0
        # The models that have been described since the generation began.
        self._newest: list[ModelProgress] = []

    def describe(self, backend: Backend, compared_names: list[str]) -> ModelProgress:
        rank, world_size = rank_and_world_size()
        whole_world = len(backend.ranks) == world_size
        topology = backend.topology
        first = (
            rank == min(topology.equal_ranks or backend.ranks)
            or os.environ.get("LOCAL_RANK") == "0"
        )
        described = Model(
            class_name=printable(backend.network.class_name),
            group_size=len(backend.ranks),
            group_ranks=() if whole_world else backend.ranks,
            parameter_names=map(printable, compared_names) if first else (),
        )
        if topology != Topology():
            described.topology.CopyFrom(ingest_pb2.Topology(**topology._asdict()))
        if (trial := self._trial_of(backend.network)) is not None:
            described.trial.CopyFrom(trial)
        if backend.wrapper_name:
            progress = self._next_in_group(described, backend, whole_world)
        else:
            progress = self._take_over(described, backend)
        self._newest = [*self._newest[-_MOST_TRIALS:], progress]
        return progress

    def _trial_of(self, network: Network) -> Trial | None:
        if not (roots := network.roots):
            return None
        if roots[0] not in self._trials and self._of_class.total() < _MOST_TRIALS:
            if any(each.round > each.first_round for each in self._newest):
                self._generation, self._newest = self._generation + 1, []
            self._of_class[network.class_name] += 1
            line = built.of(next(iter(network.parameters.values()), None)).caller
            self._trials[roots[0]] = Trial(
                number=self._of_class[network.class_name],
                generation=self._generation,
                site=to_site(line, context=0),
            )
        return self._trials.get(roots[0])

    def _next_in_group(
        self, described: Model, backend: Backend, whole_world: bool
    ) -> ModelProgress:
        group = "world" if whole_world else f"{zlib.crc32(repr(backend.ranks).encode()):08x}"
        described.key = f"{group}-{self._ordinals[group]}"
        self._ordinals[group] += 1
        return ModelProgress(described, backend.peers)

    def _take_over(self, described: Model, backend: Backend) -> ModelProgress:
        """A script may build an optimizer for each sample, so one that is gone leaves its key.

        Only the same trial takes it over. Several optimizers of one trial have a key each.
        """
        trial = described.trial.number - 1 if described.HasField("trial") else "more"
        name = f"alone-{described.class_name[:64]}-{trial}"
        keys = (f"{name}.{number}" if number else name for number in itertools.count())
        described.key = next(k for k in keys if k not in self._latest or self._latest[k].removed)
        before = self._latest.get(described.key)
        # A round is left out, or the auditor would take a new fault for the old one going on.
        first_round = before.round + 1 if before and before.round else 0
        self._latest[described.key] = ModelProgress(described, backend.peers, first_round)
        return self._latest[described.key]


def note_rate(described: Model, optimizer: Optimizer) -> None:
    """The rate of a trial's first optimizer is part of its name."""
    if described.HasField("trial") and not described.trial.HasField("learning_rate"):
        group = optimizer.param_groups[0]
        rate = group.get("max_lr", group.get("initial_lr", group.get("lr")))
        if (number := rate_as_number(rate)) is not None:
            described.trial.learning_rate = number

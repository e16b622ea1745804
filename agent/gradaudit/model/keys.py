"""How a model is known to the auditor."""

import itertools
import os
import zlib
from collections import Counter

from gradaudit.model.backend import Backend
from gradaudit.ranks.topology import Topology
from gradaudit.report.progress import ModelProgress
from gradaudit.sites import printable
from gradaudit.torch_internals.distributed import rank_and_world_size
from gradaudit_protos.v1 import ingest_pb2
from gradaudit_protos.v1.ingest_pb2 import Model


class ModelKeys:
    """It lasts as long as the process, since no two models of an attempt may share their rounds."""

    def __init__(self) -> None:
        self._ordinals: Counter[str] = Counter()
        self._latest: dict[str, ModelProgress] = {}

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
        if not backend.wrapper_name:
            return self._take_over(described, backend)
        group = "world" if whole_world else f"{zlib.crc32(repr(backend.ranks).encode()):08x}"
        described.key = f"{group}-{self._ordinals[group]}"
        self._ordinals[group] += 1
        return ModelProgress(described, backend.peers)

    def _take_over(self, described: Model, backend: Backend) -> ModelProgress:
        """A script may build an optimizer for each sample, so one that is gone leaves its key."""
        keys = (f"alone-{described.class_name[:64]}-{number}" for number in itertools.count())
        described.key = next(k for k in keys if k not in self._latest or self._latest[k].removed)
        before = self._latest.get(described.key)
        # A round is left out, or the auditor would take a new fault for the old one going on.
        first_round = before.round + 1 if before and before.round else 0
        self._latest[described.key] = ModelProgress(described, backend.peers, first_round)
        return self._latest[described.key]

"""Where each rank of an attempt stands, and how its gradient compares with its peers'."""

import math
import statistics
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from gradaudit_auditor.correlate.facts import Facts
from gradaudit_auditor.ingest.ledger import Ledger

# One batch may be hard, so a rank is judged by the median of several rounds.
_ROUNDS, _FEWEST_ROUNDS = 7, 3
# Of two ranks that differ, neither is the odd one.
_FEWEST_PEERS = 3


@dataclass(kw_only=True, slots=True)
class RollCall:
    # The ranks that have reported progress. The next two lists run in parallel with it.
    ranks: list[int] = field(default_factory=list)
    steps: list[int] = field(default_factory=list)
    # A rank's own gradient norm over the median of its peers', in its latest finite rounds.
    norm_ratios: list[float | None] = field(default_factory=list)
    # Those that had no open stream.
    disconnected: list[int] = field(default_factory=list)

    def take(self, facts: Facts, ledgers: Mapping[str, Ledger], connected: Collection[int]) -> None:
        """What the ledgers no longer tell stays as it was. A rank's latest model speaks for it."""
        steps = dict(zip(self.ranks, self.steps, strict=True))
        ratios = dict(zip(self.ranks, self.norm_ratios, strict=True))
        # Models that train side by side must not take turns, so only a long silence counts.
        recent = max((each.heard for each in ledgers.values()), default=0) - facts.settle_seconds
        for model in sorted(ledgers, key=lambda key: (ledgers[key].heard >= recent, key)):
            steps |= {rank: position.step for rank, position in ledgers[model].positions.items()}
            ratios |= _norm_ratios(facts, model, ledgers[model])
        self.ranks = sorted(steps)
        self.steps = [steps[rank] for rank in self.ranks]
        self.norm_ratios = [ratios.get(rank) for rank in self.ranks]
        self.disconnected = [rank for rank in facts.members if rank not in connected]


def _norm_ratios(facts: Facts, model: str, ledger: Ledger) -> dict[int, float]:
    group = facts.group(model)
    # Other stages and parts of a model have other gradients.
    peers = defaultdict(list)
    for place, rank in enumerate(group):
        topology = facts.topology(model, rank)
        peers[topology.part, tuple(topology.stages)].append(place)
    rounds, ratios = ledger.recent_norms(_ROUNDS), {}
    for places in (each for each in peers.values() if len(each) >= _FEWEST_PEERS):
        compared = []
        for norms in rounds:
            own = [norms[place] for place in places]
            known = [norm for norm in own if not math.isnan(norm)]
            if len(known) >= _FEWEST_PEERS and (usual := statistics.median(known)) > 0:
                compared.append([norm / usual for norm in own])
        for place, series in zip(places, zip(*compared, strict=True), strict=False):
            if len(known := sorted(each for each in series if each >= 0)) >= _FEWEST_ROUNDS:
                ratios[group[place]] = round(known[len(known) // 2], 3)
    return ratios

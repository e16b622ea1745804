"""What the auditor concluded from progress reports.

Progress is too plentiful to keep, so these conclusions are stored in its place.
"""

import json
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from gradaudit_auditor.correlate.layers import Layers
from gradaudit_auditor.stored_json import from_fields


@dataclass(frozen=True, kw_only=True, slots=True)
class Drift:
    """The first round in which a model's replicas are known to differ."""

    round: int
    time: float
    # The latest earlier round in which all of them are known to be equal.
    clean_round: int | None = None
    step: int | None = None
    # Of `step`, in what older releases stored.
    global_step: int | None = None
    # The script's number for the rounds named here and the one before `round`, by round.
    global_steps: dict[str, int] = field(default_factory=dict)
    # Empty without a majority.
    odd_ranks: list[int] = field(default_factory=list)
    # How many ranks' digests were compared, and whether those were all.
    compared: int = 0
    complete: bool = False
    # Positions in `Model.parameter_names`, and the round that showed them.
    parameters: list[int] = field(default_factory=list)
    parameters_round: int | None = None
    reduced_norms_differ: bool = False
    bypassed: bool = False
    # The replicas are known to have been equal after some updates.
    were_equal: bool = False
    # They were equal again later, or their rounds are not the same moments.
    by_design: bool = False

    def merged(self, other: "Drift") -> "Drift":
        """Prefer the earlier round, then the better informed view of it."""
        best, rest = sorted((other, self), key=lambda d: (d.round, -d.compared, d.step is None))
        named = min((best, rest), key=lambda d: (not d.parameters, d.parameters_round or 0))
        return replace(
            best,
            time=min(best.time, rest.time),
            global_steps=rest.global_steps | best.global_steps,
            parameters=named.parameters,
            parameters_round=named.parameters_round,
            reduced_norms_differ=best.reduced_norms_differ or rest.reduced_norms_differ,
            bypassed=best.bypassed or rest.bypassed,
            were_equal=best.were_equal or (rest.were_equal and rest.round == best.round),
            by_design=best.by_design or rest.by_design,
        )


@dataclass(frozen=True, kw_only=True, slots=True)
class PeerNorms:
    """The median local gradient norm of the ranks that did not spike in a round."""

    median: float
    compared: int
    complete: bool

    def merged(self, other: "PeerNorms") -> "PeerNorms":
        return max(other, self, key=lambda peers: (peers.complete, peers.compared))


@dataclass(frozen=True, kw_only=True, slots=True)
class Culprit:
    rank: int
    # `busy` or `exited`; `stopped` if it has stopped reporting to its wrapper, and `silent` if
    # neither it nor its wrapper reports.
    state: str
    # `Site`s as documents, innermost first.
    stack: list[dict[str, Any]] = field(default_factory=list)
    activity: str = ""
    skipped_backward_step: int | None = None


@dataclass(frozen=True, kw_only=True, slots=True)
class Blame:
    """Whom the ranks that wait in one round's collective are waiting for."""

    culprits: list[Culprit] = field(default_factory=list)
    # Ranks that may be culprits or may be waiting too.
    unheard: list[int] = field(default_factory=list)
    # Those of them whose wrapper reports that they have gone silent.
    stopped: list[int] = field(default_factory=list)
    # The wait is still within what a checkpoint or a compilation is allowed.
    excused: bool = False

    def merged(self, other: "Blame") -> "Blame":
        """Combine two nodes' views."""
        culprits = {culprit.rank: culprit for culprit in self.culprits + other.culprits}
        sighted = [view for view in (self, other) if view.culprits] or [self, other]
        return Blame(
            culprits=[culprits[rank] for rank in sorted(culprits)],
            unheard=sorted(set(self.unheard) & set(other.unheard)),
            excused=all(view.excused for view in sighted),
        )


@dataclass(frozen=True, kw_only=True, slots=True)
class DigestSample:
    """Weight digests of a few rounds, which one node keeps so that nodes can be compared."""

    # Each is a round, a digest and the ranks that had it.
    digests: list[tuple[int, int, list[int]]]
    time: float
    bypassed: bool = False
    # The script's number for those rounds and the one before each, by round.
    global_steps: dict[str, int] = field(default_factory=dict)

    def merged(self, other: "DigestSample") -> "DigestSample":
        ranks: dict[tuple[int, int], set[int]] = {}
        for number, digest, holders in self.digests + other.digests:
            ranks.setdefault((number, digest), set()).update(holders)
        return DigestSample(
            digests=[(*key, sorted(ranks[key])) for key in sorted(ranks)],
            time=max(self.time, other.time),
            bypassed=self.bypassed or other.bypassed,
            global_steps=other.global_steps | self.global_steps,
        )


@dataclass(frozen=True, kw_only=True, slots=True)
class Batches:
    """Digests of the inputs that the ranks gave a model, in a few rounds in a row."""

    # Each is a rank, its digest, and its gradient's norm unless chance had a part in that.
    digests: list[tuple[int, int, float | None]]
    # All ranks have reported, and those whose digest no other has are left out.
    complete: bool
    time: float
    step: int
    global_step: int | None = None

    def merged(self, other: "Batches") -> "Batches":
        if self.complete or other.complete:
            return self if self.complete else other
        by_rank = {each[0]: (each[0], each[1], each[2]) for each in self.digests + other.digests}
        digests = [by_rank[rank] for rank in sorted(by_rank)]
        return replace(self, digests=digests, time=min(self.time, other.time))


@dataclass(slots=True)
class Observations:
    """Each table is by model and round. The round is 0 where a model has only one entry.

    Drifts and samples have one for each set of equal ranks, under `Facts.first_equal`.
    """

    drifts: dict[tuple[str, int], Drift] = field(default_factory=dict)
    peer_norms: dict[tuple[str, int], PeerNorms] = field(default_factory=dict)
    blames: dict[tuple[str, int], Blame] = field(default_factory=dict)
    samples: dict[tuple[str, int], DigestSample] = field(default_factory=dict)
    layers: dict[tuple[str, int], Layers] = field(default_factory=dict)
    batches: dict[tuple[str, int], Batches] = field(default_factory=dict)

    def keys(self) -> list[tuple[str, str, int]]:
        return [
            (table, model, number) for table in _TYPES for model, number in getattr(self, table)
        ]

    def dump(self, table: str, model: str, number: int) -> str:
        return json.dumps(asdict(getattr(self, table)[model, number]))

    def load(self, table: str, model: str, number: int, text: str) -> None:
        """Merge in what `dump` wrote. A newer release may have tables that this one lacks."""
        if table not in _TYPES:
            return
        fields = json.loads(text)
        if "culprits" in fields:
            fields["culprits"] = [from_fields(Culprit, culprit) for culprit in fields["culprits"]]
        loaded = from_fields(_TYPES[table], fields)
        entries = getattr(self, table)
        known = entries.get((model, number))
        entries[model, number] = loaded if known is None else loaded.merged(known)


_TYPES: dict[str, Any] = {
    "drifts": Drift,
    "peer_norms": PeerNorms,
    "blames": Blame,
    "samples": DigestSample,
    "layers": Layers,
    "batches": Batches,
}

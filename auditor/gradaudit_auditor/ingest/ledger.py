"""One model's recent digests and norms, side by side for all ranks of its group."""

import math
import statistics
from array import array
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from gradaudit_auditor.correlate.facts import last_words
from gradaudit_auditor.correlate.observations import DigestSample, Drift, PeerNorms
from gradaudit_auditor.ingest.global_steps import GlobalSteps
from gradaudit_protos.v1.ingest_pb2 import Progress

# The window holds about this many rank-rounds, within the bounds below.
_WINDOW_CELLS = 4 << 20
_WINDOW_ROUNDS = (256, 4096)
# What a round costs beside its ranks' cells, which counts where many small ledgers are kept.
_ROUND_CELLS = 32
# Replicas have shown that they keep equal weights once they have shared so many different ones.
_SHOWN_WEIGHTS = 3
# Rounds whose digests of single parameters are kept, and distinct digests in each.
_PARAMETER_ROUNDS = 48
_PARAMETER_VARIANTS = 16
# A node that cannot see its peers keeps the first and the latest rounds for a later comparison.
_SAMPLE_ROUNDS = 32
_BLOCK_RANKS = 64
_LARGEST_FLOAT = 3e38


class _Round:
    __slots__ = ("collectives", "first", "holders", "known", "norms", "others", "reduced", "step")

    def __init__(self, size: int) -> None:
        # By place in the group: each rank's norm, and whether its digest is known.
        self.norms = array("f", [math.nan]) * size
        self.known = bytearray(size)
        # The first digest that came. The others need room only once one differs from it.
        self.first = 0
        self.others: array[int] | None = None
        # How many ranks have each digest.
        self.holders: dict[int, int] = {}
        self.reduced = math.nan
        # Known only under a topology.
        self.step: int | None = None
        self.collectives: int | None = None

    def add_digest(self, place: int, digest: int) -> None:
        self.known[place] = True
        self.first = self.first or digest
        self.holders[digest] = self.holders.get(digest, 0) + 1
        if digest != self.first:
            self.others = self.others or array("I", [0]) * len(self.known)
            self.others[place] = digest

    def digest(self, place: int) -> int:
        """0 if it is not known."""
        return ((self.others and self.others[place]) or self.first) if self.known[place] else 0


class _Block(NamedTuple):
    """Reports of neighbouring ranks that differ only in their local norms, as a node's usually do.

    Entering them together costs little more than entering one.
    """

    start: int
    # The rounds' numbers, reduced norms and digests.
    alike: tuple[Sequence[Any], ...]
    # One list for each rank.
    norms: list[Sequence[float]]

    @property
    def end(self) -> int:
        return self.start + len(self.norms)

    @property
    def full(self) -> bool:
        return len(self.norms) >= _BLOCK_RANKS


@dataclass(slots=True)
class Position:
    """A rank's latest word on a model."""

    round: int
    step: int
    local_norm: float
    joined: bool
    in_collective: bool
    idle_seconds: float
    heard: float
    # Kept only while it has a stack or names a skipped backward.
    detail: Progress | None


class Ledger:
    """Costs a few array writes for each rank and round, and a bounded amount of memory."""

    def __init__(self, group: Sequence[int], *, node_only: bool, among: int = 0) -> None:
        """The ledgers of `among` ranks, if given, share the memory of one."""
        self.size = len(group)
        # False for a group whose ranks hold different pieces of the model.
        self.compares_weights = True
        self.positions: dict[int, Position] = {}
        self.global_steps = GlobalSteps()
        self.reduced_norm = math.nan
        self.loss_scale = 0.0
        # Set when `drift` may have a new answer.
        self.drift_changed = False
        self._group = group if isinstance(group, range) else list(group)
        self._places = None if isinstance(group, range) else {r: i for i, r in enumerate(group)}
        self._node_only = node_only
        fewest, most = _WINDOW_ROUNDS
        self._window = max(fewest, min(most, _WINDOW_CELLS // (among * _ROUND_CELLS or len(group))))
        self._rounds: dict[int, _Round] = {}
        self._block: _Block | None = None
        self._forgotten = -1
        self._last_clean: int | None = None
        self._differing: int | None = None
        self._parameters: dict[int, set[bytes]] = {}
        self._reduced_norms_differ = False
        self._bypassed = self._by_design = False
        self._shared_weights: set[int] = set()
        self._joined: set[int] = set()
        self.heard = 0.0
        self._first_rounds: dict[int, _Round] = {}

    def add(self, rank: int, progress: Progress, now: float) -> None:
        place = self._place(rank)
        if place is None:
            return
        numbers = progress.rounds[:]
        # A list of another length than `rounds` says nothing.
        norms, reduced, digests = (
            values[:] if len(values) == len(numbers) else [unknown] * len(numbers)
            for values, unknown in (
                (progress.local_norms, math.nan),
                (progress.reduced_norms, math.nan),
                (progress.weight_digests if self.compares_weights else [], 0),
            )
        )
        if not max(norms, default=0) < _LARGEST_FLOAT:
            norms = [min(norm, _LARGEST_FLOAT) for norm in norms]
        block, alike = self._block, (numbers, reduced, digests)
        if block is None or block.end != place or block.alike != alike or block.full:
            self.flush()
            block = self._block = _Block(place, alike, [])
        block.norms.append(norms)
        if self.compares_weights:
            if progress.steps:
                self.flush()
                self._follow_moments(progress)
            for digests_of in progress.parameter_digests:
                self._add_parameters(digests_of.round, digests_of.parameters)
        self._bypassed |= progress.bypassed
        self.drift_changed |= self._differing is not None
        if numbers:
            self.reduced_norm = reduced[-1]
        self.loss_scale = progress.loss_scale
        self.heard = now
        self._move(rank, progress, norms[-1] if numbers else None, now)

    def flush(self) -> None:
        """Enter the rounds that `add` has held back. Call it before asking about rounds."""
        block, self._block = self._block, None
        if block is None:
            return
        start, end, ones = block.start, block.end, b"\1" * len(block.norms)
        for number, total, digest, *norms in zip(*block.alike, *block.norms, strict=True):
            entry = self._rounds.get(number) or self._open(number)
            if entry is None:
                continue
            entry.norms[start:end] = array("f", norms)
            if total != entry.reduced and total == total:
                self._compare_reduced(entry, total)
            if not digest:
                continue
            if digest == entry.first and entry.known.find(1, start, end) < 0:  # Nearly always.
                entry.known[start:end] = ones
                entry.holders[digest] += end - start
                continue
            for place in range(start, end):
                if not entry.known[place]:
                    entry.add_digest(place, digest)
            if entry.others and (self._differing is None or number < self._differing):
                self._differing = number
        self.drift_changed |= self._differing is not None

    def drift(self, now: float) -> Drift | None:
        """The first round in which digests differ, as far as it is known by now."""
        self.drift_changed = False
        number = self._differing
        if number is None:
            return None
        entry = self._rounds[number]
        clean = self._last_clean
        for earlier in sorted((n for n in self._rounds if n < number), reverse=True):
            if self._all_known(earlier):
                clean = earlier
                break

        usual, holders = max(entry.holders.items(), key=lambda item: item[1])
        compared = sum(entry.holders.values())
        pairs = [(rank, entry.digest(place)) for place, rank in enumerate(self._group)]
        odd = []
        if 2 * holders > max(compared, len(self._group) - len(self._joined_by(number))):
            odd = [rank for rank, digest in pairs if digest and digest != usual]
        step = None
        if clean == number - 1 and clean in self._rounds:
            step = self._rounds[clean].step
        if step is None and (number == 0 or clean == number - 1):
            witness = odd[0] if odd else next(rank for rank, digest in pairs if digest)
            step = self._step(witness, max(0, number - 1))
        parameters_round, parameters = self._differing_parameters(number)
        named = {number, max(0, number - 1), clean, parameters_round}
        return Drift(
            round=number,
            time=now,
            clean_round=clean,
            step=step,
            global_steps=self._numbered(each for each in named if each is not None),
            odd_ranks=odd,
            compared=compared,
            complete=self._all_known(number),
            parameters=parameters,
            parameters_round=parameters_round,
            reduced_norms_differ=self._reduced_norms_differ,
            bypassed=self._bypassed,
            were_equal=len(self._shared_weights) >= _SHOWN_WEIGHTS,
            by_design=self._by_design,
        )

    def _follow_moments(self, progress: Progress) -> None:
        moments = zip(progress.rounds, progress.steps, progress.collectives, strict=False)
        for number, step, collectives in moments:
            if (entry := self._rounds.get(number)) is None:
                continue
            self._by_design |= entry.collectives not in (None, collectives)
            entry.step, entry.collectives = max(step, entry.step or 0), collectives
            if list(entry.holders.values()) != [self.size]:
                continue
            if self._differing is not None and number > self._differing:
                self._by_design = True
            elif len(self._shared_weights) < _SHOWN_WEIGHTS:
                self._shared_weights.update(entry.holders)

    def peer_norms(self, number: int, suspects: Collection[int]) -> PeerNorms | None:
        entry = self._rounds.get(number)
        if entry is None:
            return None
        pairs = zip(self._group, entry.norms, strict=True)
        norms = [norm for rank, norm in pairs if norm >= 0 and rank not in suspects]
        if not norms:
            return None
        expected = len(self._group) - len(suspects) - len(self._joined_by(number))
        return PeerNorms(
            median=statistics.median(norms), compared=len(norms), complete=len(norms) >= expected
        )

    def recent_norms(self, count: int) -> list[Sequence[float]]:
        """Local norms by place, in the latest finite rounds that most ranks have finished."""
        reached = statistics.median_low([each.round for each in self.positions.values()] or [0])
        finite = (n for n, entry in self._rounds.items() if math.isfinite(entry.reduced))
        return [self._rounds[n].norms for n in sorted(n for n in finite if n < reached)[-count:]]

    def sample(self, now: float) -> DigestSample | None:
        """Digests of rounds that every node picks alike: the first ones, and powers of two."""
        latest = sorted(self._rounds)[-_SAMPLE_ROUNDS:]
        chosen = self._first_rounds | {number: self._rounds[number] for number in latest}
        ranks: dict[tuple[int, int], list[int]] = {}
        for rank in sorted(self.positions):
            for number, entry in chosen.items():
                if digest := entry.digest(self._place(rank) or 0):
                    ranks.setdefault((number, digest), []).append(rank)
        if not ranks:
            return None
        digests = [(*key, ranks[key]) for key in sorted(ranks)]
        return DigestSample(
            digests=digests,
            time=now,
            bypassed=self._bypassed,
            global_steps=self._numbered({*chosen, *(number - 1 for number in chosen if number)}),
        )

    def _numbered(self, rounds: Iterable[int]) -> dict[str, int]:
        return {str(number): step for number, step in self.global_steps.of(rounds).items()}

    def _place(self, rank: int) -> int | None:
        if self._places is not None:
            return self._places.get(rank)
        return rank if rank < len(self._group) else None

    def _open(self, number: int) -> _Round | None:
        if number <= self._forgotten:
            return None
        if len(self._rounds) >= self._window:
            self._forget()
            if number <= self._forgotten:
                return None
        entry = self._rounds[number] = _Round(len(self._group))
        if self._node_only and (number < _SAMPLE_ROUNDS or number.bit_count() == 1):
            self._first_rounds[number] = entry
        return entry

    def _forget(self) -> None:
        """Drop the oldest quarter of the window, except the round in which drift began."""
        oldest = [n for n in sorted(self._rounds)[: self._window // 4] if n != self._differing]
        before = [n for n in oldest if self._differing is None or n < self._differing]
        self._last_clean = next(filter(self._all_known, reversed(before)), self._last_clean)
        for number in oldest:
            del self._rounds[number]
        self._forgotten = max(self._forgotten, oldest[-1])

    def _all_known(self, number: int) -> bool:
        known = sum(self._rounds[number].holders.values())
        if known >= len(self._group):
            return True
        return known > 0 and known + len(self._joined_by(number)) >= len(self._group)

    def _joined_by(self, number: int) -> list[int]:
        """Ranks that have run out of inputs and took no part in this round."""
        known = self._rounds[number].known
        return [rank for rank in self._joined if not known[self._place(rank) or 0]]

    def _compare_reduced(self, entry: _Round, total: float) -> None:
        if math.isnan(entry.reduced):
            entry.reduced = total
        elif not math.isclose(total, entry.reduced, rel_tol=1e-6):
            self._reduced_norms_differ = True

    def _add_parameters(self, number: int, digests: bytes) -> None:
        variants = self._parameters.setdefault(number, set())
        if len(variants) < _PARAMETER_VARIANTS:
            variants.add(digests)
        if len(self._parameters) > _PARAMETER_ROUNDS:
            telling = self._differing_parameters(self._differing or 0)[0]
            del self._parameters[min(n for n in self._parameters if n != telling)]

    def _differing_parameters(self, since: int) -> tuple[int | None, list[int]]:
        for number, variants in sorted(self._parameters.items()):
            if number >= since and len(variants) > 1:
                first, *others = variants
                differing = {
                    offset // 2
                    for other in others
                    for offset, (ours, theirs) in enumerate(zip(first, other, strict=False))
                    if ours != theirs
                }
                return number, sorted(differing)
        return None, []

    def _step(self, rank: int, number: int) -> int:
        """A rank's step in a past round."""
        position = self.positions[rank]
        behind = 0 if position.joined else position.round - position.step
        return max(0, number - behind)

    def _move(self, rank: int, progress: Progress, norm: float | None, now: float) -> None:
        if progress.HasField("global_step") and not progress.joined:
            self.global_steps.add(progress.round, progress.global_step)
        old = self.positions.get(rank)
        if old is not None and progress.round < old.round:
            return
        if progress.joined:
            self._joined.add(rank)
        elif self._joined:
            self._joined.discard(rank)
        detail = None
        if progress.stack or progress.activity or progress.HasField("skipped_backward_step"):
            detail = last_words(progress)
        self.positions[rank] = Position(
            progress.round,
            progress.step,
            norm if norm is not None else old.local_norm if old else math.nan,
            progress.joined,
            progress.in_collective,
            progress.idle_seconds,
            now,
            detail,
        )

"""Draws from live progress the conclusions that correlation needs: drift, peers' norms, blame."""

from typing import Any

from gradaudit_auditor.correlate.facts import Facts
from gradaudit_auditor.correlate.layers import Layers
from gradaudit_auditor.correlate.stall import waited_in_full
from gradaudit_auditor.ingest.blame import find_blame
from gradaudit_auditor.ingest.digests import Digests
from gradaudit_auditor.ingest.ledger import Ledger
from gradaudit_protos.v1.ingest_pb2 import Finding, Progress

# Ledgers are kept for this many models on each rank, and for more in a small world.
MODELS_PER_RANK = 8
_SMALL_WORLD_PLACES = 512
_IDLE_MODEL_SECONDS = 5
_SAMPLE_SECONDS = 10
_MODELS_WITH_LAYERS = 64


class Observer:
    def __init__(self, facts: Facts) -> None:
        self.ledgers: dict[str, Ledger] = {}
        # Under a topology, weights are compared in these: by model and `Facts.first_equal`.
        self._equals: dict[tuple[str, int], Ledger] = {}
        # The ranks that have stopped reporting to their wrapper, while it went on reporting.
        self.silent: set[int] = set()
        self._facts = facts
        self._digests = Digests(facts)
        self._sampled = 0.0
        self._unsampled = False
        self._layers: dict[tuple[str, int], Layers] = {}

    def add(self, rank: int, progress: Progress, now: float) -> None:
        if progress.HasField("layers") and progress.model in self._facts.models:
            key, known = (progress.model, 0), {*self._layers, *self._facts.observations.layers}
            room = key in known or len(known) < _MODELS_WITH_LAYERS
            if room and (layers := Layers.of(progress.layers)):
                self._layers[key] = layers
        ledger = self.ledgers.get(progress.model) or self._open(progress.model, now)
        if ledger is not None:
            ledger.add(rank, progress, now)
            if not ledger.compares_weights:
                self._equals_of(progress.model, rank).add(rank, progress, now)
            self._digests.add(rank, progress, now)
            self._unsampled = True

    def _equals_of(self, model: str, rank: int) -> Ledger:
        facts = self._facts
        key = (model, facts.first_equal(model, rank))
        if key not in self._equals:
            ranks, among = facts.equal_ranks(model, rank), len(facts.group(model))
            self._equals[key] = Ledger(ranks, node_only=facts.node_only, among=among)
        return self._equals[key]

    def _comparing(self) -> dict[tuple[str, int], Ledger]:
        return {(model, 0): ledger for model, ledger in self.ledgers.items()} | self._equals

    def number(self, stall: Finding) -> None:
        """Give a stall the global step of its round. Its rank's progress may know what it lacks."""
        ledger = self.ledgers.get(stall.model)
        if ledger is not None and not stall.HasField("global_step"):
            if (step := ledger.global_steps.of([stall.round]).get(stall.round)) is not None:
                stall.global_step = step

    def observe(
        self, now: float, *, listening_since: float, closed: bool
    ) -> set[tuple[str, str, int]]:
        """Update the facts' observations, and return the keys of those that changed."""
        facts, known = self._facts, self._facts.observations
        changed = set()

        def note(subject: str, key: tuple[str, int], value: Any, *, merge: bool) -> None:
            entries = getattr(known, subject)
            old = entries.get(key)
            if value is not None and old is not None and merge:
                value = old.merged(value)
            if value is not None and value != old:
                entries[key] = value
                changed.add((subject, *key))

        for key, ledger in self._comparing().items():
            ledger.flush()
            if ledger.drift_changed:
                note("drifts", key, ledger.drift(now), merge=True)
        while self._layers:
            note("layers", *self._layers.popitem(), merge=False)
        for table, key, concluded in self._digests.conclude(now, closed):
            note(table, key, concluded, merge=True)
        for episode in facts.episodes("gradient_spike"):
            key = (episode.model, episode.round)
            peers = known.peer_norms.get(key)
            if episode.model in self.ledgers and not (peers and peers.complete):
                norms = self.ledgers[episode.model].peer_norms(episode.round, episode.ranks())
                note("peer_norms", key, norms, merge=True)
        for episode in facts.episodes("rank_stall"):
            key = (episode.model, episode.round)
            reports = episode.reports.values()
            if any(report.resolved for report in reports) or not waited_in_full(facts, episode):
                continue
            # Once the job is dying, where ranks are says nothing about why they waited.
            if key in known.blames and (closed or any(report.failed for report in reports)):
                continue
            if episode.model in self.ledgers:
                blame = find_blame(
                    facts,
                    episode,
                    self.ledgers,
                    self.silent,
                    now=now,
                    listening_since=listening_since,
                )
                note("blames", key, blame, merge=False)
        if self._sample_due(now, closed):
            self._sampled, self._unsampled = now, False
            for key, ledger in self._comparing().items():
                note("samples", key, ledger.sample(now), merge=False)
        return changed

    def _sample_due(self, now: float, closed: bool) -> bool:
        facts = self._facts
        if not (self._unsampled and facts.others_elsewhere):
            return False
        self._sampled = self._sampled or now
        return closed or now - self._sampled >= _SAMPLE_SECONDS

    def _open(self, model: str, now: float) -> Ledger | None:
        facts = self._facts
        if model not in facts.models:
            return None
        group = facts.group(model)
        room = max(MODELS_PER_RANK * facts.world_size, _SMALL_WORLD_PLACES) - len(group)
        while sum(ledger.size for ledger in self.ledgers.values()) > room:
            stalest = min(self.ledgers, key=lambda key: self.ledgers[key].heard)
            if now - self.ledgers[stalest].heard < _IDLE_MODEL_SECONDS * facts.report_seconds:
                return None
            del self.ledgers[stalest]
            self._equals = {key: each for key, each in self._equals.items() if key[0] != stalest}
        ledger = self.ledgers[model] = Ledger(group, node_only=facts.node_only)
        ledger.compares_weights = not facts.models[model].HasField("topology")
        return ledger

"""Correlates a node's reports with no auditor and no database, for when both have failed."""

import contextlib
import json
from collections.abc import Collection, Iterable

from gradaudit_auditor import unknowns
from gradaudit_auditor.acknowledgements import Acknowledgements
from gradaudit_auditor.config import Limits
from gradaudit_auditor.correlate.facts import Ending, Facts
from gradaudit_auditor.defaults import complete_incident
from gradaudit_auditor.errors import BadRequestError, LimitError
from gradaudit_auditor.ingest.attempt import Attempt
from gradaudit_auditor.ingest.checks import checked_rank
from gradaudit_auditor.queries.interface import Document
from gradaudit_auditor.queries.links import link
from gradaudit_protos.v1.ingest_pb2 import Batch, RunEnd

_LIMITS = Limits(ranks=1 << 20)


class InMemory:
    """Takes each batch with the time at which it came. Malformed ones are passed over."""

    def __init__(
        self, batches: Iterable[tuple[float, Batch]], now: float, end: RunEnd | None = None
    ) -> None:
        self._attempts: dict[tuple[str, str], Attempt] = {}
        for received, batch in batches:
            with contextlib.suppress(BadRequestError, LimitError):
                self._add(batch, received)
        self.incidents: list[Document] = []
        for attempt in self._attempts.values():
            if end is not None:
                attempt.end(Ending.of(end))
            change = attempt.change(now, "", wanted=True)
            records = sorted(change.incidents if change else (), key=lambda each: each.time)
            self.incidents += [complete_incident(json.loads(each.body)) for each in records]
        link(self.incidents, self)

    def unknown(self) -> list[Document]:
        """As a run's `unknown`, for the ranks that have reported."""
        return [
            entry | {"attempt": attempt.facts.attempt_id}
            for attempt in self._attempts.values()
            for entry in unknowns.of_attempt(attempt.facts, expected=())
        ]

    def attempts_of(self, run_ids: Collection[str]) -> dict[str, list[str]]:
        keys = sorted(self._attempts, key=lambda key: (self._attempts[key].facts.started, key))
        return {id: [attempt for run, attempt in keys if run == id] for id in run_ids}

    def incidents_of(self, run_ids: Collection[str]) -> list[Document]:
        return [incident for incident in self.incidents if incident["run_id"] in run_ids]

    def acknowledgements(self, run_ids: Collection[str]) -> Acknowledgements:
        return {}

    def poisonings(self, before: float) -> list[Document]:
        return []

    def _add(self, batch: Batch, received: float) -> None:
        rank = batch.rank
        checked_rank(rank, _LIMITS)
        key = (rank.run_id, rank.attempt_id)
        if key not in self._attempts:
            self._attempts[key] = Attempt(Facts.of(rank), _LIMITS, auditor="", now=received)
            # Until the job ends, correlation waits for more as it would for a connected rank.
            self._attempts[key].connect(rank)
        self._attempts[key].add(rank, batch, received)

"""Plays batches to one attempt with a clock of the test's own, and no server or database."""

import json
from typing import Any

from auditor.reports import Job
from gradaudit_auditor.config import Limits
from gradaudit_auditor.correlate.facts import Ending, Facts
from gradaudit_auditor.ingest.attempt import Attempt
from gradaudit_protos.v1.ingest_pb2 import Batch, Finding, Progress


class Story:
    def __init__(self, world_size: int = 3, **rank: Any) -> None:
        self.job = Job(world_size, **rank)
        self.now = 1e6
        facts = Facts.of(self.job.batch(0).rank)
        self.attempt = Attempt(facts, Limits(), auditor="", now=self.now - 1000)
        # Every id that was ever visible.
        self.shown: set[str] = set()
        self._stored: dict[str, dict[str, Any]] = {}

    def send(self, rank: int, *items: Finding | Progress, **fields: Any) -> "Story":
        return self.take(self.job.batch(rank, *items, **fields))

    def take(self, batch: Batch) -> "Story":
        if batch.rank.rank not in self.attempt.connected:
            self.attempt.connect(batch.rank)
        self.attempt.add(batch.rank, batch, self.now)
        return self.wait(0)

    def wait(self, seconds: float) -> "Story":
        self.now += seconds
        change = self.attempt.change(self.now, "train")
        if change is not None:
            self._stored |= {record.id: json.loads(record.body) for record in change.incidents}
            for id in change.withdrawn:
                del self._stored[id]
            self.shown.update(self._stored)
            self.attempt.saved(change, change.rows.version + 1, self.now)
        return self

    def end(self, **fields: Any) -> "Story":
        self.attempt.end(Ending(**fields))
        return self.wait(0)

    @property
    def incidents(self) -> list[dict[str, Any]]:
        return sorted(self._stored.values(), key=lambda one: (one["step"] or 0, one["id"]))

    @property
    def only(self) -> dict[str, Any]:
        [incident] = self.incidents
        return incident

    def blames(self) -> list[tuple[str, int | None, list[int]]]:
        return [(one["kind"], one["step"], one["origin_ranks"]) for one in self.incidents]

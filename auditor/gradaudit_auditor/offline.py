"""Puts spooled reports into a database when no auditor is there to take them."""

import contextlib
import time
from collections.abc import Iterable
from pathlib import Path

from gradaudit_auditor.config import Limits
from gradaudit_auditor.correlate.facts import Ending, Facts
from gradaudit_auditor.errors import AuditorError, BadRequestError, LimitError
from gradaudit_auditor.ingest.attempt import Attempt
from gradaudit_auditor.ingest.checks import check_id, checked_rank
from gradaudit_auditor.store.writer import Store
from gradaudit_protos.v1.ingest_pb2 import Batch, RunEnd

_TRIES = 20


def import_batches(db: str | Path, batches: Iterable[Batch], end: RunEnd | None = None) -> int:
    """Commit the batches, then the run's end, creating the database if need be.

    Returns how many batches were refused as malformed. Importing twice changes nothing. Raises
    `AuditorError` if the database cannot be written.
    """
    with contextlib.closing(Store(str(db))) as store:
        importer = _Importer(store)
        refused = 0
        for batch in batches:
            try:
                importer.add(batch)
            except (BadRequestError, LimitError):
                refused += 1
        if end is not None:
            importer.end(end)
        importer.commit()
        return refused


class _Importer:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._limits = Limits(ranks=1 << 20)
        self._attempts: dict[tuple[str, str], Attempt] = {}

    def add(self, batch: Batch) -> None:
        rank = batch.rank
        checked_rank(rank, self._limits)
        attempt = self._attempt(rank.run_id, rank.attempt_id, Facts.of(rank))
        if attempt is not None:
            attempt.add(rank, batch, time.time(), spooled=True)

    def end(self, end: RunEnd) -> None:
        check_id("a run id", end.run_id)
        for attempt_id in self._store.end_run(end.run_id, Ending.of(end), time.time()):
            self._attempt(end.run_id, attempt_id, None)
        for (run_id, _), attempt in self._attempts.items():
            if run_id == end.run_id:
                attempt.end(Ending.of(end))

    def commit(self) -> None:
        for key, attempt in self._attempts.items():
            for _ in range(_TRIES):
                change = attempt.change(time.time(), attempt.facts.run_name, wanted=True)
                if change is None or self._store.write([change]) != [None]:
                    break
                attempt.unsaved(change)
                attempt.reconcile(self._store.load(*key)[1])
            else:
                raise AuditorError(
                    f"an auditor is writing this run to {self._store.database.name}: deliver to it"
                )

    def _attempt(self, run_id: str, attempt_id: str, new: Facts | None) -> Attempt | None:
        key = (run_id, attempt_id)
        if key not in self._attempts:
            run, stored = self._store.load(*key)
            if stored is not None:
                self._attempts[key] = Attempt.resume(
                    stored, self._limits, auditor=stored.auditor, now=time.time()
                )
            elif new is not None:
                new.ending = run.ending if run else None
                self._attempts[key] = Attempt(new, self._limits, auditor="", now=time.time())
        return self._attempts.get(key)

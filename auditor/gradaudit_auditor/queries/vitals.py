"""An attempt's history and its ranks, from the rows of one database or of several nodes' files."""

import json
import re
from collections.abc import Iterable, Sequence
from typing import Protocol

from gradaudit_auditor.correlate.trials import trial_documents
from gradaudit_auditor.queries.documents import RunRow
from gradaudit_auditor.queries.interface import Document
from gradaudit_auditor.store.schema import LAYERS, NORMS, ROLL_CALL
from gradaudit_protos.v1.ingest_pb2 import Batch, Model, Rank


class Rows(Protocol):
    def attempts_observed(self, run_id: str, subjects: Iterable[str]) -> set[str]: ...

    def observed(self, run_id: str, attempt: str, subject: str) -> list[tuple[str, str]]:
        """The model and the JSON of each such observation."""

    def payloads(self, table: str, run_id: str, attempt: str) -> list[bytes]: ...


def history_documents(run: RunRow, attempt: str | None, files: Sequence[Rows]) -> list[Document]:
    if not attempt:
        held = set().union(*(file.attempts_observed(run.id, (LAYERS, NORMS)) for file in files))
        attempt = next((each for each in reversed(run.attempt_ids()) if each in held), "")
    if (row := run.attempt_named(attempt)) is None:
        return []
    attempt = row.id
    payloads = (each for file in files for each in file.payloads("models", run.id, attempt))
    models = list(map(Model.FromString, payloads))
    names, trials = {each.key: each.class_name for each in models}, trial_documents(models)
    found: dict[str, Document] = {}
    for subject in (LAYERS, NORMS):
        rows = [row for file in files for row in file.observed(run.id, attempt, subject)]
        # Where several nodes kept one, the longest stands.
        for model, body in sorted(rows, key=lambda row: len(row[1])):
            blank = {
                "attempt": attempt,
                "attempt_number": run.attempt_ids().index(attempt) + 1,
                "model": model,
                "class_name": names.get(model) or None,
                "trial": trials.get(model),
                **dict.fromkeys((LAYERS, NORMS)),
            }
            found.setdefault(model, blank)[subject] = json.loads(body)
    return [found[model] for model in sorted(found, key=_in_order_of_numbers)]


def _in_order_of_numbers(key: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(12), key)


def ranks_document(
    run: RunRow, attempt: str | None, files: Sequence[Rows], now: float
) -> Document | None:
    if (row := run.attempt_named(attempt or run.attempt_ids()[-1])) is None:
        return None
    size, running = row.world_size, row.running(now)
    lowest = Rank(rank=size)
    found: Document = {name: [None] * size for name in ("hosts", "devices", "steps", "norm_ratios")}
    states = ["missing"] * size
    for file in files:
        disconnected: set[int] = set()
        for _, body in file.observed(run.id, row.id, ROLL_CALL):
            call = json.loads(body)
            disconnected.update(call["disconnected"])
            for name in ("steps", "norm_ratios"):
                for rank, value in zip(call["ranks"], call[name], strict=True):
                    found[name][rank] = value
        for batch in map(Batch.FromString, file.payloads("ranks", run.id, row.id)):
            rank = batch.rank
            lowest = rank if rank.rank < lowest.rank else lowest
            found["hosts"][rank.rank], found["devices"][rank.rank] = rank.host, rank.device
            alive = running and rank.rank not in disconnected
            states[rank.rank] = "exited" if batch.goodbye else "connected" if alive else "lost"
    return {
        "attempt": row.id,
        "attempt_number": run.attempt_ids().index(row.id) + 1,
        "job": dict(sorted(lowest.job.items())),
        "states": states,
        **found,
    }

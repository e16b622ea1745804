"""Answers from the files of several nodes, each of which has only its own ranks' reports."""

import contextlib
import heapq
import json
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from gradaudit_auditor import unknowns
from gradaudit_auditor.acknowledgements import Acknowledgements
from gradaudit_auditor.correlate import correlate
from gradaudit_auditor.correlate.patience import Patience
from gradaudit_auditor.defaults import complete_incident
from gradaudit_auditor.queries import documents
from gradaudit_auditor.queries.database import DatabaseQueries, NotAStoreError, Selection, make_page
from gradaudit_auditor.queries.documents import AttemptRow, HostFault, RunRow
from gradaudit_auditor.queries.interface import DEFAULT_LIMIT, MAX_LIMIT, Document, Page, Queries
from gradaudit_auditor.queries.layers import layer_documents
from gradaudit_auditor.queries.links import link
from gradaudit_auditor.queries.vitals import history_documents, ranks_document
from gradaudit_auditor.store.records import IncidentRecord, Summary

# An incident's time, size and document.
_Row = tuple[float, int, Document]


@dataclass(slots=True)
class _View:
    """The chosen runs, with the attempts that span files correlated afresh."""

    # Gives the view of all runs.
    widen: Callable[[], "_View"]
    files: list[DatabaseQueries] = field(default_factory=list)
    runs: dict[str, RunRow] = field(default_factory=dict)
    # By run and attempt id. What single files hold for these attempts is passed over.
    shared: dict[tuple[str, str], list[IncidentRecord]] = field(default_factory=dict)
    superseded: set[tuple[str, str]] = field(default_factory=set)

    def stands(self, incident: Document) -> bool:
        return (incident["run_id"], incident["attempt"]) not in self.shared

    def records(self) -> list[tuple[str, IncidentRecord]]:
        return [(run_id, one) for (run_id, _), records in self.shared.items() for one in records]

    def attempts_of(self, run_ids: Collection[str]) -> dict[str, list[str]]:
        return {id: self.runs[id].attempt_ids() for id in run_ids if id in self.runs}

    def incidents_of(self, run_ids: Collection[str]) -> list[Document]:
        stored = (each for file in self.files for each in file.incidents_of(run_ids))
        merged = [_document(one) for run_id, one in self.records() if run_id in run_ids]
        return merged + list(filter(self.stands, stored))

    def incidents_named(self, ids: Collection[str]) -> list[Document]:
        stored = (each for file in self.files for each in file.incidents_named(ids))
        merged = [_document(one) for _, one in self.records() if one.id in ids]
        return merged + list(filter(self.stands, stored))

    def acknowledgements(self, run_ids: Collection[str]) -> Acknowledgements:
        found: Acknowledgements = {}
        for file in self.files:
            for run_id, own in file.acknowledgements(run_ids).items():
                known = found.setdefault(run_id, {})
                known |= {id: x for id, x in own.items() if x.time >= known.get(id, x).time}
        return found

    def poisonings(self, before: float) -> list[Document]:
        whole = self.widen()
        stored = (each for file in whole.files for each in file.poisonings(before))
        merged = [_document(one) for _, one in whole.records() if one.time < before]
        return merged + list(filter(whole.stands, stored))


class MergedQueries(Queries):
    def __init__(self, paths: Sequence[Path]) -> None:
        self._files = [DatabaseQueries(str(path)) for path in sorted(paths)]

    def runs(
        self,
        *,
        name: str | None = None,
        name_pattern: str | None = None,
        run_id: str | None = None,
        limit: int = MAX_LIMIT,
    ) -> list[Document]:
        view = self._view(Selection(name, name_pattern, run_id))
        runs = sorted(view.runs.values(), key=lambda run: (-run.started, run.id))
        return documents.run_documents(runs[: max(1, limit)], view, time.time())

    def incidents(
        self,
        *,
        name: str | None = None,
        name_pattern: str | None = None,
        run_id: str | None = None,
        kind: str | None = None,
        since: float | None = None,
        limit: int = DEFAULT_LIMIT,
        page: str | None = None,
    ) -> Page:
        chosen = Selection(name, name_pattern, run_id)
        view = self._view(chosen)
        before = documents.parse_page_token(page) if page else None
        merged = [
            (record.time, len(record.body), _document(record))
            for _, record in view.records()
            if (not kind or record.kind == kind)
            and (since is None or record.time >= since)
            and (before is None or (record.time, record.id) < before)
        ]
        with contextlib.ExitStack() as stack:
            sources: list[Iterable[_Row]] = [sorted(merged, key=_order, reverse=True)]
            for file in view.files:
                rows = file.incident_rows(chosen, kind=kind, since=since, limit=None, page=page)
                stack.enter_context(contextlib.closing(rows))
                sources.append(row for row in rows if view.stands(row[2]))
            found = make_page(heapq.merge(*sources, key=_order, reverse=True), limit)
        link(found.incidents, view)
        return found

    def incident(self, id: str) -> Document:
        prefix, view = documents.id_prefix(id), self._view(Selection())
        merged = [_document(one) for _, one in view.records() if one.id.startswith(prefix)]
        stored = [match for file in view.files for match in file.matches(prefix)]
        # An id that one node printed stays good, even if the whole picture has folded it away.
        matches = merged + list(filter(view.stands, stored)) or stored[:1]
        found = documents.only_match(prefix, matches)
        link([found], view)
        return found

    def hosts(self) -> list[Document]:
        view = self._view(Selection())
        faults = [
            fault
            for file in view.files
            for fault in file.host_faults()
            if (fault.run_id, fault.incident_id) not in view.superseded
        ]
        for run_id, record in view.records():
            faults += [
                HostFault(run_id, record.id, *at, record.last_time) for at in record.host_faults
            ]
        return documents.host_documents(faults)

    def layers(self, run_id: str) -> list[Document]:
        view = self._view(Selection(run_id=run_id))
        rows = [row for file in view.files for row in file.layer_rows(run_id)]
        return layer_documents(view.attempts_of([run_id]).get(run_id, []), rows)

    def history(self, run_id: str, attempt: str | None = None) -> list[Document]:
        view = self._view(Selection(run_id=run_id))
        run = view.runs.get(run_id)
        return history_documents(run, attempt, view.files) if run else []

    def ranks(self, run_id: str, attempt: str | None = None) -> Document | None:
        view = self._view(Selection(run_id=run_id))
        run = view.runs.get(run_id)
        return ranks_document(run, attempt, view.files, time.time()) if run else None

    def close(self) -> None:
        for file in self._files:
            file.close()

    def _view(self, chosen: Selection) -> _View:
        view: _View = _View(cache(lambda: self._view(Selection()) if any(chosen) else view))
        parts: dict[tuple[str, str], list[tuple[DatabaseQueries, AttemptRow]]] = defaultdict(list)
        for file in self._files:
            try:
                rows = file.run_rows(chosen)
            except NotAStoreError:
                # Its node is only now starting.
                continue
            view.files.append(file)
            for row in rows:
                run = RunRow(id=row.id, name=row.name, started=row.started, attempts=[])
                run = view.runs.setdefault(row.id, run)
                run.started = min(run.started, row.started)
                for attempt in row.attempts:
                    parts[row.id, attempt.id].append((file, attempt))
        for key, held in parts.items():
            attempt = held[0][1] if len(held) == 1 else _merge(view, key, held)
            view.runs[key[0]].attempts.append(attempt)
        return view


def _order(row: _Row) -> tuple[float, str]:
    return row[0], row[2]["id"]


def _document(record: IncidentRecord) -> Document:
    return complete_incident(json.loads(record.body))


def _merge(
    view: _View, key: tuple[str, str], held: list[tuple[DatabaseQueries, AttemptRow]]
) -> AttemptRow:
    rows = [row for _, row in held]
    stored = [part for file, _ in held if (part := file.stored_attempt(*key))]
    if not stored:
        return rows[0]
    facts = stored[0].new_facts()
    for part in stored:
        part.merge_into(facts)
        view.superseded.update((key[0], id) for id in part.incident_hashes)
    now = time.time()
    running = any(row.running(now) for row in rows)
    records = [
        IncidentRecord.of(one, facts) for one in correlate(facts, Patience(now, not running))
    ]
    view.shared[key] = records

    members = facts.members.values()
    furthest = max((row.summary for row in rows), key=lambda summary: summary.step or 0)
    finished = all(member.goodbye for member in members)
    return AttemptRow(
        id=key[1],
        started=facts.started,
        heard=max(row.heard for row in rows),
        world_size=facts.world_size,
        summary=Summary(
            state="running" if running else "finished" if finished else "lost",
            ending=None if running else facts.ending,
            ranks=len(members),
            step=furthest.step,
            global_step=furthest.global_step,
            incidents=Counter(f"{record.kind}/{record.severity}" for record in records),
            dropped=sum((Counter(member.dropped) for member in members), Counter()),
            agent_errors=sum(member.agent_errors for member in members),
            unknown=unknowns.of_attempt(facts),
        ),
    )

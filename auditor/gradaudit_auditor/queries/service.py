"""The `Query` service. It reads the database, so any auditor that shares one gives one answer."""

import json
import time
from collections.abc import Awaitable, Callable
from typing import Any

import grpc

from gradaudit_auditor.access import Access
from gradaudit_auditor.acknowledgements import Acknowledgement
from gradaudit_auditor.errors import AuditorError, BadRequestError, NotFoundError
from gradaudit_auditor.ingest.worker import Worker
from gradaudit_auditor.queries.database import DatabaseQueries, stored_form
from gradaudit_auditor.queries.interface import DEFAULT_LIMIT, MAX_LIMIT, Document
from gradaudit_auditor.queries.own_attempts import own_incidents, own_runs
from gradaudit_protos.v1 import query_pb2, query_pb2_grpc
from gradaudit_protos.v1.query_pb2 import Documents

SERVICE = "gradaudit.v1.Query"

Acknowledge = Callable[[Document, Acknowledgement | None], Awaitable[None]]


class QueryService(query_pb2_grpc.QueryServicer):
    def __init__(
        self, queries: DatabaseQueries, access: Access, acknowledge: Acknowledge, worker: Worker
    ) -> None:
        self._queries = queries
        self._access = access
        self._acknowledge = acknowledge
        self._worker = worker

    async def ListRuns(self, request: query_pb2.RunsRequest, context: Any) -> Documents:
        own = self._as_a_job(request, context)

        def read() -> Documents:
            if own:
                known = self._queries.attempts_of([stored_form(request.run_id)])
                if not any(own.intersection(attempts) for attempts in known.values()):
                    return Documents()
                return _pack(own_runs(self._queries.runs(run_id=request.run_id), own))
            if request.running:
                return _pack(self._queries.running())
            limit = request.limit or MAX_LIMIT
            names = {"name": request.name, "name_pattern": request.name_pattern}
            return _pack(self._queries.runs(**names, run_id=request.run_id, limit=limit))

        return await self._read(context, read, as_a_job=bool(own))

    async def ListIncidents(self, request: query_pb2.IncidentsRequest, context: Any) -> Documents:
        own = self._as_a_job(request, context)

        def read() -> Documents:
            page = self._queries.incidents(
                name=request.name,
                name_pattern=request.name_pattern,
                run_id=request.run_id,
                kind=request.kind,
                since=request.since if request.HasField("since") else None,
                limit=request.limit or DEFAULT_LIMIT,
                page=request.page,
                attempts=own,
            )
            return _pack(own_incidents(page.incidents) if own else page.incidents, page.next_page)

        return await self._read(context, read, as_a_job=bool(own))

    async def GetIncident(self, request: query_pb2.IncidentRequest, context: Any) -> Documents:
        return await self._read(context, lambda: _pack([self._queries.incident(request.id)]))

    async def ListHosts(self, request: query_pb2.HostsRequest, context: Any) -> Documents:
        return await self._read(context, lambda: _pack(self._queries.hosts()))

    async def ListLayers(self, request: query_pb2.LayersRequest, context: Any) -> Documents:
        return await self._read(context, lambda: _pack(self._queries.layers(request.run_id)))

    async def GetHistory(self, request: query_pb2.HistoryRequest, context: Any) -> Documents:
        own = self._as_a_job(request, context)

        def read() -> Documents:
            found = self._queries.history(request.run_id, request.attempt)
            return _pack([each for each in found if not own or each["attempt"] in own])

        return await self._read(context, read, as_a_job=bool(own))

    async def GetRanks(self, request: query_pb2.RanksRequest, context: Any) -> Documents:
        def read() -> Documents:
            found = self._queries.ranks(request.run_id, request.attempt)
            return _pack([found] if found else [])

        return await self._read(context, read)

    async def Acknowledge(self, request: query_pb2.AcknowledgeRequest, context: Any) -> Documents:
        async def write() -> Documents:
            # A prefix would let a job, which may not read, search for the incidents of others.
            found = await self._worker.run(
                lambda: self._queries.incidents_named([stored_form(request.id)])
            )
            if not found:
                raise NotFoundError(f"no incident has the id {request.id[:64]!r}")
            said = Acknowledgement.of(found[0], request.by, request.note, time.time())
            await self._acknowledge(found[0], None if request.undo else said)
            return Documents()

        return await self._answer(context, write, reading=False)

    def close(self) -> None:
        self._queries.close()

    def _as_a_job(self, request: Any, context: Any) -> frozenset[str]:
        """The attempts to which the answer is limited. Empty for a caller that may read all."""
        limited = request.run_id and self._access.refusal(context, reading=True)
        return frozenset(map(stored_form, request.own_attempts[-MAX_LIMIT:]) if limited else ())

    async def _read(
        self, context: Any, read: Callable[[], Documents], *, as_a_job: bool = False
    ) -> Documents:
        return await self._answer(context, lambda: self._worker.run(read), reading=not as_a_job)

    async def _answer(
        self, context: Any, work: Callable[[], Awaitable[Documents]], *, reading: bool
    ) -> Documents:
        refusal = self._access.refusal(context, reading=reading)
        if refusal is None:
            try:
                return await work()
            except NotFoundError as error:
                refusal = grpc.StatusCode.NOT_FOUND, str(error)
            except BadRequestError as error:
                refusal = grpc.StatusCode.INVALID_ARGUMENT, str(error)
            except AuditorError as error:
                refusal = grpc.StatusCode.FAILED_PRECONDITION, str(error)
        await context.abort(*refusal)
        return Documents()


def _pack(documents: list[Document], next_page: str | None = None) -> Documents:
    texts = [json.dumps(document, separators=(",", ":")) for document in documents]
    return Documents(json=texts, next_page=next_page or "")

"""The `Query` service. It reads the database, so any auditor that shares one gives one answer."""

import json
from collections.abc import Callable
from typing import Any

import grpc

from gradaudit_auditor.access import Access
from gradaudit_auditor.errors import AuditorError, BadRequestError, NotFoundError
from gradaudit_auditor.ingest.worker import Worker
from gradaudit_auditor.queries.interface import DEFAULT_LIMIT, MAX_LIMIT, Document, Queries
from gradaudit_protos.v1 import query_pb2, query_pb2_grpc
from gradaudit_protos.v1.query_pb2 import Documents

SERVICE = "gradaudit.v1.Query"


class QueryService(query_pb2_grpc.QueryServicer):
    def __init__(self, queries: Queries, access: Access) -> None:
        self._queries = queries
        self._access = access
        self._worker = Worker("gradaudit-query", threads=4)

    async def ListRuns(self, request: query_pb2.RunsRequest, context: Any) -> Documents:
        def read() -> Documents:
            limit = request.limit or MAX_LIMIT
            names = {"name": request.name, "name_pattern": request.name_pattern}
            return _pack(self._queries.runs(**names, run_id=request.run_id, limit=limit))

        return await self._answer(context, read)

    async def ListIncidents(self, request: query_pb2.IncidentsRequest, context: Any) -> Documents:
        def read() -> Documents:
            page = self._queries.incidents(
                name=request.name,
                name_pattern=request.name_pattern,
                run_id=request.run_id,
                kind=request.kind,
                since=request.since if request.HasField("since") else None,
                limit=request.limit or DEFAULT_LIMIT,
                page=request.page,
            )
            return _pack(page.incidents, page.next_page)

        return await self._answer(context, read)

    async def GetIncident(self, request: query_pb2.IncidentRequest, context: Any) -> Documents:
        return await self._answer(context, lambda: _pack([self._queries.incident(request.id)]))

    async def ListHosts(self, request: query_pb2.HostsRequest, context: Any) -> Documents:
        return await self._answer(context, lambda: _pack(self._queries.hosts()))

    async def ListLayers(self, request: query_pb2.LayersRequest, context: Any) -> Documents:
        return await self._answer(context, lambda: _pack(self._queries.layers(request.run_id)))

    def close(self) -> None:
        self._worker.close()
        self._queries.close()

    async def _answer(self, context: Any, read: Callable[[], Documents]) -> Documents:
        refusal = self._access.refusal(context, reading=True)
        if refusal is None:
            try:
                return await self._worker.run(read)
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

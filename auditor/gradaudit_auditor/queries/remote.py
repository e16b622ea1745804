"""Answers from an auditor, over gRPC."""

import json
from collections.abc import Collection
from typing import Any

import grpc

from gradaudit_auditor.errors import AuditorError, BadRequestError, NotFoundError, RefusedError
from gradaudit_auditor.queries.interface import DEFAULT_LIMIT, MAX_LIMIT, Document, Page, Queries
from gradaudit_protos.connect import Credentials
from gradaudit_protos.v1 import query_pb2
from gradaudit_protos.v1.query_pb2_grpc import QueryStub

_UNANSWERED = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED)
_REFUSED = (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.PERMISSION_DENIED)


class RemoteQueries(Queries):
    def __init__(
        self,
        addresses: str,
        credentials: Credentials,
        timeout: float,
        own_attempts: Collection[str] = (),
    ) -> None:
        self._own_attempts = own_attempts
        self._addresses = [part.strip() for part in addresses.split(",") if part.strip()]
        if not self._addresses:
            raise AuditorError("the auditor's address is empty: give HOST:PORT")
        self._credentials = credentials
        self._timeout = timeout
        self._channels: dict[str, grpc.Channel] = {}

    def runs(
        self,
        *,
        name: str | None = None,
        name_pattern: str | None = None,
        run_id: str | None = None,
        limit: int = MAX_LIMIT,
    ) -> list[Document]:
        request = query_pb2.RunsRequest(
            name=_text(name),
            name_pattern=_text(name_pattern),
            run_id=_text(run_id),
            limit=_limit(limit),
            own_attempts=self._own_attempts,
        )
        return _documents(self._ask("ListRuns", request))

    def running(self) -> list[Document]:
        return _documents(self._ask("ListRuns", query_pb2.RunsRequest(running=True)))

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
        request = query_pb2.IncidentsRequest(
            name=_text(name),
            name_pattern=_text(name_pattern),
            run_id=_text(run_id),
            kind=_text(kind),
            since=since,
            limit=_limit(limit),
            page=_text(page),
            own_attempts=self._own_attempts,
        )
        answer = self._ask("ListIncidents", request)
        return Page(_documents(answer), answer.next_page or None)

    def incident(self, id: str) -> Document:
        answer = self._ask("GetIncident", query_pb2.IncidentRequest(id=_text(id)))
        return _documents(answer)[0]

    def hosts(self) -> list[Document]:
        return _documents(self._ask("ListHosts", query_pb2.HostsRequest()))

    def layers(self, run_id: str) -> list[Document]:
        return _documents(self._ask("ListLayers", query_pb2.LayersRequest(run_id=_text(run_id))))

    def history(self, run_id: str, attempt: str | None = None) -> list[Document]:
        request = query_pb2.HistoryRequest(
            run_id=_text(run_id), attempt=_text(attempt), own_attempts=self._own_attempts
        )
        return _documents(self._ask("GetHistory", request))

    def ranks(self, run_id: str, attempt: str | None = None) -> Document | None:
        request = query_pb2.RanksRequest(run_id=_text(run_id), attempt=_text(attempt))
        found = _documents(self._ask("GetRanks", request))
        return found[0] if found else None

    def acknowledge(self, id: str, *, note: str, by: str, undo: bool) -> None:
        """It takes the whole id, and the reporting token."""
        request = query_pb2.AcknowledgeRequest(id=id, note=_text(note), by=_text(by), undo=undo)
        self._ask("Acknowledge", request)

    def close(self) -> None:
        while self._channels:
            self._channels.popitem()[1].close()

    def _ask(self, method: str, request: Any) -> query_pb2.Documents:
        failures = []
        for address in self._addresses:
            call = getattr(QueryStub(self._channel(address)), method)
            try:
                answer: query_pb2.Documents = call(
                    request, timeout=self._timeout, metadata=self._credentials.metadata(address)
                )
            except grpc.RpcError as error:
                if error.code() not in _UNANSWERED:
                    raise self._explain(address, error) from None
                # The next call starts afresh, without this channel's reconnect backoff.
                self._channels.pop(address).close()
                failures.append(str(self._explain(address, error)))
            else:
                return answer
        raise AuditorError("; ".join(failures))

    def _channel(self, address: str) -> grpc.Channel:
        if address not in self._channels:
            try:
                self._channels[address] = self._credentials.open_channel(address)
            except OSError as error:
                raise AuditorError(
                    f"cannot read the TLS authority {self._credentials.tls_ca}: {error.strerror}"
                ) from None
        return self._channels[address]

    def _explain(self, address: str, error: grpc.RpcError) -> AuditorError:
        code, details = error.code(), error.details() or ""
        if code is grpc.StatusCode.NOT_FOUND:
            return NotFoundError(details)
        if code is grpc.StatusCode.INVALID_ARGUMENT:
            return BadRequestError(details)
        if code is grpc.StatusCode.DEADLINE_EXCEEDED:
            return AuditorError(f"the auditor at {address} did not answer in {self._timeout:g} s")
        if code is grpc.StatusCode.UNAVAILABLE:
            return AuditorError(f"cannot reach the auditor at {address}: {self._reason(details)}")
        if code is grpc.StatusCode.UNIMPLEMENTED:
            return AuditorError(f"the server at {address} is no gradaudit auditor, or an older one")
        kind = RefusedError if code in _REFUSED else AuditorError
        return kind(f"the auditor at {address} answered: {details or code.name}")

    def _reason(self, details: str) -> str:
        text = details.lower()
        if "connection refused" in text:
            return "connection refused"
        if "resolv" in text or "dns" in text:
            return "its name does not resolve"
        if mismatch := self._credentials.tls_mismatch(details):
            return mismatch
        if not self._credentials.tls_ca and ("closed" in text or "reset" in text):
            return "it closed the connection; if it uses TLS, set GRADAUDIT_TLS_CA"
        return details


def _text(value: str | None) -> str:
    """Command lines may hold bytes that are not UTF-8, which protobuf refuses."""
    return (value or "").encode(errors="replace").decode()


def _limit(limit: int) -> int:
    return max(1, min(limit, MAX_LIMIT))


def _documents(answer: query_pb2.Documents) -> list[Document]:
    return [json.loads(text) for text in answer.json]

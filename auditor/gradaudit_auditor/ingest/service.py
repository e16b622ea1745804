"""The `Ingest` service."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable
from typing import Any

import grpc

from gradaudit_auditor.access import Access
from gradaudit_auditor.correlate.facts import Ending
from gradaudit_auditor.errors import AuditorError, BadRequestError, LimitError
from gradaudit_auditor.ingest.auditor import Auditor
from gradaudit_auditor.ingest.checks import check_id, checked_rank, parse
from gradaudit_auditor.ingest.stream import Stream
from gradaudit_protos.v1.ingest_pb2 import Ack, Batch, Bundle, Receipt, RunEnd

log = logging.getLogger(__name__)

SERVICE = "gradaudit.v1.Ingest"
FIRST_BUNDLE_SECONDS = 60

Context = Any


class IngestService:
    """Takes messages as bytes, to know their size and to word the refusal of a bad one."""

    def __init__(self, auditor: Auditor, access: Access) -> None:
        self._auditor = auditor
        self._access = access

    def handler(self) -> grpc.GenericRpcHandler:
        answer: Any = Ack.SerializeToString
        receipt: Any = Receipt.SerializeToString
        methods: Any = {
            "Stream": grpc.stream_stream_rpc_method_handler(
                self._guarded(self._stream), response_serializer=receipt
            ),
            "Deliver": grpc.unary_unary_rpc_method_handler(
                self._guarded(self._deliver), response_serializer=answer
            ),
            "EndRun": grpc.unary_unary_rpc_method_handler(
                self._guarded(self._end_run), response_serializer=answer
            ),
        }
        return grpc.method_handlers_generic_handler(SERVICE, methods)

    def _guarded(self, method: Callable[[Any, Context], Awaitable[Ack | None]]) -> Any:
        health = self._auditor.health

        async def guarded(request: Any, context: Context) -> Ack | None:
            if refusal := self._access.refusal(context, reading=False):
                health.refused["token"] += 1
                await context.abort(*refusal)
            try:
                return await method(request, context)
            except BadRequestError as error:
                health.refused["malformed"] += 1
                refusal = grpc.StatusCode.INVALID_ARGUMENT, str(error)
            except LimitError as error:
                health.refused[error.limit] += 1
                refusal = grpc.StatusCode.RESOURCE_EXHAUSTED, str(error)
            except AuditorError as error:
                refusal = grpc.StatusCode.UNAVAILABLE, str(error)
            except grpc.aio.BaseError:
                # The client went away.
                return None
            except Exception:
                log.exception("cannot take a report")
                health.internal_errors += 1
                refusal = grpc.StatusCode.INTERNAL, "the auditor failed: see its log"
            await context.abort(*refusal)
            return None

        return guarded

    async def _stream(self, _: object, context: Context) -> None:
        auditor, stream = self._auditor, Stream(self._auditor, context)
        try:
            data = await asyncio.wait_for(context.read(), FIRST_BUNDLE_SECONDS)
        except asyncio.TimeoutError:
            raise BadRequestError(f"no batch came in {FIRST_BUNDLE_SECONDS} s") from None
        auditor.streams += 1
        try:
            while isinstance(data, bytes):
                await self._take(stream, data, context)
                del data
                data = await context.read()
            await stream.answered()
        finally:
            stream.close()
            auditor.streams -= 1

    async def _take(self, stream: Stream, data: bytes, context: Context) -> None:
        """A bundle waits for its turn unparsed, which takes a fraction of the memory."""
        first = stream.run is None
        run = stream.run or await stream.admit(parse(Bundle, data))
        run.charge(len(data), self._auditor.clock())
        try:
            if first:  # Ranks keep their progress until they know that somebody listens.
                await context.write(Receipt())
            await run.turns.wait()
        except (asyncio.CancelledError, grpc.aio.BaseError):
            # The node has left meanwhile, and these are its last words.
            with contextlib.suppress(BadRequestError, LimitError):
                stream.take(parse(Bundle, data))
            raise
        await stream.admit(bundle := parse(Bundle, data))
        stream.take(bundle)

    async def _deliver(self, data: bytes, _: Context) -> Ack:
        auditor, batch = self._auditor, parse(Batch, data)
        if not batch.HasField("rank"):
            raise BadRequestError("the batch must say which rank it is from")
        rank = checked_rank(batch.rank, auditor.limits)
        run, attempt = await auditor.attempt_of(rank)
        run.charge(len(data), auditor.clock())
        if run.ending is not None and not attempt.facts.members:
            attempt.end(run.ending)
        revisions = attempt.add(rank, batch, auditor.clock(), spooled=True)
        auditor.health.batches += 1
        auditor.health.findings += len(batch.findings)
        await auditor.commit(attempt)
        return Ack(committed=revisions, goodbye=batch.goodbye)

    async def _end_run(self, data: bytes, _: Context) -> Ack:
        end = parse(RunEnd, data)
        check_id("a run id", end.run_id)
        await self._auditor.end_run(end.run_id, Ending.of(end))
        return Ack()

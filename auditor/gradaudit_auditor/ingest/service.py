"""The `Ingest` service."""

import asyncio
import logging
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import grpc
from google.protobuf.message import DecodeError, Message

from gradaudit_auditor.access import Access
from gradaudit_auditor.correlate.facts import Ending
from gradaudit_auditor.errors import AuditorError, BadRequestError, LimitError
from gradaudit_auditor.ingest.attempt import Attempt
from gradaudit_auditor.ingest.auditor import Auditor
from gradaudit_auditor.ingest.checks import check_id, check_rank
from gradaudit_auditor.ingest.turns import Turns
from gradaudit_protos.v1.ingest_pb2 import Ack, Batch, Rank, RunEnd

log = logging.getLogger(__name__)

SERVICE = "gradaudit.v1.Ingest"
FIRST_BATCH_SECONDS = 60
# A stream with this many batches unanswered is not read until they are committed.
MAX_UNANSWERED = 256

Context = Any
M = TypeVar("M", bound=Message)


class IngestService:
    """Takes messages as bytes, so that a run is charged for one before it is parsed."""

    def __init__(self, auditor: Auditor, access: Access) -> None:
        self._auditor = auditor
        self._access = access

    def handler(self) -> grpc.GenericRpcHandler:
        answer: Any = Ack.SerializeToString
        methods: Any = {
            "Report": grpc.stream_stream_rpc_method_handler(
                self._guarded(self._report), response_serializer=answer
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
                # The rank went away.
                return None
            except Exception:
                log.exception("cannot take a report")
                health.internal_errors += 1
                refusal = grpc.StatusCode.INTERNAL, "the auditor failed: see its log"
            await context.abort(*refusal)
            return None

        return guarded

    async def _report(self, _: object, context: Context) -> None:
        auditor = self._auditor
        try:
            data = await asyncio.wait_for(context.read(), FIRST_BATCH_SECONDS)
        except asyncio.TimeoutError:
            raise BadRequestError(f"no batch came in {FIRST_BATCH_SECONDS} s") from None
        if not isinstance(data, bytes):
            return
        rank = self._rank_of(_parse(Batch, data))
        auditor.check_room(rank.run_id)
        run, attempt = await auditor.attempt_of(rank)
        auditor.connect(run, attempt, rank)
        answers = _Answers(auditor, attempt, run.turns, context)
        try:
            while isinstance(data, bytes):
                run.charge(len(data), auditor.clock())
                try:
                    await run.turns.wait()
                finally:  # Also if the rank has left meanwhile: these are its last words.
                    answers.take(rank, _parse(Batch, data), auditor.clock())
                del data
                if len(answers.waiting) >= MAX_UNANSWERED:
                    await answers.sent()
                data = await context.read()
            await answers.sent()
        finally:
            answers.cancel()
            auditor.disconnect(run, attempt, rank)

    async def _deliver(self, data: bytes, _: Context) -> Ack:
        auditor, batch = self._auditor, _parse(Batch, data)
        rank = self._rank_of(batch)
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
        end = _parse(RunEnd, data)
        check_id("a run id", end.run_id)
        await self._auditor.end_run(end.run_id, Ending.of(end))
        return Ack()

    def _rank_of(self, batch: Batch) -> Rank:
        if not batch.HasField("rank"):
            raise BadRequestError("the first batch must say which rank it is from")
        # A copy, which does not keep the whole batch in memory.
        rank = Rank()
        rank.CopyFrom(batch.rank)
        check_rank(rank, self._auditor.limits)
        return rank


class _Answers:
    """Acknowledges a stream's batches in order, while the stream goes on being read.

    Otherwise a slow database would make ranks look silent.
    """

    __slots__ = ("_attempt", "_auditor", "_context", "_sender", "_turns", "waiting")

    def __init__(self, auditor: Auditor, attempt: Attempt, turns: Turns, context: Context) -> None:
        self.waiting: deque[tuple[asyncio.Future[str | None], dict[str, int], bool]] = deque()
        self._auditor = auditor
        self._attempt = attempt
        self._turns = turns
        self._context = context
        self._sender: asyncio.Task[None] | None = None

    def take(self, rank: Rank, batch: Batch, now: float) -> None:
        auditor = self._auditor
        revisions = self._attempt.add(rank, batch, now)
        auditor.health.batches += 1
        auditor.health.findings += len(revisions)
        if revisions or batch.goodbye:
            commit = auditor.next_commit(self._attempt)
            self.waiting.append((commit, revisions, batch.goodbye))
            if self._sender is None:
                self._sender = asyncio.create_task(self._send())

    async def sent(self) -> None:
        if self._sender is not None:
            await asyncio.shield(self._sender)

    def cancel(self) -> None:
        self.waiting.clear()

    async def _send(self) -> None:
        try:
            while self.waiting:
                commit = self.waiting[0][0]
                while await commit and self.waiting:
                    commit = self._auditor.next_commit(self._attempt)
                await self._turns.wait()
                if self.waiting:
                    await self._context.write(self._next_ack())
        except (grpc.aio.BaseError, asyncio.InvalidStateError):
            # The rank went away, and will send these again.
            self.waiting.clear()
        finally:
            self._sender = None

    def _next_ack(self) -> Ack:
        """Answer the first batch, and with it those behind it that are committed too."""
        _, committed, goodbye = self.waiting.popleft()
        while self.waiting and self.waiting[0][0].done() and not self.waiting[0][0].result():
            _, more, last = self.waiting.popleft()
            committed.update(more)
            goodbye |= last
        return Ack(committed=committed, goodbye=goodbye)


def _parse(kind: type[M], data: bytes) -> M:
    try:
        return kind.FromString(data)
    except (DecodeError, UnicodeDecodeError):
        raise BadRequestError(f"the message is not a {kind.__name__}") from None

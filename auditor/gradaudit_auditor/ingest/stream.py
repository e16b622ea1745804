"""One stream from a node: the ranks that report on it, and the receipts that it is owed."""

import asyncio
from collections import defaultdict
from typing import Any, NamedTuple

import grpc

from gradaudit_auditor.errors import BadRequestError, LimitError
from gradaudit_auditor.ingest.attempt import Attempt
from gradaudit_auditor.ingest.auditor import Auditor
from gradaudit_auditor.ingest.checks import checked_rank
from gradaudit_auditor.ingest.run import Run
from gradaudit_protos.v1.ingest_pb2 import Batch, Bundle, Fold, Receipt


class _Sender(NamedTuple):
    run: Run
    attempt: Attempt
    rank: int


class Stream:
    """It is read on while receipts wait, so that a slow database makes no rank look silent."""

    __slots__ = ("_answering", "_auditor", "_context", "_owed", "_senders", "_touched", "run")

    def __init__(self, auditor: Auditor, context: Any) -> None:
        # Known from its first bundle on.
        self.run: Run | None = None
        self._auditor = auditor
        self._context = context
        self._senders: dict[int, _Sender] = {}
        # The attempts that have been told something since the last numbered bundle.
        self._touched: set[Attempt] = set()
        # The number to answer next, and the commits that must succeed before.
        self._owed: tuple[int, dict[Attempt, asyncio.Future[str | None]]] | None = None
        self._answering: asyncio.Task[None] | None = None

    async def admit(self, bundle: Bundle) -> Run:
        """Connect the ranks that the bundle introduces. Return the stream's run."""
        auditor = self._auditor
        for batch in bundle.batches:
            if batch.HasField("rank") and batch.sender not in self._senders:
                rank = checked_rank(batch.rank, auditor.limits)
                if self.run is not None and rank.run_id != self.run.id:
                    raise BadRequestError("a stream must carry the reports of one run")
                auditor.check_room(rank.run_id)
                self.run, attempt = await auditor.attempt_of(rank)
                auditor.connect(self.run, attempt, rank)
                self._senders[batch.sender] = _Sender(self.run, attempt, rank.rank)
        if self.run is None:
            raise BadRequestError("the first batch must say which rank it is from")
        return self.run

    def take(self, bundle: Bundle) -> None:
        """One rank's batch that is refused ends the stream, but the other ranks' are kept."""
        refusals = []
        parts: list[Batch | Fold] = [*bundle.batches, *bundle.folds]
        for part in parts:
            try:
                if isinstance(part, Batch):
                    self._take_batch(part)
                else:
                    self._take_fold(part)
            except (BadRequestError, LimitError) as refusal:
                refusals.append(refusal)
        if refusals:
            raise refusals[0]
        for sender in map(self._sender, bundle.silent):
            sender.attempt.observer.silent.add(sender.rank)
        if bundle.number:
            self._answer(bundle.number)
        for number in bundle.left:
            self._auditor.disconnect(*self._sender(number))
            del self._senders[number]

    def _answer(self, number: int) -> None:
        """Send a receipt with this number, once all that has been taken is committed."""
        earlier = self._owed[1] if self._owed else {}
        attempts, self._touched = self._touched, set()
        self._owed = (
            number,
            earlier | {each: self._auditor.next_commit(each) for each in attempts},
        )
        if self._answering is None:
            self._answering = asyncio.create_task(self._send_receipts())

    async def answered(self) -> None:
        if self._answering is not None:
            await asyncio.shield(self._answering)

    def close(self) -> None:
        if self._answering is not None:
            self._answering.cancel()
        while self._senders:
            self._auditor.disconnect(*self._senders.popitem()[1])

    def _sender(self, number: int) -> _Sender:
        if number not in self._senders:
            raise BadRequestError("a sender's first batch must say which rank it is from")
        return self._senders[number]

    def _take_batch(self, batch: Batch) -> None:
        auditor, sender = self._auditor, self._sender(batch.sender)
        if batch.HasField("rank") and sender.rank not in sender.attempt.facts.members:
            rank, facts = checked_rank(batch.rank, auditor.limits), sender.attempt.facts
            known = (facts.run_id, facts.attempt_id, sender.rank)
            if (rank.run_id, rank.attempt_id, rank.rank) != known:
                raise BadRequestError("a sender's batches must all be from one rank")
            sender.attempt.add(rank, batch, auditor.clock())
        else:
            sender.attempt.add_from(sender.rank, batch, auditor.clock())
        self._touched.add(sender.attempt)
        auditor.health.batches += 1
        auditor.health.findings += len(batch.findings)

    def _take_fold(self, fold: Fold) -> None:
        if len(fold.senders) != len(fold.own):
            raise BadRequestError("a fold must have one part for each of its senders")
        parts: dict[Attempt, list[tuple[int, bytes]]] = defaultdict(list)
        for sender, own in zip(map(self._sender, fold.senders), fold.own, strict=True):
            parts[sender.attempt].append((sender.rank, own))
        for attempt, owns in parts.items():
            attempt.add_fold(fold.shared, owns, self._auditor.clock())
            self._touched.add(attempt)
            self._auditor.health.findings += len(owns)

    async def _send_receipts(self) -> None:
        try:
            while self._owed is not None:
                (number, commits), self._owed = self._owed, None
                for attempt, commit in commits.items():
                    while await asyncio.shield(commit):
                        commit = self._auditor.next_commit(attempt)
                if self.run is not None:
                    await self.run.turns.wait()
                await self._context.write(Receipt(committed=number))
        except (grpc.aio.BaseError, asyncio.InvalidStateError):
            pass  # The node went away, and will send these again.
        finally:
            self._answering = None

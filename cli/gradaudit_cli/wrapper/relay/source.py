"""One connection into a node's queue: from a rank, or from another wrapper of the node."""

import itertools
from collections import deque
from collections.abc import Callable

from gradaudit_cli.wrapper.relay.queue import ReportQueue, Sender, Ticket
from gradaudit_protos.folds import unfold
from gradaudit_protos.v1.ingest_pb2 import Bundle, Receipt

# A later number answers for an earlier one, so the oldest can be forgotten.
_REMEMBERED_BUNDLES = 1024


class Source:
    """Puts the connection's bundles into the queue, and answers them through `send`."""

    def __init__(
        self, queue: ReportQueue, send: Callable[[Receipt], None], *, is_rank: bool
    ) -> None:
        self._queue = queue
        self._send = send
        self._is_rank = is_rank
        # By the number that the other end uses.
        self._senders: dict[int, Sender] = {}
        # The stamp and the number of each bundle that waits for its commit.
        self._waiting: deque[tuple[int, int]] = deque(maxlen=_REMEMBERED_BUNDLES)
        self._committed = 0
        self._told: tuple[int, bool] | None = None
        queue.listeners.append(self.answer)

    def add(self, bundle: Bundle, now: float) -> Ticket:
        """Take a bundle, and perhaps change it. Raises `KeyError` for an unknown sender."""
        queue, reported = self._queue, []
        for batch in bundle.batches:
            if batch.HasField("rank"):
                self._senders[batch.sender] = queue.join(batch.rank)
            reported.append(self._senders[batch.sender])
            queue.add(reported[-1], batch)
        for number, finding in itertools.chain.from_iterable(map(unfold, bundle.folds)):
            reported.append(self._senders[number])
            queue.add_finding(reported[-1], finding)
        for sender in reported:
            if self._is_rank:
                sender.silent_at = now + 2 * sender.rank.report_seconds + 1
            if not bundle.note.may_wait:
                queue.hurry(sender, now)
        for number in bundle.silent:
            queue.note_silence(self._senders[number], now)
        for number in bundle.left:
            queue.leave(self._senders.pop(number), now)
        if bundle.number:
            self._waiting.append((queue.stamp, bundle.number))
        # Another wrapper takes a missing answer to mean that this one is paused.
        self.answer(always=not self._is_rank)
        return Ticket(queue, queue.stamp)

    def answer(self, *, always: bool = False) -> None:
        """Send a receipt if it has news."""
        while self._waiting and self._waiting[0][0] <= self._queue.committed:
            self._committed = self._waiting.popleft()[1]
        state = (self._committed, self._queue.auditor_away)
        if always or state != self._told:
            self._told = state
            self._send(Receipt(committed=state[0], auditor_away=state[1]))

    def close(self, now: float) -> None:
        for sender in self._senders.values():
            if self._is_rank:
                self._queue.note_silence(sender, now)
            self._queue.leave(sender, now)
        self._queue.listeners.remove(self.answer)
        self._queue.wake()

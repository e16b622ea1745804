"""What a node's ranks have reported of one run, until the auditor has committed it. No I/O.

Each piece of news gets a stamp, which ascends. A bundle that leaves is numbered with the latest
stamp, so one number in the auditor's receipt says what is committed.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from gradaudit_protos.folds import fold
from gradaudit_protos.v1.ingest_pb2 import Batch, Bundle, Finding, Fold, Model, Rank, Receipt

# How long news waits for the node's other ranks, whose news can share its bundle.
LINGER_SECONDS = 0.1
# A bundle is cut at this size, well below what an auditor takes.
_BUNDLE_BYTES = 1 << 20
# With this many reports waiting for each rank, the ranks are told to keep their progress.
_MOST_WAITING = 4


@dataclass(slots=True, eq=False)
class Sender:
    """One process."""

    number: int
    rank: Rank
    # When it counts as silent, on the monotonic clock. Only its own wrapper judges that.
    silent_at: float = math.inf
    # A new stream is told these again.
    models: dict[str, Model] = field(default_factory=dict)
    counters: Batch = field(default_factory=Batch)
    # These wait for their commit, each with its stamp.
    findings: dict[str, tuple[int, Finding]] = field(default_factory=dict)
    goodbye: tuple[int, Batch] | None = None
    left: int | None = None
    introduced: bool = False
    said_goodbye: bool = False


@dataclass(frozen=True, slots=True)
class Ticket:
    """Tells whether some news has been committed."""

    queue: "ReportQueue"
    stamp: int

    @property
    def committed(self) -> bool:
        return self.stamp <= self.queue.committed


class ReportQueue:
    """Reports come in through each `Source`, and leave through `take`."""

    def __init__(self, wake: Callable[[], None]) -> None:
        """`wake` is called when `due` or `idle` may have changed."""
        self.committed = 0
        self.wake = wake
        # One for each source. They are called when a receipt may have news.
        self.listeners: list[Callable[[], None]] = []
        self._senders: dict[int, Sender] = {}
        self._numbers = itertools.count()
        # The latest stamp that was given, and that was sent on the present stream.
        self.stamp = self._sent = 0
        self._progress: list[Batch] = []
        self._silent: set[int] = set()
        # Who has news that should leave soon, and since when there has been any.
        self._hurried: set[int] = set()
        self._hurried_since = math.inf
        self._auditor_answers = False

    @property
    def auditor_away(self) -> bool:
        return not self._auditor_answers or len(self._progress) > _MOST_WAITING * len(self._senders)

    @property
    def all_committed(self) -> bool:
        return self.committed >= self.stamp

    @property
    def idle(self) -> bool:
        return not self.listeners and self.all_committed

    @property
    def streams_in_job(self) -> float:
        """An estimate, which takes all nodes to be like this one."""
        world = max((each.rank.world_size for each in self._senders.values()), default=1)
        return world / max(1, len(self._senders))

    @property
    def due(self) -> float:
        """When to call `take` next, on the monotonic clock."""
        present = [each for each in self._senders.values() if each.left is None]
        if self._hurried and all(each.number in self._hurried for each in present):
            return self._hurried_since
        silences = (each.silent_at for each in present)
        return min([self._hurried_since + LINGER_SECONDS, *silences])

    def take(self, now: float) -> list[Bundle]:
        """Return what is due to leave on the present stream."""
        for sender in self._senders.values():
            if sender.silent_at <= now:
                self.note_silence(sender, now)
        if now < self.due:
            return []
        bundles, size = [Bundle()], 0
        for part in self._unsent():
            if size and size + part.ByteSize() > _BUNDLE_BYTES:
                bundles.append(Bundle())
                size = 0
            size += part.ByteSize()
            if isinstance(part, Fold):
                bundles[-1].folds.append(part)
            else:
                bundles[-1].batches.append(part)
        last, senders = bundles[-1], self._senders.values()
        last.silent.extend(self._silent & self._senders.keys())
        last.left.extend(each.number for each in senders if (each.left or 0) > self._sent)
        if self._sent < self.stamp:
            last.number = self._sent = self.stamp
        was_away = self.auditor_away
        self._progress, self._silent = [], set()
        self._hurried, self._hurried_since = set(), math.inf
        if was_away:
            self._tell_sources()
        return bundles

    def take_receipt(self, receipt: Receipt) -> None:
        """Take an answer from the present stream."""
        self._auditor_answers = not receipt.auditor_away
        if receipt.committed > self.committed:
            self.committed = done = receipt.committed
            for sender in list(self._senders.values()):
                sender.findings = {k: v for k, v in sender.findings.items() if v[0] > done}
                if sender.goodbye and sender.goodbye[0] <= done:
                    sender.goodbye = None
                if sender.left is not None and sender.left <= done:
                    del self._senders[sender.number]
            self.wake()
        self._tell_sources()

    def lose_stream(self, now: float) -> None:
        """The next stream will be told all that this one has not committed."""
        self._sent, self._auditor_answers = self.committed, False
        for sender in self._senders.values():
            sender.introduced = False
            self.hurry(sender, now)
        self._tell_sources()

    def _unsent(self) -> Iterator[Batch | Fold]:
        """A goodbye may close the run, so it follows the findings."""
        senders, sent = self._senders.values(), self._sent
        for sender in senders:
            if not sender.introduced:
                sender.introduced = True
                batch = Batch(sender=sender.number, rank=sender.rank, models=sender.models.values())
                batch.MergeFrom(sender.counters)
                yield batch
        yield from (batch for batch in self._progress if batch.sender in self._senders)
        yield from fold(
            (sender.number, finding)
            for sender in senders
            for stamp, finding in sender.findings.values()
            if stamp > sent
        )
        yield from (each.goodbye[1] for each in senders if each.goodbye and each.goodbye[0] > sent)

    def join(self, rank: Rank) -> Sender:
        number = next(self._numbers)
        self._senders[number] = Sender(number, Rank.FromString(rank.SerializeToString()))
        return self._senders[number]

    def add(self, sender: Sender, batch: Batch) -> None:
        """The batch becomes the queue's own."""
        self._silent.discard(sender.number)
        for finding in batch.findings:
            self.add_finding(sender, finding)
        for model in batch.models:
            sender.models[model.key] = Model.FromString(model.SerializeToString())
        if batch.dropped or batch.agent_errors or batch.not_audited:
            sender.counters = Batch(
                dropped=batch.dropped,
                agent_errors=batch.agent_errors,
                not_audited=batch.not_audited,
            )
        for name in ("rank", "findings", "sender"):
            batch.ClearField(name)
        if batch.goodbye:
            self.stamp += 1
            batch.sender = sender.number
            sender.goodbye, sender.said_goodbye = (self.stamp, batch), True
        elif batch.progress or (sender.introduced and batch.ByteSize()):
            batch.sender = sender.number
            self._progress.append(batch)

    def add_finding(self, sender: Sender, finding: Finding) -> None:
        known = sender.findings.get(finding.id)
        if known is None or known[1].revision <= finding.revision:
            self.stamp += 1
            sender.findings[finding.id] = (self.stamp, finding)

    def note_silence(self, sender: Sender, now: float) -> None:
        sender.silent_at = math.inf
        if not sender.said_goodbye:
            self._silent.add(sender.number)
            self._hurried_since = min(self._hurried_since, now)
            self.wake()

    def leave(self, sender: Sender, now: float) -> None:
        self.stamp += 1
        sender.left, sender.silent_at = self.stamp, math.inf
        self.hurry(sender, now)

    def hurry(self, sender: Sender, now: float) -> None:
        self._hurried.add(sender.number)
        self._hurried_since = min(self._hurried_since, now)
        self.wake()

    def _tell_sources(self) -> None:
        for listener in self.listeners:
            listener()

"""The wrapper's own copy of what its ranks report, in memory, whatever becomes of the disks."""

import dataclasses
import threading
import time
from collections.abc import Iterable
from dataclasses import dataclass, field

from gradaudit_cli.wrapper.attached import Attached
from gradaudit_cli.wrapper.relay.queue import Ticket
from gradaudit_protos.v1.ingest_pb2 import ROLE_ORIGIN, Batch, Bundle, Finding, Model, Rank

# Beyond this a new finding is not copied. If it reaches no auditor either, it counts as missing.
_MAX_BYTES = 256 << 20


@dataclass(slots=True)
class _Copy:
    # Whole in itself, as a spool file is.
    batch: Batch
    received: float
    ticket: Ticket | None = None
    delivered: bool = False

    @property
    def committed(self) -> bool:
        return self.delivered or (self.ticket is not None and self.ticket.committed)


@dataclass(slots=True)
class _Connected:
    """A process whose socket is open."""

    models: dict[str, Model] = field(default_factory=dict)
    # These stand only if it dies before it can withdraw them.
    held: list[Finding] = field(default_factory=list)


class Inbox:
    """Its methods may be called from several threads."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        # Both by process id.
        self._attached: dict[str, Attached] = {}
        self._connected: dict[str, _Connected] = {}
        self._findings: dict[str, _Copy] = {}
        # By attempt and rank: its goodbye, or until then only who it is.
        self._last_words: dict[tuple[str, int], _Copy] = {}
        self._bytes = 0

    def take(self, rank: Rank, bundle: Bundle, ticket: Ticket) -> None:
        """Copy a bundle that a rank has sent, and that the node's queue has too."""
        (batch,), note, now = bundle.batches, bundle.note, time.time()
        with self._lock:
            if batch.HasField("rank"):
                names = {each.name for each in dataclasses.fields(Attached)} - {"agent_errors"}
                self._attached[rank.process_id] = Attached(**{n: getattr(rank, n) for n in names})
                self._connected[rank.process_id] = _Connected()
                self._last_words[rank.attempt_id, rank.rank] = _Copy(Batch(rank=rank), now)
            if batch.agent_errors:
                self._attached[rank.process_id] = dataclasses.replace(
                    self._attached[rank.process_id], agent_errors=batch.agent_errors
                )
            process = self._connected[rank.process_id]
            process.models |= {model.key: model for model in batch.models}
            if note.HasField("held"):
                process.held = list(note.held.findings)
            for finding in batch.findings:
                models = [process.models[finding.model]] if finding.model in process.models else []
                self.add(Batch(rank=rank, models=models, findings=[finding]), ticket)
            if note.HasField("last_words"):
                self.add_goodbye(note.last_words, ticket)

    def held_by(self, rank: Rank) -> list[Finding]:
        with self._lock:
            return self._connected.get(rank.process_id, _Connected()).held

    def see_off(self, rank: Rank) -> None:
        """The process has closed its socket, or has died."""
        with self._lock:
            self._connected.pop(rank.process_id, None)

    def add(self, batch: Batch, ticket: Ticket | None = None) -> None:
        """Copy a batch of one finding, with its rank."""
        with self._lock:
            if known := self._findings.get(batch.findings[0].id):
                known.batch, known.ticket, known.delivered = batch, ticket, False
            elif self._bytes < _MAX_BYTES:
                self._bytes += batch.ByteSize()
                self._findings[batch.findings[0].id] = _Copy(batch, time.time(), ticket)

    def add_goodbye(self, batch: Batch, ticket: Ticket | None = None) -> None:
        with self._lock:
            key = (batch.rank.attempt_id, batch.rank.rank)
            self._last_words[key] = _Copy(batch, time.time(), ticket)

    def attached(self) -> list[Attached]:
        """Oldest first."""
        with self._lock:
            return list(self._attached.values())

    def reports(self) -> list[tuple[float, Batch]]:
        """All that stands, each with the time at which it came."""
        return [(each.received, each.batch) for each in self._copies()]

    def uncommitted(self) -> list[Batch]:
        return [each.batch for each in self._copies() if not each.committed]

    def is_committed(self, batch: Batch) -> bool:
        """Whether an auditor has all the findings of this batch, or later revisions of them."""
        with self._lock:
            return bool(batch.findings) and all(
                (known := self._findings.get(finding.id))
                and known.committed
                and known.batch.findings[0].revision >= finding.revision
                for finding in batch.findings
            )

    def has_overdue_origin(self, since: float) -> bool:
        """Whether a fault was born here before `since`, and no auditor has committed that."""
        return any(
            finding.role == ROLE_ORIGIN and not each.committed and each.received < since
            for each in self._copies()
            for finding in each.batch.findings
        )

    def note_delivered(self, batches: Iterable[Batch]) -> None:
        """An auditor has committed these of `uncommitted`, although not through the queue."""
        delivered = set(map(id, batches))
        for each in self._copies():
            each.delivered |= id(each.batch) in delivered

    def _copies(self) -> list[_Copy]:
        with self._lock:
            return [*self._findings.values(), *self._last_words.values()]

"""The wrapper's own copy of what its ranks report, in memory, whatever becomes of the disks."""

import contextlib
import dataclasses
import select
import socket
import threading
import time
from dataclasses import dataclass

from google.protobuf.message import DecodeError

from gradaudit.report.spool import SpoolError, unframed
from gradaudit.run_dir.launch import Attached, Launch
from gradaudit_cli.wrapper.job import is_alive
from gradaudit_protos.v1.ingest_pb2 import ROLE_ORIGIN, Batch, WrapperNote

_READ_SECONDS = 1.0
_LOOK_SECONDS = 0.05
_MAX_NOTE_BYTES = 8 << 20
# Beyond this a new finding is not copied. If it reaches no auditor either, it counts as missing.
_MAX_BYTES = 256 << 20


@dataclass(slots=True)
class _Copy:
    batch: Batch
    received: float
    held: bool = False
    committed: bool = False

    @property
    def stands(self) -> bool:
        """What a live process holds back, it may yet withdraw."""
        return not (self.held and is_alive(self.batch.rank.pid))


class Inbox:
    """Its methods may be called from several threads. Without a listener it stays empty."""

    def __init__(self, launch: Launch, listener: socket.socket | None) -> None:
        self._launch = launch
        self._listener = listener
        self._lock = threading.RLock()
        self._attached: dict[str, Attached] = {}
        self._findings: dict[str, _Copy] = {}
        # By attempt and rank: its goodbye, or until then only who it is.
        self._last_words: dict[tuple[str, int], _Copy] = {}
        self._bytes = 0
        if listener is not None:
            threading.Thread(target=self._listen, args=(listener,), daemon=True).start()

    def attached(self) -> list[Attached]:
        """Oldest first. Either the launch folder or the socket may have failed a process."""
        found = {}
        with contextlib.suppress(OSError):
            found = {rank.process_id: rank for rank in self._launch.attached()}
        with self._lock:
            self._take_waiting()
            unfiled = {id: rank for id, rank in self._attached.items() if id not in found}
        return list((found | unfiled).values())

    def add(self, batch: Batch) -> None:
        """Take a batch of one finding, as if its rank had sent it."""
        with self._lock:
            self._take(WrapperNote(batch=batch))

    def reports(self) -> list[tuple[float, Batch]]:
        """All that stands, each with the time at which it came."""
        return [(each.received, each.batch) for each in self._standing()]

    def uncommitted(self) -> list[Batch]:
        return [each.batch for each in self._standing() if not each.committed]

    def has_overdue_origin(self, since: float) -> bool:
        """Whether a fault was born here before `since`, and no auditor has committed that."""
        return any(
            finding.role == ROLE_ORIGIN and not each.committed and each.received < since
            for each in self._standing()
            for finding in each.batch.findings
        )

    def wait_for_goodbyes(self, seconds: float) -> None:
        """A launcher that is rank 0 itself, as Lightning's is, ends before the other ranks do."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and any(
            not batch.goodbye and not batch.findings and is_alive(batch.rank.pid)
            for _, batch in self.reports()
        ):
            time.sleep(_LOOK_SECONDS)

    def note_committed(self, batches: list[Batch]) -> None:
        for batch in batches:
            for finding in batch.findings:
                self._commit(finding.id, finding.revision)
            last = self._last_words.get((batch.rank.attempt_id, batch.rank.rank))
            if last and last.batch is batch:
                last.committed = True

    def _standing(self) -> list[_Copy]:
        with self._lock:
            self._take_waiting()
            copies = [*self._findings.values(), *self._last_words.values()]
        return [each for each in copies if each.stands]

    def _listen(self, listener: socket.socket) -> None:
        with contextlib.suppress(OSError, ValueError):  # It is closed when the job has ended.
            while select.select([listener], [], []):
                with self._lock:
                    self._take_waiting()

    def _take_waiting(self) -> None:
        while self._listener is not None:
            try:
                connection, _ = self._listener.accept()
            except OSError:
                return
            # A note that its rank did not live to finish fails the checksum.
            with connection, contextlib.suppress(OSError, SpoolError, DecodeError):
                connection.settimeout(_READ_SECONDS)
                with connection.makefile("rb") as file:
                    data = file.read(_MAX_NOTE_BYTES)
                self._take(WrapperNote.FromString(unframed(data, "a note")))

    def _take(self, note: WrapperNote) -> None:
        self._findings.pop(note.withdrawn, None)
        for finding_id, revision in note.ack.committed.items():
            self._commit(finding_id, revision)
        if not note.HasField("batch"):
            return
        batch, rank = note.batch, note.batch.rank
        names = {field.name for field in dataclasses.fields(Attached)} - {"agent_errors"}
        facts = {name: getattr(rank, name) for name in names}
        self._attached.setdefault(rank.process_id, Attached(**facts))
        if not batch.findings:
            copy = _Copy(batch, time.time(), committed=note.ack.goodbye)
            self._last_words[rank.attempt_id, rank.rank] = copy
        elif known := self._findings.get(batch.findings[0].id):
            known.batch, known.held, known.committed = batch, note.held, False
        elif self._bytes < _MAX_BYTES:
            self._bytes += batch.ByteSize()
            self._findings[batch.findings[0].id] = _Copy(batch, time.time(), note.held)

    def _commit(self, finding_id: str, revision: int) -> None:
        with self._lock:
            known = self._findings.get(finding_id)
            if known and known.batch.findings[0].revision <= revision:
                known.committed = True

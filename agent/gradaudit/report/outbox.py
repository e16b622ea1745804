"""Findings that no auditor has committed yet, in memory and mirrored in the spool."""

import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from gradaudit.guard import log
from gradaudit.report.spool import Spool
from gradaudit_protos.v1.ingest_pb2 import Batch, Finding

MAX_FINDINGS = 256


@dataclass(slots=True)
class _Waiting:
    finding: Finding
    # A held finding is not sent before this time, so that it can be withdrawn.
    held_until: float | None
    # A write that failed is tried again, but nobody waits for that.
    tried: bool = False
    spooled: bool = False
    # The number of the bundle that carried it on the present line.
    sent_in: int | None = None


class Outbox:
    """Any thread may `put` and `withdraw`. Only one of them touches the disk."""

    def __init__(self, spool: Spool, dropped: Counter[str]) -> None:
        self._spool = spool
        self._dropped = dropped
        self._lock = threading.Lock()
        self._waiting: dict[str, _Waiting] = {}
        self._finished: set[str] = set()
        self._spool_failed = False
        # The latest revision of each finding that stands, committed or not.
        self._made: dict[str, Finding] = {}

    def put(self, finding: Finding, hold_seconds: float | None) -> None:
        held_until = None if hold_seconds is None else time.monotonic() + hold_seconds
        copy = Finding()
        copy.CopyFrom(finding)
        with self._lock:
            # The earliest findings are the ones that explain the later ones.
            if finding.id not in self._waiting and len(self._waiting) >= MAX_FINDINGS:
                self._dropped["spool_full"] += 1
                return
            self._waiting[finding.id] = _Waiting(copy, held_until)
            self._finished.discard(finding.id)
            self._made[finding.id] = copy

    def withdraw(self, finding_id: str) -> None:
        with self._lock:
            self._made.pop(finding_id, None)
            if self._waiting.pop(finding_id, None):
                self._finished.add(finding_id)

    def commit(self, number: int) -> None:
        """Forget what was sent in the bundles up to this one."""
        with self._lock:
            for finding_id, waiting in list(self._waiting.items()):
                if waiting.sent_in is not None and waiting.sent_in <= number:
                    del self._waiting[finding_id]
                    self._finished.add(finding_id)

    @property
    def made(self) -> int:
        """How many findings stand, committed or not."""
        return len(self._made)

    def standing(self) -> list[Finding]:
        with self._lock:
            held = {key for key, each in self._waiting.items() if each.held_until is not None}
            return [each for key, each in self._made.items() if key not in held]

    def uncommitted(self) -> list[Finding]:
        return [waiting.finding for waiting in self._snapshot()]

    def has_work_for_disk(self) -> bool:
        return bool(self._finished) or not self.all_on_disk()

    def all_on_disk(self) -> bool:
        return all(waiting.spooled for waiting in self._snapshot())

    def held(self) -> list[Finding]:
        return [each.finding for each in self._snapshot() if each.held_until is not None]

    def release_held(self, before: float) -> None:
        with self._lock:
            due = [
                waiting.finding
                for waiting in self._waiting.values()
                if waiting.held_until is not None and waiting.held_until <= before
            ]
            self._waiting |= {finding.id: _Waiting(finding, None) for finding in due}

    def take_unsent(self, limit: int, number: int) -> list[Finding]:
        """Return findings for the bundle with this number."""
        unsent = [e for e in self._snapshot() if e.sent_in is None and e.held_until is None]
        for waiting in unsent[:limit]:
            waiting.sent_in = number
        return [waiting.finding for waiting in unsent[:limit]]

    def send_again(self) -> None:
        for waiting in self._snapshot():
            waiting.sent_in = None

    def all_spooled(self) -> bool:
        return all(waiting.tried for waiting in self._snapshot())

    def all_committed(self) -> bool:
        return all(waiting.held_until is not None for waiting in self._snapshot())

    def remove_finished(self) -> None:
        with self._lock:
            finished, self._finished = self._finished, set()
        for finding_id in finished:
            self._on_disk(self._spool.remove, finding_id)

    def write_spool(self, wrap: Callable[[Finding], Batch]) -> None:
        for waiting in self._snapshot():
            if not waiting.spooled:
                held = waiting.held_until is not None
                waiting.spooled = self._on_disk(self._write, wrap(waiting.finding), held)
                waiting.tried = True

    def close(self, goodbye: Batch | None = None) -> None:
        self.remove_finished()
        if goodbye is not None:
            self._on_disk(self._spool.put_goodbye, goodbye)
        self._spool.close()

    def _write(self, batch: Batch, held: bool) -> None:
        self._spool.put(batch, held=held)

    def _snapshot(self) -> list[_Waiting]:
        with self._lock:
            return list(self._waiting.values())

    def _on_disk(self, action: Callable[..., None], *args: object) -> bool:
        try:
            action(*args)
        except OSError as error:
            if not self._spool_failed:
                log.warning("gradaudit: findings wait in memory only: %s", error)
            self._spool_failed = True
            return False
        return True

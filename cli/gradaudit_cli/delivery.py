"""Taking findings from the spool to an auditor or a database."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import grpc

from gradaudit.report.spool import SpoolError, read_spooled
from gradaudit_auditor.errors import AuditorError
from gradaudit_protos.connect import Credentials, auditor_for
from gradaudit_protos.v1.ingest_pb2 import Ack, Batch, RunEnd
from gradaudit_protos.v1.ingest_pb2_grpc import IngestStub

# These are about one batch, and the next may fare better.
_REFUSALS = (grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.RESOURCE_EXHAUSTED)


@dataclass(slots=True)
class Delivery:
    # How many files of findings.
    delivered: int = 0
    # One line for each file that was left where it is.
    kept: list[str] = field(default_factory=list)


class Courier:
    """Talks to the auditor that serves each run. Raises `AuditorError` if it cannot."""

    def __init__(self, addresses: str, credentials: Credentials, timeout: float) -> None:
        self._addresses = addresses
        self._credentials = credentials
        self._timeout = timeout
        self._channels: dict[str, grpc.Channel] = {}

    def deliver(self, paths: Sequence[Path], copies: Sequence[Batch] = ()) -> Delivery:
        """Send each file, and delete it once the auditor has committed it.

        `copies` are batches that have no file.
        """
        outcome = Delivery()
        for path, batch in _findings_first(read_files(paths, outcome), copies):
            try:
                ack = self._call("Deliver", batch.rank.run_id, batch)
            except _Refused as refusal:
                outcome.kept.append(f"{_name(path, batch)} was refused: {refusal}")
                continue
            if all(ack.committed.get(found.id, -1) >= found.revision for found in batch.findings):
                remove_file(path, batch)
                outcome.delivered += _is_finding(path)
            else:
                outcome.kept.append(f"{_name(path, batch)} was not committed")
        return outcome

    def end_run(self, end: RunEnd) -> None:
        self._call("EndRun", end.run_id, end)

    def close(self) -> None:
        while self._channels:
            self._channels.popitem()[1].close()

    def _call(self, method: str, run_id: str, request: Batch | RunEnd) -> Ack:
        address = auditor_for(self._addresses, run_id)
        try:
            if address not in self._channels:
                self._channels[address] = self._credentials.open_channel(address)
            ack: Ack = getattr(IngestStub(self._channels[address]), method)(
                request, timeout=self._timeout, metadata=self._credentials.metadata(address)
            )
        except OSError as error:
            raise AuditorError(f"cannot read {error.filename}: {error.strerror}") from None
        except grpc.RpcError as error:
            if error.code() in _REFUSALS:
                raise _Refused(error.details() or error.code().name) from None
            if error.code() is grpc.StatusCode.DEADLINE_EXCEEDED:
                raise AuditorError(f"the auditor at {address} does not answer") from None
            if error.code() is grpc.StatusCode.UNAVAILABLE:
                why = self._credentials.tls_mismatch(error.details() or "")
                reason = f"cannot reach the auditor at {address}" + (f": {why}" if why else "")
                raise AuditorError(reason) from None
            raise AuditorError(f"the auditor at {address} answered: {error.details()}") from None
        return ack


class _Refused(AuditorError):
    pass


def import_spool(
    db: str | Path,
    paths: Sequence[Path],
    ends: Sequence[RunEnd] = (),
    *,
    copies: Sequence[Batch] = (),
) -> Delivery:
    """Commit the files to a database with no auditor between, and delete them."""
    from gradaudit_auditor.offline import import_batches

    outcome = Delivery()
    readable = _findings_first(read_files(paths, outcome), copies)
    any_refused = import_batches(db, [batch for _, batch in readable], ends[0] if ends else None)
    for end in ends[1:]:
        import_batches(db, [], end)
    for path, batch in readable:
        # Importing twice changes nothing, and tells which one it was.
        if any_refused and import_batches(db, [batch]):
            outcome.kept.append(f"{_name(path, batch)} was refused as malformed")
            continue
        outcome.delivered += _is_finding(path)
        remove_file(path, batch)
    return outcome


def _findings_first(
    files: Sequence[tuple[Path, Batch]], copies: Sequence[Batch]
) -> list[tuple[Path | None, Batch]]:
    """The last goodbye closes the run, after which nothing is held back for what is to come."""
    return sorted([*files, *((None, batch) for batch in copies)], key=lambda each: each[1].goodbye)


def _is_finding(path: Path | None) -> bool:
    return path is not None and path.suffix != ".goodbye"


def _name(path: Path | None, batch: Batch) -> str:
    return str(path or f"a report of rank {batch.rank.rank}")


def read_files(paths: Sequence[Path], outcome: Delivery) -> list[tuple[Path, Batch]]:
    readable = []
    for path in paths:
        try:
            readable.append((path, read_spooled(path)))
        except FileNotFoundError:
            pass  # Its agent has just delivered it.
        except SpoolError as error:
            outcome.kept.append(str(error))
        except OSError as error:
            outcome.kept.append(f"{path} cannot be read: {error.strerror}")
    return readable


def remove_file(path: Path | None, delivered: Batch) -> None:
    with contextlib.suppress(OSError, SpoolError):
        # A live agent may have put a later revision in its place.
        if path is not None and read_spooled(path) == delivered:
            path.unlink()
            path.parent.rmdir()

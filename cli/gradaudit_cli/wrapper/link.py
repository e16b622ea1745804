"""The wrapper's side of the conversation with its auditor, embedded or not."""

import contextlib
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

from gradaudit_auditor.errors import AuditorError
from gradaudit_auditor.queries import Document, Queries, open_auditor, open_database, open_files
from gradaudit_cli.client import credentials_from_env
from gradaudit_cli.delivery import Courier, Delivery, import_spool
from gradaudit_cli.store import checked_files
from gradaudit_cli.wrapper.embedded import EmbeddedAuditor
from gradaudit_cli.wrapper.inbox import Inbox
from gradaudit_cli.wrapper.other_files import OtherFiles
from gradaudit_protos.connect import Credentials, auditor_for
from gradaudit_protos.v1.ingest_pb2 import Batch, RunEnd


@dataclass(slots=True)
class Answer:
    """What a store holds of a launch's runs."""

    # Oldest first.
    incidents: list[Document] = field(default_factory=list)
    # By id.
    runs: dict[str, Document] = field(default_factory=dict)

    def read(self, source: Queries, run_ids: Iterable[str]) -> "Answer":
        for run_id in run_ids:
            # In this order, the incidents are at least those of the ranks that have confirmed.
            self.runs |= {run["id"]: run for run in source.runs(run_id=run_id)}
            self.incidents += _incidents_of(source, run_id)
        return self


class Link:
    """Every method raises `AuditorError` when the auditor is not there to answer in time."""

    def __init__(self, addresses: str, embedded: EmbeddedAuditor | None, inbox: Inbox) -> None:
        self._addresses = addresses
        self._inbox = inbox
        self._embedded = embedded
        self._other_files = OtherFiles(embedded.folder) if embedded else None
        self._polled: tuple[object, Queries] | None = None

    @property
    def embedded(self) -> bool:
        return self._embedded is not None

    @property
    def keeps(self) -> bool:
        """Whether what the auditor commits outlives the job."""
        return not (self._embedded and self._embedded.temporary)

    def route(self, auditor: str, run_id: str) -> tuple[str, Credentials] | None:
        """Where the reports go of a rank with this `--auditor`. None while nothing listens."""
        if auditor:
            return auditor_for(auditor, run_id), credentials_from_env(reading=False)
        address = self._embedded.address if self._embedded else None
        return (address, self._credentials(reading=False)) if address else None

    def hang_up(self) -> None:
        """Close the connection that `poll` keeps."""
        if self._polled is not None:
            self._polled[1].close()
            self._polled = None

    def poll(self, run_id: str, timeout: float) -> list[Document]:
        """The run's incidents, over a connection that stays open. For one thread only."""
        wanted = (auditor_for(self._current_addresses(), run_id), self._attempts())
        if self._polled is None or self._polled[0] != wanted:
            source = self.open(run_id, timeout)
            self.hang_up()
            self._polled = (wanted, source)
        return self._linked(_incidents_of(self._polled[1], run_id))

    def open(self, run_id: str, timeout: float) -> Queries:
        """Without the reading token, it answers about this launch's attempts alone."""
        address = auditor_for(self._current_addresses(), run_id)
        credentials = self._credentials(reading=True)
        return open_auditor(address, credentials, timeout=timeout, own_attempts=self._attempts())

    def ask(self, ends: Sequence[RunEnd], timeout: float) -> Answer:
        answer = Answer()
        for end in ends:
            with self.open(end.run_id, timeout) as source:
                answer.read(source, [end.run_id])
        return Answer(self._linked(answer.incidents), answer.runs)

    def ask_all_nodes(self, ends: Sequence[RunEnd]) -> Answer | None:
        """From every file of the embedded store, if there are others than this node's."""
        with contextlib.suppress(AuditorError, OSError):
            if self._embedded and len(paths := checked_files(self._embedded.folder).sound) > 1:
                with open_files(paths) as store:
                    return Answer().read(store, [end.run_id for end in ends])
        return None

    def deliver(
        self, paths: Sequence[Path], copies: Sequence[Batch], ends: Sequence[RunEnd], timeout: float
    ) -> Delivery:
        credentials = self._credentials(reading=False)
        with closing(Courier(self._current_addresses(), credentials, timeout)) as courier:
            outcome = courier.deliver(paths, copies)
            for end in ends:
                courier.end_run(end)
        return outcome

    def import_to_store(
        self, paths: Sequence[Path], copies: Sequence[Batch], ends: Sequence[RunEnd]
    ) -> tuple[Delivery, Answer]:
        """Do the embedded auditor's work in this process, once the job has ended."""
        assert self._embedded is not None
        self._embedded.stop(at_once=True)
        self._embedded.replace_damaged_store()
        delivery = import_spool(self._embedded.db, paths if self.keeps else [], ends, copies=copies)
        with open_database(self._embedded.db) as source:
            answer = Answer().read(source, [end.run_id for end in ends])
        return delivery, Answer(self._linked(answer.incidents), answer.runs)

    def _linked(self, incidents: list[Document]) -> list[Document]:
        return self._other_files.link(incidents) if self._other_files else incidents

    def _attempts(self) -> list[str]:
        return list(dict.fromkeys(rank.attempt_id for rank in self._inbox.attached()))

    def _current_addresses(self) -> str:
        addresses = self._embedded.address if self._embedded else self._addresses
        if addresses is None:
            raise AuditorError("the embedded auditor is not listening")
        return addresses

    def _credentials(self, *, reading: bool) -> Credentials:
        if self._embedded is None:
            return credentials_from_env(reading=reading)
        token = self._embedded.read_token if reading else self._embedded.report_token
        return Credentials(token=token)


def _incidents_of(source: Queries, run_id: str) -> list[Document]:
    """Oldest first."""
    return list(source.all_incidents(run_id=run_id))[::-1]

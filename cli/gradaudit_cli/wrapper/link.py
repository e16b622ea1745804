"""The wrapper's side of the conversation with its auditor, embedded or not."""

from collections.abc import Iterable, Sequence
from contextlib import closing
from pathlib import Path

from gradaudit.launch import Launch
from gradaudit_auditor.errors import AuditorError
from gradaudit_auditor.queries import Document, Queries, open_auditor, open_database
from gradaudit_cli.client import credentials_from_env
from gradaudit_cli.delivery import Courier, Delivery, import_spool
from gradaudit_cli.render.text import say
from gradaudit_cli.wrapper.embedded import EmbeddedAuditor
from gradaudit_cli.wrapper.other_files import OtherFiles
from gradaudit_protos.connect import Credentials, auditor_for
from gradaudit_protos.v1.ingest_pb2 import RunEnd


class Link:
    """Every method raises `AuditorError` when the auditor is not there to answer in time."""

    def __init__(self, addresses: str, embedded: EmbeddedAuditor | None, launch: Launch) -> None:
        self._addresses = addresses
        self._embedded = embedded
        self._launch = launch
        # The embedded store could not be read at the end, so what it held is out of reach.
        self.store_lost = False
        self._other_files = OtherFiles(embedded.folder) if embedded else None
        self._polled: tuple[str, Queries] | None = None

    def poll(self, run_id: str, timeout: float) -> list[Document]:
        """Like `incidents`, over a connection that stays open. For one thread only."""
        address = auditor_for(self._current_addresses(), run_id)
        if self._polled is None or self._polled[0] != address:
            source = open_auditor(address, self._credentials(reading=True), timeout=timeout)
            if self._polled is not None:
                self._polled[1].close()
            self._polled = (address, source)
        return self._linked(_incidents_of(self._polled[1], [run_id]))

    def incidents(self, run_ids: Iterable[str], timeout: float) -> list[Document]:
        found = []
        for run_id in run_ids:
            address = auditor_for(self._current_addresses(), run_id)
            with open_auditor(address, self._credentials(reading=True), timeout=timeout) as source:
                found += _incidents_of(source, [run_id])
        return self._linked(found)

    def deliver(self, paths: Sequence[Path], ends: Sequence[RunEnd], timeout: float) -> Delivery:
        credentials = self._credentials(reading=False)
        with closing(Courier(self._current_addresses(), credentials, timeout)) as courier:
            outcome = courier.deliver(paths)
            for end in ends:
                courier.end_run(end)
        return outcome

    def correlate_here(
        self, paths: Sequence[Path], ends: Sequence[RunEnd]
    ) -> tuple[list[Document], Delivery]:
        """Do the auditor's work in this process, once the job has ended.

        An embedded auditor's store takes the spool for good. For any other auditor the spool is
        kept, and the answer covers only what is in it.
        """
        if self._embedded is not None:
            self._embedded.stop(at_once=True)
            try:
                keep = self._embedded.temporary
                incidents, outcome = _correlate(self._embedded.db, paths, ends, keep=keep)
                return self._linked(incidents), outcome
            except AuditorError as error:
                say(str(error))
                self.store_lost = True
        if not paths:
            return [], Delivery()
        return _correlate(self._launch.folder / "spool.db", paths, ends, keep=True)

    def _linked(self, incidents: list[Document]) -> list[Document]:
        return self._other_files.link(incidents) if self._other_files else incidents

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


def _correlate(
    db: Path, paths: Sequence[Path], ends: Sequence[RunEnd], *, keep: bool
) -> tuple[list[Document], Delivery]:
    outcome = import_spool(db, paths, ends, keep=keep)
    with open_database(db) as source:
        return _incidents_of(source, [end.run_id for end in ends]), outcome


def _incidents_of(source: Queries, run_ids: list[str]) -> list[Document]:
    """Oldest first."""
    return [
        incident
        for run_id in run_ids
        for incident in reversed(list(source.all_incidents(run_id=run_id)))
    ]

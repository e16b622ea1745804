"""When the job has ended: get every report to a store, and find out what is known.

It asks the auditor, failing that the embedded store, and failing that its own copies. Each way
ends in an `Outcome`, and only a store that has every rank's goodbye leaves nothing unknown.
"""

import time
from collections.abc import Sequence
from concurrent import futures
from pathlib import Path
from threading import Thread

from gradaudit.options import Options
from gradaudit_auditor import unknowns
from gradaudit_auditor.errors import AuditorError
from gradaudit_auditor.in_memory import InMemory
from gradaudit_auditor.queries import Document
from gradaudit_cli.delivery import Delivery, read_files
from gradaudit_cli.errors import Failure
from gradaudit_cli.render.text import counted
from gradaudit_cli.source import Source
from gradaudit_cli.wrapper import leftovers
from gradaudit_cli.wrapper.announcer import Announcer
from gradaudit_cli.wrapper.inbox import Inbox
from gradaudit_cli.wrapper.link import Answer, Link
from gradaudit_cli.wrapper.outcome import AUDITOR_AWAY, OTHER_NODES, Outcome
from gradaudit_protos.v1.ingest_pb2 import Batch, RunEnd

# For an auditor that has been answering, and at least for one that has not.
_CALL_SECONDS = 2.0
_LAST_CHANCE_SECONDS = 0.5
# How long a job without errors waits for the ranks of other nodes to confirm, and in what steps.
_PEER_PAUSES = (0.3, 0.7, 2.0)
# After this a disk counts as hung.
_DISK_SECONDS = 30.0


class Conclusion:
    def __init__(
        self, options: Options, inbox: Inbox, link: Link, announcer: Announcer, ending: RunEnd
    ) -> None:
        self._options = options
        self._inbox = inbox
        self._link = link
        self._announcer = announcer
        self._ending = ending
        self._attached = inbox.attached()
        self._reports = inbox.reports()
        self._ends = [RunEnd(run_id=id) for id in dict.fromkeys(r.run_id for r in self._attached)]
        for end in self._ends:
            end.MergeFrom(ending)

    def reach(self, silence: float) -> Outcome:
        """`silence` is how long the auditor has already left a call unanswered."""
        reached: futures.Future[Outcome] = futures.Future()

        def work() -> None:
            try:
                reached.set_result(self._reach(max(_LAST_CHANCE_SECONDS, _CALL_SECONDS - silence)))
            except Exception as error:
                reached.set_exception(error)

        Thread(target=work, name="conclusion", daemon=True).start()
        try:
            return reached.result(_DISK_SECONDS)
        except futures.TimeoutError:
            return self._from_copies(f"{self._options.dir} does not answer", [])

    def _reach(self, timeout: float) -> Outcome:
        # A store that will not be kept must not empty the spool.
        committed = self._inbox if self._link.keeps else Inbox()
        paths = leftovers.undelivered(self._options.dir, self._attached, committed)
        unread = Delivery()
        spooled = [batch for _, batch in read_files(paths, unread)]
        for batch in spooled:
            if batch.goodbye:  # Its rank could not reach this wrapper.
                self._inbox.add_goodbye(batch)
        found = [(time.time(), batch) for batch in spooled if batch.findings]
        self._reports = found + self._inbox.reports()
        try:
            try:
                delivery, answer = self._through_auditor(paths, timeout)
            except AuditorError:
                if not self._link.embedded:
                    raise
                delivery, answer = self._link.import_to_store(paths, self._copies(), self._ends)
        except (AuditorError, Failure) as error:
            left = self._copies() if self._link.embedded else self._inbox.uncommitted()
            return self._from_copies(str(error), [*unread.kept, *self._keep(left)])
        notes = delivery.kept + ([] if self._link.keeps else self._keep(self._copies()))
        return self._from_store(answer, delivery, notes)

    def _through_auditor(self, paths: Sequence[Path], timeout: float) -> tuple[Delivery, Answer]:
        link, copies = self._link, self._inbox.uncommitted()
        if not link.keeps:  # The files must stay where they are.
            paths, copies = [], self._copies()
        delivery = link.deliver(paths, copies, self._ends, timeout)
        if not delivery.kept:
            self._inbox.note_delivered(copies)
        answer = link.ask(self._ends, _CALL_SECONDS)
        reasons = {entry["reason"] for entry in self._unknown(answer)}
        # A store that was replaced during the job has forgotten what it acknowledged.
        if unknowns.FINDINGS_MISSING in reasons or (link.embedded and reasons):
            link.deliver([], self._copies(), [], _CALL_SECONDS)
            answer = link.ask(self._ends, _CALL_SECONDS)
        for pause in () if link.embedded else _PEER_PAUSES:
            if not self._awaits_peers(answer):
                break
            time.sleep(pause)
            answer = link.ask(self._ends, _CALL_SECONDS)
        return delivery, answer

    def _from_store(self, answer: Answer, delivery: Delivery, notes: list[str]) -> Outcome:
        unknown = self._unknown(answer)
        if self._link.embedded:
            unknown = self._across_nodes(answer, unknown)
        self._announce(answer.incidents, from_spool=False, stored=self._link.keeps)
        if delivery.kept:
            summary = f"{counted(len(delivery.kept), 'report')} could not be delivered"
            unknown.append(unknowns.unknown(unknowns.FINDINGS_MISSING, summary))
            seen = InMemory(self._reports, time.time(), self._ending)
            self._announce(seen.incidents, from_spool=True, stored=False)
        return self._outcome(unknown, notes, stored=self._link.keeps and not delivery.kept)

    def _from_copies(self, reason: str, notes: list[str]) -> Outcome:
        seen = InMemory(self._reports, time.time(), self._ending)
        self._announce(seen.incidents, from_spool=True, stored=False)
        away = unknowns.unknown(AUDITOR_AWAY, f"{reason}; only what this node saw is summed up")
        return self._outcome([away, *seen.unknown()], notes, stored=False)

    def _outcome(self, unknown: list[Document], notes: list[str], *, stored: bool) -> Outcome:
        for line in notes:
            self._announcer.once(line)
        # A store has these only if the ranks' reports have reached it.
        reasons = {entry["reason"] for entry in unknown}
        errors = sum(rank.agent_errors for rank in self._attached)
        if errors and unknowns.AGENT_ERRORS not in reasons:
            unknown.append(unknowns.agent_errors(errors))
        if unknowns.NOT_AUDITED not in reasons:
            unknown += map(unknowns.not_audited, self._ending.not_audited)
        return Outcome(incidents=self._announcer.close(), unknown=unknown, stored=stored)

    def _unknown(self, answer: Answer) -> list[Document]:
        """What the store does not know of this launch's attempts."""
        found = []
        for end in self._ends:
            ours = {rank.attempt_id for rank in self._attached if rank.run_id == end.run_id}
            run = answer.runs.get(end.run_id)
            if run is None or not self._holds(run, ours):
                summary = "some ranks never reached the auditor"
                found.append(unknowns.unknown(unknowns.NEVER_REPORTED, summary))
            elif run["complete"] is None and run["attempt"] in ours:
                found.append(unknowns.unknown(unknowns.UNCONFIRMED, "some ranks are still running"))
            found += [each for each in run["unknown"] if each["attempt"] in ours] if run else []
        return found

    def _holds(self, run: Document, attempts: set[str]) -> bool:
        """A run names its latest attempt only, which on a shared auditor may be another node's."""
        delivered = set() if self._link.embedded else {b.rank.attempt_id for b in self._copies()}
        latest_is_ours = run["attempt"] in attempts
        return run["attempts"] >= len(attempts) and (latest_is_ours or attempts <= delivered)

    def _across_nodes(self, answer: Answer, unknown: list[Document]) -> list[Document]:
        """Ranks that never reported here may have confirmed in another node's file."""
        absent = [each for each in unknown if self._is_about_peers(each, unknowns.NEVER_REPORTED)]
        if not absent:
            return unknown
        for pause in (0, *_PEER_PAUSES) if self._awaits_peers(answer) else ():
            time.sleep(pause)
            if (whole := self._link.ask_all_nodes(self._ends)) is None:
                break
            if self._alarms(whole):
                break
            if not self._unknown(whole):
                return []
        command = f"gradaudit runs{Source(dir=self._options.dir).flags()}"
        why = f"to this node's auditor; `{command}` has all the nodes that share that folder"
        return [
            each | {"reason": OTHER_NODES, "summary": f"{each['summary']} {why}"}
            if each in absent
            else each
            for each in unknown
        ]

    def _awaits_peers(self, answer: Answer) -> bool:
        """Whether the ranks of other nodes are all that stands between this and an all-clear."""
        unknown = self._unknown(answer)
        reasons = (unknowns.NEVER_REPORTED, unknowns.UNCONFIRMED)
        peers_only = all(self._is_about_peers(entry, *reasons) for entry in unknown)
        return bool(unknown) and peers_only and "error" not in self._alarms(answer)

    def _is_about_peers(self, entry: Document, *reasons: str) -> bool:
        here = {rank.rank for rank in self._attached if rank.attempt_id == entry.get("attempt")}
        return bool(
            entry["reason"] in reasons and entry["ranks"] and here.isdisjoint(entry["ranks"])
        )

    def _alarms(self, answer: Answer) -> set[str]:
        ours = {rank.attempt_id for rank in self._attached}
        return {each["severity"] for each in answer.incidents if each["attempt"] in ours} - {"info"}

    def _copies(self) -> list[Batch]:
        return [batch for _, batch in self._reports]

    def _keep(self, batches: list[Batch]) -> list[str]:
        for batch in batches:
            if not batch.findings and batch.rank.attempt_id == self._attached[-1].attempt_id:
                batch.end.CopyFrom(self._ending)
        return leftovers.keep(batches, self._attached, self._options)

    def _announce(self, incidents: list[Document], *, from_spool: bool, stored: bool) -> None:
        now = time.monotonic()
        self._announcer.incidents(
            incidents, self._attached, now, final=True, from_spool=from_spool, stored=stored
        )

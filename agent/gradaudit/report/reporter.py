"""The background thread that carries findings and progress away from the training thread.

Under a wrapper they go to the wrapper. With none, or once it is gone, they go to `--auditor`.
Either way a finding also waits in the spool until an auditor has committed it.
"""

import itertools
import math
import os
import threading
import time
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING

from gradaudit import sites
from gradaudit.guard import ERRORS, guard, log
from gradaudit.notices import declined
from gradaudit.options import Options
from gradaudit.report.alarm import Alarm
from gradaudit.report.explanation import explanation
from gradaudit.report.journal import open_journal
from gradaudit.report.line import Line
from gradaudit.report.outbox import Outbox
from gradaudit.report.pacing import next_report
from gradaudit.report.progress import ModelProgress
from gradaudit.report.spool import Spool, deliver_command
from gradaudit.report.spooler import Spooler
from gradaudit.report.stalls import Stalls
from gradaudit.report.wrapper_line import WrapperLine
from gradaudit.run_dir.job_record import write_job_record
from gradaudit.run_dir.launch import Launch
from gradaudit_protos.connect import Backoff, Credentials, auditor_for
from gradaudit_protos.v1.ingest_pb2 import ROLE_ORIGIN, Batch, Bundle, Finding, Progress, Rank

if TYPE_CHECKING:  # It needs torch, and a reporter does not.
    from gradaudit.report.waits import Waits

SPOOL_SECONDS = 1.0
EXIT_SECONDS = 1.5
# Up to this size every finding goes at once. Beyond it, only an origin's does.
_SMALL_WORLD = 256
_FINDINGS_PER_BATCH = 16
_MAX_BACKLOG = 4
_MOST_WITH_LAYERS = 3 << 20
_REMOVED_MODELS = 8


class Reporter:
    def __init__(
        self, rank: Rank, options: Options, launch: Launch | None, waits: "Waits | None" = None
    ) -> None:
        self.rank = rank
        self.training_thread = threading.get_ident()
        self.stalls = Stalls(options.stall_seconds, self.publish, open_journal(launch, rank), waits)
        self._options = options
        self._launch = launch
        self._models: dict[str, ModelProgress] = {}
        self._dropped: Counter[str] = Counter()
        self._outbox = Outbox(Spool(options.dir, rank.process_id), self._dropped)
        self._spooler = Spooler(self._outbox, self._batch_of, self._notify)
        self._latest_rounds: dict[str, Progress] = {}
        self._last_words: Batch | None = None
        self._final_progress: list[Progress] = []
        self._finding_numbers = itertools.count()
        self._bundle_numbers = itertools.count(1)
        self._logged: set[str] = set()
        self._alarm = Alarm()
        self._changed = threading.Condition()
        self._line: Line | None = None
        self._told = _Told()
        self._backoff = Backoff()
        self._next_report = self._next_attempt = self._connected_at = 0.0
        self._urgent = self._progress_flows = False
        # How many turns of the thread have begun, and the latest that has ended.
        self._turns_begun = self._turns_ended = 0
        self._exit_by: float | None = None
        # Here, so that the wrapper knows even of a process that ends in the next instant.
        guard(self._keep_connected, time.monotonic())
        self._thread = threading.Thread(target=self._run, name="gradaudit-reporter", daemon=True)
        self._thread.start()
        if os.environ.get("LOCAL_RANK", "0") == "0":
            job = (write_job_record, options.dir, rank.run_id, rank.run_name, rank.attempt_id)
            threading.Thread(target=guard, args=job, name="gradaudit-job", daemon=True).start()

    def follow(self, progress: ModelProgress) -> None:
        self._models = self._models | {progress.model.key: progress}
        self.stalls.follow(progress)
        self._next_report = 0.0
        self._alarm.ring()

    def publish(
        self, finding: Finding, *, at_once: bool = True, hold_seconds: float | None = None
    ) -> None:
        """Queue a new finding, or a new revision of one. It returns at once."""
        finding.id = finding.id or f"{self.rank.process_id}-{next(self._finding_numbers)}"
        finding.time = finding.time or time.time()
        finding.revision += 1
        self._outbox.put(finding, hold_seconds)
        if at_once and (finding.role == ROLE_ORIGIN or self.rank.world_size <= _SMALL_WORLD):
            self.hurry()
        if hold_seconds is None and not self._options.auditor and self._launch is None:
            self._log(finding)

    def withdraw(self, finding: Finding) -> None:
        self._outbox.withdraw(finding.id)
        self._alarm.ring()

    def all_findings(self) -> list[Batch]:
        return [self._batch_of(each) for each in self._outbox.standing()]

    def hurry(self) -> None:
        """Send what there is now, without waiting for the next report."""
        self._urgent = True
        self._alarm.ring()

    def wait_until_spooled(self) -> None:
        """Wait until the findings outlive the process, in the spool and in the wrapper."""
        self._wait_for(self._outbox.all_spooled, SPOOL_SECONDS)

    def wait_until_stored(self) -> None:
        """Wait until an auditor has committed the findings, if one is listening."""

        def stored() -> bool:
            line = self._line
            absent = line is None or (isinstance(line, WrapperLine) and line.receipt.auditor_away)
            return absent or self._outbox.all_committed()

        self._wait_for(stored, EXIT_SECONDS)
        self.wait_until_spooled()

    def close(self) -> None:
        guard(self.stalls.note_exit)
        self._outbox.release_held(math.inf)
        self._next_attempt = 0.0
        self._exit_by = time.monotonic() + EXIT_SECONDS
        self.hurry()
        self._thread.join(EXIT_SECONDS + 0.5)
        # A healthy run with no auditor leaves no files.
        wanted = self._launch or self._options.auditor or self._outbox.made
        keep = wanted and not self._goodbye_is_safe()
        self._spooler.close(self._last_words if keep else None, SPOOL_SECONDS)
        if (self._launch or self._options.auditor) and not isinstance(self._line, WrapperLine):
            self._log_what_is_left()

    def _goodbye_is_safe(self) -> bool:
        """Whether the wrapper has it, or else the auditor has committed it."""
        if (line := self._line) is None or not self._told.goodbye:
            return False
        if isinstance(line, WrapperLine):
            return not line.backlog
        return line.receipt.committed >= self._told.goodbye

    def _log_what_is_left(self) -> None:
        """With no wrapper left, nobody else can say that the auditor lacks something."""
        left = self._outbox.uncommitted()
        for finding in left:
            self._log(finding)
        if self._goodbye_is_safe() or not (left or os.environ.get("LOCAL_RANK", "0") == "0"):
            return
        command = deliver_command(self._options.dir, self._options.auditor)
        if not left:
            kept = "no finding of this process is left"
        elif self._outbox.all_on_disk():
            kept = f"its findings are in the spool; send them with `{command}`"
        else:
            kept = "the spool could not be written, so its findings are in this log only"
        log.warning("gradaudit: the auditor has not confirmed this run's end; %s", kept)

    def _notify(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def _wait_for(self, condition: Callable[[], bool], seconds: float) -> None:
        """Wait for a whole turn of the thread, which sends what waits, and for the condition."""
        under_way = self._turns_begun
        self.hurry()
        with self._changed:
            if self._thread.is_alive():
                self._changed.wait_for(
                    lambda: self._turns_ended > under_way and condition(), seconds
                )

    def _log(self, finding: Finding) -> None:
        unsettled = finding.diagnosing or (finding.provisional and self._exit_by is None)
        if unsettled or finding.id in self._logged or finding.role != ROLE_ORIGIN:
            return
        self._logged.add(finding.id)
        log.warning("gradaudit: %s", explanation(finding, self.rank))

    def _run(self) -> None:
        while True:
            self._turns_begun += 1
            exit_by = self._exit_by
            guard(self._work, exit_by is not None)
            self._turns_ended = self._turns_begun
            self._notify()
            now = time.monotonic()
            if exit_by is None:
                pause = min(1.0, self._options.stall_seconds / 4)
                pause = min(pause, max(0.001, self._next_report - now))
            elif self._line is None or self._goodbye_is_safe() or now >= exit_by:
                break
            else:
                pause = exit_by - now
            self._alarm.wait(pause, self._line)
        if self._line is not None:
            guard(self._line.close)
        self._alarm.close()

    def _work(self, exiting: bool) -> None:
        now = time.monotonic()
        due = now >= self._next_report
        if due:
            self._next_report = next_report(self.rank, now)
        guard(self._keep_connected, now)
        guard(self.stalls.check, self._models.values(), self.training_thread)
        self._outbox.release_held(now)
        urgent, self._urgent = self._urgent, False
        if exiting and self._last_words is None:
            self._last_words = self._last_batch()
        if (line := self._line) is not None and not self._told.goodbye:
            self._send(line, due=due, urgent=urgent or exiting)
        if self._outbox.has_work_for_disk():
            self._spooler.wake(write=urgent or due)

    def _keep_connected(self, now: float) -> None:
        if (line := self._line) is not None:
            if isinstance(line, WrapperLine):
                line.exchange()
            self._outbox.commit(line.receipt.committed)
            if not line.ended or self._goodbye_is_safe():
                return
            if line.refusal:
                self._warn_once("the auditor takes no reports", line.refusal)
            self._line = None
            line.close()
            self._back_off(now, lasted=now - self._connected_at)
        if now >= self._next_attempt:
            if line := self._connect_to_wrapper() or self._connect_to_auditor():
                self._begin(line, now)
            else:
                self._back_off(now, lasted=0)

    def _connect_to_wrapper(self) -> Line | None:
        try:
            return WrapperLine(self._launch) if self._launch else None
        except OSError:  # It was killed, or it runs on another machine.
            return None

    def _connect_to_auditor(self) -> Line | None:
        if not self._options.auditor:
            return None
        from gradaudit.report.stream import Stream

        address = auditor_for(self._options.auditor, self.rank.run_id)
        try:
            return Stream(address, Credentials.from_env(), self._alarm.ring)
        except (OSError, ValueError) as error:
            self._warn_once("cannot connect to the auditor", str(error))
            return None

    def _begin(self, line: Line, now: float) -> None:
        self._told, self._connected_at = _Told(), now
        self._outbox.send_again()
        first = Bundle(batches=[Batch(rank=self.rank)])
        if isinstance(line, WrapperLine):
            first.note.auditor = self._options.auditor
        line.send(first)
        self._line = line

    def _back_off(self, now: float, lasted: float) -> None:
        pause = self._backoff.pause(self.rank.world_size, lasted)
        self._next_attempt = now + pause if self._exit_by is None else math.inf

    def _send(self, line: Line, *, due: bool, urgent: bool) -> None:
        """Send what is new. Progress stays in its queue while no auditor would take it."""
        goodbye, to_wrapper = self._last_words is not None, isinstance(line, WrapperLine)
        congested = line.backlog >= _MAX_BACKLOG
        flowed, self._progress_flows = self._progress_flows, not line.receipt.auditor_away
        due |= self._progress_flows and not flowed
        # The wrapper gets each finding within a turn, in case this process is killed.
        if not goodbye and (congested or not (due or urgent or to_wrapper)):
            return
        batch = self._news()
        if goodbye:
            batch.progress.extend(self._final_progress)
        elif due and self._progress_flows:
            batch.progress.extend(self._drain())
        for progress in batch.progress:
            if progress.HasField("layers") and batch.ByteSize() > _MOST_WITH_LAYERS:
                progress.ClearField("layers")  # An auditor would refuse the whole batch.
        last = False
        while not last:
            number = next(self._bundle_numbers)
            batch.findings.extend(self._outbox.take_unsent(_FINDINGS_PER_BATCH, number))
            last = len(batch.findings) < _FINDINGS_PER_BATCH
            if goodbye and last:
                batch.goodbye, self._told.goodbye = True, number
                batch.findings_made[self.rank.process_id] = self._outbox.made
            bundle = Bundle(number=number if batch.findings or batch.goodbye else 0)
            if to_wrapper:
                self._add_note(bundle, goodbye=batch.goodbye)
            if due or batch.ByteSize() or bundle.HasField("note"):
                if to_wrapper and not (due or urgent):
                    bundle.note.may_wait = True
                bundle.batches.append(batch)
                line.send(bundle)
            batch = Batch()

    def _news(self) -> Batch:
        """The models, counters and gaps in the audit that this line has not been sent."""
        batch, told = Batch(), self._told
        for key, each in self._models.items():
            if told.models.get(key) != (described := each.model.SerializeToString()):
                told.models[key] = described
                batch.models.append(each.model)
        if (counters := self._counters()) != told.counters:
            told.counters = counters
            batch.MergeFrom(counters)
        return batch

    def _add_note(self, bundle: Bundle, *, goodbye: bool) -> None:
        if (held := self._outbox.held()) != self._told.held:
            self._told.held = held
            bundle.note.held.SetInParent()
            bundle.note.held.findings.extend(held)
        if goodbye and self._last_words is not None:
            bundle.note.last_words.CopyFrom(self._last_words)

    def _drain(self) -> list[Progress]:
        drained = [each.drain() for each in self._current_models()]
        for progress in drained:
            self.stalls.add_whereabouts(progress, self.training_thread)
        self._latest_rounds = {
            each.model: each if each.rounds else self._latest_rounds.get(each.model, each)
            for each in drained
        }
        return drained

    def _last_batch(self) -> Batch:
        """The goodbye, whole in itself, for an auditor that may get nothing else from this rank.

        Its latest rounds let that auditor see whether the replicas still agree.
        """
        earlier = [each for each in self._latest_rounds.values() if each.rounds]
        self._final_progress = self._drain()
        batch = Batch(
            rank=self.rank,
            models=[each.model for each in self._models.values()],
            progress=earlier + self._final_progress,
            findings_made={self.rank.process_id: self._outbox.made},
            goodbye=True,
        )
        batch.MergeFrom(self._counters())
        return batch

    def _counters(self) -> Batch:
        overwritten = sum(each.overwritten for each in self._models.values())
        return Batch(
            dropped=self._dropped + Counter(queue_full=overwritten),
            agent_errors=ERRORS.count,
            not_audited=[sites.printable(reason) for reason in declined()],
        )

    def _current_models(self) -> list[ModelProgress]:
        """Peers may still wait in a model that this rank has left, but not in a whole sweep's."""
        models = self._models.values()
        past = set([each for each in models if each.removed][:-_REMOVED_MODELS])
        return [each for each in models if each not in past or each.has_news()]

    def _batch_of(self, *findings: Finding) -> Batch:
        known = (self._models.get(finding.model) for finding in findings)
        models = [each.model for each in known if each]
        return Batch(rank=self.rank, models=models, findings=findings)

    def _warn_once(self, trouble: str, reason: str) -> None:
        if trouble not in self._logged and os.environ.get("LOCAL_RANK", "0") == "0":
            self._logged.add(trouble)
            text = sites.printable(f"{trouble}: {reason}")
            log.warning("gradaudit: %s; findings wait in the spool", text)


class _Told:
    """What the present line has been sent."""

    def __init__(self) -> None:
        # Serialised, by key.
        self.models: dict[str, bytes] = {}
        self.counters = Batch()
        self.held: list[Finding] = []
        # The number of the bundle that held the goodbye.
        self.goodbye = 0

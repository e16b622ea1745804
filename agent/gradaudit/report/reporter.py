"""The background thread that carries findings and progress away from the training thread."""

import itertools
import math
import os
import random
import threading
import time
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING

from gradaudit import sites
from gradaudit.guard import ERRORS, guard, log
from gradaudit.notices import declined
from gradaudit.options import Options
from gradaudit.report.explanation import explanation
from gradaudit.report.journal import open_journal
from gradaudit.report.outbox import Outbox
from gradaudit.report.progress import ModelProgress
from gradaudit.report.spool import Spool, deliver_command
from gradaudit.report.spooler import Spooler
from gradaudit.report.stalls import Stalls
from gradaudit.report.stream import Stream
from gradaudit.report.wrapper_copies import WrapperCopies
from gradaudit.run_dir.job_record import write_job_record
from gradaudit.run_dir.launch import Launch
from gradaudit_protos.connect import Credentials, auditor_for
from gradaudit_protos.v1.ingest_pb2 import ROLE_ORIGIN, Ack, Batch, Finding, Progress, Rank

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
_MAX_RETRY_SECONDS = 30.0


class Reporter:
    def __init__(
        self,
        rank: Rank,
        options: Options,
        credentials: Credentials,
        launch: Launch | None,
        waits: "Waits | None" = None,
    ) -> None:
        self.rank = rank
        self.training_thread = threading.get_ident()
        self.stalls = Stalls(options.stall_seconds, self.publish, open_journal(launch, rank), waits)
        self._options = options
        self._credentials = credentials
        self._launch = launch
        self._models: dict[str, ModelProgress] = {}
        self._dropped: Counter[str] = Counter()
        self._outbox = Outbox(Spool(options.dir, rank.process_id), self._dropped)
        self._spooler = Spooler(self._outbox, self._batch_of, self._notify)
        self._copies = launch and WrapperCopies(launch, self._batch_of)
        if self._copies:
            self._copies.attach()
        self._latest_rounds: dict[str, Progress] = {}
        self._goodbye: Batch | None = None
        self._final_progress: list[Progress] = []
        self._told_declined = 0
        self._numbers = itertools.count()
        self._logged: set[str] = set()
        self._wake = threading.Event()
        self._changed = threading.Condition()
        self._stream: Stream | None = None
        self._announced: dict[str, bytes] = {}
        self._random = random.Random()  # The script owns the global generator.
        self._next_report = self._next_attempt = self._connected_at = 0.0
        self._failures = 0
        self._urgent = self._said_goodbye = self._goodbye_heard = False
        self._exit_by: float | None = None
        self._thread = threading.Thread(target=self._run, name="gradaudit-reporter", daemon=True)
        self._thread.start()
        if os.environ.get("LOCAL_RANK", "0") == "0":
            job = (write_job_record, options.dir, rank.run_id, rank.run_name, rank.attempt_id)
            threading.Thread(target=guard, args=job, name="gradaudit-job", daemon=True).start()

    def follow(self, progress: ModelProgress) -> None:
        self._models = self._models | {progress.model.key: progress}
        self.stalls.follow(progress)
        self._next_report = 0.0
        self._wake.set()

    def publish(
        self, finding: Finding, *, at_once: bool = True, hold_seconds: float | None = None
    ) -> None:
        """Queue a new finding, or a new revision of one. It returns at once."""
        finding.id = finding.id or f"{self.rank.process_id}-{next(self._numbers)}"
        finding.time = finding.time or time.time()
        finding.revision += 1
        if self._outbox.put(finding, hold_seconds) and self._copies:
            self._copies.put(finding, held=hold_seconds is not None)
        if at_once and (finding.role == ROLE_ORIGIN or self.rank.world_size <= _SMALL_WORLD):
            self._hurry()
        if hold_seconds is None and not self._options.auditor and self._launch is None:
            self._log(finding)

    def withdraw(self, finding: Finding) -> None:
        self._outbox.withdraw(finding.id)
        if self._copies:
            self._copies.withdraw(finding.id)
        self._wake.set()

    def wait_until_spooled(self) -> None:
        """After this the findings outlive the process, in the spool or in the wrapper."""
        self._wait_for(self._all_put_away, SPOOL_SECONDS)

    def _all_put_away(self) -> bool:
        return self._outbox.all_spooled() and not (self._copies and self._copies.untried)

    def wait_until_stored(self) -> None:
        self._wait_for(
            lambda: self._outbox.all_committed() or (self._failures > 0 and self._stream is None),
            EXIT_SECONDS,
        )
        self.wait_until_spooled()

    def close(self) -> None:
        guard(self.stalls.note_exit)
        self._release_held(math.inf)
        self._next_attempt = 0.0
        self._exit_by = time.monotonic() + EXIT_SECONDS
        self._hurry()
        self._thread.join(EXIT_SECONDS + 0.5)
        self._spooler.close(self._goodbye if self._must_spool_goodbye() else None, SPOOL_SECONDS)
        if self._launch is None and self._options.auditor:
            self._log_what_is_left()

    def _must_spool_goodbye(self) -> bool:
        """A wrapper does that itself, and a healthy run with no auditor leaves no files."""
        if self._goodbye_heard or self._launch is not None:
            return False
        return bool(self._options.auditor or self._outbox.made)

    def _log_what_is_left(self) -> None:
        """With no wrapper, nobody else can say that the auditor lacks something."""
        left = self._outbox.uncommitted()
        for finding in left:
            self._log(finding)
        if self._goodbye_heard or not (left or os.environ.get("LOCAL_RANK", "0") == "0"):
            return
        command = deliver_command(self._options.dir, self._options.auditor)
        if not left:
            kept = "no finding of this process is left"
        elif self._outbox.all_on_disk():
            kept = f"its findings are in the spool; send them with `{command}`"
        else:
            kept = "the spool could not be written, so its findings are in this log only"
        log.warning("gradaudit: the auditor has not confirmed this run's end; %s", kept)

    def _release_held(self, before: float) -> None:
        for finding in self._outbox.release_held(before):
            if self._copies:
                self._copies.put(finding, held=False)

    def _notify(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def _hurry(self) -> None:
        self._urgent = True
        self._wake.set()

    def _wait_for(self, condition: Callable[[], bool], seconds: float) -> None:
        self._hurry()
        with self._changed:
            self._changed.wait_for(condition, seconds)

    def _log(self, finding: Finding) -> None:
        if finding.diagnosing or finding.id in self._logged or finding.role != ROLE_ORIGIN:
            return
        self._logged.add(finding.id)
        log.warning("gradaudit: %s", explanation(finding, self.rank))

    def _run(self) -> None:
        while True:
            self._wake.clear()
            exit_by = self._exit_by
            guard(self._work, exit_by is not None)
            self._notify()
            if exit_by is None:
                self._wake.wait(min(1.0, self._options.stall_seconds / 4))
            elif self._goodbye_heard or self._stream is None or time.monotonic() >= exit_by:
                break
            else:
                self._wake.wait(exit_by - time.monotonic())
        if self._copies and self._goodbye:
            self._copies.goodbye(self._goodbye, committed=self._goodbye_heard)
            guard(self._copies.flush)
        if self._stream is not None:
            guard(self._stream.close)

    def _work(self, exiting: bool) -> None:
        now = time.monotonic()
        guard(self.stalls.check, self._models.values(), self.training_thread)
        self._release_held(now)
        urgent, self._urgent = self._urgent, False
        if exiting and self._goodbye is None:
            self._goodbye = self._last_batch()
            if self._copies:
                self._copies.goodbye(self._goodbye, committed=False)
        if self._copies:
            self._copies.flush()
        self._keep_connected(now)
        due = now >= self._next_report
        if due:
            self._next_report = now + self.rank.report_seconds * 0.95
        if self._stream is not None and not self._said_goodbye and (urgent or due or exiting):
            self._send(self._stream, due or exiting, exiting)
        if self._outbox.has_work_for_disk():
            self._spooler.wake(write=urgent or due)

    def _keep_connected(self, now: float) -> None:
        if self._stream is not None and self._stream.ended:
            if self._stream.refusal:
                self._warn_once("the auditor takes no reports", self._stream.refusal)
            self._stream.close()
            self._stream = None
            self._back_off(now)
        if self._stream is None and now >= self._next_attempt:
            try:
                self._connect(now)
            except OSError as error:
                if not isinstance(error, _NoAuditor):
                    self._warn_once("cannot connect to the auditor", str(error))
                self._back_off(now)

    def _connect(self, now: float) -> None:
        if self._options.auditor:
            address = auditor_for(self._options.auditor, self.rank.run_id)
        elif self._launch is not None and self._launch.address_file.exists():
            address = self._launch.address_file.read_text().strip()
        else:
            raise _NoAuditor
        self._stream = Stream(address, self._credentials, self._acknowledged, self._wake.set)
        self._announced, self._told_declined = {}, 0
        self._connected_at, self._next_report = now, 0.0
        self._outbox.send_again()

    def _back_off(self, now: float) -> None:
        """Spread the attempts out, the more so the more ranks would make them together."""
        was_stable = self._connected_at and now - self._connected_at > _MAX_RETRY_SECONDS
        self._failures = 1 if was_stable else self._failures + 1
        self._connected_at = 0.0
        longest = min(self.rank.report_seconds * min(self._failures, 4), _MAX_RETRY_SECONDS)
        self._next_attempt = now + self._random.uniform(0.1, longest)
        if self._exit_by is not None:
            self._next_attempt = math.inf

    def _send(self, stream: Stream, with_progress: bool, goodbye: bool) -> None:
        batch = Batch(agent_errors=ERRORS.count)
        if goodbye and self._goodbye:
            batch.progress.extend(self._final_progress)
        elif with_progress:
            batch.progress.extend(self._drain())
        for progress in batch.progress:
            if progress.HasField("layers") and batch.ByteSize() > _MOST_WITH_LAYERS:
                progress.ClearField("layers")  # An auditor would refuse the whole batch.
        if stream.backlog >= _MAX_BACKLOG and not goodbye:
            self._dropped["auditor_slow"] += sum(len(each.rounds) for each in batch.progress)
            return
        if not self._announced:
            batch.rank.CopyFrom(self.rank)
            self._announced[""] = b""
        for key, each in self._models.items():
            if self._announced.get(key) != (described := each.model.SerializeToString()):
                self._announced[key] = described
                batch.models.append(each.model)
        batch.dropped.update(self._all_dropped())
        if len(reasons := _not_audited()) > self._told_declined:
            self._told_declined = len(reasons)
            batch.not_audited.extend(reasons)
        while True:
            batch.findings.extend(self._outbox.take_unsent(_FINDINGS_PER_BATCH))
            last = len(batch.findings) < _FINDINGS_PER_BATCH
            self._said_goodbye = batch.goodbye = goodbye and last
            if batch.goodbye:
                batch.findings_made[self.rank.process_id] = self._outbox.made
            stream.send(batch)
            if last:
                return
            batch = Batch(agent_errors=ERRORS.count)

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
        """The goodbye, whole in itself, for an auditor that may hear nothing else of this rank.

        Its latest rounds let that auditor see whether the replicas still agree.
        """
        earlier = [each for each in self._latest_rounds.values() if each.rounds]
        self._final_progress = self._drain()
        return Batch(
            rank=self.rank,
            models=[each.model for each in self._models.values()],
            progress=earlier + self._final_progress,
            dropped=self._all_dropped(),
            agent_errors=ERRORS.count,
            not_audited=_not_audited(),
            findings_made={self.rank.process_id: self._outbox.made},
            goodbye=True,
        )

    def _all_dropped(self) -> Counter[str]:
        overwritten = sum(each.overwritten for each in self._models.values())
        return self._dropped + Counter(queue_full=overwritten)

    def _current_models(self) -> list[ModelProgress]:
        """Peers may still wait in a model that this rank has left, but not in a whole sweep's."""
        models = self._models.values()
        past = set([each for each in models if each.removed][:-_REMOVED_MODELS])
        return [each for each in models if each not in past or each.has_news()]

    def _batch_of(self, *findings: Finding) -> Batch:
        known = (self._models.get(finding.model) for finding in findings)
        models = [each.model for each in known if each]
        return Batch(rank=self.rank, models=models, findings=findings)

    def _acknowledged(self, ack: Ack) -> None:
        self._outbox.commit(ack.committed)
        if self._copies:
            self._copies.committed(ack.committed)
        self._goodbye_heard |= ack.goodbye
        self._wake.set()

    def _warn_once(self, trouble: str, reason: str) -> None:
        if trouble not in self._logged and os.environ.get("LOCAL_RANK", "0") == "0":
            self._logged.add(trouble)
            text = sites.printable(f"{trouble}: {reason}")
            log.warning("gradaudit: %s; findings wait in the spool", text)


def _not_audited() -> list[str]:
    return [sites.printable(reason) for reason in declined()]


class _NoAuditor(OSError):
    """None was asked for, or the embedded one is still starting."""

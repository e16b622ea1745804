"""One launch from start to end: the job, its auditor, and what the user is told."""

import contextlib
import os
import signal
import socket
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from time import monotonic

from gradaudit.options import Options
from gradaudit.run_dir.job_record import command_line
from gradaudit.run_dir.launch import STOPPED_STATUS, Launch
from gradaudit_auditor.queries import Document
from gradaudit_cli.client import credentials_from_env, quieten_grpc
from gradaudit_cli.errors import Failure
from gradaudit_cli.render.text import say
from gradaudit_cli.source import Source
from gradaudit_cli.wrapper.announcer import Announcer
from gradaudit_cli.wrapper.attached import Attached
from gradaudit_cli.wrapper.checklist import checklist
from gradaudit_cli.wrapper.embedded import EmbeddedAuditor
from gradaudit_cli.wrapper.job import Job, become, is_alive, shell_status
from gradaudit_cli.wrapper.outcome import NOTHING_AUDITED, UNFINISHED, Outcome
from gradaudit_cli.wrapper.pager import CommandPager, Pager
from gradaudit_cli.wrapper.report_file import outdate_report, write_report
from gradaudit_cli.wrapper.summary import not_checked, sum_up, why_none_attached

FAILED_STATUS = 87
_TICK_SECONDS = 1.0
# Beyond the diagnosis's own deadline: for its finding to arrive, or a stopped rank to exit.
_GRACE_SECONDS = 10.0
# After `stop`: how long the launcher may outlast its ranks, and then SIGTERM.
_LINGER_SECONDS = 3.0
_KILL_SECONDS = 35.0
# How long ranks may outlast a launcher that has succeeded.
_LAST_RANK_SECONDS = 5.0
# How long their last reports may take on the stream, before they are delivered one by one.
_COMMIT_SECONDS = 1.0


@dataclass(frozen=True, kw_only=True, slots=True)
class WrapperConfig:
    options: Options
    fail_on: str | None = None
    report: Path | None = None
    on_incident: str | None = None
    webhook: str | None = field(default=None, repr=False)
    ui_url: str = ""
    tensorboard: Path | None = None
    # For the embedded auditor.
    metrics: str | None = None


def supervise(command: Sequence[str], config: WrapperConfig) -> int:
    """Run the job to its end. Return the status to exit with, negative for a signal."""
    users_env = dict(os.environ)  # Before gRPC's settings for this process go into it.
    if config.options.auditor:  # A bad token is better refused now.
        credentials_from_env(reading=False)
        credentials_from_env(reading=True)
    try:
        folder, listener = _launch_folder()
    except OSError as error:
        say(reason := f"nothing is audited, for lack of a temporary folder: {error.strerror}")
        _report_unknown(config, NOTHING_AUDITED, reason)
        if config.options.check or config.fail_on:
            return FAILED_STATUS
        become(command, users_env)
    with folder:
        launch = Launch(Path(folder.name))
        with contextlib.suppress(OSError, UnicodeError):
            launch.command_file.write_text(command_line(command))
        env = users_env | config.options.to_env() | launch.to_env()
        embedded = None
        if not config.options.auditor:
            embedded = EmbeddedAuditor(config.options.dir, launch, config.metrics)
        outdate_report(config.report, config.options)
        try:
            job = Job(command, env, launch.folder)
        except Failure as failure:
            _report_unknown(config, NOTHING_AUDITED, str(failure))
            raise
        with contextlib.closing(job):
            try:
                return _accompany(job, launch, listener, embedded, config)
            except Exception as error:
                listener.close()  # The ranks then report by themselves, or keep their findings.
                return _see_out(job, launch, config, error)
            finally:
                if embedded is not None:
                    embedded.stop()
                    embedded.discard_unused_store()


def _launch_folder(
    parent: str | None = None,
) -> tuple[tempfile.TemporaryDirectory[str], socket.socket]:
    """Make a private folder with a socket in it. Ranks can connect before anything accepts them."""
    folder = tempfile.TemporaryDirectory("", "gradaudit-", parent, ignore_cleanup_errors=True)
    listener = socket.socket(socket.AF_UNIX)
    try:
        with Launch(Path(folder.name)).socket_address() as address:
            listener.bind(address)
        listener.listen(socket.SOMAXCONN)
    except OSError:
        listener.close()
        folder.cleanup()
        if parent is None:  # Not every filesystem can hold a socket.
            return _launch_folder("/tmp")
        raise
    listener.setblocking(False)
    return folder, listener


def _report_unknown(config: WrapperConfig, reason: str, summary: str) -> None:
    write_report(config.report, Outcome.unknown_since(reason, summary), config.options)


def _see_out(job: Job, launch: Launch, config: WrapperConfig, error: Exception) -> int:
    """The wrapper is broken, and the job must not pay for that."""
    reason = f"internal error in the wrapper: {type(error).__name__}: {error}"
    source = Source(dir=config.options.dir, auditor=config.options.auditor)
    say(
        f"{reason}; the job is left to finish, and its outcome is unknown; for what was kept, see"
        f" `gradaudit incidents{source.flags()}`"
    )
    while (status := job.wait(_TICK_SECONDS)) is None:
        pass
    with contextlib.suppress(Exception):  # What is broken may be needed for this too.
        _report_unknown(config, UNFINISHED, reason)
    status = _own_status(launch, status)
    return status or FAILED_STATUS * bool(config.fail_on)


def _own_status(launch: Launch, status: int) -> int:
    """A launcher's status says nothing once the agent has ended its ranks."""
    return STOPPED_STATUS if launch.marked("stopped") else 0 if launch.marked("checked") else status


def _accompany(
    job: Job,
    launch: Launch,
    listener: socket.socket,
    embedded: EmbeddedAuditor | None,
    config: WrapperConfig,
) -> int:
    # These are imported only now, while the launcher is starting.
    quieten_grpc()
    from gradaudit_cli.wrapper.conclusion import Conclusion
    from gradaudit_cli.wrapper.follower import Follower
    from gradaudit_cli.wrapper.inbox import Inbox
    from gradaudit_cli.wrapper.link import Link
    from gradaudit_cli.wrapper.relay.node import Node
    from gradaudit_cli.wrapper.remains import collect_remains
    from gradaudit_cli.wrapper.tensorboard_feed import TensorBoardFeed
    from gradaudit_protos.v1.ingest_pb2 import RunEnd

    options = config.options
    source = Source(dir=options.dir, auditor=options.auditor)
    pagers = _pagers(config, source)

    def page(incident: Document) -> None:
        for pager in pagers:
            pager.page(incident)

    announcer = Announcer(
        diagnosis_seconds=options.diagnose_seconds + _GRACE_SECONDS,
        source=source,
        page=page,
    )
    inbox = Inbox()
    link = Link(options.auditor, embedded, inbox)
    node = Node(listener, inbox, link.route)
    follower = Follower(options, inbox, link, announcer)
    follower.start()
    feed = TensorBoardFeed(config.tensorboard, inbox, link) if config.tensorboard else None
    stopper = _Stopper(job, options.diagnose_seconds + _GRACE_SECONDS)
    status = None
    while status is None:
        node.check()
        for reason in node.refusals():
            announcer.once(f"the auditor takes no reports: {reason}; findings wait in the spool")
        # Nothing that goes wrong with our own files is a reason to lose the job.
        try:
            if embedded is not None:
                embedded.keep_running()
            _announce_start(launch, inbox.attached(), announcer, final=False)
            if launch.marked("stopped") or launch.marked("checked"):
                stopper.tick(inbox.attached(), monotonic())
        except OSError as error:
            announcer.once(f"{error}; training goes on", "files")
        status = job.wait(_TICK_SECONDS)

    status = _own_status(launch, status)
    # A launcher that is rank 0 itself, as Lightning's is, ends before the other ranks do.
    node.wait_for_ranks(_LAST_RANK_SECONDS if status == 0 else 0)
    silence = follower.stop()
    silence += node.wait_for_commit(_COMMIT_SECONDS - silence)
    attached = inbox.attached()
    _announce_start(launch, attached, announcer, final=True)
    stopped = launch.marked("stopped")
    ending = RunEnd(exit_status=shell_status(status), stopped=stopped, interrupted=job.interrupted)
    ending.not_audited.extend(launch.declined())
    if status and not (stopped or job.interrupted):
        collect_remains(launch, inbox)
    if attached:
        outcome = Conclusion(options, inbox, link, announcer, ending).reach(silence)
        last_words = sum_up(attached, outcome, source.flags())
        if options.check:
            last_words[:0] = checklist(launch, attached, outcome, options)
        elif not outcome.fails_on("warning"):
            last_words.insert(0, not_checked(options))
    else:
        last_words = [f"no rank attached, so nothing was audited: {why_none_attached(launch)}"]
        outcome = Outcome.unknown_since(NOTHING_AUDITED, last_words[0])
    write_report(config.report, outcome, options)
    for pager in pagers:
        pager.close(hurried=job.interrupted, signalled=job.signalled_since_end)
    if feed:
        feed.close(outcome.incidents)
    if stopped:
        say(f"--on-nonfinite {options.on_nonfinite} ended the job, with exit status {status}")
    say(*last_words)
    return status or FAILED_STATUS * bool(config.fail_on and outcome.fails_on(config.fail_on))


def _pagers(config: WrapperConfig, source: Source) -> list[Pager]:
    pagers: list[Pager] = [CommandPager(config.on_incident)] if config.on_incident else []
    if config.webhook:
        from gradaudit_cli.wrapper.webhook import WebhookPager

        pagers.append(WebhookPager(config.webhook, source=source.flags(), ui_url=config.ui_url))
    return pagers


def _announce_start(
    launch: Launch, attached: Sequence[Attached], announcer: Announcer, *, final: bool
) -> None:
    for reason in launch.declined():
        announcer.once(f"not audited: {reason}")
    announcer.ranks(attached, monotonic(), final=final)


class _Stopper:
    """Ends a launcher that would restart, or wait for other nodes, after `stop` or a check."""

    def __init__(self, job: Job, rank_seconds: float) -> None:
        self._job = job
        self._rank_seconds = rank_seconds
        self._deadline: float | None = None
        self._signals = [signal.SIGTERM, signal.SIGKILL]

    def tick(self, attached: Sequence[Attached], now: float) -> None:
        if self._deadline is None:
            self._deadline = now + self._rank_seconds
        if signal.SIGTERM in self._signals and not any(is_alive(rank.pid) for rank in attached):
            self._deadline = min(self._deadline, now + _LINGER_SECONDS)
        if self._signals and now >= self._deadline:
            self._job.send(self._signals.pop(0))
            self._deadline = now + _KILL_SECONDS

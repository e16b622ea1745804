"""What a rank can say about a stall: what it waits in, where it is instead, or how it ended."""

from __future__ import annotations

import math
import sys
import threading
import time
import traceback
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING

from gradaudit import sites
from gradaudit.deadline import is_diagnosing
from gradaudit.report.journal import Journal
from gradaudit.report.progress import ModelProgress
from gradaudit_protos.v1.ingest_pb2 import ROLE_RECEIVED, Evidence, Finding, Progress

if TYPE_CHECKING:
    from gradaudit.report.waits import Pending, Waits

_ACTIVITIES = {
    "checkpoint": ("/torch/serialization.py", "/torch/distributed/checkpoint/", "/safetensors/"),
    "compile": ("/_dynamo/convert_frame.py", "/_inductor/compile_fx.py", "/_inductor/codecache.py"),
}
# A wait is reported after this share of its group's timeout, at which NCCL ends the process.
_SHARE_OF_TIMEOUT = 0.7
_TIMEOUT_WORDS = ("timed out", "timeout")
_CONNECTION_WORDS = ("connection", "socket", "broken pipe", "remote process")


@dataclass(slots=True)
class _Reported:
    """Times are on the monotonic clock."""

    finding: Finding
    since: float
    last_seen: float
    # When its group gives up on it.
    times_out: float


class Stalls:
    def __init__(
        self,
        limit_seconds: float,
        publish: Callable[[Finding], None],
        journal: Journal | None = None,
        waits: Waits | None = None,
    ) -> None:
        """`waits` asks torch about collectives. A rank with no peers has none."""
        self._limit = self._shortest_limit = limit_seconds
        self._publish = publish
        self._journal = journal
        self._waits = waits
        self._pending: Pending | None = None
        # The model that has made a step most recently. The script's collectives count as its.
        self._active: ModelProgress | None = None
        self._groups: set[str] = set()
        self._noted_failure = False
        self._thread = 0
        # By model: the wait that was reported.
        self._open: dict[str, _Reported] = {}

    def follow(self, progress: ModelProgress) -> None:
        self._active, self._thread = progress, threading.get_ident()

    def check(self, models: Collection[ModelProgress], thread: int) -> None:
        self._thread = thread
        if models and self._waits is not None and self._waits.has_peers():
            self._active = active = max(models, key=lambda each: each.round_began)
            shortest = self._waits.shortest_timeout()
            self._shortest_limit = min(self._limit, _SHARE_OF_TIMEOUT * shortest)
            idle = time.monotonic() - active.round_began >= self._shortest_limit / 8
            self._pending = self._waits.pending(thread) if idle else None
        in_wrapper = any(each.peers.waiting_since is not None for each in models)
        for progress in models:
            since, pending = progress.peers.waiting_since, self._pending
            if pending is not None and progress is self._active and not in_wrapper:
                since = max(pending.since, progress.round_began)
            self._check(progress, since)

    def _check(self, progress: ModelProgress, since: float | None) -> None:
        reported, now = self._open.get(progress.model.key), time.monotonic()
        if reported is None:
            if since is not None and now - since >= self._patience():
                self._publish(self._finding(progress, since))
        elif reported.finding.evidence.collective_failed:
            if progress.round > reported.finding.round:  # The script trains on regardless.
                del self._open[progress.model.key]
                self._note_failure("")
        elif reported.since == since:
            reported.last_seen = now
        elif reported.last_seen >= reported.times_out:
            # NCCL raises nothing. It aborts the collective, and the rank runs on until it is ended.
            self.collective_failed(progress, TimeoutError("timeout"))
        else:
            del self._open[progress.model.key]
            # It ended at some time between the last look and this one.
            waited = (reported.last_seen + now) / 2 - reported.since
            reported.finding.resolved, reported.finding.evidence.waited_seconds = True, waited
            self._publish(reported.finding)

    def _patience(self) -> float:
        timeout = self._pending.timeout if self._pending else math.inf
        return min(self._limit, _SHARE_OF_TIMEOUT * timeout)

    def entered(self, group: str, number: int, op: str, values: int, dtype: object) -> None:
        if self._journal is not None and self._active is not None:
            if group not in self._groups:
                self._groups.add(group)
                if self._waits is not None and (described := self._waits.group(group)):
                    self._journal.note(group=group, ranks=list(described.ranks))
            self._journal.enter(self._active, group, number, op, values, dtype)

    def failed(self, error: BaseException) -> None:
        """A wait for a collective has raised. One in another thread does not stop training."""
        if self._active and threading.get_ident() == self._thread and _failure(error):
            if self._active.model.key in self._open or not self._open:
                self.collective_failed(self._active, error)

    def collective_failed(self, progress: ModelProgress, error: BaseException | None) -> None:
        self._note_failure(_failure(error) or "other")
        reported = self._open.get(progress.model.key)
        since = progress.peers.waiting_since or time.monotonic()
        finding = reported.finding if reported else self._finding(progress, since)
        if not finding.evidence.collective_failed:
            finding.evidence.waited_seconds = time.monotonic() - (
                reported.since if reported else since
            )
            finding.evidence.collective_failed = True
            self._publish(finding)

    def _note_failure(self, failure: str) -> None:
        if self._journal is not None and self._noted_failure != bool(failure):
            self._noted_failure = bool(failure)
            self._journal.note(failure=failure)

    def note_exit(self) -> None:
        error = getattr(sys, "last_value", None)
        if self._journal is None or not isinstance(error, Exception):
            return
        steps = list(traceback.walk_tb(error.__traceback__))[::-1]
        if "gloo" in str(error).lower() or "nccl" in str(error).lower():
            self._note_failure(_failure(error))
        lines = ((sites.line_of(frame), number) for frame, number in steps)
        stack = [line._replace(number=number) for line, number in lines if line]
        # The message is left out: it can hold the data.
        self._journal.note(exception=type(error).__name__, stack=stack)

    def add_whereabouts(self, progress: Progress, thread: int) -> None:
        if self._pending is not None and self._active and self._active.model.key == progress.model:
            progress.in_collective = True
        frame = sys._current_frames().get(thread)
        if frame is None or progress.in_collective:
            return
        if progress.idle_seconds < self._shortest_limit / 4:
            return
        progress.stack.extend(sites.to_sites(sites.current_stack(frame)))
        if is_diagnosing():
            progress.activity = "diagnosis"
            return
        files = [each.f_code.co_filename for each in sites.frames(frame)]
        for activity, marks in _ACTIVITIES.items():
            if any(mark in file for file in files for mark in marks):
                progress.activity = activity
                break

    def _finding(self, progress: ModelProgress, since: float) -> Finding:
        finding = Finding(
            kind="rank_stall",
            severity="error",
            role=ROLE_RECEIVED,
            model=progress.model.key,
            round=progress.round,
            last_round=progress.round,
            step=progress.step,
            global_step=progress.global_step,
            count=1,
            summary="waits for its peers in a collective",
            evidence=Evidence(waited_seconds=time.monotonic() - since),
        )
        if (pending := self._pending) is not None:
            wait = finding.wait
            wait.CopyFrom(pending.wait)
            wait.limit_seconds = self._patience()
            wait.by_wrapper = progress.peers.waiting_since is not None
            if progress.skipped_backward_step is not None:
                wait.skipped_backward_step = progress.skipped_backward_step
            frame = sys._current_frames().get(self._thread)
            here = sites.to_site(sites.user_line(sites.current_stack(frame))) if frame else None
            if here is not None and not wait.collectives[-1].HasField("site"):
                wait.collectives[-1].site.CopyFrom(here)
        times_out = pending.since + pending.timeout if pending else math.inf
        self._open[progress.model.key] = _Reported(finding, since, time.monotonic(), times_out)
        return finding


def _failure(error: BaseException | None) -> str:
    text = str(error).lower()
    if any(word in text for word in _TIMEOUT_WORDS):
        return "timeout"
    return "connection" if any(word in text for word in _CONNECTION_WORDS) else ""

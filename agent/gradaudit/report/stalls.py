"""What a rank can say about a stall: that it waits, or where it is instead."""

import sys
import time
from collections.abc import Callable

from gradaudit import sites
from gradaudit.host.deadline import is_diagnosing
from gradaudit.report.progress import ModelProgress
from gradaudit_protos.v1.ingest_pb2 import ROLE_RECEIVED, Evidence, Finding, Progress

_ACTIVITIES = {
    "checkpoint": ("/torch/serialization.py", "/torch/distributed/checkpoint/", "/safetensors/"),
    "compile": ("/_dynamo/convert_frame.py", "/_inductor/compile_fx.py", "/_inductor/codecache.py"),
}


class Stalls:
    def __init__(self, limit_seconds: float, publish: Callable[[Finding], None]) -> None:
        self._limit = limit_seconds
        self._publish = publish
        # By model: the start of the wait that was reported, and its finding.
        self._open: dict[str, tuple[float, Finding]] = {}

    def check(self, progress: ModelProgress) -> None:
        since = progress.peers.waiting_since
        reported = self._open.get(progress.model.key)
        if reported and reported[1].evidence.collective_failed:
            if progress.round > reported[1].round:  # The script caught the error, and trains on.
                del self._open[progress.model.key]
        elif reported and reported[0] != since:
            del self._open[progress.model.key]
            reported[1].resolved = True
            self._publish(reported[1])
        elif not reported and since is not None and time.monotonic() - since >= self._limit:
            self._publish(self._finding(progress, since))

    def collective_failed(self, progress: ModelProgress) -> None:
        reported = self._open.get(progress.model.key)
        since = progress.peers.waiting_since or time.monotonic()
        finding = reported[1] if reported else self._finding(progress, since)
        finding.evidence.collective_failed = True
        self._publish(finding)

    def add_whereabouts(self, progress: Progress, thread: int) -> None:
        frame = sys._current_frames().get(thread)
        if frame is None or progress.in_collective or progress.idle_seconds < self._limit / 4:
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
        self._open[progress.model.key] = (since, finding)
        return finding

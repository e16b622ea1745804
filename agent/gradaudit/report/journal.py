"""A rank's last collectives and the way it ended, in files that outlast an abort or a SIGKILL.

They lie in the launch's folder, and the wrapper reads them after a job that failed. `.ring` is
mapped into memory and holds the latest calls. `.notes` has a line of JSON for all that is rare.
"""

import base64
import json
import mmap
import struct
import sys
from pathlib import Path
from types import FrameType
from typing import Any

from gradaudit import sites
from gradaudit.report.progress import ModelProgress
from gradaudit.run_dir.launch import Launch
from gradaudit_protos.v1.ingest_pb2 import ROLE_RECEIVED, Batch, Collective, Finding, Rank

# Its count, its call's note, its number in the group, its values, whether the wrapper made it, and
# the model's round, step and skipped backward.
_SLOT = struct.Struct("<8q")
_SLOTS = 32
_MAX_CALLS = 4096
# A larger job sends only each rank's very last collectives.
_SMALL_WORLD = 256
_FEW = 4


class Journal:
    def __init__(self, folder: Path, rank: Rank) -> None:
        folder.mkdir(exist_ok=True)
        self._notes = folder / f"{rank.process_id}.notes"
        with (folder / f"{rank.process_id}.ring").open("w+b") as file:
            # Written out, since a hole in a full disk would be a SIGBUS later.
            file.write(bytes(_SLOT.size * _SLOTS))
            file.flush()
            self._ring = mmap.mmap(file.fileno(), 0)
        self._count = 0
        self._calls: dict[tuple[object, ...], int] = {}
        self.note(rank=base64.b64encode(rank.SerializeToString()).decode())

    def note(self, **facts: object) -> None:
        try:
            with self._notes.open("a") as file:
                file.write(json.dumps(facts) + "\n")
        except OSError:  # The folder goes with the wrapper, which a rank may outlive.
            pass

    def enter(
        self, progress: ModelProgress, group: str, number: int, op: str, values: int, dtype: object
    ) -> None:
        frame = _users_frame(sys._getframe(2))
        key = (progress.model.key, group, op, dtype, id(frame.f_code), frame.f_lasti)
        if (call := self._calls.get(key)) is None:
            if (call := len(self._calls)) >= _MAX_CALLS:
                return
            self._calls[key] = call
            name = str(dtype or "").removeprefix("torch.")
            self.note(call=[call, key[0], group, op, name, sites.line_of(frame)])
        self._count = count = self._count + 1
        skipped = progress.skipped_backward_step
        _SLOT.pack_into(
            self._ring,
            count % _SLOTS * _SLOT.size,
            *(count, call, number, values, progress.peers.waiting_since is not None),
            *(progress.round, progress.step, -1 if skipped is None else skipped),
        )


def open_journal(launch: Launch | None, rank: Rank) -> Journal | None:
    try:
        return Journal(launch.journals, rank) if launch and rank.world_size > 1 else None
    except OSError:
        return None


def _users_frame(start: FrameType) -> FrameType:
    frame: FrameType | None = start
    while frame is not None and sites.owner_of(frame.f_code.co_filename) != "user":
        frame = frame.f_back
    return frame or start


def read_journal(folder: Path, process_id: str, exit_status: int | None) -> Batch | None:
    """What a dead process left, as a finding of no model."""
    try:
        ring = (folder / f"{process_id}.ring").read_bytes()
        # A line that its writer did not live to finish has no end.
        lines = (folder / f"{process_id}.notes").read_text().split("\n")[:-1]
        notes: list[dict[str, Any]] = [json.loads(line) for line in lines]
        rank = Rank.FromString(base64.b64decode(notes[0]["rank"]))
        slots = sorted(_SLOT.iter_unpack(ring))
    except (OSError, ValueError, LookupError, struct.error):
        return None
    finding = Finding(id=f"{process_id}-remains", revision=1, kind="rank_stall", role=ROLE_RECEIVED)
    finding.severity, finding.evidence.collective_failed = "error", True
    remains, wait = finding.remains, finding.wait
    remains.SetInParent()
    if exit_status is not None:
        remains.exit_status = exit_status
    calls = {note["call"][0]: note["call"][1:] for note in notes if "call" in note}
    for slot in slots[-_SLOTS if rank.world_size <= _SMALL_WORLD else -_FEW :]:
        count, call, number, values, by_wrapper, remains.round, step, skipped = slot
        if count and call in calls:
            remains.model, group, op, dtype, line = calls[call]
            finding.step, wait.by_wrapper = step, bool(by_wrapper)
            wait.ClearField("skipped_backward_step")
            if skipped >= 0:
                wait.skipped_backward_step = skipped
            site = sites.to_site(sites.Line(*line) if line else None)
            made = Collective(group=group, number=number, op=op, dtype=dtype, site=site)
            made.MergeFrom(Collective(values=values if values >= 0 else None))
            wait.collectives.append(made)
    for note in notes:
        if "group" in note:
            wait.groups.add(name=note["group"], ranks=note["ranks"])
        if "failure" in note:
            remains.failure = note["failure"]
        if "exception" in note:
            remains.exception = note["exception"]
            stack = tuple(sites.Line(*line) for line in note["stack"])
            finding.evidence.stack.extend(sites.to_sites(stack))
            if site := sites.to_site(sites.user_line(stack)):
                finding.cause.site.CopyFrom(site)
    return Batch(rank=rank, findings=[finding])

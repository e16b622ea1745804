"""The checkpoint to go back to. It makes no finding of its own, and adds to those of others."""

import contextlib
import json
from collections import deque
from pathlib import Path

from gradaudit.detecting.context import Context
from gradaudit.detecting.detector import Detector
from gradaudit.detectors.checkpoints.contents import holds_weights
from gradaudit.detectors.checkpoints.files import Written, stamp_of
from gradaudit.host.saves import SAVES, Saved
from gradaudit.sites import printable
from gradaudit_protos.v1.ingest_pb2 import ROLE_RECEIVED, Checkpoint, Finding

_KINDS = ("nonfinite", "gradient_spike")
_REMEMBERED = 256
_FOLLOWED_FINDINGS = 32
_LISTED_LATER = 8
# Each that is gone costs a search of its folder.
_TRIED = 32


class Checkpoints(Detector):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._written: deque[Written] = deque(maxlen=_REMEMBERED)
        self._followed: list[Finding] = []
        SAVES.listen(self._saved)
        self.findings.annotators.append(lambda finding: self.guarded(self._annotate, finding))

    def before_exit(self) -> None:
        """Since a finding was made, its checkpoint may have been rotated away."""
        for finding in self._followed:
            before = finding.SerializeToString()
            self._annotate(finding)
            if finding.revision and finding.SerializeToString() != before:
                self.findings.publish(finding, at_once=False)

    def _saved(self, saved: Saved) -> None:
        self.guarded(self._note, saved)

    def _note(self, saved: Saved) -> None:
        models = [
            each for each in self.context.models if holds_weights(saved.contents, each.network)
        ]
        if not models or (stamp := stamp_of(Path(saved.file))) is None:
            return
        steps = {each.key: each.step for each in models}
        self._written.append(Written(saved.file, saved.is_folder, stamp, steps))
        if (launch := self.context.link.launch) is not None:  # For the node's other ranks.
            file = (
                launch.folder / f"checkpoints-{self._attempt()}-{self.context.reporter.rank.rank}"
            )
            with contextlib.suppress(OSError):
                file.with_suffix(".partial").write_text(json.dumps(list(self._written)))
                file.with_suffix(".partial").replace(file.with_suffix(".json"))

    def _attempt(self) -> str:
        return "".join(filter(str.isalnum, self.context.reporter.rank.attempt_id))

    def _known(self, model: str) -> list[Written]:
        """Oldest first."""
        written = list(self._written)
        if (launch := self.context.link.launch) is not None:
            with contextlib.suppress(OSError, ValueError, TypeError):
                for file in launch.folder.glob(f"checkpoints-{self._attempt()}-*.json"):
                    written += (Written(*each) for each in json.loads(file.read_text()))
        distinct = {tuple(each.stamp): each for each in written if model in each.steps}
        return sorted(distinct.values(), key=lambda each: each.stamp[2])

    def _annotate(self, finding: Finding) -> None:
        if finding.kind not in _KINDS or (finding.role == ROLE_RECEIVED and not self._written):
            return
        if all(each is not finding for each in self._followed):
            self._followed = [*self._followed[: _FOLLOWED_FINDINGS - 1], finding]
        model, evidence, step = finding.model, finding.evidence, finding.step
        if evidence.HasField("last_clean_step"):
            step = min(step, evidence.last_clean_step + 1)
        known = [] if finding.cause.phase == "weights" else self._known(model)
        for owner, limit in ((finding, step), (finding.onset, finding.onset.step)):
            if owner is finding or finding.HasField("onset"):
                owner.ClearField("checkpoint")
                earlier = [each for each in reversed(known) if each.steps[model] <= limit]
                for newest in _still_there(earlier, model, 1):
                    owner.checkpoint.CopyFrom(newest)
        later = [each for each in known if each.steps[model] > step][-_TRIED:]
        del finding.later_checkpoints[:]
        finding.later_checkpoints.extend(_still_there(later, model, _LISTED_LATER))


def _still_there(written: list[Written], model: str, most: int) -> list[Checkpoint]:
    found: list[Checkpoint] = []
    for each in written[:_TRIED]:
        if len(found) < most and (path := each.path_now()):
            found.append(Checkpoint(path=printable(path), step=each.steps[model]))
    return found

"""The checkpoint to go back to. It makes no finding of its own, and adds to those of others."""

import functools
import os
from collections import deque
from collections.abc import Callable
from pathlib import Path

from gradaudit.detectors.base.context import Context
from gradaudit.detectors.base.detector import Detector
from gradaudit.detectors.checkpoints.contents import CURRENT, likeness
from gradaudit.detectors.checkpoints.files import Written, stamp_of
from gradaudit.detectors.checkpoints.sharing import Sharing
from gradaudit.hooks.saves import SAVES, Copied, Saved
from gradaudit.model.audited import AuditedModel
from gradaudit.sites import printable
from gradaudit_protos.v1.ingest_pb2 import ROLE_RECEIVED, Checkpoint, Finding

_KINDS = ("nonfinite", "gradient_spike")
_REMEMBERED = 256
_FOLLOWED_FINDINGS = 32
_LISTED_LATER = 8
# Each that is gone costs a search of its folder.
_TRIED = 32


class Checkpoints(Detector):
    follows = ()

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._written: deque[Written] = deque(maxlen=_REMEMBERED)
        self._followed: list[Finding] = []
        self._sharing = Sharing()
        SAVES.listen(self._saved)
        self.findings.annotators.append(lambda finding: self.guarded(self._annotate, finding))

    def before_exit(self) -> None:
        """Since a finding was made, its checkpoint may have been rotated away."""
        for finding in self._followed:
            before = finding.SerializeToString()
            self._annotate(finding)
            if finding.revision and finding.SerializeToString() != before:
                self.findings.publish(finding, at_once=False)

    def _saved(self, saved: Saved | Copied) -> Callable[[], object] | None:
        if isinstance(saved, Copied):
            self.guarded(self._follow, saved)
            return None
        steps: dict[str, int] = {}
        current: list[str] = []
        self.guarded(self._compare, saved, steps, current)
        return functools.partial(self.guarded, self._note, saved, steps, current) if steps else None

    def _compare(self, saved: Saved, steps: dict[str, int], current: list[str]) -> None:
        for model in self.context.models:
            if alike := likeness(saved.contents, model.network):
                steps[model.key] = _step_of_weights(model)
                current += [model.key] * (alike == CURRENT)

    def _note(self, saved: Saved, steps: dict[str, int], current: list[str]) -> None:
        if stamp := stamp_of(Path(saved.file)):
            self._add(Written(saved.file, saved.is_folder, stamp, steps, current))

    def _follow(self, copied: Copied) -> None:
        """A file or a folder has been copied or moved."""
        if not self._written:
            return
        source, target = stamp_of(Path(copied.source)), Path(copied.target)
        for each in reversed(self._written.copy()):
            moved = copied.source in (each.file, os.path.dirname(each.file)) and source is None
            if moved or source == each.stamp:
                file = target / Path(each.file).name if target.is_dir() else target
                stamp = stamp_of(file)
                if stamp and not (moved and stamp[1:] != each.stamp[1:]):
                    # One file of a folder, copied under another name, is no such folder.
                    is_folder = each.is_folder and file.name == Path(each.file).name
                    copy = each._replace(file=str(file), is_folder=is_folder, stamp=stamp)
                    self._add(copy._replace(is_copy=each.is_copy or not moved))
                return

    def _add(self, written: Written) -> None:
        self._written.append(written)
        self._sharing.tell(
            list(self._written), self.context.reporter.rank, self.context.link.launch
        )

    def _known(self, model: str) -> list[Written]:
        """Oldest first."""
        of_peers = self._sharing.of_peers(self.context.reporter.rank, self.context.link.launch)
        distinct = {(x.file, *x.stamp): x for x in (*self._written, *of_peers) if model in x.steps}
        return sorted(distinct.values(), key=lambda each: each.order(model))

    def _annotate(self, finding: Finding) -> None:
        if finding.kind not in _KINDS or (finding.role == ROLE_RECEIVED and not self._written):
            return
        if all(each is not finding for each in self._followed):
            self._followed = [*self._followed[: _FOLLOWED_FINDINGS - 1], finding]
            self._sharing.ask_rank_0(self.context.reporter.rank)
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


def _step_of_weights(model: AuditedModel) -> int:
    """An update by hand is counted only at the next forward, which may never come."""
    after_a_fault = model.rounds and not model.measured_healthy
    unseen = after_a_fault and model.measured_step == model.step and model.finiteness.has_nan()
    return model.step + bool(unseen)


def _still_there(written: list[Written], model: str, most: int) -> list[Checkpoint]:
    found: list[Checkpoint] = []
    for each in written[:_TRIED]:
        if len(found) < most and (path := each.path_now()):
            checkpoint = Checkpoint(path=printable(path), step=each.steps[model])
            found += [] if checkpoint in found else [checkpoint]
    return found

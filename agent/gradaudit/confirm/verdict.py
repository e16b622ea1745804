"""The verdict of a replay in the user's script. It is `gone` only where no doubt is left."""

import math
import os
import traceback
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from gradaudit import sites
from gradaudit.capsule.errors import CANNOT_REPLAY, GONE, REPRODUCED
from gradaudit.capsule.start.contents import Start
from gradaudit.capsule.wording import is_calm, listed, step_name
from gradaudit.confirm.account import Account
from gradaudit.confirm.channel import Outcome
from gradaudit.confirm.edits import Edits
from gradaudit.detectors.base.context import Context
from gradaudit.diagnose.origins.step import Spiked
from gradaudit.guard import ERRORS
from gradaudit.model.audited import AuditedModel, MeasuredStep
from gradaudit_protos.checks import NOT_RUN
from gradaudit_protos.v1.ingest_pb2 import ROLE_ORIGIN, Finding, Site

_CONTROL = (
    "Run this command once without the fix. If that reproduces the fault, a fix can be judged."
)


class Verdict:
    def __init__(self, contents: Mapping[str, Any], account: Account, edits: Edits) -> None:
        self._contents, self._account, self._edits = contents, account, edits
        self._start: Start = contents["start"]
        self._spiked = Spiked(*contents["spike"]) if contents["spike"] else None
        self._name = step_name(contents)
        # For each backward: what had spiked, and whether it reached a non-finite parameter.
        self._sizes: list[float] = []
        self._reached: list[bool] = []
        self._starts_elsewhere = False
        self.has_measured, self.step = False, 0
        self.changed_batches: list[int] = []

    def note_start(self, model: AuditedModel) -> None:
        first = self._start["first_global_step"]
        self._starts_elsewhere = (model.global_step() or 0) != (first or 0)
        if (here := model.backend.device.type) != (there := self._contents["device"]):
            self._account.doubt(f"the job ran on {there}, and this is {here}", f"device {here}")

    def faults(self, context: Context) -> list[Finding]:
        """Origins first. One step has nothing to stand out from, so a spike goes by its size."""
        kinds = {"nonfinite", self._start["kind"]} - {"gradient_spike"}
        reporter = context.link.opened
        found = (batch.findings[0] for batch in (reporter.all_findings() if reporter else ()))
        faults = (each for each in found if each.kind in kinds and each.severity != "info")
        return sorted(faults, key=lambda each: each.role != ROLE_ORIGIN)

    def note_measurement(self, step: MeasuredStep) -> None:
        self.has_measured, self.step = True, step.number
        account, model = self._account, step.model
        if not step.healthy and not self._start["takes_steps"]:
            account.doubt("its gradient overflowed at the loss scale")
        elif step.healthy and not all(map(math.isfinite, step.measured.losses)):
            account.doubt("only in its gradients: the loss is not")
        bad = map(model.network.parameters.get, self._start["bad_parameters"])
        reached = [each.grad is not None for each in bad if each is not None]
        if model.backend.holds_whole_model and reached:
            self._reached.append(any(reached))
        if self._spiked is not None:
            self._sizes.append(_size(step, self._spiked))

    def outcome(self, context: Context, model: AuditedModel | None) -> Outcome:
        findings = self.faults(context)
        if self._start["check"]:
            self._add_gaps_in_the_check(context)
        if findings and findings[0].kind != self._start["kind"]:
            return self._said(
                CANNOT_REPLAY, "cannot judge: another fault came first: ", findings[0]
            )
        if findings:
            return self._recurred(findings[0].summary, findings[0])
        if model is None or not self.has_measured:
            reason = (
                "no gradient reached the job's model"
                if model
                else "the script's first steps did not run the job's model as the job did"
            )
            return Outcome(CANNOT_REPLAY, f"cannot judge: {reason}")
        if bad := model.finiteness.bad_names():
            return self._recurred(f"the update made {bad[0]} non-finite")
        if self._spiked is None:
            sound = "finite" if self._start["kind"] == "nonfinite" else "sound"
            return self._sound(context, f"{self._name} is {sound}")
        size, (_, usual, what, *_) = max(self._sizes), self._spiked
        facts = f"{what} in {self._name} is {size:.3g}, and usually {usual:.3g}"
        if math.isnan(size):
            return Outcome(CANNOT_REPLAY, f"cannot judge: no one rank has {what}")
        return self._sound(context, facts) if is_calm(self._spiked, size) else self._recurred(facts)

    def ended_early(self, error: BaseException | None) -> Outcome:
        if error is None:
            return Outcome(CANNOT_REPLAY, "cannot judge: the script ended before the update")
        frames = reversed(traceback.extract_tb(error.__traceback__))
        stack = tuple(sites.lines_at((x.filename, x.lineno or 0, x.name) for x in frames))
        where = f" ({sites.short(sites.user_line(stack))})" if stack else ""
        return Outcome(CANNOT_REPLAY, f"cannot replay: {type(error).__name__}: {error}{where}")

    def _recurred(self, summary: str, finding: Finding | None = None) -> Outcome:
        account = self._account
        if account.hidden_edits and self._edits.any():
            what = listed(list(dict.fromkeys(account.hidden_edits)))
            head = f"cannot judge the edit: the job's values took the place of {what}"
            return self._said(
                CANNOT_REPLAY, f"{head}\nWith those, {self._name} still fails: ", finding, summary
            )
        self._add_general_doubts()
        shown = account.shown | set(filter(None, account.doubts))
        return self._said(REPRODUCED, "reproduced: ", finding, summary)._replace(
            shown=sorted(shown)
        )

    def _sound(self, context: Context, facts: str) -> Outcome:
        account = self._account
        self._add_general_doubts()
        if self._reached and not any(self._reached):
            account.doubt(f"no gradient reaches {self._start['bad_parameters'][0]} any more")
        if ERRORS.count:
            account.doubt("gradaudit had an internal error")
        if not self._edits.any():
            unchanged = "neither the code, its arguments nor its files have changed since the fault"
            # Rows that a replay has seen to arrive by themselves can only have been repaired.
            account.doubt(unchanged, next((f"batch {x}" for x in self.changed_batches), None))
        for key, reason in sorted(account.doubts.items(), key=lambda each: each[0] is not None):
            if key not in account.earlier:
                may_help = key is not None and not account.earlier and self._edits.any()
                lines = [f"cannot judge: {facts} here, but {reason}", *[_CONTROL] * may_help]
                return Outcome(CANNOT_REPLAY, "\n".join((*lines, *account.notes)))
        lines = [f"gone: {facts}" + (" now, through its update" if self._spiked is None else "")]
        if account.differences:
            lines.append(f"The script has its own {listed(account.differences, 3)}.")
        return Outcome(GONE, "\n".join((*lines, *account.notes)))

    def _add_gaps_in_the_check(self, context: Context) -> None:
        launch = context.link.launch
        for _, result, reason in launch.checks() if launch else ():
            if result == NOT_RUN:
                self._account.doubt(f"not all of it was checked: {reason}", f"gap {reason}")
        if not context.options.check or context.options.ignore != self._start["options"]["ignore"]:
            self._account.doubt("the script switches off checks that the job had")

    def _add_general_doubts(self) -> None:
        for reason in self._start["doubts"]:
            self._account.doubt(reason, f"job {reason}")
        if self._starts_elsewhere and self._account.differences:
            first = self._account.differences[0]
            self._account.doubt(
                f"the job started from another step, and the script has its own {first}", "start"
            )
        elif self._starts_elsewhere:
            self._account.shown.add("start")

    def _said(self, status: int, head: str, finding: Finding | None, summary: str = "") -> Outcome:
        lines = [head + (summary or (finding.summary if finding else ""))]
        if finding is not None and finding.cause.site.file:
            cause = finding.cause
            module = f" in {cause.module}" if cause.module else ""
            how = "found" if self._start["check"] else "first used"
            places = _places([*finding.evidence.stack[:1], cause.site])
            lines.append(f"{cause.op or how}{module} at {places}")
        second_hand = finding is not None and finding.role != ROLE_ORIGIN
        return Outcome(status, "\n".join((*lines, *self._account.notes)), second_hand)


def _places(lines: Sequence[Site]) -> str:
    def shown(site: Site) -> str:
        inside = site.file.startswith(os.path.join(os.getcwd(), ""))
        file = os.path.relpath(site.file) if inside else site.file
        return f"{sites.from_its_package(site.file) if site.library else file}:{site.line}"

    return ", from ".join(dict.fromkeys(map(shown, lines)))


def _size(step: MeasuredStep, spiked: Spiked) -> float:
    """Of what had spiked. NaN if this rank has only a part of that."""
    scale, parameters = step.measured.loss_scale or 1.0, step.model.network.parameters
    if spiked.is_loss:
        return max(map(abs, step.measured.losses), default=math.nan) / scale
    if spiked.is_whole:
        return step.norm
    if not step.model.backend.holds_whole_model:
        return math.nan
    gradients = (parameters[name].grad for name in spiked.parameters if name in parameters)
    norms = [
        float(torch.linalg.vector_norm(each.float())) for each in gradients if each is not None
    ]
    return math.hypot(*norms) / scale

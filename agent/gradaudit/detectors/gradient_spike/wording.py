"""Putting what is known of a spike into its finding."""

from gradaudit.detectors.base.findings import set_place
from gradaudit.detectors.gradient_spike.cause import Cause
from gradaudit.detectors.gradient_spike.updates import Change
from gradaudit.sites import Place, printable
from gradaudit_protos.v1.ingest_pb2 import Finding

_NO_BATCH = "The weights or a setting did it, and not this step's batch."


def blames_no_batch(finding: Finding) -> bool:
    """Nor any update."""
    return finding.evidence.why == _NO_BATCH


def write_cause(finding: Finding, cause: Cause) -> None:
    evidence = finding.evidence
    evidence.notes.extend(map(printable, cause.notes))
    if cause.micro_batch is not None and not cause.any_batch:
        evidence.micro_batch = cause.micro_batch
    if cause.any_batch:
        evidence.why = _NO_BATCH
        evidence.fix = "Check what the script changed just before this step."
    if not cause.phase:
        return
    finding.cause.phase, evidence.argument = cause.phase, printable(cause.argument)
    for name, now, usual in cause.ranges:
        evidence.notes.append(printable(f"`{name}` spans {now}, and in an ordinary step {usual}."))
    if cause.op:
        finding.cause.op = printable(cause.op)
        set_place(finding, cause.place)
        finding.summary += f", amplified by {finding.cause.op}"
        evidence.why = "With this line's results held to their usual size, there is no spike."
        evidence.fix = "Keep its operands in range, as with an epsilon or a clamp."
    elif cause.argument:
        finding.summary += f", since {evidence.argument} is out of range"
        evidence.why = "With that input in its usual range, there is no spike."
        evidence.fix = "Look in the data for a sentinel value or other units."
    else:
        finding.summary += ", because of this batch"
        evidence.why = "An ordinary batch gives no spike, and no operation amplifies this one."
        evidence.fix = "Look in the data for corrupt or repetitive samples."


def write_update(finding: Finding, change: Change) -> None:
    finding.cause.phase = "optimizer"
    set_place(finding, Place(change.update.stack))
    finding.summary += f", after the update of step {change.update.step}"
    finding.evidence.why = f"An ordinary batch spikes too. In that update, {change.what}."
    finding.evidence.fix = "Lower the learning rate or warm it up, and keep the optimizer's state."
    if change.update.step > 0:
        finding.evidence.last_clean_step = change.update.step - 1


def mention_update(finding: Finding, change: Change) -> None:
    """No replay has shown that it is the cause."""
    finding.evidence.notes.append(f"In the update of step {change.update.step}, {change.what}.")

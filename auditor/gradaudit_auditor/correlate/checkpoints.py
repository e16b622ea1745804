"""An origin knows the checkpoints of its own node only, and rank 0 usually writes them."""

from gradaudit_auditor.correlate.facts import Episode
from gradaudit_protos.v1.ingest_pb2 import Finding


def borrow_checkpoint(finding: Finding, episode: Episode) -> None:
    for report in episode.reports.values():
        if report.rank == 0 and (first := report.finding()).HasField("checkpoint"):
            if first.checkpoint.step <= finding.step and finding.cause.phase != "weights":
                finding.checkpoint.CopyFrom(first.checkpoint)
                del finding.later_checkpoints[:]
                finding.later_checkpoints.extend(first.later_checkpoints)

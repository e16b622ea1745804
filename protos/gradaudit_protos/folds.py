"""Packs the findings that several ranks make of one fault, so that their common part goes once.

Nothing is lost: protobuf merges concatenated messages, so `shared + own` is the rank's finding.
"""

from collections.abc import Iterable, Iterator

from gradaudit_protos.v1.ingest_pb2 import Finding, Fold

# What differs between ranks that meet the same fault in the same step.
_OWN = frozenset({"id", "time"})
_OWN_EVIDENCE = frozenset(
    "capsule last_clean_time local_max norm norm_history operands samples stream_positions"
    " usual_norm waited_seconds worker".split()
)


def fold(findings: Iterable[tuple[int, Finding]]) -> list[Fold]:
    """Group findings, each given with its sender, by all that is not a rank's own."""
    folds: dict[bytes, Fold] = {}
    for sender, finding in findings:
        shared, own = _split(finding)
        if shared not in folds:
            folds[shared] = Fold(shared=shared)
        folds[shared].senders.append(sender)
        folds[shared].own.append(own)
    return list(folds.values())


def unfold(folded: Fold) -> Iterator[tuple[int, Finding]]:
    for sender, own in zip(folded.senders, folded.own, strict=True):
        yield sender, Finding.FromString(folded.shared + own)


def has_only_own_fields(part: Finding) -> bool:
    names = {field.name for field, _ in part.ListFields()} - {"evidence"}
    return names <= _OWN and all(f.name in _OWN_EVIDENCE for f, _ in part.evidence.ListFields())


def _split(finding: Finding) -> tuple[bytes, bytes]:
    shared = Finding()
    shared.CopyFrom(finding)
    own = {field.name: value for field, value in finding.ListFields() if field.name in _OWN}
    evidence = {
        f.name: value for f, value in finding.evidence.ListFields() if f.name in _OWN_EVIDENCE
    }
    for name in own:
        shared.ClearField(name)  # type: ignore[arg-type]
    for name in evidence:
        shared.evidence.ClearField(name)  # type: ignore[arg-type]
    if evidence:
        own["evidence"] = evidence
    return shared.SerializeToString(), Finding(**own).SerializeToString()

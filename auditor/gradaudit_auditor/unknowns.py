"""What is not known about an attempt. It is clear of faults only if nothing is.

This is the one place that decides it, for `runs`, the wrapper's summary and `--report` alike.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from gradaudit_auditor.correlate.facts import Facts
from gradaudit_auditor.correlate.incident import name_ranks

Document = dict[str, Any]

NEVER_REPORTED = "never_reported"
UNCONFIRMED = "unconfirmed"
FINDINGS_MISSING = "findings_missing"
FINDINGS_DROPPED = "findings_dropped"
AGENT_ERRORS = "agent_errors"
NOT_AUDITED = "not_audited"

_LISTED_RANKS = 64


def unknown(reason: str, summary: str, ranks: Collection[int] = ()) -> Document:
    listed = sorted(ranks)[:_LISTED_RANKS]
    return {"reason": reason, "summary": summary, "ranks": listed, "rank_count": len(ranks)}


def of_attempt(facts: Facts, expected: Iterable[int] | None = None) -> list[Document]:
    """`expected` are the ranks that must vouch for it, if not the whole world."""
    members = facts.members
    # Only a goodbye gives this count, so a large run that goes on is spared the other.
    made = {rank: sum(member.made.values()) for rank, member in members.items() if member.made}
    held = Counter(rank for rank, _ in facts.reports) if made else {}
    everyone = range(facts.world_size) if expected is None else expected
    troubles = (
        (NEVER_REPORTED, "never reported", [rank for rank in everyone if rank not in members]),
        (
            UNCONFIRMED,
            "did not confirm that all findings arrived",
            [rank for rank, member in members.items() if not member.goodbye],
        ),
        (
            FINDINGS_MISSING,
            "made findings that have not arrived",
            [rank for rank, count in made.items() if count > held.get(rank, 0)],
        ),
        (
            FINDINGS_DROPPED,
            "had to drop findings",
            [rank for rank, member in members.items() if member.dropped.get("spool_full")],
        ),
    )
    found = [
        unknown(reason, f"{_who(facts, ranks)} {words}", ranks)
        for reason, words, ranks in troubles
        if ranks
    ]
    if failing := [rank for rank, member in members.items() if member.agent_errors]:
        found.append(agent_errors(sum(members[rank].agent_errors for rank in failing), failing))
    reasons = {reason for member in members.values() for reason in member.not_audited}
    reasons.update(facts.ending.not_audited if facts.ending else ())
    return found + [not_audited(reason) for reason in sorted(reasons)]


def from_counts(
    *, confirmed: bool, absent: int, dropped: Mapping[str, int], errors: int
) -> list[Document]:
    """For an attempt that an older release stored, which did not note the ranks concerned."""
    checks = (
        (absent > 0, unknown(NEVER_REPORTED, "some ranks never reported")),
        (not confirmed, unknown(UNCONFIRMED, "not every rank confirmed that all findings arrived")),
        (dropped.get("spool_full"), unknown(FINDINGS_DROPPED, "findings were dropped")),
        (errors, agent_errors(errors)),
    )
    return [entry for applies, entry in checks if applies]


def agent_errors(count: int, ranks: Collection[int] = ()) -> Document:
    errors = f"{count:,} internal error{'' if count == 1 else 's'}"
    return unknown(AGENT_ERRORS, f"the agent had {errors}, and may have missed faults", ranks)


def not_audited(reason: str) -> Document:
    return unknown(NOT_AUDITED, f"part of the job was not audited: {reason}")


def _who(facts: Facts, ranks: list[int]) -> str:
    return "the process" if facts.world_size == 1 else name_ranks(sorted(ranks))

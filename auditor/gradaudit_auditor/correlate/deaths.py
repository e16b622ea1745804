"""The rank whose death broke its peers' collectives, from what each left when the job failed."""

import signal

from gradaudit_auditor.correlate.facts import Facts, Report
from gradaudit_auditor.correlate.incident import Incident, name_ranks
from gradaudit_protos.v1.ingest_pb2 import Finding, Rank, Remains

_FIXES = {
    "SIGKILL": "The usual sender is the kernel, when memory runs out. See `dmesg` on that host.",
    "SIGTERM": "Find out what sent it: a scheduler, an operator or the script.",
}


def death_incident(facts: Facts) -> Incident | None:
    reports = [
        each for episode in facts.episodes("rank_stall") for each in episode.reports.values()
    ]
    dead = sorted((each for each in reports if each.remains is not None), key=lambda r: r.rank)
    waiters = {e.rank for e in reports if e.remains is None and not e.resolved}
    # After a timeout, the first to die is a rank that waited.
    if any(each.remains.failure == "timeout" for each in dead):
        return None
    victims = {each.rank for each in dead if each.remains.failure}
    others = [each for each in dead if each.rank not in victims | waiters]
    culprits = [each for each in others if _died_by_itself(facts, each)]
    if not culprits and len(others) == 1 and len(victims) == facts.world_size - 1:
        culprits = others
    if not culprits or len(culprits) == facts.world_size:
        return None
    lead = min(culprits, key=lambda each: (each.remains.exit_status >= 0, each.rank))
    origins = [each.rank for each in culprits]
    victims |= {each.rank for each in dead if each.rank not in origins and _is_ahead(each, lead)}
    # Its peers may have been about to raise the same exception.
    if not victims and lead.remains.exit_status >= 0:
        return None
    steps = [each.step for each in reports if each.rank in victims and each.step is not None]
    return Incident(
        key=("death",),
        kind="rank_stall",
        severity="error",
        model=lead.remains.model,
        round=lead.remains.round,
        last_round=lead.remains.round + 1,
        time=lead.received,
        rank=lead.rank,
        finding=_describe(lead, origins, min(steps, default=None)),
        origin_ranks=origins,
        received_ranks=sorted(victims),
    )


def _died_by_itself(facts: Facts, report: Report) -> bool:
    remains, member = report.remains, facts.members.get(report.rank)
    if remains.exit_status == -signal.SIGABRT:
        # NCCL aborts the ranks that merely suffer a failed collective.
        return member is not None and Rank.FromString(member.identity).job.get("backend") == "gloo"
    return bool(remains.exception) or remains.HasField("exit_status")


def _is_ahead(report: Report, culprit: Report) -> bool:
    """Whether it had entered a collective that the culprit never reached."""
    reached = {call.group: call.number for call in culprit.wait.collectives} if culprit.wait else {}
    calls = report.wait.collectives if report.wait else ()
    return any(call.number > reached.get(call.group, call.number) for call in calls)


def _describe(lead: Report, origins: list[int], step: int | None) -> Finding:
    said = lead.finding()
    finding = Finding(step=step, cause=said.cause)
    how, fix = _how(said.remains)
    subject = ", which" if len(origins) == 1 else f"; rank {lead.rank}"
    finding.summary = f"the other ranks lost {name_ranks(origins)}{subject} {how}"
    finding.evidence.why = (
        "A collective needs every rank of its group. The other ranks' errors about connections"
        " follow from this one's end, and are no fault of theirs or of the network."
    )
    finding.evidence.fix = fix
    finding.evidence.stack.extend(said.evidence.stack)
    return finding


def _how(remains: Remains) -> tuple[str, str]:
    read = "Read that rank's output, and not the last error of the job."
    if remains.exception:
        return f"raised {remains.exception}", read
    if remains.exit_status < 0:
        known = {each.value: each.name for each in signal.Signals}
        name = known.get(-remains.exit_status, f"signal {-remains.exit_status}")
        crashed = "Run it with `PYTHONFAULTHANDLER=1` to see the line."
        return f"was killed by {name}", _FIXES.get(name, f"{read} {crashed}")
    if not remains.HasField("exit_status"):
        return "ended first", read
    more = "If it ran out of data, give every rank as many batches or use DDP's join()."
    return f"exited with status {remains.exit_status}", f"{read} {more}"

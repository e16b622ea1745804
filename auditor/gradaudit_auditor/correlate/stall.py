"""Ranks that wait in a collective, and the rank they wait for."""

from pathlib import PurePath

from gradaudit_auditor.correlate.deaths import death_incident
from gradaudit_auditor.correlate.facts import Episode, Facts, Report
from gradaudit_auditor.correlate.incident import Incident, as_document, name_ranks
from gradaudit_auditor.correlate.mismatch import Side, find_mismatch, mismatch_incident
from gradaudit_auditor.correlate.nonfinite import INCIDENTS_PER_CAUSE
from gradaudit_auditor.correlate.observations import Blame, Culprit
from gradaudit_auditor.correlate.patience import Patience
from gradaudit_protos.v1.ingest_pb2 import Finding, Rank, Site

# How long to wait for the wrapper to say whether a preemption broke the collective.
ENDING_SECONDS = 45

_ACTIVITIES = {
    "checkpoint": "It is saving a checkpoint.",
    "compile": "It is compiling.",
    "diagnosis": "It is diagnosing a fault.",
}
_STOPPED = "The host and the wrapper are alive. Check whether the process was killed or frozen."
_SILENT = (
    "Check the host and its network, and whether the process or its wrapper was killed or frozen."
)


def stall_incidents(facts: Facts, patience: Patience) -> list[Incident]:
    """One hang is one incident: a mismatch explains the waits in it, and so does a culprit."""
    incidents = _waits(facts, patience)
    stuck = [each for each in incidents if not each.resolved]
    if (mismatch := find_mismatch(facts)) is not None:
        cause = mismatch_incident(facts, mismatch, patience)
        if skippers := mismatch.skipped_backward():
            _blame_skipped_backward(cause, mismatch.sides, skippers)
        elif (member := facts.members.get(cause.rank)) is not None:
            if Rank.FromString(member.identity).ignores_mismatch:
                return incidents
        ranks = {side.report.rank for side in mismatch.sides}
        explained = [e for e in stuck if not e.origin_ranks or ranks & set(e.received_ranks)]
        # As NCCL aborts a hung collective it lets the ranks run on, so a wait may seem to end.
        explained += [
            each
            for each in incidents
            if each.resolved and not each.origin_ranks and each.round >= cause.round - 1
        ]
        return [*(each for each in incidents if each not in explained), cause]
    if not any(each.origin_ranks for each in stuck) and (death := death_incident(facts)):
        incidents.append(death)
    if any(each.origin_ranks and not each.resolved for each in incidents):
        return [each for each in incidents if each.origin_ranks or each.resolved]
    return incidents


def _blame_skipped_backward(incident: Incident, sides: list[Side], skippers: list[Side]) -> None:
    """The call in which such a rank is found is innocent, so it is a stall and no mismatch."""
    lead = min((each.report for each in sides if each.wait.by_wrapper), key=Report.precedence)
    incident.kind = "rank_stall"
    incident.origin_ranks = sorted(each.report.rank for each in skippers)
    incident.received_ranks = sorted({e.report.rank for e in sides} - set(incident.origin_ranks))
    incident.finding = Finding(step=lead.step, global_step=lead.born.global_step)
    incident.finding.evidence.waited_seconds = lead.waited
    incident.finding.evidence.collective_failed = lead.failed
    report, wait, call = skippers[0]
    stack = [as_document(call.site)] if call.HasField("site") else []
    skipped = wait.skipped_backward_step
    _explain(
        incident,
        Culprit(rank=report.rank, state="busy", stack=stack, skipped_backward_step=skipped),
    )


def stall_limit(facts: Facts, report: Report) -> float:
    """A rank reports sooner than `--stall-seconds` if its group would time out first."""
    own = report.wait.limit_seconds if report.wait is not None else 0
    return min(own, facts.stall_seconds) if own > 0 else facts.stall_seconds


def _waits(facts: Facts, patience: Patience) -> list[Incident]:
    incidents: list[Incident] = []
    for episode in facts.episodes("rank_stall"):
        incident = _incident(facts, episode, patience)
        if incident is None:
            continue
        alike = [other for other in incidents if other.origin_ranks == incident.origin_ranks]
        # Ranks may wait in several models' collectives for one culprit.
        if not incident.resolved and any(
            not other.resolved and other.model != incident.model for other in alike
        ):
            continue
        if len(alike) < INCIDENTS_PER_CAUSE:
            incidents.append(incident)
        else:
            lead = min(episode.reports.values(), key=Report.precedence)
            alike[-1].recur(lead, incident.origin_ranks, 1, lead)
            alike[-1].resolved = incident.resolved
    return incidents


def waited_in_full(facts: Facts, episode: Episode) -> bool:
    """Whether a rank waited out the limit, as opposed to having its collective fail sooner."""
    return any(
        not report.failed or report.waited >= stall_limit(facts, report)
        for report in episode.reports.values()
    )


def _incident(facts: Facts, episode: Episode, patience: Patience) -> Incident | None:
    reports = list(episode.reports.values())
    waiters = episode.ranks()
    resolved = any(report.resolved for report in reports)
    failed = any(report.failed for report in reports)
    interrupted = facts.ending is not None and facts.ending.interrupted
    # NCCL raises nothing when it gives up: it ends the process.
    crashed = facts.ending is not None and facts.ending.exit_status != 0
    blame = facts.observations.blames.get((episode.model, episode.round))
    held = False
    if not waited_in_full(facts, episode):
        blame = Blame(culprits=_skipped_and_left(facts, episode))
        if interrupted or not blame.culprits:
            return None
        if facts.ending is None:
            # All ranks may have said goodbye, and the wrapper's word is still to come.
            held = patience.waits_even_if_closed(episode.first_received(), ENDING_SECONDS)
    elif blame is None:
        if resolved or interrupted or not patience.closed:
            return None
        blame = Blame()
    elif blame.excused and (resolved or interrupted or not (failed or crashed)):
        return None

    culprits = [culprit for culprit in blame.culprits if culprit.rank not in waiters]
    lead = min(reports, key=Report.precedence)
    incident = Incident.led_by(
        lead,
        (episode.model, episode.round),
        severity="error",
        origin_ranks=[culprit.rank for culprit in culprits],
        received_ranks=sorted(waiters),
        resolved=resolved,
        held=held,
    )
    evidence = incident.finding.evidence
    evidence.waited_seconds = max(report.waited for report in reports)
    evidence.collective_failed = failed
    incident.finding.ClearField("cause")
    evidence.ClearField("stack")
    if lead.wait is not None and lead.wait.collectives and not lead.wait.by_wrapper:
        call = lead.wait.collectives[-1]
        where = f" at {PurePath(call.site.file).name}:{call.site.line}" if call.site.file else ""
        evidence.notes.append(f"Rank {lead.rank} waits in {call.op}{where}.")
    if culprits:
        _explain(incident, culprits[0])
        if lead.wait is not None and not lead.wait.by_wrapper:
            evidence.why = evidence.why.replace("each reduction", "each collective", 1)
    else:
        unheard = [rank for rank in blame.unheard if rank not in waiters]
        _explain_unknown(facts, incident, unheard, sorted(set(blame.stopped) - waiters))
    return incident


def _skipped_and_left(facts: Facts, episode: Episode) -> list[Culprit]:
    culprits = []
    waiters = episode.ranks()
    for rank, member in sorted(facts.members.items()):
        last = member.last_words.get(episode.model)
        if (
            last is not None
            and last.HasField("skipped_backward_step")
            and last.round <= episode.round
            and not (last.joined or last.in_collective or rank in waiters)
        ):
            skipped = last.skipped_backward_step
            culprits.append(Culprit(rank=rank, state="exited", skipped_backward_step=skipped))
    return culprits


def _explain(incident: Incident, culprit: Culprit) -> None:
    finding, evidence = incident.finding, incident.finding.evidence
    evidence.stack.extend(Site(**site) for site in culprit.stack)
    own = next((site for site in evidence.stack if not site.library), None)
    summary = f"the other ranks wait for {name_ranks(incident.origin_ranks)}"
    subject = ", which" if len(incident.origin_ranks) == 1 else f"; rank {culprit.rank}"
    evidence.why = (
        f"Every rank must take part in each reduction. After {evidence.waited_seconds:.0f} s,"
        f" rank {culprit.rank} had not reached the one that {name_ranks(incident.received_ranks)}"
        " had entered."
    )
    if culprit.state in ("stopped", "silent"):
        summary += f"{subject} has stopped reporting"
        evidence.why += " Every other rank is known to wait, so it is named by elimination."
        evidence.fix = _STOPPED if culprit.state == "stopped" else _SILENT
    elif culprit.state == "exited":
        summary += f"{subject} has exited"
        evidence.fix = (
            "Read that rank's output for an error. If it ran out of data, give every rank the"
            " same number of batches or use DDP's join()."
        )
    else:
        if own is not None:
            finding.cause.site.CopyFrom(own)
            summary += f"{subject} is at {PurePath(own.file).name}:{own.line}"
        evidence.fix = "Its stack shows what it is doing instead."
    if culprit.activity in _ACTIVITIES:
        evidence.why += f" {_ACTIVITIES[culprit.activity]}"
    if culprit.skipped_backward_step is not None:
        step = _name_step(culprit.skipped_backward_step, finding)
        summary += f" (it ran no backward at {step})"
        evidence.why += f" Its forward at {step} had no backward, so it is one reduction short."
        evidence.fix = (
            "Skip a batch on all ranks or on none: agree on it with an all-reduce, or multiply"
            " the loss by zero and run the backward anyway."
        )
    finding.summary = summary


def _name_step(step: int, stall: Finding) -> str:
    if not stall.HasField("global_step") or stall.global_step == stall.step:
        return f"step {step}"
    if step == stall.step:
        return f"global step {stall.global_step}"
    return f"step {step} of this attempt"


def _explain_unknown(
    facts: Facts, incident: Incident, unheard: list[int], stopped: list[int]
) -> None:
    finding, evidence = incident.finding, incident.finding.evidence
    finding.summary = "ranks wait in a collective, and it is not known for whom"
    if facts.others_elsewhere:
        evidence.why = "No rank on this node holds the others up, and no other node reports here."
        evidence.fix = "Report to one auditor from all nodes with --auditor."
    elif unheard:
        evidence.why = f"Nothing recent has come from {name_ranks(unheard)}."
        evidence.fix = _STOPPED if len(stopped) == len(unheard) else _SILENT
        if stopped:
            evidence.notes.append(f"The node of {name_ranks(stopped)} still reports.")
        gone = set(unheard) - set(stopped)
        hosts = {facts.members[rank].host if rank in facts.members else "" for rank in gone}
        if len(hosts) == 1 and "" not in hosts:
            finding.summary = f"ranks wait in a collective, and node {hosts.pop()} has gone silent"
    else:
        evidence.why = "No rank was seen outside a collective while they waited."
        evidence.fix = "Check the network, and that all ranks issue collectives in the same order."

"""Finds the ranks that a waiting collective lacks, from where every rank last said it was."""

from collections.abc import Mapping, Set
from dataclasses import replace

from gradaudit_auditor.correlate.facts import Episode, Facts
from gradaudit_auditor.correlate.incident import as_document
from gradaudit_auditor.correlate.mismatch import awaited_ranks
from gradaudit_auditor.correlate.observations import Blame, Culprit
from gradaudit_auditor.correlate.stall import stall_limit
from gradaudit_auditor.ingest.ledger import Ledger, Position

# A checkpoint, a compilation or a diagnosis may take this many times the limit.
EXCUSED_FACTOR = 3
# After the auditor itself was away, ranks have this long to come back before one counts as gone.
RECONNECT_SECONDS = 60
# Stacks are kept for this many culprits.
_STACKS = 8
_EXCUSES = ("checkpoint", "compile", "diagnosis")


def find_blame(
    facts: Facts,
    episode: Episode,
    ledgers: Mapping[str, Ledger],
    silent: Set[int],
    *,
    now: float,
    listening_since: float,
) -> Blame | None:
    """Add to what is known of an unresolved stall. None means that it is too early to say.

    `silent` are the ranks whose own wrapper says that they have stopped reporting.
    """
    known = facts.observations.blames.get((episode.model, episode.round))
    positions = ledgers[episode.model].positions if episode.model in ledgers else {}
    waiters = episode.ranks()
    since = episode.first_received()
    silence = 3 * facts.report_seconds + 1
    # A rank inside another model's collective is waiting too.
    waiting = waiters | {
        rank
        for ledger in ledgers.values()
        for rank, position in ledger.positions.items()
        if position.in_collective and now - position.heard < silence
    }

    culprits, unheard = [], []
    limit = min(stall_limit(facts, report) for report in episode.reports.values())
    awaited, by_script = _awaited(facts, episode)
    if by_script:  # Its group may reach beyond the model's.
        everywhere = (item for ledger in ledgers.values() for item in ledger.positions.items())
        positions = dict(sorted(everywhere, key=lambda item: -item[1].idle_seconds))
    for rank in awaited:
        position, member = positions.get(rank), facts.members.get(rank)
        passed = position and not by_script and position.round > episode.round
        if rank in waiting or passed or (position and position.joined):
            continue
        if position is None or position.in_collective:
            unheard.append(rank)
        elif member and member.goodbye:
            culprits.append(_culprit(rank, "exited", position, stack=False))
        elif now - position.heard >= silence:
            unheard.append(rank)
        elif _shows_absence(facts, position, since, limit):
            culprits.append(_culprit(rank, "busy", position, stack=len(culprits) < _STACKS))
        elif known is None and now - since < silence:
            return None

    excused = known is not None and known.excused
    if known is not None and known.culprits:
        culprits = _updated(known, culprits, waiters)
    elif not culprits:
        last_heard = [positions[rank].heard for rank in unheard if rank in positions]
        if len(last_heard) < len(unheard) or min(last_heard, default=now) < listening_since:
            if now - listening_since < RECONNECT_SECONDS and not facts.others_elsewhere:
                return known
        elif not unheard and now - since < facts.settle_seconds:
            return known
        if len(unheard) == 1 and not facts.others_elsewhere:
            state = "stopped" if unheard[0] in silent else "silent"
            culprits = [_culprit(unheard[0], state, positions.get(unheard[0]), stack=False)]
        elif known is None:
            # The rank on another node may be saving a checkpoint.
            excused = facts.others_elsewhere
    if culprits and (known is None or (known.excused and not known.culprits)):
        excused = all(culprit.activity in _EXCUSES for culprit in culprits)
    if excused:
        excused = _waited(episode, positions) < EXCUSED_FACTOR * facts.stall_seconds
    unheard = [] if culprits else unheard
    stopped = [rank for rank in unheard if rank in silent]
    return Blame(culprits=culprits, unheard=unheard, stopped=stopped, excused=excused)


def _awaited(facts: Facts, episode: Episode) -> tuple[list[int], bool]:
    """The ranks that the waiting ones need, and whether any waits in a call of the script's."""
    waits = [report.wait for report in episode.reports.values()]
    own = [each for each in waits if each and each.collectives and not each.by_wrapper]
    groups = {awaited_ranks(facts, each) for each in own}
    ranks = {rank for group in groups for rank in group if rank < facts.world_size}
    if len(own) < len(waits):
        ranks.update(facts.group(episode.model))
    return sorted(ranks), bool(own)


def _shows_absence(facts: Facts, position: Position, since: float, limit: float) -> bool:
    """Whether the rank spoke while the others waited, and had itself been in the round a while.

    Its own idle time needs no common clock, and old news from a slow queue does not have it.
    """
    margin = limit / 2
    return position.heard >= since - min(margin, facts.report_seconds) and (
        position.idle_seconds >= margin
    )


def _updated(known: Blame, seen: list[Culprit], waiters: set[int]) -> list[Culprit]:
    """Blame outlives the job, and keeps the stack from before the job began to die."""
    culprits = {culprit.rank: culprit for culprit in known.culprits}
    for culprit in seen:
        old = culprits.get(culprit.rank)
        if culprit.state != "busy":
            continue
        if old is None or not old.stack or (known.excused and culprit.stack):
            culprits[culprit.rank] = culprit
    return [culprits[rank] for rank in sorted(culprits) if rank not in waiters]


def _waited(episode: Episode, positions: Mapping[int, Position]) -> float:
    waits = [report.waited for report in episode.reports.values()]
    for rank in episode.ranks():
        position = positions.get(rank)
        if position and position.in_collective and position.round == episode.round:
            waits.append(position.idle_seconds)
    return max(waits)


def _culprit(rank: int, state: str, position: Position | None, *, stack: bool) -> Culprit:
    culprit = Culprit(rank=rank, state=state)
    detail = position.detail if position else None
    if detail is None:
        return culprit
    return replace(
        culprit,
        stack=[as_document(site) for site in detail.stack] if stack else [],
        activity=detail.activity if state == "busy" else "",
        skipped_backward_step=detail.skipped_backward_step
        if detail.HasField("skipped_backward_step")
        else None,
    )

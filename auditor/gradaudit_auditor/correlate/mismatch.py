"""Ranks that have entered different collectives, so that none of them can complete."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from pathlib import PurePath
from typing import NamedTuple

from gradaudit_auditor.correlate.facts import Facts, Report
from gradaudit_auditor.correlate.incident import Incident, name_ranks
from gradaudit_auditor.correlate.patience import Patience
from gradaudit_protos.v1.ingest_pb2 import Collective, Finding, Wait

_LISTED_CAMPS = 4


class Side(NamedTuple):
    report: Report
    wait: Wait
    call: Collective


class Mismatch(NamedTuple):
    # The ranks that made the same call, the most first.
    camps: list[list[Side]]
    # How many ranks are concerned, whether they have reported or not.
    size: int

    @property
    def sides(self) -> list[Side]:
        return [side for camp in self.camps for side in camp]

    @property
    def odd(self) -> list[Side]:
        return self.sides[len(self.camps[0]) :] if 2 * len(self.camps[0]) > self.size else []

    def skipped_backward(self) -> list[Side]:
        """The ranks that left out the backward in which all others wait.

        Any call between a forward and its backward looks like that, so one in the same step counts
        only if it is a barrier, as at the end of an epoch.
        """
        usual = {_skipped(side) for side in self.sides if side.wait.by_wrapper}
        others = [side for side in self.sides if not side.wait.by_wrapper]
        return [
            side
            for side in (others if usual else ())
            if (step := _skipped(side)) is not None
            and step not in usual
            and (step != side.report.step or side.call.op == "barrier")
        ]


def _skipped(side: Side) -> int | None:
    return side.wait.skipped_backward_step if side.wait.HasField("skipped_backward_step") else None


def find_mismatch(facts: Facts) -> Mismatch | None:
    """From what waiting ranks say, or else from what dead ones left. The two name calls apart."""
    reports = [
        report
        for episode in facts.episodes("rank_stall")
        for report in sorted(episode.reports.values(), key=lambda each: (each.time, each.id))
        if report.wait is not None and report.wait.collectives and not report.resolved
    ]
    waiting = {each.rank: each for each in reports if each.remains is None}
    dead = {each.rank: each for each in reports if each.remains is not None}
    broke = any(each.remains.failure or each.remains.exit_status < 0 for each in dead.values())
    return (
        _different_calls(facts, waiting)
        or _circle(facts, waiting)
        or (_different_calls(facts, dead) if broke else None)
    )


def awaited_ranks(facts: Facts, wait: Wait) -> Sequence[int]:
    """The ranks whose part the latest collective needs."""
    call = wait.collectives[-1]
    return (call.peer,) if call.HasField("peer") else _members(facts, wait, call)


def _members(facts: Facts, wait: Wait, call: Collective) -> Sequence[int]:
    named = next((group.ranks for group in wait.groups if group.name == call.group), None)
    return tuple(named) if named else range(facts.world_size)


def _signature(call: Collective) -> Hashable:
    return call.op, call.values, call.dtype


def _different_calls(facts: Facts, reports: dict[int, Report]) -> Mismatch | None:
    """A group's collectives are matched by their order, whatever they are."""
    places: dict[tuple[int, str, Sequence[int]], list[Side]] = defaultdict(list)
    for _, report in sorted(reports.items()):
        wait = report.wait
        # Calls that share a number were coalesced, or went to different back ends.
        uses = Counter((call.group, call.number) for call in wait.collectives)
        for call in wait.collectives:
            if call.number and uses[call.group, call.number] == 1:
                members = _members(facts, wait, call)
                places[call.number, call.group, members].append(Side(report, wait, call))
    for (_, _, members), sides in sorted(places.items(), key=lambda item: item[0][:2]):
        camps: dict[Hashable, list[Side]] = defaultdict(list)
        for side in sides:
            camps[_signature(side.call)].append(side)
        if len(camps) > 1:
            return Mismatch(sorted(camps.values(), key=len, reverse=True), len(members))
    return None


def _circle(facts: Facts, reports: dict[int, Report]) -> Mismatch | None:
    """Ranks that wait for each other in different groups, or each for the other's message."""
    camps: dict[Hashable, list[Side]] = defaultdict(list)
    camp_of: dict[int, Hashable] = {}
    for rank, report in sorted(reports.items()):
        call = report.wait.collectives[-1]
        if call.op == "send":
            key: Hashable = (call.group, rank, call.peer)
        elif call.op == "recv":
            key = (call.group, call.peer if call.HasField("peer") else None, rank)
        else:
            key = (call.group, _members(facts, report.wait, call))
        camp_of[rank] = key
        # Any rank at all may answer a `recv` that names none, and a batch may lack only one peer.
        if call.op not in ("recv", "batch_isend_irecv") or call.HasField("peer"):
            camps[key].append(Side(report, report.wait, call))
    needs = {
        key: {camp_of[rank] for rank in awaited_ranks(facts, camp[0].wait) if rank in camp_of}
        - {key}
        for key, camp in camps.items()
    }
    while loose := [
        key
        for key, needed in needs.items()
        if needed.isdisjoint(needs) or not any(key in each for each in needs.values())
    ]:
        for key in loose:
            del needs[key]
    circle = sorted((camps[key] for key in needs), key=len, reverse=True)
    concerned = {rank for camp in circle for rank in awaited_ranks(facts, camp[0].wait)}
    return Mismatch(circle, len(concerned)) if circle else None


def mismatch_incident(facts: Facts, mismatch: Mismatch, patience: Patience) -> Incident:
    odd, sides = mismatch.odd, mismatch.sides
    origins = sorted(side.report.rank for side in odd)
    lead = (odd or sides)[0]
    said = lead.report.finding()
    finding = Finding(step=lead.report.step, global_step=lead.report.born.global_step)
    calls = [
        (name_ranks([side.report.rank for side in camp]), camp[0].call) for camp in mismatch.camps
    ]
    sized = len({call.op for _, call in calls}) < len(calls)
    finding.summary = "the ranks are in different collectives: " + "; ".join(
        f"{who} in {_name(call, sized)}" for who, call in (calls[1], calls[0])
    )
    evidence = finding.evidence
    evidence.notes.extend(
        f"{who.capitalize()} called {_name(call, sized=True)}{_line(call)}."
        for who, call in calls[:_LISTED_CAMPS]
    )
    if not odd:
        evidence.notes.append("No majority of the ranks agrees, so none is named.")
    elif lead.call.HasField("site"):
        finding.cause.site.CopyFrom(lead.call.site)
    evidence.why = (
        "A group matches its ranks' collectives by their order alone. Calls that differ hang, abort"
        " a rank, or mix unrelated values."
    )
    evidence.fix = (
        "Make every rank of the group call the same collectives in the same order: move the call"
        " out of a branch that only some ranks take, and give all ranks as many batches."
    )
    if len({call.op for _, call in calls}) == 1 and lead.call.number:
        evidence.fix = (
            "Give the tensor one size and dtype on all ranks, padding it if need be. If the lines"
            " differ, some ranks have made a call that the others have not."
        )
    elif not lead.call.number:
        evidence.fix = "Order the calls so that each `send` meets a `recv` that is under way."
    first = min(side.report.received for side in sides)
    model, number = lead.report.model, lead.report.round
    if said.HasField("remains"):
        model, number = said.remains.model, said.remains.round
    return Incident(
        key=("mismatch",),
        kind="collective_mismatch",
        severity="error",
        model=model,
        round=number,
        last_round=number,
        time=first,
        rank=lead.report.rank,
        finding=finding,
        origin_ranks=origins,
        received_ranks=sorted({side.report.rank for side in sides} - set(origins)),
        held=len(sides) < mismatch.size and patience.waits(first, facts.settle_seconds),
    )


def _name(call: Collective, sized: bool) -> str:
    if call.HasField("peer"):
        return f"{call.op} {'to' if call.op == 'send' else 'from'} rank {call.peer}"
    if sized and call.HasField("values"):
        return f"{call.op} of {call.values:,} {call.dtype} value{'s' * (call.values != 1)}"
    return call.op


def _line(call: Collective) -> str:
    return f" at {PurePath(call.site.file).name}:{call.site.line}" if call.site.file else ""

"""The documents of runs and hosts, and page tokens. Every local source builds them alike."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

from gradaudit_auditor import history, unknowns
from gradaudit_auditor.correlate.incident import timestamp
from gradaudit_auditor.errors import BadRequestError, NotFoundError
from gradaudit_auditor.queries.interface import Document
from gradaudit_auditor.queries.links import Neighbours
from gradaudit_auditor.store.records import Summary

# A running attempt whose auditor has not vouched for it in this long is lost.
LOST_SECONDS = 120
_LISTED_INCIDENTS = 10


@dataclass(kw_only=True, slots=True)
class AttemptRow:
    id: str
    started: float
    heard: float
    world_size: int
    summary: Summary

    def running(self, now: float) -> bool:
        summary = self.summary
        return summary.state == "running" and not summary.ending and now - self.heard < LOST_SECONDS

    def unknown(self, now: float) -> list[Document]:
        """While it runs, ranks that have yet to attach or to say goodbye are no news."""
        summary = self.summary
        found = summary.unknown
        if found is None:
            found = unknowns.from_counts(
                confirmed=summary.state == "finished",
                absent=self.world_size - summary.ranks,
                dropped=summary.dropped,
                errors=summary.agent_errors,
            )
        to_come = (unknowns.UNCONFIRMED, unknowns.NEVER_REPORTED) if self.running(now) else ()
        return [each | {"attempt": self.id} for each in found if each["reason"] not in to_come]


@dataclass(kw_only=True, slots=True)
class RunRow:
    id: str
    name: str
    started: float
    attempts: list[AttemptRow]

    def attempt_ids(self) -> list[str]:
        """Oldest first."""
        return [each.id for each in sorted(self.attempts, key=lambda a: (a.started, a.id))]

    def attempt_named(self, name: str) -> AttemptRow | None:
        """By its id, or by its number from 1."""
        ids = self.attempt_ids()
        numbered = {str(number): id for number, id in enumerate(ids, 1)}
        id = name if name in ids else numbered.get(name)
        return next((each for each in self.attempts if each.id == id), None)


@dataclass(frozen=True, slots=True)
class HostFault:
    run_id: str
    incident_id: str
    host: str
    device: str
    faults: int
    time: float


class RunStore(Neighbours, Protocol):
    def incidents_named(self, ids: Collection[str]) -> list[Document]: ...


def run_documents(runs: Sequence[RunRow], store: RunStore, now: float) -> list[Document]:
    unsummed = {
        run.id: defaultdict[str, list[history.Outline]](list)
        for run in runs
        if any(each.summary.weights is None and each.summary.incidents for each in run.attempts)
    }
    for incident in store.incidents_of(unsummed):
        unsummed[incident["run_id"]][incident["attempt"]].append(history.Outline.of(incident))
    for run in runs:
        for attempt in run.attempts if run.id in unsummed else ():
            attempt.summary.weights = history.weights(unsummed[run.id][attempt.id], attempt.id)
    acknowledged = _count_acknowledged([run.id for run in runs], store)
    return [_run_document(run, now) | {"acknowledged": acknowledged[run.id]} for run in runs]


def _count_acknowledged(run_ids: list[str], store: RunStore) -> Counter[str]:
    """By run. An incident may since have been folded into another, or have got worse."""
    said = {
        id: each for own in store.acknowledgements(run_ids).values() for id, each in own.items()
    }
    found = store.incidents_named(said)
    return Counter(each["run_id"] for each in found if said[each["id"]].covers(each["severity"]))


def _run_document(run: RunRow, now: float) -> Document:
    latest = max(run.attempts, key=lambda attempt: (attempt.started, attempt.id))
    summary = latest.summary
    severities: Counter[str] = Counter()
    for attempt in run.attempts:
        for key, count in attempt.summary.incidents.items():
            severities[key.partition("/")[2]] += count
    state = summary.outcome()
    attempts = sorted(run.attempts, key=lambda attempt: (attempt.started, attempt.id))
    unknown = [entry for attempt in attempts for entry in attempt.unknown(now)]
    running = any(attempt.running(now) for attempt in attempts)
    weights = (attempt.summary.weights for attempt in attempts)
    return {
        "id": run.id,
        "name": run.name,
        "state": "lost" if state == "running" and not latest.running(now) else state,
        "ranks": summary.ranks,
        "world_size": latest.world_size,
        "attempt": latest.id,
        "attempts": len(run.attempts),
        "step": summary.step,
        "global_step": summary.global_step,
        "started": timestamp(run.started),
        "updated": timestamp(max(attempt.heard for attempt in run.attempts)),
        "exit_status": summary.ending.exit_status if summary.ending else None,
        "incidents": severities.total(),
        "errors": severities["error"],
        "warnings": severities["warning"],
        "dropped": sum(sum(attempt.summary.dropped.values()) for attempt in run.attempts),
        "agent_errors": sum(attempt.summary.agent_errors for attempt in run.attempts),
        "poisoned": (summary.weights or {}).get("poisoned"),
        "skipped_steps": sum(each["skipped_steps"] for each in weights if each),
        # A run that has ended heads nowhere.
        "near_limit": summary.near_limit if latest.running(now) else [],
        "complete": None if running and not unknown else not unknown,
        "unknown": unknown,
    }


def host_documents(faults: Iterable[HostFault]) -> list[Document]:
    by_host = defaultdict(list)
    for fault in sorted(faults, key=lambda fault: (-fault.time, fault.incident_id, fault.device)):
        by_host[fault.host].append(fault)
    documents: list[Document] = []
    for host, own in by_host.items():
        devices: Counter[str] = Counter()
        for fault in own:
            devices[fault.device] += fault.faults
        documents.append(
            {
                "host": host,
                "faults": devices.total(),
                "runs": len({fault.run_id for fault in own}),
                "last_time": timestamp(own[0].time),
                "incidents": list(dict.fromkeys(f.incident_id for f in own))[:_LISTED_INCIDENTS],
                "devices": [{"device": name, "faults": n} for name, n in devices.most_common()],
            }
        )
    return sorted(documents, key=lambda host: (-host["faults"], -host["runs"], host["host"]))


def page_token(time: float, id: str) -> str:
    return f"{time!r}:{id}"


def parse_page_token(token: str) -> tuple[float, str]:
    time, _, id = token.partition(":")
    try:
        if math.isfinite(float(time)) and re.fullmatch("[0-9a-f]+", id):
            return float(time), id
    except ValueError:
        pass
    raise BadRequestError("the page token is not one that a previous answer gave")


def id_prefix(id: str) -> str:
    if not re.fullmatch("[0-9a-f]{1,64}", id.lower()):
        raise NotFoundError(f"no incident has the id {id[:64]!r}")
    return id.lower()


def only_match(prefix: str, matches: Sequence[Document]) -> Document:
    if not matches:
        raise NotFoundError(f"no incident has the id {prefix!r}")
    if len(matches) > 1:
        ids = ", ".join(match["id"] for match in matches[:3])
        raise BadRequestError(f"several incidents have ids that start with {prefix!r}: {ids}")
    return matches[0]

"""Links incidents to others: an earlier attempt's, and the one that poisoned a checkpoint."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from datetime import datetime
from typing import Protocol

from gradaudit_auditor.acknowledgements import Acknowledgements
from gradaudit_auditor.history import Outline, repeats
from gradaudit_auditor.queries.interface import Document

_MAX_POISONERS = 3


class Neighbours(Protocol):
    """The store around the incidents that are being linked."""

    def attempts_of(self, run_ids: Collection[str]) -> dict[str, list[str]]:
        """The ids of each run's attempts, oldest first."""

    def incidents_of(self, run_ids: Collection[str]) -> list[Document]: ...

    def acknowledgements(self, run_ids: Collection[str]) -> Acknowledgements: ...

    def poisonings(self, before: float) -> list[Document]:
        """Recent incidents of any run that may have poisoned its weights."""


def link(incidents: Sequence[Document], store: Neighbours) -> None:
    """Fill in `attempt_number`, `repeat_of`, `repeated_in`, `poisoned_by`, `acknowledged`."""
    attempts = store.attempts_of({incident["run_id"] for incident in incidents})
    by_run = defaultdict(list)
    for other in store.incidents_of([id for id, ids in attempts.items() if len(ids) > 1]):
        by_run[other["run_id"]].append(other)
    repeated = {id: _Repeats(others, attempts[id]) for id, others in by_run.items()}
    acknowledged = store.acknowledgements(attempts)
    for incident in incidents:
        run_id = incident["run_id"]
        said = acknowledged.get(run_id, {}).get(incident["id"])
        incident.update(
            attempt_number=_number(incident["attempt"], attempts.get(run_id, [])),
            repeat_of=None,
            repeated_in=[],
            poisoned_by=[],
            acknowledged=said.document() if said and said.covers(incident["severity"]) else None,
        )
        if run_id in repeated:
            repeated[run_id].link(incident)
        if _began_poisoned(incident):
            earlier = attempts.get(run_id, [])[: (incident["attempt_number"] or 1) - 1]
            own = [other for other in by_run[run_id] if other["attempt"] in earlier]
            incident["poisoned_by"] = _poisoners(incident, own, store)


class _Repeats:
    def __init__(self, incidents: Iterable[Document], attempts: list[str]) -> None:
        outlines = {incident["id"]: Outline.of(incident) for incident in incidents}
        self._attempts = attempts
        self._firsts = repeats(outlines.values(), attempts)
        self._later: dict[str, set[int]] = defaultdict(set)
        for id, first in self._firsts.items():
            self._later[first.id].add(attempts.index(outlines[id].attempt) + 1)

    def link(self, incident: Document) -> None:
        incident["repeated_in"] = sorted(self._later.get(incident["id"], ()))
        if first := self._firsts.get(incident["id"]):
            number = _number(first.attempt, self._attempts)
            incident["repeat_of"] = {"incident": first.id, "attempt_number": number}


def _number(attempt: str, attempts: list[str]) -> int | None:
    return attempts.index(attempt) + 1 if attempt in attempts else None


def _began_poisoned(incident: Document) -> bool:
    return bool(incident["kind"] == "nonfinite" and incident["cause"]["phase"] == "weights")


def _poisoners(incident: Document, own: list[Document], store: Neighbours) -> list[Document]:
    """No rank knows which checkpoint it loaded, so these are the nearest incidents that fit."""
    found = [other for other in own if _fits(other, incident)]
    if not found:
        when = datetime.fromisoformat(incident["time"].replace("Z", "+00:00")).timestamp()
        others = [
            other
            for other in store.poisonings(before=when + 1)
            if other["run_id"] != incident["run_id"] and _fits(other, incident)
        ]
        found = [other for other in others if other["run"] == incident["run"]] or others
    found.sort(key=lambda other: (other["time"], other["id"]), reverse=True)
    return [
        {"incident": other["id"], "run": other["run"], "run_id": other["run_id"]}
        | other["poisoned"]
        for other in found[:_MAX_POISONERS]
    ]


def _fits(other: Document, incident: Document) -> bool:
    if not other["poisoned"] or _began_poisoned(other) or other["model"] != incident["model"]:
        return False
    # A script that loads only the weights counts from 0 again.
    resumed_at, poisoned_at = incident["global_step"], other["poisoned"]["global_step"]
    return not resumed_at or poisoned_at is None or poisoned_at <= resumed_at

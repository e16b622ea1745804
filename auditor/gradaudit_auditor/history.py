"""What a run's incidents say together: which ones repeat a fault, and what became of the weights.

It is worked out from the incidents' documents alone. So it is the same in `runs`, in metrics and in
the wrapper's last line, and holds for an older store too.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

Document = dict[str, Any]


@dataclass(frozen=True, kw_only=True, slots=True)
class Outline:
    """The part of an incident that matters to the rest of its run."""

    id: str
    attempt: str
    kind: str
    severity: str
    time: str
    # Equal for the same fault. None if too little is known to tell.
    signature: str | None
    diagnosing: bool
    resolved: bool
    skipped_steps: int
    # The step that poisoned the weights, unless they are finite again or a later trial has begun.
    poisoned: Document | None

    @classmethod
    def of(cls, incident: Document) -> "Outline":
        names = ("id", "attempt", "kind", "severity", "time", "diagnosing", "skipped_steps")
        superseded = incident["trial"] and incident["trial"]["superseded"]
        return cls(
            signature=_signature(incident),
            poisoned=None if incident["resolved"] or superseded else incident["poisoned"],
            resolved=incident["resolved"],
            **{name: incident[name] for name in names},
        )


def _signature(incident: Document) -> str | None:
    cause = incident["cause"]
    named = [cause[key] for key in ("phase", "op", "module", "writer", "site", "saved_site")]
    # Where there is a line, the tensor is merely the first that the fault reached.
    named.append(None if cause["site"] else cause["tensor"])
    if all(part is None for part in named):
        if incident["global_step"] is None:
            return None
        named += [incident["global_step"], incident["origin_ranks"]]
    elif incident["verdict"] == "not_reproduced":
        named.append(incident["origin_hosts"])
    elif incident["kind"] in ("rank_stall", "replica_drift"):
        named.append(incident["origin_ranks"])
    return repr((incident["kind"], incident["severity"], named))


def repeats(outlines: Iterable[Outline], attempts: Sequence[str]) -> dict[str, Outline]:
    """For each incident whose fault an earlier attempt had too, by id, the first of those.

    `attempts` are the ids of the run's attempts, oldest first.
    """
    order = {attempt: number for number, attempt in enumerate(attempts)}
    firsts: dict[str, Outline] = {}
    found = {}
    comparable = (each for each in outlines if each.attempt in order)
    for outline in sorted(comparable, key=lambda each: (order[each.attempt], each.time, each.id)):
        if outline.signature is not None:
            first = firsts.setdefault(outline.signature, outline)
            if first.attempt != outline.attempt:
                found[outline.id] = first
    return found


def first_cause(incident: Document, by_id: Mapping[str, Document]) -> Document:
    """The incident that it is a symptom of, or that one's cause in turn. Else the incident."""
    link = incident["symptom_of"]
    cause = by_id.get(link["incident"]) if link else None
    return incident if cause is None else first_cause(cause, by_id)


def poisoned(outlines: Iterable[Outline], attempt: str) -> Document | None:
    """The incident and step since which this attempt's weights hold a NaN or Inf."""
    found = (each for each in outlines if each.attempt == attempt and each.poisoned)
    first = min(found, key=lambda each: (each.time, each.id), default=None)
    return {"incident": first.id, **first.poisoned} if first and first.poisoned else None


def weights(outlines: Sequence[Outline], attempt: str) -> Document:
    """For an attempt's summary, which spares a list of runs from reading their incidents."""
    return {"poisoned": poisoned(outlines, attempt), "skipped_steps": skipped_steps(outlines)}


def skipped_steps(outlines: Iterable[Outline]) -> int:
    return sum(outline.skipped_steps for outline in outlines)

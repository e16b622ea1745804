"""Gives an incident that an older release stored every field of today's."""

from copy import copy
from functools import cache
from typing import Any

from gradaudit_auditor.correlate.incident import as_document, steps_skipped
from gradaudit_protos.v1.ingest_pb2 import Evidence, Operand, Site

Document = dict[str, Any]

_CAUSE = dict.fromkeys(("phase", "op", "module", "tensor", "writer", "site", "saved_site", "rows"))
_RECURRENCE: Document = {
    "step": None,
    "global_step": None,
    "time": None,
    "origin_ranks": [],
    "count": 1,
}
_INCIDENT = {
    **dict.fromkeys(("id", "run", "kind", "severity", "time", "summary", "run_id", "attempt"), ""),
    **dict.fromkeys(("step", "global_step", "last_step", "last_global_step")),
    **dict.fromkeys(("verdict", "model", "world_size", "attempt_number", "repeat_of")),
    **dict.fromkeys(("onset", "checkpoint", "acknowledged", "model_key", "trial", "symptom_of")),
    **dict.fromkeys(("resolved", "diagnosing", "provisional"), False),
    **dict.fromkeys(("received_count", "recurrence_count"), 0),
    "count": 1,
}
_INCIDENT_LISTS = (
    "origin_ranks",
    "origin_hosts",
    "origin_positions",
    "received_ranks",
    "recurrences",
    "repeated_in",
    "poisoned_by",
    "later_checkpoints",
)


def complete_incident(incident: Document) -> Document:
    """A copy, in which what the writer did not know of is null or empty."""
    whole = _fill(incident, _INCIDENT | {name: [] for name in _INCIDENT_LISTS} | {"job": {}})
    whole["cause"] = _fill(incident.get("cause") or {}, _CAUSE)
    whole["recurrences"] = [_fill(each, _RECURRENCE) for each in whole["recurrences"]]
    evidence = whole["evidence"] = _fill(incident.get("evidence") or {}, _blank(Evidence))
    for name in ("site", "saved_site"):
        site = evidence.get(name)
        evidence[name] = site and _fill(site, _blank(Site))
    for name, kind in (("stack", Site), ("between", Site), ("operands", Operand)):
        evidence[name] = [_fill(each, _blank(kind)) for each in evidence[name]]
    return _fill(whole, _outcome(whole))


def _outcome(incident: Document) -> Document:
    """What became of the weights, from the evidence of the fault's first occurrence."""
    evidence, skipped, poisoned = incident["evidence"], 0, None
    if incident["kind"] == "nonfinite":
        skipped = steps_skipped(evidence["action"], incident["count"])
        if evidence["weights_poisoned"]:
            poisoned = {"step": incident["step"], "global_step": incident["global_step"]}
    return {"skipped_steps": skipped, "poisoned": poisoned}


def _fill(document: Document, defaults: Document) -> Document:
    absent = defaults.keys() - document.keys()
    return document | {name: copy(value) for name, value in defaults.items() if name in absent}


@cache
def _blank(kind: type[Evidence | Operand | Site]) -> Document:
    return as_document(kind())

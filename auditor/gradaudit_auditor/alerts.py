"""The incidents behind each alert of a run, for its link and for its acknowledgement."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from gradaudit_auditor import history
from gradaudit_auditor.correlate.incident import timestamp
from gradaudit_auditor.history import Outline
from gradaudit_auditor.ingest.run import Run

# Longer than the rules take an error to be new.
_NEW_SECONDS = 20 * 60


@dataclass(frozen=True, slots=True)
class Alert:
    # `error`, `warning`, `stall` or `poisoned`.
    topic: str
    kind: str
    # The id of the newest incident that nobody has acknowledged. None once all have been.
    incident: str | None


def alerts_of(run: Run, now: float) -> Iterator[Alert]:
    outlines, latest = run.outlines(), run.latest.facts.attempt_id
    repeats = history.repeats(outlines, run.attempt_ids())
    poisoner = (history.poisoned(outlines, latest) or {}).get("incident")
    since = now - _NEW_SECONDS
    # One that came from a spool is news, however old it is.
    shown = {id for each in run.attempts.values() for id, at in each.shown.items() if at >= since}
    since_text = timestamp(since)

    def acknowledged(outline: Outline) -> bool:
        said = run.acknowledgements.get(outline.id)
        return said is not None and said.covers(outline.severity)

    behind: dict[tuple[str, str], list[Outline]] = defaultdict(list)
    for each in outlines:
        new = each.id not in repeats and (each.id in shown or each.time >= since_text)
        topics = {
            "error": each.severity == "error" and (new or acknowledged(each)),
            "warning": each.severity == "warning",
            "stall": each.kind == "rank_stall" and each.attempt == latest and not each.resolved,
            "poisoned": each.id == poisoner,
        }
        for topic in filter(topics.get, topics):
            behind[topic, each.kind].append(each)
    for key, incidents in sorted(behind.items()):
        waiting = [(each.time, each.id) for each in incidents if not acknowledged(each)]
        yield Alert(*key, max(waiting)[1] if waiting else None)

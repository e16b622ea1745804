"""What the wrapper says on standard error while the job runs, each thing once."""

import threading
from collections.abc import Callable, Iterable, Sequence

from gradaudit_auditor.queries import Document
from gradaudit_cli.render.brief import brief
from gradaudit_cli.render.text import numbered, say
from gradaudit_cli.source import Source
from gradaudit_cli.wrapper.attached import Attached
from gradaudit_cli.wrapper.summary import audited

# How long the ranks of a node may take to attach before the first of them are announced alone.
_ATTACH_SECONDS = 3.0


class Announcer:
    """Times are on any one monotonic clock. Its methods may be called from several threads."""

    def __init__(
        self,
        *,
        diagnosis_seconds: float,
        source: Source,
        page: Callable[[Document], None] | None = None,
    ) -> None:
        self._diagnosis_seconds = diagnosis_seconds
        self._embedded = not source.auditor
        self._source_flags = source.flags()
        self._page = page
        self._lock = threading.RLock()
        self._said: set[object] = set()
        self._first_seen: dict[object, float] = {}
        self._incidents: dict[str, Document] = {}
        self._closed = False

    def once(self, message: str, topic: object = None) -> None:
        with self._lock:
            if not self._closed and self._is_new(topic or message):
                say(message)

    def ranks(self, attached: Sequence[Attached], now: float, *, final: bool = False) -> None:
        for number, attempt in enumerate(dict.fromkeys(rank.attempt_id for rank in attached), 1):
            here = {rank.rank: rank for rank in attached if rank.attempt_id == attempt}
            first = next(iter(here.values()))
            whole = len(here) >= first.world_size
            if not (whole or final or self._waited((attempt, len(here)), now, _ATTACH_SECONDS)):
                continue
            line = f"{audited(list(here.values()))} attached to run {first.run_name}"
            if not whole:
                line += f" on this node ({numbered('rank', here)} of {first.world_size:,})"
            self.once(line + (f", attempt {number}" if number > 1 else ""), (attempt, len(here)))
            if self._embedded and not whole:
                self.once(
                    "this node's auditor cannot see other nodes: it cannot name a fault born"
                    " there, nor drift, spikes and stalls between nodes; give all nodes one"
                    " --auditor for that"
                )

    def incidents(
        self,
        incidents: Iterable[Document],
        attached: Sequence[Attached],
        now: float,
        *,
        final: bool = False,
        from_spool: bool = False,
        stored: bool = True,
    ) -> None:
        """Take in the run's incidents as they stand, or with `from_spool` just a part of them.

        Unless they are `stored`, no command is suggested that would look for them.
        """
        # A requeued job is the same run, and its earlier attempts are not news.
        attempts = {rank.attempt_id for rank in attached}
        with self._lock:
            if self._closed:
                return
            current = {found["id"]: found for found in incidents if found["attempt"] in attempts}
            if from_spool:
                settled = {key: old for key, old in self._incidents.items() if _is_settled(old)}
                current = self._incidents | current | settled
            self._incidents = current
            for incident in current.values():
                waiting = incident["provisional"] or (
                    incident["diagnosing"]
                    and not self._waited(incident["id"], now, self._diagnosis_seconds)
                )
                if incident["severity"] != "info" and (final or not waiting):
                    partial = self._embedded or from_spool
                    self._announce(incident, attached, partial_view=partial, stored=stored)
                if incident["resolved"] and self._has_said(incident):
                    how = (
                        "the weights are finite again"
                        if incident["poisoned"]
                        else "training went on"
                    )
                    self.once(f"incident {incident['id']} is over: {how}")

    def close(self) -> list[Document]:
        """Say no more, and return this launch's incidents."""
        with self._lock:
            self._closed = True
            return list(self._incidents.values())

    def _announce(
        self, incident: Document, attached: Sequence[Attached], *, partial_view: bool, stored: bool
    ) -> None:
        if self._is_new((incident["id"], incident["severity"])):
            lines = brief(incident, self._source_flags)
            say(*(line for line in lines if stored or not line.startswith("  more: ")))
            here = {rank.rank for rank in attached if rank.attempt_id == incident["attempt"]}
            if self._page and _pages_from(here, incident, partial_view=partial_view):
                self._page(incident)

    def _has_said(self, incident: Document) -> bool:
        return any((incident["id"], severity) in self._said for severity in ("error", "warning"))

    def _is_new(self, topic: object) -> bool:
        new = topic not in self._said
        self._said.add(topic)
        return new

    def _waited(self, topic: object, now: float, seconds: float) -> bool:
        return now - self._first_seen.setdefault(topic, now) >= seconds


def _is_settled(incident: Document) -> bool:
    return bool(incident["origin_ranks"]) and not incident["diagnosing"]


def _pages_from(here: set[int], incident: Document, *, partial_view: bool) -> bool:
    """Whether the node with these ranks is the one of its job that pages."""
    origins = set(incident["origin_ranks"])
    if incident["severity"] != "error" or incident["repeat_of"]:
        return False
    if incident["kind"] == "rank_stall":
        # The culprit's node may be the thing that died.
        return min(incident["received_ranks"], default=0) in here
    if partial_view and origins:
        return not origins.isdisjoint(here)
    return 0 in here

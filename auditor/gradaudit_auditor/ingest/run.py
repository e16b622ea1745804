"""A run as an auditor holds it: its attempts, its label in metrics, and its share of the rate."""

from collections import Counter

from gradaudit_auditor.acknowledgements import Acknowledgement
from gradaudit_auditor.config import Limits
from gradaudit_auditor.correlate.facts import Ending
from gradaudit_auditor.errors import LimitError
from gradaudit_auditor.history import Outline
from gradaudit_auditor.ingest.attempt import Attempt
from gradaudit_auditor.ingest.turns import Turns
from gradaudit_auditor.store.records import StoredRun, Summary

_BYTES_PER_BATCH = 4096


class Run:
    def __init__(self, id: str, label: str, limits: Limits, now: float) -> None:
        self.id = id
        self.label = label
        self.attempts: dict[str, Attempt] = {}
        # What the database holds of its attempts: when each started, its summary and incidents.
        self._earlier: dict[str, tuple[float, Summary]] = {}
        self._earlier_outlines: dict[str, list[Outline]] = {}
        self._earlier_heard: dict[str, float] = {}
        # For an attempt whose only reports come from a spool, after the job ended.
        self.ending: Ending | None = None
        self.connected_ranks = 0
        self.turns = Turns()
        # By incident id.
        self.acknowledgements: dict[str, Acknowledgement] = {}
        self._limits = limits
        self._allowance = limits.max_rate * limits.burst_seconds
        self._charged = now

    @property
    def latest(self) -> Attempt:
        return max(self.attempts.values(), key=lambda a: (a.facts.started, a.facts.attempt_id))

    def summaries(self) -> list[Summary]:
        held = {id: attempt.summary for id, attempt in self.attempts.items()}
        return list(({id: summary for id, (_, summary) in self._earlier.items()} | held).values())

    def attempt_ids(self) -> list[str]:
        """Oldest first."""
        starts = {id: started for id, (started, _) in self._earlier.items()}
        starts |= {id: attempt.facts.started for id, attempt in self.attempts.items()}
        return sorted(starts, key=lambda id: (starts[id], id))

    def outlines(self) -> list[Outline]:
        held = {
            id: each.outlines for id, each in self.attempts.items() if each.outlines is not None
        }
        return [outline for own in (self._earlier_outlines | held).values() for outline in own]

    def attempts_silent_since(self, time: float) -> set[str]:
        heard = self._earlier_heard | {id: each.heard for id, each in self.attempts.items()}
        return {id for id, last in heard.items() if last < time}

    def recall(self, stored: StoredRun) -> None:
        self._earlier, self._earlier_outlines = stored.attempts, stored.outlines
        self._earlier_heard = stored.heard
        self.ending = stored.ending
        self.acknowledgements = stored.acknowledgements

    def let_go(self, attempt_id: str) -> None:
        """Keep only what metrics need of an attempt that is over."""
        attempt = self.attempts.pop(attempt_id)
        self._earlier[attempt_id] = (attempt.facts.started, attempt.summary)
        self._earlier_heard[attempt_id] = attempt.heard
        if attempt.outlines is not None:
            self._earlier_outlines[attempt_id] = attempt.outlines

    def totals(self) -> Counter[str]:
        return sum((Counter(summary.totals) for summary in self.summaries()), Counter())

    def charge(self, size: int, now: float) -> None:
        """Count a batch against this run's rate, which no other run shares."""
        limits = self._limits
        rate = limits.rate_per_run + limits.rate_per_rank * self.connected_ranks
        rate = min(rate, limits.max_rate)
        earned = rate * max(0, now - self._charged)
        self._allowance = min(self._allowance + earned, rate * limits.burst_seconds)
        self._charged = now
        if self._allowance <= 0:
            raise LimitError("rate", f"this run may send {rate:g} batches a second")
        self._allowance -= 1 + size // _BYTES_PER_BATCH

    def welcome(self) -> None:
        """A new rank brings its own allowance, so that a whole world can attach at once."""
        self._allowance += self._limits.rate_per_rank * self._limits.burst_seconds

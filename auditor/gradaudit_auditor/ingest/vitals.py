"""What is kept of an attempt's progress for people to look at. No incident depends on it."""

import json
from collections.abc import Collection, Iterable, Mapping

from gradaudit_auditor.correlate.facts import Facts
from gradaudit_auditor.ingest.ledger import Ledger
from gradaudit_auditor.ingest.norm_curve import NormCurve
from gradaudit_auditor.ingest.roll_call import RollCall
from gradaudit_auditor.store.schema import NORMS, ROLL_CALL
from gradaudit_auditor.stored_json import from_fields
from gradaudit_protos.v1.ingest_pb2 import Progress

# A row of `observations`: subject, model, round and JSON.
Row = tuple[str, str, int, str]

_MOST_CURVES = 64
# A roll call takes time for each rank, and a large world reports less often.
_REPORTS_PER_ROLL_CALL = 4


class Vitals:
    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        self._curves: dict[str, NormCurve] = {}
        self._roll_call = RollCall()
        self._unsaved_curves: set[str] = set()
        self._roll_is_stale = False
        self._roll_called = 0.0

    def add(self, progress: Progress) -> None:
        model = progress.model
        if model not in self._facts.models:
            return
        self._roll_is_stale = True
        if model not in self._curves and len(self._curves) < _MOST_CURVES:
            self._curves[model] = NormCurve()
        if (curve := self._curves.get(model)) is not None and progress.round > curve.round:
            curve.add(progress)
            self._unsaved_curves.add(model)

    def recall(self, rows: Iterable[Row]) -> None:
        """Go on from what was stored, where that is further along."""
        for subject, model, _, body in rows:
            if subject == NORMS:
                stored = from_fields(NormCurve, json.loads(body))
                if stored.round > self._curves.get(model, NormCurve()).round:
                    self._curves[model] = stored
            elif subject == ROLL_CALL and not self._roll_call.ranks:
                self._roll_call = from_fields(RollCall, json.loads(body))

    def rows(
        self, ledgers: Mapping[str, Ledger], connected: Collection[int], now: float, *, last: bool
    ) -> list[Row]:
        """Those that have changed, to go along with a write that is made anyway."""
        rows = [(NORMS, key, 0, _dump(self._curves[key])) for key in self._unsaved_curves]
        self._unsaved_curves = set()
        pause = _REPORTS_PER_ROLL_CALL * self._facts.report_seconds
        if self._roll_is_stale and (last or abs(now - self._roll_called) >= pause):
            self._roll_is_stale, self._roll_called = bool(connected) and not last, now
            self._roll_call.take(self._facts, ledgers, connected)
            rows.append((ROLL_CALL, "", 0, _dump(self._roll_call)))
        return rows

    def unsaved(self) -> None:
        """A write has failed."""
        self._unsaved_curves = set(self._curves)
        self._roll_is_stale, self._roll_called = bool(self._roll_call.ranks), 0.0


def _dump(record: NormCurve | RollCall) -> str:
    # `asdict` would copy each number of each list.
    fields = {name: getattr(record, name) for name in record.__slots__}
    return json.dumps(fields, separators=(",", ":"))
